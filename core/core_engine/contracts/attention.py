"""Attention backends own the KV cache's layout, write it and attend to it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from core_engine.contracts.features import BIDIRECTIONAL, FP8_CACHE, INT8_CACHE, SINKS, SLIDING_WINDOW, SOFT_CAP
from core_engine.contracts.options import Configurable

if TYPE_CHECKING:
    from torch import Tensor

    from core_engine.contracts.step import IntArray

NULL_BLOCK = 0
"""Never live. It fills tables past their end and behind a window, and padded rows write into it."""


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """One group of layers on one rank. Devices and dtypes go by torch's names: "cuda:0", "bfloat16"."""

    device: str
    dtype: str
    """How the cache stores keys and values, without a `byte_cache`."""
    activation_dtype: str
    """Of the query, key, value and output given to `run`."""
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    block_size: int
    max_sequences: int
    """No batch has more sequences, more tokens or a longer sequence than these three."""
    max_tokens: int
    max_sequence_length: int
    sliding_window: int | None = None
    """The query at position p sees no key at or before p - sliding_window. It hides none after p."""
    soft_cap: float | None = None
    """Scaled scores become soft_cap * tanh(score / soft_cap)."""
    sinks: bool = False
    """`run` is given `sinks`."""
    bidirectional: bool = False
    """A query may see keys after its own: every batch has `last_visible`."""
    byte_cache: str | None = None
    """The cache holds "int8" or "fp8_e4m3". A token's key, and its value, have a float32 scale for each head: their
    largest magnitude over 127 or 448. They are divided by it and rounded to the nearest."""

    @property
    def features(self) -> frozenset[str]:
        needs: dict[str, object] = {
            SLIDING_WINDOW: self.sliding_window,
            SOFT_CAP: self.soft_cap,
            SINKS: self.sinks or None,
            BIDIRECTIONAL: self.bidirectional or None,
        }
        needs[INT8_CACHE if self.byte_cache == "int8" else FP8_CACHE] = self.byte_cache
        return frozenset(feature for feature, value in needs.items() if value is not None)


@dataclass(frozen=True, kw_only=True)
class AttentionBatch:
    """One step's sequences, as int32 arrays on the host. A sequence's queries are its last tokens."""

    query_starts: IntArray
    """[sequences + 1]: sequence i owns the token rows from query_starts[i] up to query_starts[i + 1]."""
    sequence_lengths: IntArray
    """[sequences], counting this step's tokens."""
    block_tables: IntArray
    """[sequences, width]: position p lives in block block_tables[i, p // block_size]. Sequences may share blocks."""
    slots: IntArray
    """[tokens]: where each row's key and value go, as block * block_size + offset."""
    captured: bool = False
    """`run` is recorded once for this number of tokens and replayed after later plans, so `plan` works in place.

    Each padding row is a sequence of its own, of length 1, in the null block.
    """
    last_visible: IntArray | None = None
    """[tokens], where the spec is `bidirectional`: the last position that each row sees.

    That is its own, or the last of the span that it is in. A span lies whole in one step.
    """


class AttentionBackend(Configurable, ABC):
    """One instance serves one group of layers. Instances that differ only in their window share caches."""

    def __init__(self, *, spec: AttentionSpec) -> None:
        self.spec = spec

    @classmethod
    def unsupported(cls, *, spec: AttentionSpec) -> list[str]:
        """The reasons why this backend cannot serve `spec`. The core has already compared devices and features."""
        return []

    @classmethod
    def default_block_size(cls) -> int:
        """The block size when the user names none. Refuse the ones you cannot use in `unsupported`."""
        return 16

    def bytes_per_block(self) -> int:
        """What one block of one layer's cache takes."""
        element = 4 if self.spec.dtype == "float32" else 2
        head = self.spec.head_dim + 4 if self.spec.byte_cache else self.spec.head_dim * element
        return 2 * self.spec.block_size * self.spec.num_kv_heads * head

    @abstractmethod
    def allocate_cache(self, *, num_blocks: int) -> Any:
        """One layer's cache, in any layout. `num_blocks` counts the null block. Leave host memory untouched."""

    @abstractmethod
    def copy_blocks(self, *, cache: Any, sources: IntArray, targets: IntArray) -> None:
        """Copy whole blocks. No target is also a source."""

    @abstractmethod
    def plan(self, *, batch: AttentionBatch) -> None:
        """Once a step, before the layers. The previous step may still be running on the device."""

    @abstractmethod
    def run(self, *, query: Tensor, key: Tensor, value: Tensor, cache: Any, out: Tensor) -> None:
        """Store every row's key and value, then attend to the cache as stored: causally, or up to `last_visible`.

        `query` and `out` are [tokens, heads, head_dim]; `key` and `value` are [tokens, kv_heads, head_dim]. Rows may
        be strided. A slot that a query may not see must not affect its result. Past a sequence's end and in the null
        block it can hold anything, NaN included; behind the window in a block that is still live, it is finite.

        With the SINKS feature it also takes `sinks`, float32 [heads]: for each head one more score in the softmax,
        which is neither scaled nor capped and has no value.
        """
