"""Hosts for tests: network namespaces with no outside route, because Ray tries to reach the internet."""

import importlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
PATIENCE = 300
RAY_PORT = 6379


class Host:
    """A namespace with its own home folder, and an interpreter in it that runs what `call` is given."""

    def __init__(self, *, beside=None, name=None, **environment):
        """With `beside`, it belongs to that host's user, who may then link the two."""
        tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
        if not tools or subprocess.run(["unshare", "-rnu", "true"], capture_output=True).returncode:
            pytest.skip("programs that may call out start only in a network namespace, and none can be made here")
        self.home = Path(tempfile.mkdtemp(prefix="host", dir="/tmp"))  # Ray's socket paths must be short.
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("RAY_") and "proxy" not in k.lower()}
        self.environment = inherited | {
            "HOME": str(self.home),
            "TMPDIR": str(self.home),
            "RAY_TMPDIR": str(self.home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(200 * 2**20),
            "HF_HUB_OFFLINE": "1",
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PYTHONPATH": str(ROOT),
            **environment,
        }
        self._token = beside._token if beside else secrets.token_hex(32)
        self._started = []
        enter = [*beside._entering("--user"), "unshare", "-nu"] if beside else ["unshare", "-rnu"]
        ours, theirs = socket.socketpair()
        with theirs:
            argv = [*enter, sys.executable, "-m", "tests.distributed.hosts", str(theirs.fileno())]
            self._interpreter = subprocess.Popen(argv, env=self.environment, pass_fds=[theirs.fileno()])
        self._started.append(self._interpreter)
        self.pid = self._interpreter.pid
        self._connection = Connection(ours.detach())
        self.call(_boot, name)

    def call(self, function, /, *args, **kwargs):
        self._connection.send((function.__module__, function.__name__, args, kwargs))
        assert self._connection.poll(PATIENCE), f"{function.__name__} did not return"
        result, failure = self._connection.recv()
        if failure:
            pytest.fail(failure, pytrace=False)
        return result

    def popen(self, *argv, environment=None, **options):
        argv = [*self._entering("--user", "--net", "--uts"), *map(str, argv)]
        self._started.append(subprocess.Popen(argv, env=self.environment | (environment or {}), text=True, **options))
        return self._started[-1]

    def run(self, *argv, timeout=PATIENCE, **options):
        """The command's standard output. It must succeed."""
        process = self.popen(*argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
        output, errors = process.communicate(timeout=timeout)
        assert process.returncode == 0, output + errors
        return output

    def start_ray(self, *, cpus, gpus=0, address="127.0.0.1", head=None):
        role = [f"--address={head}:{RAY_PORT}"] if head else ["--head", "--include-dashboard=false"]
        (self.home / ".ray").mkdir(exist_ok=True)
        (self.home / ".ray" / "auth_token").write_text(self._token)
        log = self.home / "ray.log"
        with log.open("w") as output:
            node = self.popen(
                *("ray", "start", "--block", *role, f"--node-ip-address={address}"),
                *(f"--num-cpus={cpus}", f"--num-gpus={gpus}"),
                environment={"PYTHONUNBUFFERED": "1"},
                stdout=output,
                stderr=output,
            )
        wait_for(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None, PATIENCE)
        assert node.poll() is None, log.read_text()

    def close(self):
        for process in reversed(self._started):
            if process.poll() is None:
                kill_tree(process.pid)
                process.wait()
        self._connection.close()
        shutil.rmtree(self.home, ignore_errors=True)

    def _entering(self, *namespaces):
        return ["nsenter", f"--target={self.pid}", "--preserve-credentials", *namespaces]


def kill_tree(pid):
    root = psutil.Process(pid)
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.1)
    return result


HOST_OF_TEST = pytest.StashKey[Host]()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """A fixture that puts a host in the test's stash has the test's body run on that host."""
    if host := pyfuncitem.stash.get(HOST_OF_TEST, None):
        code = pyfuncitem.obj.__code__
        host.call(pyfuncitem.obj, **{name: pyfuncitem.funcargs[name] for name in code.co_varnames[: code.co_argcount]})
        return True
    return None


def _boot(name):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    if name:
        socket.sethostname(name)


def _serve(connection):
    with suppress(EOFError):
        while True:
            module, name, args, kwargs = connection.recv()
            try:
                connection.send((getattr(importlib.import_module(module), name)(*args, **kwargs), None))
            except BaseException:
                connection.send((None, traceback.format_exc()))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
