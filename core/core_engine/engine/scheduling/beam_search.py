"""Beam search, with the scores and stopping rules of transformers."""

from collections import abc
from dataclasses import dataclass

from core_engine.contracts.step import Candidate, Draw, StepResult
from core_engine.engine.cache.layout import CacheLayout
from core_engine.engine.cache.sequence import Sequence
from core_engine.engine.output.completion import Completion
from core_engine.engine.output.generation import Generation
from core_engine.engine.request import Request
from core_engine.engine.scheduling.decoding import DecodingJob
from core_engine.engine.scheduling.job import Chunk
from core_engine.engine.scheduling.scheduler import Scheduler


def worst_case_blocks(request: Request, layout: CacheLayout) -> tuple[int, ...]:
    """Beams that share only their prompt and run to the end. The last token is never stored."""
    prompt = len(request.prompt_token_ids)
    return layout.blocks_needed(prompt + max(0, request.max_tokens - 1), branches=request.width, shared=prompt)


@dataclass
class Beam:
    completion: Completion
    score: float
    candidates: abc.Sequence[Candidate] = ()


class BeamJob(DecodingJob):
    must_run_whole = True

    def __init__(self, generation: Generation, scheduler: Scheduler, sequence: Sequence) -> None:
        super().__init__(generation, scheduler, sequence, generation.request.width)
        self._live = {sequence: Beam(generation.completions[0], 0.0)}
        self._finished: list[Beam] = []

    def completion(self, sequence: Sequence) -> Completion:
        return self._live[sequence].completion

    def blocks_to_admit(self) -> tuple[int, ...]:
        return worst_case_blocks(self.request, self.scheduler.cache.layout)

    def draws(self, chunk: Chunk) -> list[Draw]:
        return [self.draw(chunk.sequence, chunk.first_row + len(chunk.token_ids) - 1)]

    def advance(self, chunk: Chunk, result: StepResult) -> int:
        self.scheduler.cache.commit(chunk.sequence, chunk.stop)
        self._live[chunk.sequence].candidates = result.candidates[chunk.draws[0]]
        # The token budget may spread one round over several steps.
        if any(sequence.computed < len(sequence.token_ids) for sequence in self.sequences):
            return 0
        self._extend()
        generated, done = max(1, len(self._live)), self._cannot_improve()
        beams = self._finished if done else [*self._finished, *self._live.values()]
        self.generation.completions = [beam.completion for beam in beams] or self.generation.completions
        if done:
            self.generation.finish("stop")
            self.end()
        return generated

    def _extend(self) -> None:
        cache, width = self.scheduler.cache, self.request.width
        options = [(b.score + c.adjusted, s, c.scores) for s, b in self._live.items() for c in b.candidates]
        options.sort(key=lambda option: -option[0])
        live: dict[Sequence, Beam] = {}
        forks: list[tuple[Sequence, Sequence]] = []
        for rank, (score, parent, scores) in enumerate(options):
            if len(live) == width or (rank == width and self._length() + 1 == self.request.max_tokens):
                break
            completion = self.completion(parent).fork()
            completion.append(scores.token.token_id, scores)
            if not completion.finish_reason:
                sequence = parent.copy()
                sequence.token_ids.append(scores.token.token_id)
                forks.append((parent, sequence))
                live[sequence] = Beam(completion, score)
            elif rank < width:
                self._finished.append(Beam(completion, self._normalized(score, len(completion.token_ids))))
        self._finished = sorted(self._finished, key=lambda beam: -beam.score)[:width]
        for parent, sequence in forks:  # only now, so that a fault above loses no block
            cache.share(parent, sequence)
        for parent in self.sequences:
            cache.release(parent)
        self._live, self.sequences = live, list(live)

    def _cannot_improve(self) -> bool:
        params = self.request.params
        if not self._live:
            return True
        if len(self._finished) < self.request.width:
            return False
        if params.early_stopping == "never":
            length = self.request.max_tokens if params.length_penalty > 0 else self._length()
        elif params.early_stopping:
            return True
        else:
            length = self._length()
        return self._normalized(self._live[self.sequences[0]].score, length) <= self._finished[-1].score

    def _length(self) -> int:
        return len(self.completion(self.sequences[0]).token_ids)

    def _normalized(self, score: float, length: int) -> float:
        return float(score / length**self.request.params.length_penalty)
