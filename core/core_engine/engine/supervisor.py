"""Gives a replica new workers when its own have died, with back-off, and gives up on one that keeps dying."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from core_engine.contracts.errors import EngineError
from core_engine.contracts.executor import Executor
from core_engine.engine.dispatcher import Dispatcher
from core_engine.engine.outputs import ReplicaState, ReplicaStats
from core_engine.engine.replica import Death, Replica

logger = logging.getLogger(__name__)

STEADY_SECONDS = 30.0
"""A replica that has lived so long, or has finished a request, starts counting its deaths anew."""
LONGEST_BACK_OFF_SECONDS = 30.0


class Launcher(Protocol):
    def spawn(self, replica: int) -> Executor: ...

    def restore(self, executor: Executor) -> None:
        """Bring its workers to where the first ones were when the engine had started."""


@dataclass
class _Watch:
    since: float
    state: ReplicaState = "ready"
    restarts: int = 0
    deaths: int = 0
    failed_starts: int = 0
    finished_before: int = 0
    starting: Executor | None = None
    why_failed: str = ""


class Supervisor:
    def __init__(self, dispatcher: Dispatcher, launcher: Launcher, *, replicas: int, max_restarts: int) -> None:
        self._why_no_restart: str | None = None
        self._dispatcher, self._launcher, self._max_restarts = dispatcher, launcher, max_restarts
        self._lock, self._replicas = dispatcher.lock, dispatcher.replicas
        self._watches = [_Watch(self._now()) for _ in range(replicas)]
        self._closing = threading.Event()
        self._threads: list[threading.Thread] = []

    def stats(self) -> tuple[ReplicaStats, ...]:
        return tuple(ReplicaStats(watch.state, watch.restarts) for watch in self._watches)

    @property
    def is_ready(self) -> bool:
        return bool(self._in_state("ready"))

    @contextmanager
    def changing_weights(self, why_no_restart_after: Callable[[], str | None]) -> Iterator[None]:
        """Waits for restarts, and allows none meanwhile, since new workers would miss part of the change."""
        with self._lock:
            self._lock.wait_for(lambda: self._closing.is_set() or not self._in_state("restarting"))
            self._why_no_restart = "its weights were being changed"
        try:
            yield
        finally:
            self._why_no_restart = why_no_restart_after()

    def on_death(self, replica: Replica, death: Death) -> None:
        index = self._replicas.index(replica)
        watch = self._watches[index]
        with self._lock:
            if replica.finished > watch.finished_before or self._now() - watch.since >= STEADY_SECONDS:
                watch.deaths = 0
            if death.has_culprit or not death.has_suspect:  # a suspect's crashes count as one, when it is blamed
                watch.deaths += 1
            # A client must not be able to make it give up. But if nothing has ever worked, no request is to blame.
            if death.has_culprit and any(one.finished for one in self._replicas):
                for one in self._watches:
                    one.deaths = 0
            delay = self._decide(index, death.error)
            self._later(0, partial(self._bury, index, death.executor, delay))
        self._report(index, "has died", death.error, delay)

    def close(self) -> None:
        with self._lock:
            self._closing.set()
            self._lock.notify_all()
            for watch in self._watches:
                if watch.starting:
                    watch.starting.interrupt()
        for replica in self._replicas:
            replica.close()
        # Python aborts if it exits under a native call, so not even a second Ctrl-C ends this wait.
        while others := [one for one in self._threads if one.is_alive() and one is not threading.current_thread()]:
            with suppress(KeyboardInterrupt):
                others[0].join()

    def _decide(self, index: int, error: EngineError) -> float | None:
        """The seconds until the next attempt, or None for never."""
        watch = self._watches[index]
        failures, reason = max(1, watch.deaths + watch.failed_starts), self._why_no_restart
        if not reason and failures > self._max_restarts:
            reason = f"max_restarts is {self._max_restarts}, and it has failed that often and once more"
        self._set_state(index, "failed" if reason else "restarting")
        if not reason:
            return 0.0 if failures == 1 else min(LONGEST_BACK_OFF_SECONDS, 2.0 ** min(failures - 2, 16))
        watch.why_failed = f"the replica is not restarted, as {reason}"
        if len(self._in_state("failed")) == len(self._watches):
            self._dispatcher.refuse_more(type(error)(f"{error}\n{watch.why_failed}"))
        return None

    def _report(self, index: int, event: str, error: EngineError, delay: float | None) -> None:
        if self._closing.is_set():
            return
        if delay is None and self._dispatcher.failure:
            self._dispatcher.end_all(self._dispatcher.failure)
        outlook = self._watches[index].why_failed if delay is None else f"it is restarted in {delay:g} s"
        logger.error("replica %d %s; %s: %s", index, event, outlook, error)

    def _set_state(self, index: int, state: ReplicaState) -> None:
        """While none is ready, requests wait at those that are restarting."""
        self._watches[index].state = state
        if open_ones := self._in_state("ready") or self._in_state("restarting"):
            self._dispatcher.route_among(open_ones)
            for number, replica in enumerate(self._replicas):
                if number not in open_ones:
                    replica.hand_over(self._dispatcher.move)
        self._lock.notify_all()

    def _in_state(self, state: ReplicaState) -> list[int]:
        return [index for index, watch in enumerate(self._watches) if watch.state == state]

    def _bury(self, index: int, executor: Executor | None, delay: float | None) -> None:
        """The old workers go first, since the new ones need their memory."""
        try:
            if executor:
                executor.close()
        except Exception:
            logger.exception("the workers of replica %d could not be closed", index)
        if delay is not None:
            self._later(delay, partial(self._restart, index))

    def _restart(self, index: int) -> None:
        watch, executor = self._watches[index], None
        if self._closing.is_set():
            return
        try:
            executor = self._launcher.spawn(index)
            with self._lock:
                watch.starting = executor
            if not self._closing.is_set():
                self._launcher.restore(executor)
        except BaseException as cause:
            error = EngineError(str(cause) if isinstance(cause, EngineError) else f"{type(cause).__name__}: {cause}")
            with self._lock:
                watch.starting, watch.failed_starts = None, watch.failed_starts + 1
                delay = self._decide(index, error)
                self._later(0, partial(self._bury, index, executor, delay))
            self._report(index, "could not start", error, delay)
        else:
            self._revive(index, executor)

    def _revive(self, index: int, executor: Executor) -> None:
        watch, replica = self._watches[index], self._replicas[index]
        with self._lock:
            watch.starting = None
            if self._closing.is_set():
                self._later(0, partial(self._bury, index, executor, None))
                return
            watch.restarts, watch.failed_starts = watch.restarts + 1, 0
            watch.since, watch.finished_before = self._now(), replica.finished
            replica.revive(executor)
            self._set_state(index, "ready")
        logger.warning("replica %d is back", index)

    def _now(self) -> float:
        return time.monotonic()

    def _later(self, seconds: float, call: Callable[[], None]) -> None:
        def run() -> None:
            self._closing.wait(seconds)
            call()

        with self._lock:
            thread = threading.Thread(target=run, name="core-engine-supervisor", daemon=True)
            thread.start()
            self._threads = [*(one for one in self._threads if one.is_alive()), thread]
