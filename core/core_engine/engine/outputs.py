"""What callers get back. All of it can be pickled."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from core_engine.chat.events import ReplyNotes
from core_engine.contracts.errors import EngineError

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str | None


@dataclass(kw_only=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None
    """For each position, the chosen token and then the most likely ones."""
    cumulative_logprob: float | None
    """Known where `logprobs`, `best_of` or beam search was asked for."""
    finish_reason: str | None
    """One of "stop", "length" or "abort"; None while it goes on."""
    stop_reason: int | str | None
    """The stop string or the id from `stop_token_ids` that ended it."""
    message: dict[str, Any] | None = None
    """From `LLM.chat`: the reply as the assistant's message, with its `content`, `reasoning` and `tool_calls`."""
    notes: ReplyNotes | None = field(default=None, repr=False)
    """For the parser of a chat reply."""


@dataclass(frozen=True, kw_only=True)
class RequestMetrics:
    """Readings of `time.monotonic`."""

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None
    last_token_time: float | None
    token_times: Sequence[float] = field(default=(), repr=False)
    """When each token of the longest output was drawn. Tokens of one step have the same reading."""

    @property
    def queue_time(self) -> float | None:
        """Seconds from its arrival to its first step."""
        return None if self.first_scheduled_time is None else self.first_scheduled_time - self.arrival_time


@dataclass(kw_only=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    metrics: RequestMetrics
    pooled: list[float] | None = None
    """A pooling request's numbers. `embed`, `classify` and `score` hand them on in a `PoolingRequestOutput`."""


@dataclass(frozen=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(frozen=True)
class ClassificationOutput:
    probs: list[float]
    """One for each label."""


@dataclass(frozen=True)
class ScoringOutput:
    score: float


@dataclass(kw_only=True)
class PoolingRequestOutput(Generic[T]):
    request_id: str
    outputs: T
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool = True


@dataclass(kw_only=True)
class BeamSearchSequence:
    tokens: list[int]
    """The prompt and then the beam, as in vLLM. So is `text`."""
    text: str
    logprobs: list[dict[int, Logprob]]
    cum_logprob: float
    finish_reason: str | None
    stop_reason: int | str | None


@dataclass(kw_only=True)
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]
    """Best first."""


ReplicaState = Literal["ready", "restarting", "failed"]


@dataclass(frozen=True)
class ReplicaStats:
    state: ReplicaState
    restarts: int
    """How often it has come back."""


@dataclass(kw_only=True)
class EngineStats:
    """Four gauges, then counters since start-up."""

    running: int = 0
    waiting: int = 0
    blocks_used: int = 0
    blocks_total: int = 0
    prompt_tokens: int = 0
    generation_tokens: int = 0
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    preemptions: int = 0
    images_encoded: int = 0
    drafts: int = 0
    """How often a sequence had guesses in a step."""
    guessed_tokens: int = 0
    accepted_tokens: int = 0
    replicas: tuple[ReplicaStats, ...] = ()


def is_last(outcome: RequestOutput | EngineError) -> bool:
    return isinstance(outcome, EngineError) or outcome.finished
