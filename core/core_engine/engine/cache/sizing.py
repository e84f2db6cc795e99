"""Shares a budget of bytes out among the pools. Each also has a null block, which the budget does not count."""

from bisect import bisect_right
from collections.abc import Sequence
from operator import mul

from core_engine.engine.cache.layout import CacheLayout

_MAX_SLOTS = 2**31 - 1
_FEWEST_SEQUENCES_CACHED = 16
_STATES_FOR_A_SEQUENCE = 4
"""Its own, and snapshots at the end of its prompt and of its reply."""
_FEWEST_STATES = 16


def total_bytes(num_blocks: Sequence[int], block_bytes: Sequence[int]) -> int:
    return sum(map(mul, num_blocks, block_bytes))


def blocks_within(
    budget: int, block_bytes: Sequence[int], layout: CacheLayout, *, length: int, sequences: int | None = None
) -> tuple[int, ...]:
    """First what one sequence of `length` needs, or the longest that fits. The pools get equal shares of the rest.

    With `sequences`, no pool gets more than so many could use.
    """

    def cost(tokens: int) -> int:
        return total_bytes(layout.blocks_needed(tokens), block_bytes)

    longest = bisect_right(range(1, length + 1), budget, key=cost)
    sizes = list(layout.blocks_needed(longest)) if longest else [0] * len(block_bytes)
    limits = [_MAX_SLOTS // layout.block_size - 1] * len(sizes)
    if sequences is not None:
        each = [layout.blocks(length) * groups for groups in layout.groups_by_pool] + [_STATES_FOR_A_SEQUENCE]
        limits = [
            min(most, one * max(sequences, _FEWEST_SEQUENCES_CACHED)) for most, one in zip(limits, each, strict=False)
        ]
    by_appetite = sorted(range(len(sizes)), key=lambda pool: (limits[pool] - sizes[pool]) * block_bytes[pool])
    for served, pool in enumerate(by_appetite):
        share = max(0, budget - total_bytes(sizes, block_bytes)) // (len(sizes) - served)
        sizes[pool] = min(limits[pool], sizes[pool] + share // block_bytes[pool])
    return tuple(sizes)


def blocks_as_stated(count: int, block_bytes: Sequence[int], layout: CacheLayout) -> tuple[int, ...]:
    """`count` in each paged pool. States get as many bytes as those have together."""
    count = min(count, _MAX_SLOTS // layout.block_size - 1)
    paged = (count,) * len(layout.groups_by_pool)
    if not layout.has_state:
        return paged
    return (*paged, max(_FEWEST_STATES, total_bytes(paged, block_bytes) // block_bytes[-1]) if paged else count)
