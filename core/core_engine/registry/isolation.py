"""Running jobs that may print, hang or crash, each in a process of its own and all at once.

The processes are forked, so that they share whatever the caller has imported: torch is paid for once.
"""

import math
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import IO, Generic, NoReturn, TypeVar

T = TypeVar("T")

POLL_SECONDS = 0.01
LAST_WORDS_BYTES = 300


@dataclass(frozen=True)
class Crash:
    what_happened: str


def run_isolated(jobs: Sequence[Callable[[], T]], *, timeout: float) -> list[T | Crash]:
    with ExitStack() as cleanup:
        children = [_Child(job, timeout, cleanup) for job in jobs]
        deadline = time.monotonic() + timeout
        while any(child.running() for child in children) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        return [child.outcome() for child in children]


class _Child(Generic[T]):
    def __init__(self, job: Callable[[], T], timeout: float, cleanup: ExitStack) -> None:
        self._timeout = timeout
        self._exit_code: int | None = None
        # Files, not pipes: nothing blocks when they fill, or waits for a grandchild to close them.
        self._result: IO[bytes] = cleanup.enter_context(TemporaryFile())  # noqa: SIM115
        self._output: IO[bytes] = cleanup.enter_context(TemporaryFile())  # noqa: SIM115
        self._pid = os.fork()
        if self._pid == 0:
            self._run(job)
        cleanup.callback(self._end)

    def running(self) -> bool:
        if self._exit_code is None:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            self._exit_code = os.waitstatus_to_exitcode(status) if pid else None
        return self._exit_code is None

    def outcome(self) -> T | Crash:
        if self.running() or self._exit_code is None:
            return Crash(f"did not finish in {self._timeout:g} s (--timeout allows more)")
        if self._exit_code == 0 and self._result.seek(0, os.SEEK_END):
            self._result.seek(0)
            result: T = pickle.load(self._result)
            return result
        if self._exit_code < 0:
            ending = f"crashed its process ({signal.strsignal(-self._exit_code)})"
        else:
            ending = f"ended its process with status {self._exit_code}"
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - LAST_WORDS_BYTES))
        last_line = self._output.read().decode(errors="replace").strip().rpartition("\n")[2]
        return Crash(f"{ending}, after printing {last_line!r}" if last_line else ending)

    def _run(self, job: Callable[[], T]) -> NoReturn:
        try:
            os.setsid()
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(math.ceil(self._timeout) + 5)  # in case the parent is killed first
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(self._output.fileno(), 1)
            os.dup2(self._output.fileno(), 2)
            sys.stdout = sys.stderr = os.fdopen(1, "w", buffering=1, errors="replace")
            self._result.write(pickle.dumps(job()))
            self._result.flush()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        finally:
            os._exit(0)

    def _end(self) -> None:
        if self.running():
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, signal.SIGKILL)  # whatever the job started
