"""The requests that the server has in hand: their memory, their threads, and their end when it shuts down."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from core_engine.server.budget import Budget, Reservation
from core_engine.server.errors import ApiError, busy, shutting_down
from core_engine.server.settings import ServerSettings

T = TypeVar("T")

HEAVY_BODY_BYTES = 256 * 2**10
HEAVY_MEMORY_BYTES = 32 * 2**20
LIGHT_THREADS = 4


class Lanes(NamedTuple):
    """One key's threads. Its heavy requests take turns on one, since each busy thread slows the steps."""

    light: ThreadPoolExecutor
    heavy: ThreadPoolExecutor


@dataclass
class Exchange:
    """One request's lifetime. However it ends, `cleanup` runs and one line is logged."""

    arrival_time: float = field(default_factory=time.monotonic)
    cleanup: ExitStack = field(default_factory=ExitStack)
    key: int = 0
    memory: Reservation = field(default_factory=Reservation)
    lanes: Lanes | None = None
    body: bytearray = field(default_factory=bytearray)
    body_bytes: int = 0
    body_is_read: bool = False
    status: int | None = None
    answered: bool = False
    last_events: Callable[[ApiError], Iterator[bytes]] | None = None
    """How a stream that has begun reports a failure."""
    note: str = ""
    ending: str = ""
    """For the log, where the status does not tell how it ended."""

    def note_late_failure(self, error: ApiError) -> None:
        """Without the message, which may quote the request."""
        self.ending = f" (ended by the error {error.status}{f' {error.code}' if error.code else ''})"

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """Off the event loop."""
        assert self.lanes
        is_heavy = self.body_bytes > HEAVY_BODY_BYTES or self.memory.size > HEAVY_MEMORY_BYTES
        lane = self.lanes.heavy if is_heavy else self.lanes.light
        return await asyncio.get_running_loop().run_in_executor(lane, work, *arguments)


class Traffic:
    def __init__(self, settings: ServerSettings) -> None:
        self.has_several_keys = len(set(settings.api_keys)) > 1
        self.budget = Budget(settings.request_memory_bytes, by_key=self.has_several_keys)
        self.is_draining = False
        self.answers: set[asyncio.Future[None]] = set()
        # The other connections stay free for probes, and to tell new clients to come back.
        self._most_answers = settings.max_connections * 7 // 8
        self._answers_by: Counter[int] = Counter()
        self._lanes = [
            Lanes(ThreadPoolExecutor(LIGHT_THREADS, "core-engine-light"), ThreadPoolExecutor(1, "core-engine-heavy"))
            for _ in settings.api_keys or [None]
        ]

    def open(self, exchange: Exchange, key: int) -> None:
        exchange.key, exchange.lanes, exchange.memory = key, self._lanes[key], Reservation(self.budget, key)
        exchange.cleanup.callback(exchange.memory.close)

    @contextmanager
    def answering(self, key: int, start: Callable[[], asyncio.Future[None]]) -> Iterator[asyncio.Future[None]]:
        if self.is_draining:
            raise shutting_down()
        if len(self.answers) >= self._most_answers:
            message = f"the server is answering {self._most_answers} requests, which is its limit; try again shortly"
            raise busy(message)
        if self.has_several_keys and (held := self._answers_by[key]) >= self._most_answers - len(self.answers):
            message = f"this key has {held} requests in the server, and the other places are kept; try again shortly"
            raise busy(message)
        self.answers.add(answer := start())
        self._answers_by[key] += 1
        try:
            yield answer
        finally:
            answer.cancel()
            self.answers.remove(answer)
            self._answers_by[key] -= 1

    def cut_off(self) -> None:
        for answer in self.answers:
            answer.cancel()
