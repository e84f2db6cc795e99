"""What a process that does nothing but serve may change about itself."""

import gc
import logging
import resource
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil

from core_engine import machine
from core_engine.contracts.errors import ConfigError
from core_engine.logs import logging_in_background
from core_engine.server.settings import ServerSettings

logger = logging.getLogger(__name__)

REQUEST_MEMORY_SHARE = 0.25
"""Of the memory that is available. A cache on the host may take half of that yet, as its pages are first written."""
LEAST_REQUEST_MEMORY_BYTES = 64 * 2**20
"""Less would refuse a plain chat with a model of long context."""
OWN_DESCRIPTORS = 256
"""Kept for weights, adapters and the workers that a restart brings."""
SWITCH_SECONDS = 0.0005
"""A step gives up the GIL several times, and waits this long for it whenever another thread is busy."""
QUIET_REQUEST_BYTES = 16 * 2**20
"""Requests that weigh more may hold so many objects that a walk through them would be felt."""
PATIENCE_SECONDS = 10
"""A full collection waits this long, and each time that passes again, twice as many bytes count as quiet."""
_WATCH_SECONDS = 0.05


def room_for_connections(asked: int | None) -> int:
    """Raises the limit on open files as far as is needed and allowed."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = (asked or ServerSettings.max_connections) + OWN_DESCRIPTORS
    limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if asked and limit < wanted:
        raise ConfigError(
            f"--max-connections {asked} needs {wanted} open files, and this process may have {hard}; "
            "lower it, or raise the hard limit (ulimit -Hn)"
        )
    if soft != resource.RLIM_INFINITY and soft < limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return asked or max(limit - OWN_DESCRIPTORS, limit // 2)


def room_for_requests() -> int:
    """The default budget. Call it once the model has loaded."""
    usual = ServerSettings.request_memory_bytes
    room = min(usual, max(int(machine.available_memory() * REQUEST_MEMORY_SHARE), LEAST_REQUEST_MEMORY_BYTES))
    if room < usual:
        logger.info("requests get %d MiB, to fit the free memory; --request-memory-bytes overrides that", room // 2**20)
    return room


@contextmanager
def without_long_pauses(request_bytes: Callable[[], int]) -> Iterator[None]:
    """Enter it once all that lasts has been made."""
    usual, done = sys.getswitchinterval(), threading.Event()
    # A full collection stops every thread to walk the libraries' objects. Frozen ones are left out, and so never freed,
    # which a worker in this process must be when it is restarted.
    if psutil.Process().children():
        gc.freeze()
    sys.setswitchinterval(SWITCH_SECONDS)
    watcher = threading.Thread(target=_collect_when_quiet, args=(request_bytes, done), name="core-engine-collector")
    watcher.start()
    try:
        with logging_in_background():
            yield
    finally:
        done.set()
        watcher.join()
        sys.setswitchinterval(usual)
        gc.unfreeze()


def _collect_when_quiet(request_bytes: Callable[[], int], done: threading.Event) -> None:
    """Python starts a full collection while objects are being made, which is when a heavy request holds the most."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 2**30)
    last = time.monotonic()
    while not done.wait(_WATCH_SECONDS):
        if gc.get_count()[-1] <= old:  # none is owed
            last = time.monotonic()
        rounds = (time.monotonic() - last) / PATIENCE_SECONDS
        if rounds >= 1 and request_bytes() <= QUIET_REQUEST_BYTES * 2 ** min(rounds - 1, 64):
            gc.collect()
    gc.set_threshold(young, middle, old)
