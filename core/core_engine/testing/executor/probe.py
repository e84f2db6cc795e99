"""A runner without a model, which tells the kit what an executor did with it."""

import os
import socket
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from threading import Timer
from typing import Literal

from core_engine.contracts.errors import ConfigError
from core_engine.contracts.executor import WorkerSpec
from core_engine.contracts.step import Step, StepResult

Fault = Literal["refuse", "crash", "die", "hang"]
Moment = Literal["build", "broadcast", "launch", "finish"]

REFUSAL = "the probe refuses on purpose"
PATIENCE_SECONDS = 30.0


@dataclass(frozen=True, kw_only=True)
class Orders:
    """Travels as the WorkerSpec's `setup`."""

    folder: Path
    """Where probes on the kit's host leave marks."""
    fault: Fault | None = None
    moment: Moment | None = None
    """When the last rank commits the fault."""
    lockstep: bool = False
    """Each rank waits for the others in every call, as it does in a collective."""


@dataclass(frozen=True, kw_only=True)
class Sighting:
    spec: WorkerSpec
    host: str
    pid: int
    launched: tuple[int, ...]
    """Each step's first token."""


class Probe:
    def __init__(self, spec: WorkerSpec) -> None:
        self._spec, self._rank = spec, spec.device.placement.rank
        self._is_last = self._rank == spec.device.world_size - 1
        self._orders: Orders = spec.setup
        self._unfinished: deque[Step] = deque()
        self._launched: list[int] = []
        self._meetings = 0
        self._reach("build")

    def sight(self) -> Sighting:
        return Sighting(spec=self._spec, host=socket.gethostname(), pid=os.getpid(), launched=tuple(self._launched))

    def answer(self) -> int:
        self._reach("broadcast")
        return self._rank

    def die_soon(self) -> None:
        if self._is_last:
            Timer(1.0, os._exit, [3]).start()

    def launch(self, *, step: Step) -> None:
        self._reach("launch")
        self._unfinished.append(step)
        self._launched.append(int(step.token_ids[0]))

    def finish(self) -> StepResult:
        self._reach("finish")
        return StepResult(token_ids=self._unfinished.popleft().token_ids.tolist())

    def close(self) -> None:
        if self._orders.folder.is_dir():
            (self._orders.folder / f"closed-{self._rank}").touch()

    def _reach(self, moment: Moment) -> None:
        orders = self._orders
        if orders.lockstep:
            self._meet(moment)
        if moment == orders.moment and self._is_last:
            commit_fault(orders)

    def _meet(self, moment: Moment) -> None:
        self._meetings += 1
        marks = [self._orders.folder / f"met-{self._meetings}-{rank}" for rank in range(self._spec.device.world_size)]
        marks[self._rank].touch()
        if not wait_until(lambda: all(mark.exists() for mark in marks)):
            raise TimeoutError(f"rank {self._rank} waited alone in {moment}: ranks must run at once, not in turn")


def commit_fault(orders: Orders) -> None:
    if orders.fault == "refuse":
        raise ConfigError(REFUSAL)
    if orders.fault == "crash":
        raise ZeroDivisionError("the probe crashes on purpose")
    if orders.fault == "die":
        os._exit(3)
    wait_until((orders.folder / "wake").exists)


def wait_until(condition: Callable[[], object]) -> bool:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return bool(met)
