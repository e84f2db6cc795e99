"""The program that a worker process runs."""

import ctypes
import faulthandler
import os
import pickle
import signal
import socket
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from core_engine.contracts.errors import EngineError
from core_engine.contracts.executor import Runner
from core_engine.executors.channel import HEADER, NO_REPLY, Failure, Verb, frame

PR_SET_PDEATHSIG = 1
STACK_SIGNAL = signal.SIGUSR1
DRIVERS_SIGNALS = (signal.SIGINT, signal.SIGTERM)
"""A service manager sends them to every process, and the driver needs its workers to finish its requests."""


class Rank:
    def __init__(self) -> None:
        self.runner: Runner | None = None
        self._reports_steps = False

    def handle(self, verb: Verb, argument: Any) -> object:
        if self.runner is None:
            build, spec = argument
            self.runner, self._reports_steps = build(spec), spec.device.placement.rank == 0
            return None
        if verb == "call":
            return argument(self.runner)
        if verb in ("launch", "step"):
            self.runner.launch(step=argument)
        if verb in ("finish", "step"):
            result = self.runner.finish()
            return result if self._reports_steps else None
        return None


def requests(connection: socket.socket) -> Iterator[tuple[int, bytes]]:
    with connection.makefile("rb") as stream:
        while len(header := stream.read(HEADER.size)) == HEADER.size:
            ticket, size = HEADER.unpack(header)
            yield ticket, stream.read(size)


def serve(connection: socket.socket) -> None:
    """Answer requests in order until the driver hangs up."""
    rank, lasting_failure = Rank(), None
    with suppress(ConnectionError):
        for ticket, body in requests(connection):
            try:
                reply = frame(ticket, lasting_failure or rank.handle(*pickle.loads(body)))
            except BaseException as error:
                failure = Failure(traceback.format_exc(), error if isinstance(error, EngineError) else None)
                reply = frame(ticket, failure)
                if ticket == NO_REPLY:
                    lasting_failure = failure
            if ticket != NO_REPLY:
                connection.sendall(reply)
    if rank.runner is not None:
        rank.runner.close()


def main() -> None:
    parent, connection_fd, stacks_fd = map(int, sys.argv[1:])
    if sys.platform == "linux":
        # The kernel's SIGKILL also ends a worker that is stopped or stuck in native code.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    for number in DRIVERS_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, DRIVERS_SIGNALS)
    faulthandler.enable(stacks_fd)
    faulthandler.register(STACK_SIGNAL, stacks_fd)
    connection = socket.socket(fileno=connection_fd)
    connection.set_inheritable(False)
    connection.setblocking(True)
    serve(connection)
    sys.stdout.flush()
    os._exit(0)  # Unloading torch would keep the driver waiting for nothing.
