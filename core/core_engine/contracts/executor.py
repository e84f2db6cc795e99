"""Executors decide where workers live and how steps reach them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

from core_engine.contracts.features import DATA_PARALLEL, OWN_PROCESSES, TENSOR_PARALLEL
from core_engine.contracts.options import Configurable
from core_engine.contracts.step import Step, StepResult
from core_engine.contracts.worker import DeviceSpec, Placement

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class WorkerSpec:
    """All that a worker is built from. It can be pickled."""

    device: DeviceSpec
    setup: Any
    """The core's own: the model and the chosen backends. Executors pass it on unread."""

    def at(self, placement: Placement) -> WorkerSpec:
        return replace(self, device=replace(self.device, placement=placement))


class Runner(Protocol):
    """The core's object on a worker, as far as an executor needs to know it."""

    def launch(self, *, step: Step) -> None:
        """Start a step. At most two are unfinished at once."""

    def finish(self) -> StepResult:
        """Wait for the oldest unfinished step. Every rank returns the same result."""

    def close(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class ExecutorSpec:
    """One replica's workers. With data parallelism the core builds an executor for each replica."""

    device_type: str
    world_size: int = 1
    replica: int = 0
    num_replicas: int = 1
    timeout_seconds: float = 300.0
    """A worker that has not answered a step within this time counts as hung."""
    isolated: bool = False
    """No worker may live in the driver's process."""

    @property
    def features(self) -> frozenset[str]:
        needs = {
            TENSOR_PARALLEL: self.world_size > 1,
            DATA_PARALLEL: self.num_replicas > 1,
            OWN_PROCESSES: self.isolated,
        }
        return frozenset(feature for feature, is_needed in needs.items() if is_needed)


class Executor(Configurable, ABC):
    """Calls come one at a time, though not always from one thread.

    An EngineError raised on a worker is raised again as it is. Any other exception, a death or a hang becomes an
    EngineError with the worker's traceback, after which only `close` is called.
    """

    def __init__(self, *, spec: ExecutorSpec) -> None:
        self.spec = spec

    @classmethod
    def unsupported(cls, *, spec: ExecutorSpec) -> list[str]:
        """The reasons why this executor cannot serve `spec`. The core has already compared features."""
        return []

    @classmethod
    def call_beside_device(cls, *, spec: ExecutorSpec, call: Callable[[], T], required: bool) -> T | None:
        """`call()` on another host that has a device of `spec.device_type`, or None if no worker would get one.

        Called only with the REMOTE_DEVICES feature, by a driver that lacks the device. If it is `required`, wait for
        one as `start` would. `call` and its result can be pickled.
        """
        raise NotImplementedError

    @abstractmethod
    def start(self, *, worker: WorkerSpec, build: Callable[[WorkerSpec], Runner]) -> None:
        """Call `build(worker.at(placement))` where each rank is to live. `build` can be pickled.

        It need not wait for them: the next call may be the one to raise `build`'s error.
        """

    @abstractmethod
    def broadcast(self, *, call: Callable[[Any], T]) -> list[T]:
        """`call(runner)` on every rank at once, with no time limit; the results in rank order. It can be pickled."""

    @abstractmethod
    def submit(self, *, step: Step) -> None:
        """Have every rank launch the step. At most two are in flight."""

    @abstractmethod
    def collect(self) -> StepResult:
        """The result of the oldest step in flight."""

    def asynchronous(self) -> bool:
        """Whether `submit` returns before the step has run."""
        return False

    def check_health(self) -> None:
        """Raise EngineError if a worker has died. Called about once a second while no step is in flight."""

    def interrupt(self) -> None:
        """Make a call that is waiting for workers raise EngineError. Only this may come while another call runs."""

    @abstractmethod
    def close(self) -> None:
        """Close the runners and end their processes. It may be called twice, or after a failed `start`."""
