"""Greedy and random decoding. With several samples, one job reads the prompt and then forks."""

from core_engine.contracts.step import Draw, StepResult
from core_engine.engine.cache.sequence import Sequence
from core_engine.engine.output.completion import Completion
from core_engine.engine.output.generation import Generation
from core_engine.engine.scheduling import prompt_lookup
from core_engine.engine.scheduling.decoding import DecodingJob
from core_engine.engine.scheduling.job import Chunk, Job
from core_engine.engine.scheduling.scheduler import Scheduler


class SampleJob(DecodingJob):
    def __init__(self, generation: Generation, scheduler: Scheduler, sequence: Sequence, samples: range) -> None:
        super().__init__(generation, scheduler, sequence, min(len(samples), scheduler.max_sequences))
        self._samples = samples
        self._completion = generation.completions[samples[0]]

    def completion(self, sequence: Sequence) -> Completion:
        return self._completion

    def blocks_to_admit(self) -> tuple[int, ...]:
        return self.scheduler.cache.layout.blocks_needed(len(self.sequences[0].token_ids))

    def drafts(self, limit: int) -> list[int]:
        if self.generation.is_processed:
            return []
        if not self.may_guess or len(self._samples) > 1 or self._completion.is_held or not self._completion.token_ids:
            return []
        return prompt_lookup.guess(self.sequences[0].token_ids, min(limit, self._tokens_left() - 1))

    def can_run_ahead(self) -> bool:
        if self.request.bad_words and self.request.bad_words.look_back:
            return False
        completion = self._completion
        needs_its_token = self.request.draw_settings.penalized or completion.is_held or self.generation.is_processed
        # A draw that a constraint overtakes is made again, and a recurrent state cannot go back for it.
        may_redraw = completion.reply and completion.reply.is_watched and self.scheduler.cache.layout.has_state
        return not (needs_its_token or may_redraw) and self._tokens_left() > 1

    def draws(self, chunk: Chunk) -> list[Draw]:
        sequence, first_row = chunk.sequence, chunk.first_row
        last_known = len(sequence.token_ids) - 1 - chunk.start
        if last_known < 0:  # running ahead: the chunk is the token that is still being drawn
            return [self.draw(sequence, first_row, self._samples[0], chunk.token_ids)]
        drafts = chunk.token_ids[last_known + 1 :]
        return [
            self.draw(sequence, first_row + last_known + count, sample, drafts[:count])
            for count in range(len(drafts) + 1)
            for sample in self._samples
        ]

    def advance(self, chunk: Chunk, result: StepResult) -> int:
        if len(self._samples) > 1:
            return self._fork(chunk, result)
        if chunk.token_ids[0] < 0 and self._completion.is_held:  # drawn ahead of the token that began a constraint
            return 0
        sequence = chunk.sequence
        known = len(sequence.token_ids)
        drafts = chunk.token_ids[known - chunk.start :]
        for number, draft in zip(chunk.draws, [*drafts, None], strict=True):
            self._append(result, number)
            if self._completion.finish_reason or self._completion.is_held or result.token_ids[number] != draft:
                break
        self.scheduler.cache.commit(sequence, len(sequence.token_ids) - 1)
        if self._completion.finish_reason:
            self.end()
        return len(sequence.token_ids) - known

    def _fork(self, chunk: Chunk, result: StepResult) -> int:
        generation, cache = self.generation, self.scheduler.cache
        cache.commit(chunk.sequence, chunk.stop)
        generation.completions = [self._completion.fork() for _ in self._samples]
        for completion, number in zip(generation.completions, chunk.draws, strict=True):
            completion.append(result.token_ids[number], result.logprobs.get(number))
        del generation.jobs[self]  # only now, so that a fault above leaves one job to end
        children: list[Job] = []
        for sample, completion in enumerate(generation.completions):
            if not completion.finish_reason:
                child = SampleJob(generation, self.scheduler, chunk.sequence.copy(), range(sample, sample + 1))
                child.sequences[0].token_ids.append(completion.token_ids[-1])
                cache.share(chunk.sequence, child.sequences[0])
                children.append(child)
        self.scheduler.split(self, children)
        return len(self._samples)

    def _append(self, result: StepResult, number: int) -> None:
        self.sequences[0].token_ids.append(result.token_ids[number])
        self._completion.append(result.token_ids[number], result.logprobs.get(number))

    def _tokens_left(self) -> int:
        return self.request.max_tokens - len(self._completion.token_ids)
