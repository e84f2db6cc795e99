"""What the scheduler deals in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property

from core_engine.contracts.step import BlockCopy, Draw
from core_engine.engine.cache.sequence import Sequence
from core_engine.engine.request import Request


class Job(ABC):
    """Sequences that are admitted and preempted together: one sample, or a request's beams."""

    request: Request
    sequences: list[Sequence]
    num_sequences: int
    """How many of `max_num_seqs` it takes, counting sequences it is about to fork."""
    must_run_whole = False
    """Whether it cannot start with fewer."""
    was_preempted = False
    suspected_until = 0
    """It was in a step that crashed, and runs apart from other requests until it has computed so many tokens."""

    @cached_property
    def call(self) -> tuple[str, int]:
        return self.request.owner, self.request.group

    @abstractmethod
    def reusable_tokens(self) -> int:
        """How much of the first sequence may come from the prefix cache."""

    @abstractmethod
    def blocks_to_admit(self) -> tuple[int, ...]:
        """How many blocks of each pool must be free for it to start beside other jobs."""

    @abstractmethod
    def admitted(self, cached_tokens: int) -> None: ...

    @abstractmethod
    def ready(self, sequence: Sequence) -> bool:
        """False while the sequence's next draw waits for a grammar."""

    @property
    def is_running(self) -> bool:
        return bool(self.sequences) and self.sequences[0].is_cached  # a search that has ended has no beams

    def guess_limit(self) -> int:
        """How many guesses at its next tokens a step could verify."""
        return 0

    def verifiable(self, guesses: list[int]) -> list[int]:
        """The first of them, as far as it can prepare the draws that follow."""
        return []

    def can_run_ahead(self) -> bool:
        """Whether its next step can be planned before this step's token is known."""
        return False


@dataclass(slots=True)
class Chunk:
    """One sequence's rows in a step."""

    job: Job
    sequence: Sequence
    start: int
    token_ids: list[int]
    guesses: int = 0
    """How many of the tokens, at their end, are guessed."""
    first_row: int = 0
    draws: range = range(0)
    """Its place among the rows and draws, once the step is built."""
    scoring: int | None = None
    to_process: list[Draw] = field(default_factory=list)
    """Its draws, if the driver makes them anew after logits processors."""
    pooling: int | None = None

    @property
    def stop(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def last_row(self) -> int:
        return self.first_row + len(self.token_ids) - 1


@dataclass(slots=True)
class Plan:
    chunks: list[Chunk] = field(default_factory=list)
    copies: list[BlockCopy] = field(default_factory=list)
    tokens: int = 0
    is_trial: bool = False
    """It holds one suspected request alone."""
    is_ahead: bool = False
    """Its tokens are those that the step before it is still drawing."""
    started: float = 0.0

    def add(self, chunk: Chunk) -> None:
        self.chunks.append(chunk)
        self.tokens += len(chunk.token_ids)
