"""Guesses from a smaller model, or from the main one's layers for multi-token prediction.

Either has caches of its own on the same workers, and reads a sequence only when it is asked to guess for it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from operator import gt
from typing import cast

import numpy as np

from core_engine.contracts.step import Step
from core_engine.engine.cache.manager import CacheManager
from core_engine.engine.cache.sequence import Sequence
from core_engine.engine.scheduling.job import Chunk, Job, Plan
from core_engine.engine.scheduling.sampling import SampleJob
from core_engine.engine.scheduling.steps import step_of
from core_engine.engine.speculation.source import HitRate, RunStep, Source

_USUAL_CHANCE = 0.7


@dataclass(slots=True)
class _Copy:
    """A job's sequence as the draft has it."""

    sequence: Sequence
    rate: HitRate = field(default_factory=lambda: HitRate(_USUAL_CHANCE))
    is_sound: bool = True
    """False once the draft has come to numbers that are not finite."""


class DraftModel(Source):
    usual_cost = 0.2
    _skipped = 0
    """How many of a sequence's first tokens it does not take in."""

    def __init__(self, cache: CacheManager, *, most: int, max_tokens: int, max_length: int) -> None:
        self.cache, self.most = cache, most
        self._max_tokens, self._max_length = max_tokens, max_length
        self._copies: dict[Job, _Copy] = {}

    def chances(self, limits: Mapping[Job, int]) -> dict[Job, list[float]]:
        chances = {}
        for job, limit in limits.items():
            limit = min(limit, self._max_length - len(job.sequences[0].token_ids))
            if limit > 0 and (copy := self._up_to_date(job)):
                chances[job] = [copy.rate.chance] * limit
        return chances

    def backlog(self, job: Job) -> int:
        sequence = self._copies[job].sequence
        return max(0, len(sequence.token_ids) - sequence.computed - self.most - 1)

    def guess(self, counts: Mapping[Job, int], plan: Plan, run: RunStep) -> dict[Job, list[int]]:
        """A first step reads what the draft has not seen yet. Each further one reads the latest guess."""
        reading, limits = self._plan_reading(counts)
        guesses: dict[Job, list[int]] = {job: [] for job in limits}
        current, rows = reading, list[int]()
        while current.chunks:
            step = self._first_step(reading, plan) if current is reading else self._further_step(current, rows)
            drawing = [chunk for chunk in current.chunks if chunk.job in limits]
            draws = [cast(SampleJob, one.job).guess_draw(one.last_row, guesses[one.job]) for one in drawing]
            result = run(replace(step, draws=draws))
            for chunk in current.chunks if result.not_finite else ():
                if any(chunk.first_row <= row <= chunk.last_row for row in result.not_finite):
                    self._copies[chunk.job].is_sound = False
            current, rows = Plan(), []
            for chunk, token in zip(drawing, result.token_ids, strict=True):
                if self._copies[chunk.job].is_sound:
                    guesses[chunk.job].append(token)
                    if len(guesses[chunk.job]) < limits[chunk.job]:
                        current.add(Chunk(chunk.job, chunk.sequence, chunk.stop, [token], first_row=current.tokens))
                        rows.append(chunk.last_row)
        for chunk in reading.chunks:  # guesses never stay in its cache: those that stand are read again
            if self._copies[chunk.job].is_sound:
                self.cache.commit(chunk.sequence, chunk.stop)
            else:
                self.cache.release(chunk.sequence)
        return guesses

    def learn(self, job: Job, guessed: int, accepted: int) -> None:
        self._copies[job].rate.add(accepted, min(guessed, accepted + 1), age=0)

    def forget(self, *, everything: bool = False) -> None:
        if everything:
            self.cache, self._copies = self.cache.emptied(), {}
        for job in [job for job in self._copies if not job.is_running]:
            self.cache.release(self._copies.pop(job).sequence)

    def _first_step(self, reading: Plan, main: Plan) -> Step:
        return step_of(reading, self.cache.layout, for_draft=True)

    def _further_step(self, plan: Plan, rows: list[int]) -> Step:
        """`rows` are those of the step before that its tokens were drawn from."""
        return step_of(plan, self.cache.layout, for_draft=True)

    def _salt(self, sequence: Sequence) -> str:
        return sequence.salt

    def _up_to_date(self, job: Job) -> _Copy | None:
        """With the job's latest tokens, if there is room for them. The draft never makes a request wait for blocks."""
        main, cache = job.sequences[0], self.cache
        if (copy := self._copies.get(job)) is None:
            copy = self._copies[job] = _Copy(Sequence(main.token_ids[self._skipped :], self._salt(main)))
        sequence = copy.sequence
        new = main.token_ids[self._skipped + len(sequence.token_ids) :]
        sequence.token_ids += new
        copy.rate.add(0, 0, age=len(new))  # so that a draft that did badly is tried again
        if sequence.is_cached and cache.is_past_switch(len(sequence.token_ids)) != sequence.is_long:
            cache.release(sequence)
        if copy.is_sound and not sequence.is_cached:
            needed = cache.layout.blocks_needed(len(sequence.token_ids) + self.most)
            if not any(map(gt, needed, cache.free)):
                cache.admit(sequence, len(sequence.token_ids) - 1, needed)
        return copy if sequence.is_cached else None

    def _plan_reading(self, counts: Mapping[Job, int]) -> tuple[Plan, dict[Job, int]]:
        """Also how many guesses there is room for, for each job that it reads to the end."""
        cache, plan, limits = self.cache, Plan(), {}
        for job in sorted(counts, key=self.backlog):
            sequence = self._copies[job].sequence
            start = sequence.computed
            if not (wanted := sequence.token_ids[start : start + self._max_tokens - plan.tokens]):
                continue
            if count := cache.grow(sequence, start, len(wanted), plan.copies):
                plan.add(Chunk(job, sequence, start, wanted[:count], first_row=plan.tokens))
            else:  # the others can use its blocks
                cache.release(sequence)
        for chunk in plan.chunks:
            if cache.states:
                cache.states.plan_snapshots(chunk.sequence, chunk.start, chunk.stop)
            if chunk.stop == len(chunk.sequence.token_ids):
                limits[chunk.job] = 1 + cache.grow_for_guesses(chunk.sequence, counts[chunk.job] - 1, plan.copies)
        return plan, limits


class PredictionLayers(DraftModel):
    """A row takes in a token and the main model's hidden state at the token before, which that one's cache keeps."""

    _skipped = 1

    def _first_step(self, reading: Plan, main: Plan) -> Step:
        size = self.cache.layout.block_size
        not_yet_copied = {copy.target: copy.source for copy in main.copies if copy.pool == 0}
        slots = []
        for chunk in reading.chunks:
            table = chunk.job.sequences[0].tables[0]
            for position in range(chunk.start, chunk.stop):
                block = table[position // size]
                slots.append(not_yet_copied.get(block, block) * size + position % size)
        return replace(super()._first_step(reading, main), hidden_slots=np.array(slots, np.int32))

    def _further_step(self, plan: Plan, rows: list[int]) -> Step:
        return replace(super()._further_step(plan, rows), hidden_slots=-1 - np.array(rows, np.int32))

    def _salt(self, sequence: Sequence) -> str:
        """All else that the hidden states depend on."""
        adapter, images = sequence.adapter and sequence.adapter.digest, [image.key for image in sequence.images]
        return ascii((sequence.salt, sequence.token_ids[0], sequence.is_long, adapter, images))
