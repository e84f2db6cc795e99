"""Executors with a runner that stands in for the model, so that their workers start without torch."""

import ctypes
import os
import sys
import time
from collections import deque
from contextlib import closing, contextmanager
from operator import methodcaller

from core_engine.plugin import DeviceSpec, ExecutorSpec, WorkerSpec
from core_engine.registry import discover


class StandIn:
    """A step is a function of the runner, and its value is the step's result."""

    def __init__(self, spec):
        self.spec = spec
        self.placement = spec.device.placement
        self.history = []
        self._results = deque()

    def launch(self, *, step):
        self.history.append("launch")
        self._results.append(step(self))

    def finish(self):
        self.history.append("finish")
        return self._results.popleft()

    def close(self):
        if self.spec.setup:
            (self.spec.setup / f"closed-{self.placement.rank}").touch()

    def pid(self):
        return os.getpid()

    def echo(self, value):
        return value

    def raise_on(self, rank, error):
        if self.placement.rank == rank:
            raise error

    def crash_on(self, rank):
        if self.placement.rank == rank:
            ctypes.string_at(0)

    def hang_in_native_code_on(self, rank):
        while self.placement.rank == rank:
            ctypes.PyDLL(None).pause()  # It keeps the interpreter's lock.


PID = methodcaller("pid")


@contextmanager
def running(backend, *, build=StandIn, setup=None, **options):
    spec = ExecutorSpec(**{"device_type": "cpu", "world_size": 2, **options})
    worker = WorkerSpec(device=DeviceSpec(dtype="float32", world_size=spec.world_size), setup=setup)
    with closing(discover().load("executor", backend)(spec=spec)) as executor:
        executor.start(worker=worker, build=build)
        yield executor


def drive_stuck_workers(backend):
    """As a program: print the workers' ids once rank 0 is about to hang, and wait for a signal."""
    with running(backend) as executor:
        pids = executor.broadcast(call=PID)
        executor.submit(step=methodcaller("hang_in_native_code_on", 0))
        print(*pids, flush=True)
        time.sleep(600)


if __name__ == "__main__":
    from tests.distributed import stand_in  # Workers cannot unpickle what `__main__` defines.

    stand_in.drive_stuck_workers(sys.argv[1])
