"""A request that has been checked and accepted."""

from __future__ import annotations

import hashlib
import struct
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from typing import cast

from core_engine.chat.constraints.calls import ReplyGrammar
from core_engine.chat.plan import ReplyParams, ReplyPlan
from core_engine.config.sampling import SamplingParams, StructuredOutputs
from core_engine.contracts.errors import EngineError, RequestError
from core_engine.contracts.step import DrawSettings, IntArray
from core_engine.engine.adapters import Adapter
from core_engine.engine.bad_words import BadWords
from core_engine.engine.images.placed import PlacedImage
from core_engine.engine.output.stop_strings import StopStrings
from core_engine.engine.pooling.task import PoolingTask


def grammar_of(params: SamplingParams) -> tuple[StructuredOutputs | None, ReplyGrammar | None]:
    """A structured output, and the grammar of a chat's reply around it. Either may be missing."""
    if isinstance(params, ReplyParams) and params.plan and not params.structured_outputs:
        return params.plan.answer, params.plan.grammar
    return cast(StructuredOutputs | None, params.structured_outputs), None


def checked_claim(owner: object, priority: object) -> tuple[str, int]:
    if not isinstance(owner, str):
        raise RequestError(f"owner must be a string, not {owner!r:.100}")
    if not isinstance(priority, Integral) or not -(2**63) <= int(priority) < 2**63:
        raise RequestError("priority must be an integer of at most 64 bits; a lower one runs sooner")
    return owner, int(priority)


@dataclass(frozen=True, kw_only=True, eq=False)
class Request:
    id: str
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams
    max_tokens: int
    """The caller's limit, or what the model's length leaves."""
    seed: int
    vocab_size: int
    eos_token_ids: frozenset[int]
    """Empty with `ignore_eos`."""
    ignored_eos_ids: frozenset[int] = frozenset()
    stops: StopStrings | None = None
    stop_tokens: Mapping[int, str] = field(default_factory=dict)
    """The stop strings that are special tokens, which the text may lack."""
    bad_words: BadWords | None = None
    allowed: IntArray | None = None
    """`allowed_token_ids` as a mask."""
    grammar_key: bytes = b""
    """The same for requests that have the same grammar."""
    cache_salt: str = ""
    prefix_keys: Sequence[int] = ()
    """For the router."""
    adapter: Adapter | None = None
    processed_logprobs: bool = False
    spans: tuple[range, ...] = ()
    """The runs of the prompt that attend both ways, in order. None is longer than the model's `longest_span`."""
    pooling: PoolingTask | None = None
    """For a pooling model, where `max_tokens` is 0."""
    stream: bool = False
    images: tuple[PlacedImage, ...] = ()
    owner: str = ""
    """Whose it is, such as an API key. Owners get equal shares of the engine."""
    group: int = 0
    """The same for the prompts of one call. An owner's calls get equal parts of its share."""
    priority: int = 0
    """Lower runs sooner."""
    room: Callable[[int], EngineError | None] | None = None
    """Told its longest output's length after each step, on the step thread. An error that it returns ends it."""
    arrival_time: float = field(default_factory=time.monotonic)

    @property
    def plan(self) -> ReplyPlan | None:
        """Of a chat's reply."""
        return self.params.plan if isinstance(self.params, ReplyParams) else None

    @cached_property
    def grammar(self) -> tuple[StructuredOutputs | None, ReplyGrammar | None]:
        return grammar_of(self.params)

    @property
    def width(self) -> int:
        """How many samples or beams are explored."""
        return self.params.best_of or self.params.n

    @property
    def ranked(self) -> bool:
        """Whether the outputs are picked, at the end, from among what was explored."""
        return self.params.use_beam_search or self.width > self.params.n

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        return tuple(sorted(self.eos_token_ids.union(self.params.stop_token_ids or ())))

    @cached_property
    def draw_settings(self) -> DrawSettings:
        params = self.params
        # Enough for one beam to fill every place, even if each way to stop is among its best.
        candidates = 2 * self.width + len(self.stop_ids) if params.use_beam_search else 0
        return DrawSettings(
            temperature=0.0 if params.use_beam_search else params.temperature,
            top_k=params.top_k,
            top_p=params.top_p,
            min_p=params.min_p,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=params.repetition_penalty,
            logit_bias=params.logit_bias or {},
            num_logprobs=0 if params.logprobs is None and (self.ranked or params.best_of) else params.logprobs,
            processed_logprobs=self.processed_logprobs,
            num_candidates=candidates,
        )

    def uniform(self, sample: int, position: int) -> float:
        """Keyed, not drawn from a stream, so that batching, preemption and drafts cannot change it."""
        digest = hashlib.blake2b(struct.pack("<qqq", self.seed, sample, position), digest_size=8).digest()
        return (int.from_bytes(digest, "little") >> 11) / 2**53
