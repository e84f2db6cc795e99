"""One copy of the model and the thread that steps it. Other threads reach it only through its inbox.

It outlives its workers: without any, it keeps its requests until it is given new ones or is told to hand them over.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any

from core_engine.contracts.errors import EngineError, RequestError
from core_engine.contracts.executor import Executor
from core_engine.contracts.step import Step, StepResult
from core_engine.engine.output.generation import Generation
from core_engine.engine.outputs import EngineStats
from core_engine.engine.request import Request
from core_engine.engine.scheduling.batcher import Batcher, Delivery, grammar_error
from core_engine.engine.scheduling.job import Plan
from core_engine.engine.structured.grammar import GrammarCompiler
from core_engine.engine.structured.masks import MaskStream, MaskWorkers

logger = logging.getLogger(__name__)

_HEALTH_CHECK_SECONDS = 1.0
_LAST_STEP_SECONDS = 2.0
MESSAGES_PER_STEP = 256
CRASHES_TO_BLAME = 2
"""Alone. One proves little: the system, or whoever killed a worker, may well kill the next."""

Arrivals = dict[Request, Generation | None]
"""Requests, each with how far it has come on another replica."""


@dataclass(frozen=True)
class Death:
    error: EngineError
    executor: Executor
    """Still to be closed."""
    requests: set[Request]
    """Those of the steps that were running."""
    has_suspect: bool
    """A request ran alone."""
    has_culprit: bool
    """That request has been failed."""


class Replica:
    def __init__(
        self,
        executor: Executor,
        batcher: Batcher,
        grammars: GrammarCompiler,
        *,
        run_ahead: bool,
        deliver: Callable[[list[Delivery]], None],
        on_death: Callable[["Replica", Death], None],
    ) -> None:
        self._batcher = batcher
        self._executor: Executor | None = executor
        self._own_executor: Executor | None = executor
        """The one to close: the same, or one that is still in the inbox."""
        self._run_ahead = run_ahead
        self._deliver = deliver
        self._on_death = on_death
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._masks = MaskWorkers(grammars, batcher.scheduler.max_sequences, self._wake)
        if images := batcher.scheduler.images:
            images.inputs.wake = self._wake
        self._arrived: Arrivals = {}
        """Not in the batcher yet: they wait for their turn, their grammar or workers."""
        self._in_flight: deque[Plan] = deque()
        self._spoiled: set[Request] = set()
        self._stopping = False
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="core-engine-steps", daemon=True)

    def start(self) -> None:
        self._thread.start()

    @property
    def finished(self) -> int:
        return self._batcher.finished

    def stats(self) -> EngineStats:
        stats, is_down = self._batcher.stats(), self._stopping or self._executor is None
        return replace(stats, running=0, blocks_used=0, blocks_total=0) if is_down else stats

    def add(self, arrivals: Arrivals) -> None:
        self._inbox.put(partial(self._add, arrivals))

    def abort(self, request: Request) -> None:
        self._inbox.put(partial(self._abort, request))

    def reset_prefix_cache(self) -> None:
        self._inbox.put(self._batcher.reset_prefix_cache)

    def forget_what_workers_hold(self) -> None:
        self._inbox.put(self._batcher.forget_what_workers_hold)

    def hand_over(self, take: Callable[[Arrivals], None]) -> None:
        self._inbox.put(partial(self._hand_over, take))

    def revive(self, executor: Executor) -> None:
        self._own_executor = executor
        self._inbox.put(partial(self._revive, executor))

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
                    if executor := self._executor:
                        executor.interrupt()
                    self._stopped.wait()
        self._thread.join()

    def turn(self, idle_seconds: float) -> None:
        """One step and then the inbox, for which it waits if there was nothing to run."""
        try:
            has_stepped = self._executor is not None and self._step(self._executor)
            self._read_inbox(None if has_stepped else idle_seconds)
        except EngineError as error:
            self._die(type(error)(str(error)))  # its traceback would keep a worker's tensors alive
        except BaseException as error:
            # Its text may quote one request, and others get this error.
            self._die(EngineError(f"a step failed with {type(error).__name__}; the engine's log has the details"))
            logger.exception("a step failed")

    def _run(self) -> None:
        with ExitStack() as cleanup:
            cleanup.callback(self._stopped.set)
            cleanup.callback(self._close_workers)
            cleanup.callback(self._masks.close)
            while not self._stopping:
                self.turn(_HEALTH_CHECK_SECONDS)

    def _close_workers(self) -> None:
        if self._own_executor:
            self._own_executor.close()

    def _wake(self) -> None:
        self._inbox.put(lambda: None)

    def _step(self, executor: Executor) -> bool:
        """Finish one step, if there is anything to run."""
        scheduler = self._batcher.scheduler
        if not self._in_flight:
            self._masks.settle()
            self._deliver(self._batcher.drop_failed())
            if not self._submit(executor, scheduler.schedule()):
                return False
        if self._run_ahead and not self._batcher.speculator.would_guess(self._in_flight[0]):
            self._submit(executor, scheduler.schedule_ahead(self._in_flight[0]))
        self._collect(executor)
        return True

    def _submit(self, executor: Executor, plan: Plan | None) -> bool:
        if plan is None or not plan.chunks:
            return False
        if plan.is_trial:  # or an earlier death would be blamed on it
            executor.check_health()
        self._in_flight.append(plan)
        self._batcher.speculator.add_guesses(plan, partial(_run_step, executor))
        executor.submit(step=self._batcher.build_step(plan))
        return True

    def _collect(self, executor: Executor) -> None:
        result, plan = executor.collect(), self._in_flight.popleft()
        with self._changing(chunk.job.request for chunk in plan.chunks):
            self._deliver(self._batcher.apply(plan, result))

    @contextmanager
    def _changing(self, requests: Iterable[Request]) -> Iterator[None]:
        """A fault in here leaves them half changed, so they cannot go on elsewhere."""
        try:
            yield
        except BaseException:
            self._spoiled.update(requests)
            raise

    def _die(self, error: EngineError) -> None:
        if self._stopping:
            return
        plans, self._in_flight = self._in_flight, deque()
        errors, self._spoiled = dict.fromkeys(self._spoiled, error), set()
        generations = self._batcher.evacuate(plans)
        suspect = generations.get(plans[0].chunks[0].job.request) if plans and plans[0].is_trial else None
        if suspect:
            suspect.crashes_alone += 1
        culprit = suspect.request if suspect and suspect.crashes_alone >= CRASHES_TO_BLAME else None
        if culprit:
            errors[culprit] = _blamed(error)
        self._arrived = {one: so_far for one, so_far in (generations | self._arrived).items() if one not in errors}
        self._deliver(list(errors.items()))
        if executor := self._executor:
            self._executor = self._own_executor = None
            running = {chunk.job.request for plan in plans for chunk in plan.chunks}
            self._on_death(self, Death(error, executor, running, has_suspect=bool(suspect), has_culprit=bool(culprit)))

    def _hand_over(self, take: Callable[[Arrivals], None]) -> None:
        if self._executor is None:
            stranded, self._arrived = self._arrived, {}
            take(stranded)

    def _revive(self, executor: Executor) -> None:
        self._executor = executor
        self._take_in(iter(list(self._arrived)), {})

    def _read_inbox(self, seconds: float | None) -> None:
        if seconds is not None:
            try:
                message = self._inbox.get(timeout=seconds)
            except Empty:
                if self._executor:
                    self._executor.check_health()
            else:
                message()
        for _ in range(min(self._inbox.qsize(), MESSAGES_PER_STEP)):
            self._inbox.get()()

    def _on_workers(self, call: Callable[[Any], object], done: Future[None]) -> None:
        try:
            if executor := self._executor:
                while self._in_flight:  # one that ran ahead of its requests' end
                    self._collect(executor)
                try:
                    executor.broadcast(call=call)
                except EngineError as error:
                    done.set_exception(error)
        except BaseException as error:
            done.set_exception(error)
            raise
        if not done.done():
            done.set_result(None)

    def _add(self, arrivals: Arrivals) -> None:
        self._arrived |= arrivals
        self._take_in(iter(list(arrivals)), {})

    def _take_in(self, requests: Iterator[Request], grammars: dict[tuple[str, bytes], MaskStream]) -> None:
        """As many as a step can run. The rest go to the back of the inbox, so that a large call holds up nobody."""
        if self._executor is None or not (share := list(islice(requests, self._batcher.scheduler.max_sequences))):
            return
        self._inbox.put(partial(self._take_in, requests, grammars))
        for request in filter(self._arrived.__contains__, share):
            if self._arrived[request] or not request.grammar_key:
                self._begin(request)
                continue
            # A call compiles its grammar once, instead of taking every compiling thread.
            if (key := (request.cache_salt, request.grammar_key)) not in grammars:
                grammars[key] = self._masks.start(*request.grammar, request.cache_salt)
            grammars[key].state.add_done_callback(partial(self._on_compiled, request, grammars[key].fork()))

    def _on_compiled(self, request: Request, masks: MaskStream, _: object) -> None:
        self._inbox.put(partial(self._compiled, request, masks))

    def _compiled(self, request: Request, masks: MaskStream) -> None:
        if self._executor is None or request not in self._arrived or self._arrived[request]:
            return
        if error := masks.error():
            del self._arrived[request]
            self._deliver([(request, grammar_error(error))])
        else:
            self._begin(request, masks)

    def _begin(self, request: Request, masks: MaskStream | None = None) -> None:
        with self._changing([request]):
            if generation := self._arrived.pop(request):
                for stream in generation.mask_streams():
                    self._masks.adopt(stream)
                self._batcher.resume(generation)
            else:
                self._batcher.add(request, masks)

    def _abort(self, request: Request) -> None:
        if request in self._arrived:
            self._begin(request)  # for its last output
        with self._changing([request]):
            self._deliver(self._batcher.abort(request))


def _run_step(executor: Executor, step: Step) -> StepResult:
    executor.submit(step=step)
    return executor.collect()


def _blamed(error: EngineError) -> RequestError:
    """Without the stack, as a client may read it."""
    lines = str(error).splitlines() or [""]
    cause = lines[-1] if "Traceback (most recent call last):" in lines else lines[0]
    return RequestError(
        f"this request was running when a worker failed, and {CRASHES_TO_BLAME} more failed when it ran alone "
        f"({cause:.300}); do not send it again. The engine's log has the details"
    )
