"""Greedy and random decoding. With several samples, one job reads the prompt and then forks."""

from dataclasses import replace
from itertools import takewhile

from core_engine.contracts.step import Draw, StepResult
from core_engine.engine.cache.sequence import Sequence
from core_engine.engine.output.completion import Completion
from core_engine.engine.output.generation import Generation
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

    def guess_limit(self) -> int:
        sequence, completion = self.sequences[0], self._completion
        is_decoding = completion.token_ids and sequence.is_cached and sequence.computed == len(sequence.token_ids) - 1
        masks, forced_token, _ = completion.constraints
        if not (is_decoding and self.may_guess) or self.generation.is_processed or forced_token is not None:
            return 0
        return self._tokens_left() - 1 if masks is None or masks.takes_guesses else 0

    def verifiable(self, guesses: list[int]) -> list[int]:
        guesses = list(takewhile(lambda token_id: token_id not in self.request.stop_ids, guesses))
        masks = self._completion.masks
        return guesses[: masks.guess(guesses)] if masks and guesses else guesses

    def guess_draw(self, row: int, guesses: list[int]) -> Draw:
        """For a draft. With the settings and the random number of the draw that will judge it, the two agree more."""
        draw = self.draw(self.sequences[0], row, self._samples[0], guesses)
        allowed = None if guesses and self._completion.masks else draw.allowed
        return replace(draw, settings=replace(draw.settings, num_logprobs=None), allowed=allowed)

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
        guesses = chunk.token_ids[last_known + 1 :]
        draws = [
            self.draw(sequence, first_row + last_known + count, sample, guesses[:count])
            for count in range(len(guesses) + 1)
            for sample in self._samples
        ]
        if guesses and (masks := self._completion.masks):
            draws[1:] = [replace(draw, allowed=one.mask) for draw, one in zip(draws[1:], masks.guessed, strict=False)]
        return draws

    def advance(self, chunk: Chunk, result: StepResult) -> int:
        if len(self._samples) > 1:
            return self._fork(chunk, result)
        if chunk.token_ids[0] < 0 and self._completion.is_held:  # drawn ahead of the token that began a constraint
            return 0
        sequence, completion = chunk.sequence, self._completion
        known, constraints = len(sequence.token_ids), completion.constraints
        # The verifier: a guess stands if the draw before it chose the same token, so each token is the plain one.
        for number, guess in zip(chunk.draws, [*chunk.token_ids[known - chunk.start :], None], strict=True):
            self._append(result, number)
            if result.token_ids[number] != guess or completion.finish_reason or completion.constraints != constraints:
                break
        self.scheduler.cache.commit(sequence, len(sequence.token_ids) - 1)
        if completion.finish_reason:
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
