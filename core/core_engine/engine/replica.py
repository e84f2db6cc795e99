"""One copy of the model and the thread that steps it. Other threads reach it only through its inbox."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from queue import Empty, SimpleQueue
from typing import Any

from core_engine.contracts.errors import EngineError
from core_engine.contracts.executor import Executor
from core_engine.engine.outputs import EngineStats
from core_engine.engine.request import Request
from core_engine.engine.scheduling.batcher import Batcher, Delivery, grammar_error
from core_engine.engine.scheduling.job import Plan
from core_engine.engine.structured.grammar import GrammarCompiler
from core_engine.engine.structured.masks import MaskStream, MaskWorkers

logger = logging.getLogger(__name__)

_HEALTH_CHECK_SECONDS = 1.0
_LAST_STEP_SECONDS = 2.0


class Replica:
    def __init__(
        self,
        executor: Executor,
        batcher: Batcher,
        grammars: GrammarCompiler,
        *,
        run_ahead: bool,
        deliver: Callable[[list[Delivery]], None],
        on_failure: Callable[["Replica", EngineError], None],
    ) -> None:
        self._batcher = batcher
        self._executor = executor
        self._run_ahead = run_ahead
        self._deliver = deliver
        self._on_failure = on_failure
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._masks = MaskWorkers(grammars, batcher.scheduler.max_sequences, self._wake)
        self._compiling: dict[Request, MaskStream] = {}
        self._in_flight: deque[Plan] = deque()
        self._stopping = False
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="core-engine-steps", daemon=True)
        self._thread.start()

    def stats(self) -> EngineStats:
        stats = self._batcher.stats()
        return replace(stats, running=0, blocks_used=0, blocks_total=0) if self._stopping else stats

    def add(self, requests: Sequence[Request]) -> None:
        self._inbox.put(partial(self._add, requests))

    def abort(self, request: Request) -> None:
        self._inbox.put(partial(self._abort, request))

    def reset_prefix_cache(self) -> None:
        self._inbox.put(self._batcher.reset_prefix_cache)

    def on_workers(self, call: Callable[[Any], object]) -> Callable[[], None]:
        """Queue the call, while there is no request, and return what waits for it or for the replica's end."""
        done: Future[None] = Future()
        self._inbox.put(partial(self._on_workers, call, done))

        def wait_for_it() -> None:
            while not self._stopped.is_set():
                with suppress(TimeoutError):
                    return done.result(_HEALTH_CHECK_SECONDS)

        return wait_for_it

    def close(self) -> None:
        self._stopping = True
        self._wake()
        if threading.current_thread() is self._thread:
            return
        # Python aborts if it exits under a native call, so not even a second Ctrl-C ends this wait.
        while not self._stopped.is_set():
            with suppress(KeyboardInterrupt):
                if not self._stopped.wait(_LAST_STEP_SECONDS):
                    logger.info("waiting for the running step to end")
                    self._executor.interrupt()
                    self._stopped.wait()
        self._thread.join()

    def _wake(self) -> None:
        self._inbox.put(lambda: None)

    def _run(self) -> None:
        try:
            while not self._stopping:
                self._read_inbox(wait=not self._step())
        except EngineError as error:
            if not self._stopping:
                self._on_failure(self, error)
        except BaseException as error:
            logger.exception("a step failed")
            self._on_failure(self, EngineError(f"a step failed with {type(error).__name__}: {error}"))
        finally:
            self._stopping = True
            with ExitStack() as cleanup:
                cleanup.callback(self._stopped.set)
                cleanup.callback(self._executor.close)
                self._masks.close()

    def _step(self) -> bool:
        """Finish one step, if there is anything to run."""
        scheduler = self._batcher.scheduler
        if not self._in_flight:
            self._masks.settle()
            self._deliver(self._batcher.drop_failed_grammars())
            if not self._submit(scheduler.schedule()):
                return False
        if self._run_ahead:
            self._submit(scheduler.schedule_ahead(self._in_flight[0]))
        self._deliver(self._batcher.apply(self._in_flight.popleft(), self._executor.collect()))
        return True

    def _submit(self, plan: Plan | None) -> bool:
        if plan is None or not plan.chunks:
            return False
        self._executor.submit(step=self._batcher.build_step(plan))
        self._in_flight.append(plan)
        return True

    def _read_inbox(self, *, wait: bool) -> None:
        if wait:
            try:
                self._inbox.get(timeout=_HEALTH_CHECK_SECONDS)()
            except Empty:
                self._executor.check_health()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _on_workers(self, call: Callable[[Any], object], done: Future[None]) -> None:
        while self._in_flight:  # one that ran ahead of its requests' end
            self._deliver(self._batcher.apply(self._in_flight.popleft(), self._executor.collect()))
        self._batcher.forget_what_workers_hold()
        try:
            self._executor.broadcast(call=call)
        except EngineError as error:
            done.set_exception(error)
        else:
            done.set_result(None)

    def _add(self, requests: Sequence[Request]) -> None:
        # A batch compiles its grammar once, instead of taking every compiling thread. Key order counts in a schema.
        for _, alike in groupby(requests, key=lambda request: (request.cache_salt, repr(request.grammar))):
            first = None
            for request in alike:
                if any(request.grammar):
                    first = first or self._masks.start(*request.grammar, request.cache_salt)
                    self._compiling[request] = first.fork()
                    first.state.add_done_callback(partial(self._on_compiled, request))
                else:
                    self._batcher.add(request)

    def _on_compiled(self, request: Request, _: object) -> None:
        self._inbox.put(partial(self._compiled, request))

    def _compiled(self, request: Request) -> None:
        if (masks := self._compiling.pop(request, None)) is None:
            return
        if error := masks.error():
            self._deliver([(request, grammar_error(error))])
        else:
            self._batcher.add(request, masks)

    def _abort(self, request: Request) -> None:
        if self._compiling.pop(request, None):
            self._batcher.add(request)  # for its last output
        self._deliver(self._batcher.abort(request))
