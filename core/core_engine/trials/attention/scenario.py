"""A few steps of a few sequences."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Scenario:
    name: str
    steps: Sequence[Mapping[str, int]]
    """How many new tokens each sequence brings, in batch order."""
    spec: Mapping[str, Any] = field(default_factory=dict)
    """What differs from a plain AttentionSpec."""
    forks: Mapping[str, tuple[str, int]] = field(default_factory=dict)
    """Sequences that begin as so many tokens of another. Full blocks are shared and a partial one is copied."""
    spans: Mapping[str, Sequence[range]] = field(default_factory=dict)
    """By sequence, the positions that attend both ways."""
    windows: tuple[int | None, ...] = (None,)
    """One backend instance for each, all on the same caches."""
    layers: int = 1
    captured_sizes: tuple[int, ...] = ()
    """Steps that fit one of these token counts are padded to it and replayed."""
    slack: float = 1.0
    """How much wider the tolerance is, where the scenario magnifies rounding errors."""
    least_tolerance: float = 0.0
    query_size: float = 1.0
    """Multiplies the random queries, so that the scores stay near one under any scale."""
