"""What the engine knows of a model before it reads any weight."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class CacheGroup:
    """Layers that share a block table. Layer `layers[i]` of every group lives in the i-th cache."""

    window: int | None
    layers: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class ModelDescription:
    """It can be pickled, and a worker on another host finds the weights from it."""

    source: str
    revision: str | None
    architecture: str
    dtype: str
    vocab_size: int
    max_positions: int
    eos_token_ids: frozenset[int]
    num_heads: int
    num_kv_heads: int
    head_dim: int
    attention_scale: float
    soft_cap: float | None
    cache_groups: tuple[CacheGroup, ...]
    quantization: str | None
    quantization_settings: Mapping[str, Any]
    quantize_on_load: bool
