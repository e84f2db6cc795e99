"""One worker, in the caller's process."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any, TypeVar

from core_engine.plugin import Executor, ExecutorSpec, Runner, Step, StepResult, WorkerSpec

T = TypeVar("T")


class UniExecutor(Executor):
    def __init__(self, *, spec: ExecutorSpec) -> None:
        super().__init__(spec=spec)
        self._cleanup = ExitStack()

    def start(self, *, worker: WorkerSpec, build: Callable[[WorkerSpec], Runner]) -> None:
        self._runner = self._cleanup.enter_context(closing(build(worker)))

    def broadcast(self, *, call: Callable[[Any], T]) -> list[T]:
        return [call(self._runner)]

    def submit(self, *, step: Step) -> None:
        self._runner.launch(step=step)

    def collect(self) -> StepResult:
        return self._runner.finish()

    def close(self) -> None:
        self._cleanup.close()
