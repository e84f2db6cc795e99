"""A worker that lives in the caller's process."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, TypeVar

from core_engine.contracts.errors import EngineError
from core_engine.contracts.executor import Executor, ExecutorSpec, Runner, WorkerSpec
from core_engine.contracts.step import Step, StepResult

T = TypeVar("T")


class LocalExecutor(Executor):
    """One rank, run on the calling thread. It cannot outlast a crash or notice a hang."""

    def __init__(self, *, spec: ExecutorSpec) -> None:
        super().__init__(spec=spec)
        self._cleanup = ExitStack()

    def start(self, *, worker: WorkerSpec, build: Callable[[WorkerSpec], Runner]) -> None:
        with _as_engine_error():
            self._runner = self._cleanup.enter_context(closing(build(worker)))

    def broadcast(self, *, call: Callable[[Any], T]) -> list[T]:
        with _as_engine_error():
            return [call(self._runner)]

    def submit(self, *, step: Step) -> None:
        with _as_engine_error():
            self._runner.launch(step=step)

    def collect(self) -> StepResult:
        with _as_engine_error():
            return self._runner.finish()

    def close(self) -> None:
        self._cleanup.close()


@contextmanager
def _as_engine_error() -> Iterator[None]:
    try:
        yield
    except EngineError:
        raise
    except Exception as error:
        raise EngineError(f"the worker failed\n{traceback.format_exc().rstrip()}") from error
