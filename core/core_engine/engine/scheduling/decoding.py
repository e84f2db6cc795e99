"""What the ways of choosing tokens have in common."""

import time
from abc import abstractmethod
from collections import abc
from itertools import chain

import numpy as np

from core_engine.contracts.step import Draw, Scoring, StepResult
from core_engine.engine.cache.sequence import Sequence
from core_engine.engine.output.completion import Completion
from core_engine.engine.output.generation import Generation
from core_engine.engine.scheduling.job import Chunk, Job
from core_engine.engine.scheduling.scheduler import Scheduler


class DecodingJob(Job):
    def __init__(self, generation: Generation, scheduler: Scheduler, sequence: Sequence, num_sequences: int) -> None:
        self.generation = generation
        self.request = generation.request
        self.scheduler = scheduler
        self.sequences = [sequence]
        self.num_sequences = num_sequences
        self.may_guess = True
        generation.jobs[self] = None

    @abstractmethod
    def completion(self, sequence: Sequence) -> Completion: ...

    @abstractmethod
    def draws(self, chunk: Chunk) -> list[Draw]:
        """For a chunk that reaches the end of the known tokens."""

    @abstractmethod
    def advance(self, chunk: Chunk, result: StepResult) -> int:
        """Take in the chunk's draws, commit it to the cache, and say how many tokens that generated."""

    def reusable_tokens(self) -> int:
        unscored = self.generation.first_unscored_row()
        return len(self.sequences[0].token_ids) if unscored is None else unscored

    def admitted(self, cached_tokens: int) -> None:
        if self.generation.cached_tokens is None:
            self.generation.cached_tokens = cached_tokens
            self.generation.first_scheduled_time = time.monotonic()

    def ready(self, sequence: Sequence) -> bool:
        masks = self.completion(sequence).masks
        return masks is None or masks.ready()

    def scoring(self, chunk: Chunk) -> Scoring | None:
        start = self.generation.first_unscored_row()
        if start is None or start >= chunk.stop:
            return None
        return Scoring(
            first_row=chunk.first_row + start - chunk.start,
            targets=np.array(self.request.prompt_token_ids[start + 1 : chunk.stop + 1], np.int32),
            num_logprobs=self.request.params.prompt_logprobs or 0,
        )

    def draw(self, sequence: Sequence, row: int, sample: int = 0, unconfirmed: abc.Sequence[int] = ()) -> Draw:
        """The draw that follows the sequence's tokens and then `unconfirmed`."""
        request, settings, completion = self.request, self.request.draw_settings, self.completion(sequence)
        position = len(completion.token_ids) + len(unconfirmed)
        banned = request.stop_ids if completion.must_go_on(position) else ()
        if request.bad_words:
            banned += request.bad_words.banned_after(chain(reversed(unconfirmed), reversed(completion.token_ids)))
        return Draw(
            row=row,
            settings=settings,
            uniform=request.uniform(sample, position) if settings.temperature else 0.0,
            history=np.frombuffer(sequence.followed_by(unconfirmed), np.int32) if settings.penalized else None,
            prompt_length=len(request.prompt_token_ids),
            banned=banned,
            allowed=completion.allowed(),
        )

    def end(self) -> None:
        self.scheduler.remove(self)
        del self.generation.jobs[self]
