"""One step of the model and its result. Workers keep nothing about requests between steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

IntArray: TypeAlias = "NDArray[np.int32]"


@dataclass(frozen=True, kw_only=True)
class DrawSettings:
    """The part of a draw that stays the same for a whole request. The defaults are greedy.

    Applied in this order: bias, penalties, masks, temperature, min-p, top-k, top-p.
    """

    temperature: float = 0.0
    top_k: int = 0
    """0 keeps every token."""
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    """This and the frequency penalty count generated tokens; the repetition penalty counts the prompt too."""
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    num_logprobs: int | None = None
    """Report the chosen token's logprob and this many of the highest."""
    processed_logprobs: bool = False
    """They are those of the distribution that is drawn from. Beams report the model's own."""
    num_candidates: int = 0
    """For beams: draw nothing, adjust the logprobs instead of the logits, and report this many of the best."""

    @property
    def penalized(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1.0)


@dataclass(frozen=True, kw_only=True)
class Draw:
    """Choose the token that follows one row. Several draws may name the same row."""

    row: int
    settings: DrawSettings
    uniform: float = 0.0
    """In [0, 1): the draw's only randomness."""
    history: IntArray | None = None
    """The prompt and the tokens generated so far, where the settings are penalized."""
    prompt_length: int = 0
    banned: tuple[int, ...] = ()
    allowed: IntArray | None = None
    """A grammar's mask: token t is allowed if bit t % 32 of word t // 32 is set."""


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """Prompt logprobs: score targets[i] as the token that follows row first_row + i."""

    first_row: int
    targets: IntArray
    num_logprobs: int


class Factors(NamedTuple):
    """A LoRA adapter adds up @ down to a module's weight. Its scale is in `up`."""

    down: NDArray[np.float32]
    up: NDArray[np.float32]


AdapterWeights: TypeAlias = Mapping[str, Factors]
"""By module, relative to the decoder's root."""


@dataclass(frozen=True, kw_only=True)
class ImageRows:
    """The part of an image that lies in a step."""

    key: bytes
    inputs: Mapping[str, NDArray[Any]] | None
    """Given unless the workers hold the image's embeddings. They then encode it, and hold it until it is dropped."""
    length: int
    """The rows of the whole image."""
    first: int
    """Which of them is the first here."""
    rows: IntArray
    """Where they go in the step."""
    positions: IntArray | None = None
    """[axes, rows], for multimodal rope."""


class BlockCopy(NamedTuple):
    """In every cache of one pool."""

    pool: int
    source: int
    target: int


@dataclass(frozen=True, kw_only=True)
class Step:
    token_ids: IntArray
    """[tokens]. A negative id stands for the token that draw number -1 - id chose in the step before."""
    positions: IntArray
    query_starts: IntArray
    sequence_lengths: IntArray
    block_tables: tuple[IntArray, ...]
    """One [sequences, width] table for each group of paged caches. See `AttentionBatch`."""
    block_copies: tuple[BlockCopy, ...] = ()
    """Made before anything else, in order. In a paged pool no target is also a source."""
    state_slots: IntArray | None = None
    """[sequences], for a model with state layers: where each one's state lives. At position 0 it starts from zero."""
    snapshots: tuple[tuple[int, int], ...] = ()
    """(row, slot) pairs: the state after that row is also written to that slot."""
    long_rope: IntArray | None = None
    """[sequences], for a model whose rope has a switch: 1 for those that are past it."""
    adapter_slots: IntArray | None = None
    """[sequences], with LoRA adapters: the slot of each one's, or 0."""
    adapter_loads: Sequence[tuple[int, AdapterWeights]] = ()
    """(slot, adapter) pairs, loaded before the step runs."""
    spans: tuple[tuple[int, int], ...] = ()
    """(first row, row after the last) pairs. In `bidirectional` layers, the rows of a span all see each other."""
    token_types: IntArray | None = None
    """[tokens], for an encoder: which text of a pair each belongs to. None is all zeros."""
    draws: Sequence[Draw] = ()
    scorings: Sequence[Scoring] = ()
    returned_rows: Sequence[int] = ()
    """The rows of draws whose logits go back to the driver, for its logits processors."""
    poolings: Sequence[range] = ()
    """Runs of rows, each to be pooled into one vector."""
    images: Sequence[ImageRows] = ()
    dropped_images: Sequence[bytes] = ()
    """Keys, let go of before any image is encoded."""
    rope_positions: IntArray | None = None
    """[tokens], where they differ from `positions`: with multimodal rope an image takes fewer than it has rows."""
    for_draft: bool = False
    """It runs the model that guesses, on that model's own caches."""
    hidden_slots: IntArray | None = None
    """[tokens], for multi-token prediction: the slot of the main model's first cache group whose hidden state each
    takes in. A negative one stands for the hidden state of row -1 - slot in the draft's step before."""


class TokenScore(NamedTuple):
    """Under the model's own distribution, before any bias, penalty, mask or temperature. Ranks start at 1."""

    token_id: int
    logprob: float
    rank: int


class Scores(NamedTuple):
    """One position: the token that was chosen or given, and the most likely ones in order."""

    token: TokenScore
    top: Sequence[TokenScore]


class Candidate(NamedTuple):
    """A way to extend a beam. `adjusted` is its logprob after bias, penalties and masks, and is never -inf."""

    adjusted: float
    scores: Scores


@dataclass(frozen=True, kw_only=True)
class StepResult:
    token_ids: Sequence[int]
    """One for each draw."""
    logprobs: Mapping[int, Scores] = field(default_factory=dict)
    """By draw number, where `num_logprobs` was given and `num_candidates` was not."""
    candidates: Mapping[int, Sequence[Candidate]] = field(default_factory=dict)
    """By draw number, best first."""
    scored: Sequence[Sequence[Scores]] = ()
    """For each scoring, one for each target."""
    pooled: Sequence[NDArray[np.float32]] = ()
    """For each pooling, what the model's head gives, before it is normalized or activated."""
    not_finite: Sequence[int] = ()
    """Rows that came to NaN or infinity. All that the step gave or stored for their sequences is void."""
    logits: Mapping[int, NDArray[np.float32]] = field(default_factory=dict)
    """By row, for `returned_rows`."""
    image_errors: Mapping[bytes, str] = field(default_factory=dict)
    """By key, why an image could not be encoded. Its rows are not finite."""
