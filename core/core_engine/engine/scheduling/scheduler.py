"""Chooses the tokens of each step.

There are no prefill or decode phases: a sequence has tokens known and tokens computed, and a step closes that gap
as far as its budget goes, oldest job first. When blocks run out the youngest job gives its blocks back and later
computes them again. The oldest job fits the pool alone, so it always advances and every job finishes.
"""

from collections import OrderedDict
from os.path import commonprefix

from core_engine.engine.cache.manager import CacheManager
from core_engine.engine.cache.sequence import Sequence
from core_engine.engine.scheduling.adapter_slots import AdapterSlots
from core_engine.engine.scheduling.job import Chunk, Job, Plan


class Scheduler:
    def __init__(
        self, cache: CacheManager, *, max_sequences: int, max_tokens: int, max_drafts: int = 0, adapter_slots: int = 0
    ) -> None:
        self.cache = cache
        self.adapters = AdapterSlots(adapter_slots)
        self.max_sequences = max_sequences
        self.running: list[Job] = []
        self.waiting: OrderedDict[Job, None] = OrderedDict()
        self.preemptions = 0
        self._max_tokens = max_tokens
        self._max_drafts = max_drafts

    def add(self, job: Job) -> None:
        self.waiting[job] = None

    def remove(self, job: Job) -> None:
        if job in self.waiting:
            del self.waiting[job]
        else:
            self.running.remove(job)
            self._release(job)

    def split(self, parent: Job, children: list[Job]) -> None:
        """The children take the parent's place. Those beyond its share of `max_num_seqs` wait first in line."""
        place = self.running.index(parent)
        self.running[place : place + 1] = children[: parent.num_sequences]
        for child in reversed(children[parent.num_sequences :]):
            self._send_back(child)
        self._release(parent)

    def recompute(self, job: Job) -> None:
        """What the cache holds for a running job is of no use. It waits first in line."""
        self.running.remove(job)
        self._send_back(job)

    def schedule(self) -> Plan:
        if self.cache.layout.rope_switch:
            for job in reversed([job for job in self.running if self._crosses_switch(job.sequences[0], 0)]):
                self.recompute(job)
        plan = Plan()
        self._fill(plan)
        return self._with_snapshots(plan, guessing=True)

    def schedule_ahead(self, current: Plan) -> Plan | None:
        """The step after `current`, while that still runs. Only where every job simply decodes one more token."""
        chunks = [chunk for chunk in current.chunks if chunk.sequence.is_cached]
        if self._max_drafts or len(chunks) != len(self.running) or (self.waiting and self._free_sequences()):
            return None
        if not all(len(chunk.draws) == 1 and chunk.job.can_run_ahead() for chunk in chunks):
            return None
        if not self.cache.can_extend(len(chunks)) or any(self._crosses_switch(chunk.sequence, 1) for chunk in chunks):
            return None
        plan = Plan()
        for chunk in chunks:
            self.cache.grow(chunk.sequence, chunk.stop, 1, plan.copies)
            plan.add(Chunk(chunk.job, chunk.sequence, chunk.stop, [-1 - chunk.draws[0]]))
        return self._with_snapshots(plan, guessing=False)

    def _fill(self, plan: Plan) -> None:
        preemptions = self.preemptions
        for job in self.running:  # preemption shortens the list from its end
            if plan.tokens >= self._max_tokens or not self._advance(job, plan):
                return
        room = self._free_sequences()
        while self.waiting and plan.tokens < self._max_tokens and self.preemptions == preemptions:
            job = next(iter(self.waiting))
            room -= job.num_sequences
            if room < 0 or not self._admit(job) or not self._advance(job, plan):
                break

    def _with_snapshots(self, plan: Plan, *, guessing: bool) -> Plan:
        """Last, so that they take no slot that a sequence needs."""
        if states := self.cache.states:
            for chunk in plan.chunks:
                stop = states.plan_snapshots(chunk.sequence, chunk.start, chunk.stop, guessing=guessing)
                del chunk.token_ids[stop - chunk.start :]
        return plan

    def _crosses_switch(self, sequence: Sequence, more_tokens: int) -> bool:
        """A sequence that outgrows its rope is computed again from its first token."""
        return not sequence.is_long and self.cache.is_past_switch(len(sequence.token_ids) + more_tokens)

    def _free_sequences(self) -> int:
        return self.max_sequences - sum(job.num_sequences for job in self.running)

    def _admit(self, job: Job) -> bool:
        first = job.sequences[0]
        if first.adapter and not self.adapters.can_hold(one.sequences[0].adapter for one in (*self.running, job)):
            return False
        limit = min(job.reusable_tokens(), len(first.token_ids) - 1, _common_length(job))
        if not self.cache.admit(first, limit, job.blocks_to_admit()):
            return False
        del self.waiting[job]
        self.running.append(job)
        job.admitted(first.computed)
        return True

    def _advance(self, job: Job, plan: Plan) -> bool:
        """Add the job's rows to the plan. False if the step should take no more jobs."""
        planned = len(plan.chunks)
        for sequence, wanted in self._pending(job):
            room = self._max_tokens - plan.tokens
            if sequence.spans and not plan.chunks:  # the step grows to hold a span that it starts with
                room = max([room, *(len(span) for span in sequence.spans if span.start == sequence.computed)])
            wanted = wanted[: max(0, room)]
            if not wanted or not job.ready(sequence):
                continue
            if sequence.spans and sequence.last_cut(sequence.computed + len(wanted)) == sequence.computed:
                return False  # what is left of this step cannot hold the span
            while not (count := self.cache.grow(sequence, sequence.computed, len(wanted), plan.copies)):
                if self.running[-1] is job and len(plan.chunks) > planned:
                    return False
                victim = self.running.pop()
                self._send_back(victim)
                self.preemptions += 1
                # The victim may have freed a block that this step still has to copy from.
                if victim is job or plan.copies:
                    return False
            plan.add(Chunk(job, sequence, sequence.computed, wanted[:count]))
        return True

    def _pending(self, job: Job) -> list[tuple[Sequence, list[int]]]:
        """Each sequence's next tokens. Beams that were preempted compute what they have in common only once."""
        first = job.sequences[0]
        if not job.sequences[-1].is_cached:
            if first.computed < (common := _common_length(job)):
                return [(first, first.token_ids[first.computed : common])]
            for sequence in job.sequences[1:]:
                self.cache.share(first, sequence)
        drafts = job.drafts(self._max_drafts // len(self.running)) if self._max_drafts else []
        if drafts and self._crosses_switch(first, len(drafts)):
            drafts = []
        return [(sequence, sequence.token_ids[sequence.computed :] + drafts) for sequence in job.sequences]

    def _send_back(self, job: Job) -> None:
        self._release(job)
        self.waiting[job] = None
        self.waiting.move_to_end(job, last=False)

    def _release(self, job: Job) -> None:
        for sequence in job.sequences:
            self.cache.release(sequence)


def _common_length(job: Job) -> int:
    return len(commonprefix([sequence.token_ids for sequence in job.sequences]))
