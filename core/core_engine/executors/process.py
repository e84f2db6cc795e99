"""A worker process, as its parent sees it."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import suppress

from core_engine.executors.worker import DRIVERS_SIGNALS, STACK_SIGNAL

PROGRAM = "from core_engine.executors.worker import main; main()"
REPORT_SECONDS = 1.0


class WorkerProcess:
    """A fresh interpreter that serves a `RemoteExecutor` on `connection`, and dies with the process that made it.

    It takes `connection` over, runs only on `cpus` if any are given, and computes with `threads` threads.
    """

    def __init__(self, *, connection: socket.socket, threads: int | None = None, cpus: Collection[int] = ()) -> None:
        self._stacks = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        if threads is not None:
            environment["OMP_NUM_THREADS"] = str(threads)
        descriptors = connection.fileno(), self._stacks.fileno()
        started: Future[subprocess.Popen[bytes]] = Future()

        def be_parent() -> None:
            try:
                if cpus:
                    os.sched_setaffinity(0, cpus)  # Of this thread alone, from which the child inherits it.
                signal.pthread_sigmask(signal.SIG_BLOCK, DRIVERS_SIGNALS)  # Likewise, until it can ignore them.
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", PROGRAM, str(os.getpid()), *map(str, descriptors)],
                    env=environment,
                    pass_fds=descriptors,
                    stdin=subprocess.DEVNULL,
                    process_group=0,  # Out of reach of the terminal's Ctrl-C, which is the driver's to handle.
                )
            except Exception as error:
                started.set_exception(error)
            else:
                started.set_result(process)
                process.wait()

        # Linux kills the child when the *thread* that started it ends, so that thread lasts as long as the child.
        self._parent = threading.Thread(target=be_parent, name="core-engine worker parent", daemon=True)
        with connection:
            self._parent.start()
            self._process = started.result()
        self.pid = self._process.pid

    def report(self) -> str:
        """How the worker ended or where it is stuck, worded to follow its name."""
        state = "is running"
        with suppress(ChildProcessError):
            if os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT):
                state = "was stopped by a signal"
        self._process.send_signal(STACK_SIGNAL)
        self._process.send_signal(signal.SIGCONT)
        deadline, stacks = time.monotonic() + REPORT_SECONDS, ""
        while time.monotonic() < deadline:
            self._parent.join(0.05)
            self._stacks.seek(0)
            before, stacks = stacks, self._stacks.read()
            if not self._parent.is_alive() or (stacks and stacks == before):
                break
        if (status := self._process.returncode) is not None:
            state = _ending(status)
        return f"{state}\n{stacks}".rstrip()

    def kill(self) -> None:
        self._process.kill()
        self._parent.join(10)
        self._stacks.close()


def _ending(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    if status == -signal.SIGKILL:
        return "was killed by SIGKILL, which is also what the system does when memory runs out"
    names = {known.value: known.name for known in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"
