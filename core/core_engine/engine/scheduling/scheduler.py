"""Chooses the tokens of each step.

There are no prefill or decode phases: a sequence has tokens known and tokens computed, and a step closes that gap
as far as its budget goes, oldest job first. When blocks run out a younger job gives its blocks back and later
computes them again. The oldest job fits the pool alone, so it always advances and every job finishes.
"""

from operator import gt
from os.path import commonprefix

from core_engine.engine.cache.manager import CacheManager
from core_engine.engine.cache.sequence import Sequence
from core_engine.engine.scheduling.adapter_slots import AdapterSlots
from core_engine.engine.scheduling.images import HeldImages
from core_engine.engine.scheduling.job import Chunk, Job, Plan
from core_engine.engine.scheduling.queue import FairQueue, Shares


class Scheduler:
    def __init__(self, cache: CacheManager, *, max_sequences: int, max_tokens: int, adapter_slots: int = 0) -> None:
        self.cache = cache
        self.adapters = AdapterSlots(adapter_slots)
        self.max_sequences, self.max_tokens = max_sequences, max_tokens
        self.running: list[Job] = []
        self.waiting = FairQueue()
        self.preemptions = 0
        self._was_trial = False
        self._refused: tuple[Job, list[int]] | None = None
        """The job that last did not fit, and the blocks that were free then."""
        self.images: HeldImages | None = None

    def add(self, job: Job) -> None:
        self.waiting.add(job)

    def remove(self, job: Job) -> None:
        if job in self.waiting:
            self.waiting.remove(job)
        else:
            self.running.remove(job)
            self._release(job)
            self.waiting.end_turn(job)
        if self._refused and self._refused[0] is job:
            self._refused = None

    def clear(self) -> None:
        """Forget every job, and all that the cache held."""
        self.cache, self.running, self.waiting, self._refused = self.cache.emptied(), [], FairQueue(), None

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
        for fill in (self._fill_trial, self._fill, self._fill_trial)[self._was_trial :]:  # the two kinds take turns
            if not plan.chunks:
                fill(plan)
        self._was_trial = plan.is_trial
        return self._with_snapshots(plan)

    def schedule_ahead(self, current: Plan) -> Plan | None:
        """The step after `current`, while that still runs. Only where every job simply decodes one more token."""
        chunks = [chunk for chunk in current.chunks if chunk.sequence.is_cached]
        if current.is_trial or len(chunks) != len(self.running) or self._may_admit():
            return None
        if not all(len(chunk.draws) == 1 and chunk.job.can_run_ahead() for chunk in chunks):
            return None
        if not self.cache.can_extend(len(chunks)) or any(self._crosses_switch(chunk.sequence, 1) for chunk in chunks):
            return None
        plan = Plan(is_ahead=True)
        for chunk in chunks:
            self.cache.grow(chunk.sequence, chunk.stop, 1, plan.copies)
            plan.add(Chunk(chunk.job, chunk.sequence, chunk.stop, [-1 - chunk.draws[0]]))
        return self._with_snapshots(plan)

    def room_for_guesses(self, plan: Plan) -> int:
        """For all the sequences of a step that only decodes."""
        rows, states = self.max_tokens - len(plan.chunks), self.cache.states
        return min(rows, states.room_for_guesses) if states else rows

    def add_guesses(self, plan: Plan, chunk: Chunk, guesses: list[int]) -> None:
        """As many as there are free blocks for, once the step is planned, so that they displace nobody."""
        if not self._crosses_switch(chunk.sequence, len(guesses)):
            chunk.guesses = self.cache.grow_for_guesses(chunk.sequence, len(guesses), plan.copies)
            chunk.token_ids += guesses[: chunk.guesses]
            plan.tokens += chunk.guesses

    def _fill(self, plan: Plan) -> None:
        self._make_way()
        preemptions = self.preemptions
        for job in self.running:  # preemption takes only from what follows
            if plan.tokens >= self.max_tokens or not (job.suspected_until or self._advance(job, plan)):
                return
        if not self.waiting:
            return
        shares, suspect = Shares(self.running), self._suspect()
        while self.waiting and plan.tokens < self.max_tokens and self.preemptions == preemptions:
            job = self.waiting.head(shares)
            if suspect and not (job.suspected_until and job.request is suspect.request):
                break
            if not self._admit(job, shares) or not (job.suspected_until or self._advance(job, plan)):
                break
            suspect = job if job.suspected_until else None

    def _fill_trial(self, plan: Plan) -> None:
        """A request that was in a step that crashed does that work again in steps of its own."""
        for job in self.running:  # only one request's suspects are admitted at a time
            if job.suspected_until and (plan.tokens >= self.max_tokens or not self._advance(job, plan)):
                break
        plan.is_trial = bool(plan.chunks)

    def _suspect(self) -> Job | None:
        return next((job for job in self.running if job.suspected_until), None)

    def _make_way(self) -> None:
        """The next in line waits neither for another owner that has more than its share, nor for a long prompt."""
        if not self.waiting or self._suspect():
            return
        shares = Shares(self.running)
        job = self.waiting.head(shares)
        # An owner's own long prompts go one by one, as the next may begin with the same blocks.
        is_short = not shares.calls[job.call] and _to_compute(job) <= self.max_tokens // 2
        may_pass = is_short or not shares.owners[job.request.owner]
        if victim := self._in_the_way(job, shares):
            self._preempt(victim)
        elif may_pass and any(_to_compute(one) >= self.max_tokens for one in self.running):
            self._admit(job, shares)

    def _in_the_way(self, job: Job, shares: Shares) -> Job | None:
        """The youngest job of the owner that has most running, if it would still have as many as this job's."""
        if not self.running or self._has_room(job, shares):
            return None
        [(owner, count)] = shares.owners.most_common(1)
        victim = next(one for one in reversed(self.running) if one.request.owner == owner)
        is_fair = count - victim.num_sequences >= shares.owners[job.request.owner] + self._width(job, shares)
        return victim if is_fair else None

    def _may_admit(self) -> bool:
        if not self.waiting:
            return False
        shares = Shares(self.running)
        job = self.waiting.head(shares)
        return self._has_room(job, shares) or self._in_the_way(job, shares) is not None

    def _has_room(self, job: Job, shares: Shares) -> bool:
        """As far as is known without searching the cache, which is not done again until blocks have been freed."""
        if self._width(job, shares) > self.max_sequences - shares.owners.total():
            return False
        return not self._refused or self._refused[0] is not job or any(map(gt, self.cache.free, self._refused[1]))

    def _width(self, job: Job, shares: Shares) -> int:
        """Beside other calls, samples start with the places that are free. Waiting for more would hold up the line."""
        if job.must_run_whole or not any(call != job.call for call in shares.calls):
            return job.num_sequences
        return max(1, min(job.num_sequences, self.max_sequences - shares.owners.total()))

    def _admit(self, job: Job, shares: Shares) -> bool:
        first = job.sequences[0]
        if not self._has_room(job, shares):
            return False
        if first.adapter and not self.adapters.can_hold(one.sequences[0].adapter for one in (*self.running, job)):
            return False
        limit = min(job.reusable_tokens(), len(first.token_ids) - 1, _common_length(job))
        if not self.cache.admit(first, limit, job.blocks_to_admit()):
            is_settled = all(_to_compute(one) <= 1 for one in self.running)  # or it may yet share a prompt's blocks
            self._refused = (job, self.cache.free) if is_settled else None
            return False
        job.num_sequences, self._refused = self._width(job, shares), None
        self.waiting.start(job)
        self.running.append(job)
        shares.add(job)
        job.admitted(first.computed)
        return True

    def _advance(self, job: Job, plan: Plan) -> bool:
        """Add the job's rows to the plan. False if the step should take no more jobs."""
        planned = len(plan.chunks)
        for sequence, wanted in self._pending(job):
            room = self.max_tokens - plan.tokens
            if sequence.spans and not plan.chunks:  # the step grows to hold a span that it starts with
                room = max([room, *(len(span) for span in sequence.spans if span.start == sequence.computed)])
            elif len(wanted) > room // 2 > 0 and not sequence.spans:
                room -= min(room // 2, self._wanted_by_later_calls(job))
            wanted = wanted[: max(0, room)]
            if not wanted or not job.ready(sequence):
                continue
            if sequence.spans and sequence.last_cut(sequence.computed + len(wanted)) == sequence.computed:
                return False  # what is left of this step cannot hold the span
            if sequence.images and self.images and not self.images.ready(sequence, len(wanted)):
                continue
            while not (count := self.cache.grow(sequence, sequence.computed, len(wanted), plan.copies)):
                if (victim := self._victim(job, has_rows=len(plan.chunks) > planned)) is None:
                    return False
                self._preempt(victim)
                # The victim may have freed a block that this step still has to copy from.
                if victim is job or plan.copies:
                    return False
            plan.add(Chunk(job, sequence, sequence.computed, wanted[:count]))
        return True

    def _wanted_by_later_calls(self, job: Job) -> int:
        later = self.running[self.running.index(job) + 1 :]
        return sum(_to_compute(one) for one in later if one.call != job.call and not one.suspected_until)

    def _victim(self, job: Job, *, has_rows: bool) -> Job | None:
        """Of the jobs that have no rows yet: the largest owner's, the least urgent, the youngest.

        One that has been preempted before goes only as the youngest, so that it too gets to be the oldest.
        """
        place, shares = self.running.index(job), Shares(self.running)
        if not (candidates := self.running[max(1, place + has_rows) :]):
            return None
        candidates = [candidates[-1], *(one for one in reversed(candidates) if not one.was_preempted)]
        return max(candidates, key=lambda one: (shares.owners[one.request.owner], one.request.priority))

    def _pending(self, job: Job) -> list[tuple[Sequence, list[int]]]:
        """Each sequence's next tokens. Beams that were preempted compute what they have in common only once."""
        first = job.sequences[0]
        if not job.sequences[-1].is_cached:
            if first.computed < (common := _common_length(job)):
                return [(first, first.token_ids[first.computed : common])]
            for sequence in job.sequences[1:]:
                self.cache.share(first, sequence)
        return [(sequence, sequence.token_ids[sequence.computed :]) for sequence in job.sequences]

    def _with_snapshots(self, plan: Plan) -> Plan:
        """Last, so that they take no slot that a sequence needs."""
        if states := self.cache.states:
            for chunk in plan.chunks:
                states.plan_snapshots(chunk.sequence, chunk.start, chunk.stop)
        return plan

    def _crosses_switch(self, sequence: Sequence, more_tokens: int) -> bool:
        """A sequence that outgrows its rope is computed again from its first token."""
        return not sequence.is_long and self.cache.is_past_switch(len(sequence.token_ids) + more_tokens)

    def _preempt(self, job: Job) -> None:
        self.recompute(job)
        job.was_preempted = True
        self.preemptions += 1

    def _send_back(self, job: Job) -> None:
        self._release(job)
        self.waiting.add(job, first=True)

    def _release(self, job: Job) -> None:
        for sequence in job.sequences:
            self.cache.release(sequence)


def _to_compute(job: Job) -> int:
    return len(job.sequences[0].token_ids) - job.sequences[0].computed


def _common_length(job: Job) -> int:
    tokens = [sequence.token_ids for sequence in job.sequences]
    return len(commonprefix(tokens) if len(tokens) > 1 else tokens[0])
