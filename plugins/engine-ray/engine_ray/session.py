"""This process's connection to Ray: the cluster that is running, or else a private one."""

import os
import secrets
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import psutil
from core_engine.plugin import EngineError, LibraryCall

is_initialized = LibraryCall("ray:is_initialized")
join = LibraryCall("ray:init", keywords=("address", "logging_level"))
start = LibraryCall("ray:init", keywords=("address", "include_dashboard", "logging_level", "resources"))
shutdown = LibraryCall("ray:shutdown")
find_cluster = LibraryCall("ray._private.services:canonicalize_bootstrap_address", positional=1)
cluster_resources = LibraryCall("ray:cluster_resources")
placement_group_table = LibraryCall("ray.util.placement_group:placement_group_table")

LOCK = threading.RLock()
"""Ray's connection belongs to the whole process, and a call made after `shutdown` would start a new Ray."""


def private_slot() -> str:
    """A resource that only the Ray which this process started has. CPU workers there take it instead of CPUs."""
    return f"core_engine_{os.getpid()}"


def is_private() -> bool:
    return private_slot() in cluster_resources()


def cluster_address() -> str | None:
    """None where a private Ray would be started."""
    address = os.environ.get("RAY_ADDRESS") or find_cluster(None)
    return None if address == "local" else address


def connect() -> None:
    if is_initialized():
        return
    if (address := cluster_address()) is None:
        started: Future[None] = Future()
        threading.Thread(target=_host_private_ray, args=(started,), name="core-engine Ray parent", daemon=True).start()
        started.result()
        return
    try:
        join(address=address, logging_level="warning")
    except ConnectionError as error:
        raise EngineError(
            f"cannot reach the Ray cluster at {address}: {error}\n"
            "  fix: point RAY_ADDRESS at a running cluster, or set RAY_ADDRESS=local for a private one"
        ) from error


def release() -> None:
    """Stop the private Ray once no engine is left on it. Anyone else's Ray stays as it is."""
    with LOCK:
        if not is_initialized() or not is_private():
            return
        if all(group["state"] == "REMOVED" for group in placement_group_table().values()):
            _stop_private_ray()


def _stop_private_ray() -> None:
    helpers = []
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            helpers += child.children(recursive=True) if child.name() == "raylet" else []
    shutdown()
    for helper in helpers:  # One that is still starting would go on looking for its Ray for minutes.
        with suppress(psutil.NoSuchProcess):
            helper.kill()


def _host_private_ray(started: Future[None]) -> None:
    """Ray's daemons are killed when the thread that started them ends, so this one stays while they are in use."""
    with TemporaryDirectory(prefix="core-engine-ray-") as home:
        try:
            with _kept_private(Path(home)):
                start(address="local", include_dashboard=False, logging_level="error", resources={private_slot(): 4096})
        except Exception as error:
            started.set_exception(EngineError(f"Ray did not start: {error}"))
            return
        started.set_result(None)
        while is_initialized():
            time.sleep(1)


@contextmanager
def _kept_private(home: Path) -> Iterator[None]:
    """Daemons started inside this listen on loopback, report nothing and ask no cloud where they are.

    Only a cluster configuration in the home folder stops Ray probing metadata services. The daemons therefore get a
    home that has one, and links to everything in the real home.
    """
    configuration = home / "ray_bootstrap_config.yaml"
    configuration.write_text("{}")
    _ensure_token()
    for entry in Path.home().glob("*"):
        if entry.name != configuration.name:
            (home / entry.name).symlink_to(entry)
    settings = {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        # This process read the last setting when it imported Ray.
        with mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False, create=True):
            yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _ensure_token() -> None:
    """Ray would make one in the daemons' home, and this process would go on using it after that home is gone."""
    token = Path.home() / ".ray" / "auth_token"
    with suppress(OSError):
        token.parent.mkdir(mode=0o700, exist_ok=True)
        with open(token, "x", opener=partial(os.open, mode=0o600)) as file:
            file.write(secrets.token_hex(32))
