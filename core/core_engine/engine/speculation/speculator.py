"""Adds to a planned step the guesses that promise the most tokens for their time, or none."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate
from operator import itemgetter, mul
from time import perf_counter
from typing import NamedTuple

from core_engine.engine.scheduling.job import Chunk, Job, Plan
from core_engine.engine.scheduling.scheduler import Scheduler
from core_engine.engine.speculation.costs import Costs
from core_engine.engine.speculation.source import RunStep, Source

_LEAST_GAIN = 1.05
"""Below it, a gain may be an error of measurement, or less than that of running ahead."""


class _Offer(NamedTuple):
    gain: float
    """Tokens in a given time, as a multiple of those of plain steps."""
    source: Source
    counts: dict[Job, int]


class Speculator:
    def __init__(self, scheduler: Scheduler, sources: Sequence[Source] = (), *, adaptive: bool = True) -> None:
        """Unless it is `adaptive`, it takes every guess that it can get."""
        self._scheduler, self._sources = scheduler, sources
        self._costs = Costs() if adaptive and sources else None
        self._source: Source | None = None
        """Of the guesses in flight."""
        self._missed: dict[Source, float] = defaultdict(float)
        """The plain steps that each would have saved the running jobs, had it had no backlog."""
        self._last_end = 0.0

    def would_guess(self, plan: Plan) -> bool:
        """Then the step after this one should wait for its tokens, and not run ahead."""
        return (self._best_offer(plan) if plan.is_ahead else self._source) is not None  # each step is weighed once

    def add_guesses(self, plan: Plan, run: RunStep) -> None:
        """Just before the step is submitted. `run` takes a draft's steps to the workers."""
        self._source, plan.started = None, perf_counter()
        if plan.is_ahead or (offer := self._best_offer(plan)) is None:
            return
        reads_backlog = any(map(offer.source.backlog, offer.counts))  # that time says nothing about later guesses
        self._source, began = offer.source, perf_counter()
        guesses = offer.source.guess(offer.counts, plan, run)
        plan.started = perf_counter()
        if self._costs and not reads_backlog and (depth := max(map(len, guesses.values()), default=0)):
            self._costs.note_guessing(len(plan.chunks), offer.source, depth, plan.started - began)
        for chunk in plan.chunks:
            if chunk.job in guesses and (tokens := chunk.job.verifiable(guesses[chunk.job])):
                self._scheduler.add_guesses(plan, chunk, tokens)

    def note_end(self, plan: Plan) -> None:
        """The step's result has just come."""
        start, self._last_end = max(plan.started, self._last_end), perf_counter()
        if self._costs and _only_decodes(plan):
            self._costs.note_step(plan, self._last_end - start)
        elif self._costs:
            self._costs.note_prompt(plan, self._last_end - start)

    def learn(self, chunk: Chunk, accepted: int) -> None:
        if self._source:
            self._source.learn(chunk.job, chunk.guesses, accepted)

    def forget(self, *, everything: bool = False) -> None:
        """As `Source.forget`."""
        for source in self._sources:
            source.forget(everything=everything)
        if self._costs:
            self._costs.forget_jobs()

    def _best_offer(self, plan: Plan) -> _Offer | None:
        if not self._sources or not _only_decodes(plan) or (self._costs and not self._costs.can_compare(plan)):
            self._missed.clear()
            return None
        room = self._scheduler.room_for_guesses(plan)
        limits = {chunk.job: limit for chunk in plan.chunks if (limit := min(room, chunk.job.guess_limit())) > 0}
        offers = (self._offer(source, plan, limits) for source in self._sources)
        return max(
            (offer for offer in offers if offer and self._has_earned(offer, plan)), key=itemgetter(0), default=None
        )

    def _has_earned(self, offer: _Offer, plan: Plan) -> bool:
        """A reply may end at any token, so a source reads its backlog only once that would have paid already."""
        source = offer.source
        if not self._costs or not (backlog := sum(map(source.backlog, offer.counts))):
            self._missed[source] = 0.0
            return True
        self._missed[source] += 1 - 1 / offer.gain
        return self._missed[source] >= self._costs.of_reading(len(plan.chunks), source, backlog)

    def _offer(self, source: Source, plan: Plan, limits: dict[Job, int]) -> _Offer | None:
        """The likeliest of the source's guesses, as many as bring the highest gain."""
        chances = source.chances({job: min(limit, source.most) for job, limit in limits.items()})
        guesses = [
            (chance, depth, job)
            for job, each in chances.items()
            for depth, chance in enumerate(accumulate(each, mul), 1)
        ]
        guesses.sort(key=itemgetter(0), reverse=True)
        del guesses[self._scheduler.room_for_guesses(plan) :]
        gain, count = _LEAST_GAIN, len(guesses)
        if costs := self._costs:
            jobs, count, tokens, deepest = len(plan.chunks), 0, float(len(plan.chunks)), 0
            guessing = costs.of_guessing(jobs, source)
            for rows, (chance, depth, _) in enumerate(guesses, 1):
                tokens, deepest = tokens + chance, max(deepest, depth)
                if (rate := tokens / jobs / (1 + costs.of_rows(jobs, rows) + deepest * guessing)) > gain:
                    gain, count = rate, rows
        return _Offer(gain, source, Counter(job for _, _, job in guesses[:count])) if count else None


def _only_decodes(plan: Plan) -> bool:
    """Beside a prompt a step has no time to spare, and its length says nothing about guesses."""
    return plan.tokens == sum(1 + chunk.guesses for chunk in plan.chunks)
