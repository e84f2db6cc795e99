"""The driver's side: it sends requests to every rank and turns deaths and hangs into errors."""

import math
import select
import socket
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from core_engine.contracts.errors import EngineError
from core_engine.contracts.executor import Executor, ExecutorSpec, Runner, WorkerSpec
from core_engine.contracts.step import Step, StepResult
from core_engine.contracts.worker import Placement
from core_engine.executors.channel import NO_REPLY, Channel, Failure, Verb, frame

T = TypeVar("T")

SETTLE_SECONDS = 0.25
"""One rank's fault brings down its peers, and their errors may arrive before the cause does."""
EXIT_SECONDS = 5.0


@dataclass(frozen=True, kw_only=True)
class RemoteWorker:
    connection: socket.socket
    """Its other end belongs to a `WorkerProcess`. Pickles cross it, so nobody else may ever have reached it."""
    placement: Placement
    location: str
    """For messages: "pid 4242 on node-1"."""
    report: Callable[[], str]
    """That process's `report`."""


class RemoteExecutor(Executor):
    """An executor whose ranks are `WorkerProcess`es, here or on other hosts. A subclass implements `launch`."""

    def __init__(self, *, spec: ExecutorSpec) -> None:
        super().__init__(spec=spec)
        self._cleanup = ExitStack()
        self._workers: Sequence[RemoteWorker] = ()
        self._channels: list[Channel] = []
        self._last_ticket = NO_REPLY
        self._steps: deque[int] = deque()
        # A CPU has run a step by the time it is launched; any other device wants the next one before it is waited for.
        self._finish_at_once = spec.device_type == "cpu"

    @abstractmethod
    def launch(self, *, cleanup: ExitStack) -> Sequence[RemoteWorker]:
        """Start a process for each rank, in rank order. `cleanup` is unwound by `close`, and must kill them."""

    def start(self, *, worker: WorkerSpec, build: Callable[[WorkerSpec], Runner]) -> None:
        """Returns while the workers are still importing. If `build` fails, the next call raises its error."""
        self._workers = self.launch(cleanup=self._cleanup)
        self._channels = [Channel(self._cleanup.enter_context(remote.connection)) for remote in self._workers]
        for remote, channel in zip(self._workers, self._channels, strict=True):
            channel.send(frame(NO_REPLY, ("build", (build, worker.at(remote.placement)))))

    def broadcast(self, *, call: Callable[[Any], T]) -> list[T]:
        return self._replies(self._ask("call", call), math.inf)

    def submit(self, *, step: Step) -> None:
        if self._finish_at_once:
            self._steps.append(self._ask("step", step))
        else:
            self._send(frame(NO_REPLY, ("launch", step)))

    def collect(self) -> StepResult:
        ticket = self._steps.popleft() if self._finish_at_once else self._ask("finish", None)
        result: StepResult = self._replies(ticket, self.spec.timeout_seconds)[0]
        return result

    def asynchronous(self) -> bool:
        return True

    def check_health(self) -> None:
        self._exchange(lambda: not all(channel.open for channel in self._channels), 0)
        if deaths := self._deaths():
            raise EngineError("\n".join(deaths))

    def interrupt(self) -> None:
        for channel in self._channels:
            with suppress(OSError):
                channel.connection.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        with self._cleanup:
            idle = [channel for channel in self._channels if channel.last_answered == self._last_ticket]
            self._channels = idle
            for channel in idle:
                with suppress(OSError):
                    channel.connection.shutdown(socket.SHUT_WR)
            self._exchange(lambda: not any(channel.open for channel in idle), EXIT_SECONDS)
            self._channels = []

    def _ask(self, verb: Verb, argument: object) -> int:
        self._send(frame(self._last_ticket + 1, (verb, argument)))
        self._last_ticket += 1
        return self._last_ticket

    def _send(self, data: bytes) -> None:
        for channel in self._channels:
            channel.send(data)

    def _replies(self, ticket: int, seconds: float) -> list[Any]:
        def answered() -> bool:
            return all(ticket in channel.replies for channel in self._channels)

        def failed() -> bool:
            return any(isinstance(c.replies[ticket], Failure) if ticket in c.replies else not c.open for c in channels)

        channels, deadline = self._channels, time.monotonic() + seconds
        self._exchange(lambda: answered() or failed(), seconds)
        if failed():
            self._exchange(lambda: all(ticket in c.replies or not c.open for c in channels), SETTLE_SECONDS)
        elif answered():
            return [channel.replies.pop(ticket) for channel in channels]
        # Ranks give each other the same time, so one may have given up on a hung peer a moment before the driver.
        overdue = not answered() and time.monotonic() >= deadline
        self._raise_fault(ticket, [f"a step took longer than worker_timeout ({seconds:g} s)"] if overdue else [])

    def _exchange(self, done: Callable[[], bool], seconds: float) -> None:
        """Move bytes both ways until `done()`, for at most `seconds`."""
        deadline = time.monotonic() + seconds
        while not done():
            poll, by_descriptor = select.poll(), {c.connection.fileno(): c for c in self._channels if c.open}
            for descriptor, channel in by_descriptor.items():
                poll.register(descriptor, select.POLLIN | (select.POLLOUT if channel.unsent else 0))
            remaining = max(0.0, deadline - time.monotonic())
            ready = poll.poll(1000 * min(remaining, 3600))
            if not ready and not remaining:
                return
            for descriptor, events in ready:
                if events & select.POLLOUT:
                    by_descriptor[descriptor].send()
                if events & ~select.POLLOUT:
                    by_descriptor[descriptor].receive()

    def _raise_fault(self, ticket: int, lines: list[str]) -> NoReturn:
        """Causes come first: a death, then an exception, then the ranks that are still waiting."""
        replies = [channel.replies.get(ticket) for channel in self._channels]
        failures = {rank: reply for rank, reply in enumerate(replies) if isinstance(reply, Failure)}
        for failure in failures.values():
            if failure.deliberate is not None:
                raise failure.deliberate
        if deaths := self._deaths():
            raise EngineError("\n".join(deaths))
        lines += [f"{self._name(rank)} failed\n{failure.traceback.rstrip()}" for rank, failure in failures.items()]
        lines += [
            f"{self._name(rank)} has not answered, and {self._workers[rank].report()}"
            for rank, channel in enumerate(self._channels)
            if ticket not in channel.replies
        ]
        raise EngineError("\n".join(lines))

    def _deaths(self) -> list[str]:
        dead = [rank for rank, channel in enumerate(self._channels) if not channel.open]
        return [f"{self._name(rank)} {self._workers[rank].report()}" for rank in dead]

    def _name(self, rank: int) -> str:
        replica = f" of replica {self.spec.replica}" if self.spec.num_replicas > 1 else ""
        return f"the worker of rank {rank}{replica} ({self._workers[rank].location})"
