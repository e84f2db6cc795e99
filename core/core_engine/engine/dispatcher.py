"""Keeps a ticket for every accepted request: sends it to a replica, moves it if that dies, and ends it exactly once."""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter

from core_engine.contracts.errors import EngineError, RequestError
from core_engine.engine.outputs import is_last
from core_engine.engine.replica import Arrivals, Replica
from core_engine.engine.request import Request
from core_engine.engine.router import Router
from core_engine.engine.scheduling.batcher import Delivery

Sink = Callable[[list[Delivery]], None]
"""Called on an engine thread with one step's outputs. It must not block or raise."""


@dataclass
class _Ticket:
    sink: Sink
    is_aborted: bool = False
    was_in_crash: bool = False


class Dispatcher:
    def __init__(self, replicas: int) -> None:
        self.replicas: list[Replica] = []
        self.failure: EngineError | None = None
        self.is_asleep = False
        self.aborted_after_crash = 0
        """How many requests of steps that crashed have been aborted."""
        # Reentrant, because the garbage collector may close an engine on a thread that holds it.
        self.lock = threading.Condition(threading.RLock())
        self._is_paused = False
        self._tickets: dict[Request, _Ticket] = {}
        self._by_id: dict[str, Request] = {}
        self._router = Router(replicas)

    @property
    def unfinished(self) -> int:
        return len(self._tickets)

    def check_running(self) -> None:
        if self.failure:
            raise EngineError(f"the engine has stopped: {self.failure}")

    def submit(self, requests: Sequence[Request], sink: Sink) -> None:
        with self.lock:
            self.lock.wait_for(lambda: not self._is_paused)
            self.check_running()
            if self.is_asleep:
                raise RequestError("the engine is asleep; call wake_up() first")
            for request in requests:
                if request.id in self._by_id:
                    raise RequestError(f"request id {request.id!r} is in use; give each request its own")
            for request in requests:
                self._tickets[request], self._by_id[request.id] = _Ticket(sink), request
            self._route(dict.fromkeys(sorted(requests, key=attrgetter("priority"))))

    def abort(self, request_id: str) -> None:
        """Its last output follows, with the finish reason "abort". An id that is not running is ignored."""
        with self.lock:
            if request := self._by_id.pop(request_id, None):
                self._tickets[request].is_aborted = True
                self.replicas[self._router.replica_of(request)].abort(request)

    def cancel(self, request: Request) -> None:
        """Abort this very request, and not a later one that has taken its id."""
        with self.lock:
            if self._by_id.get(request.id) is request:
                self.abort(request.id)

    def deliver(self, deliveries: list[Delivery]) -> None:
        if not deliveries:
            return
        by_sink = defaultdict(list)
        with self.lock:
            for request, outcome in deliveries:
                if (ticket := self._tickets.get(request)) is None:
                    continue
                by_sink[ticket.sink].append((request, outcome))
                if is_last(outcome):
                    del self._tickets[request]
                    self.aborted_after_crash += ticket.was_in_crash and ticket.is_aborted
                    self._router.finished(request)
                    if self._by_id.get(request.id) is request:
                        del self._by_id[request.id]
            if self._is_paused:
                self.lock.notify_all()
        for sink, share in by_sink.items():
            sink(share)

    def note_crash(self, requests: Iterable[Request]) -> None:
        with self.lock:
            for request in filter(self._tickets.__contains__, requests):
                self._tickets[request].was_in_crash = True

    def route_among(self, replicas: Collection[int]) -> None:
        with self.lock:
            self._router.choose_among(replicas)

    def move(self, stranded: Arrivals) -> None:
        """Takes what a replica without workers gives up."""
        with self.lock:
            stranded = {request: progress for request, progress in stranded.items() if request in self._tickets}
            for request in stranded:
                self._router.finished(request)
            self._route(stranded)
            for request in stranded:
                if self._tickets[request].is_aborted:  # word of it may have reached the old replica too late
                    self.replicas[self._router.replica_of(request)].abort(request)

    def refuse_more(self, failure: EngineError) -> None:
        with self.lock:
            self.failure = self.failure or failure

    def end_all(self, error: EngineError) -> None:
        """Once no replica delivers any more."""
        with self.lock:
            requests = list(self._tickets)
        self.deliver([(request, error) for request in requests])

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Waits for the requests that it has, and makes new ones wait."""
        with self.lock:
            self.lock.wait_for(lambda: not self._is_paused)
            self._is_paused = True
        try:
            with self.lock:
                self.lock.wait_for(lambda: not self._tickets)
            yield
        finally:
            with self.lock:
                self._is_paused = False
                self.lock.notify_all()

    def _route(self, arrivals: Arrivals) -> None:
        by_replica: dict[int, Arrivals] = defaultdict(dict)
        for request, progress in arrivals.items():
            by_replica[self._router.assign(request)][request] = progress
        for replica, share in by_replica.items():
            self.replicas[replica].add(share)
