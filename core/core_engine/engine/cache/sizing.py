"""Shares a budget of bytes out among the pools. Each also has a null block, which the budget does not count."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from operator import mul

from core_engine.engine.cache.layout import CacheLayout

_MAX_SLOTS = 2**31 - 1
_FEWEST_SEQUENCES_CACHED = 16
STATES_FOR_A_SEQUENCE = 4
"""Its own, and snapshots at the end of its prompt and of its reply."""
_FEWEST_STATES = 16
_MOST_RESERVED = 1 / 3


@dataclass(frozen=True, kw_only=True)
class Demand:
    length: int
    sequences: int
    step_tokens: int
    is_length_stated: bool = False
    is_budget_stated: bool = False


def total_bytes(num_blocks: Sequence[int], block_bytes: Sequence[int]) -> int:
    return sum(map(mul, num_blocks, block_bytes))


def blocks_within(budget: int, block_bytes: Sequence[int], layout: CacheLayout, demand: Demand) -> tuple[int, ...]:
    """First a reserve for the pools that do not grow with a sequence, and what the longest sequence that fits needs.

    The pools get equal shares of the rest, as far as they can use it.
    """
    reserve = _reserve(budget, block_bytes, layout, demand)

    def sizes_for(length: int) -> list[int]:
        return list(map(max, layout.blocks_needed(length), reserve))

    if total_bytes(sizes_for(demand.length if demand.is_length_stated else 1), block_bytes) > budget:
        reserve = [0] * len(reserve)
    longest = bisect_right(range(1, demand.length + 1), budget, key=lambda n: total_bytes(sizes_for(n), block_bytes))
    sizes, limits = sizes_for(longest) if longest else reserve, _limits(layout, demand)
    by_appetite = sorted(range(len(sizes)), key=lambda pool: (limits[pool] - sizes[pool]) * block_bytes[pool])
    for served, pool in enumerate(by_appetite):
        share = max(0, budget - total_bytes(sizes, block_bytes)) // (len(sizes) - served)
        sizes[pool] = min(limits[pool], sizes[pool] + share // block_bytes[pool])
    return tuple(sizes)


def _reserve(budget: int, block_bytes: Sequence[int], layout: CacheLayout, demand: Demand) -> list[int]:
    """Without it one very long sequence would be all that fits, and others could never run beside each other."""
    sequences, growing = min(demand.sequences, _FEWEST_SEQUENCES_CACHED), layout.growing_pools
    needed = layout.blocks_needed(demand.length)
    wanted = [
        0 if pool in growing else sequences * needed[pool] + groups * layout.blocks(demand.step_tokens)
        for pool, groups in enumerate(layout.groups_by_pool)
    ] + [sequences * STATES_FOR_A_SEQUENCE] * layout.has_state
    share = min(1.0, _MOST_RESERVED * budget / max(1, total_bytes(wanted, block_bytes)))
    return [max(0, int(blocks * share)) for blocks in wanted]


def _limits(layout: CacheLayout, demand: Demand) -> list[int]:
    most, sequences = _MAX_SLOTS // layout.block_size - 1, max(demand.sequences, _FEWEST_SEQUENCES_CACHED)
    each = [layout.blocks(demand.length) * groups for groups in layout.groups_by_pool]
    limits = [min(most, sequences * blocks) for blocks in each + [STATES_FOR_A_SEQUENCE] * layout.has_state]
    if demand.is_budget_stated:  # then all of it is used, to cache more prefixes
        for pool in layout.growing_pools or [0]:
            limits[pool] = most
    return limits


def blocks_as_stated(count: int, block_bytes: Sequence[int], layout: CacheLayout) -> tuple[int, ...]:
    """`count` in each paged pool. States get as many bytes as those have together."""
    count = min(count, _MAX_SLOTS // layout.block_size - 1)
    paged = (count,) * len(layout.groups_by_pool)
    if not layout.has_state:
        return paged
    return (*paged, max(_FEWEST_STATES, total_bytes(paged, block_bytes) // block_bytes[-1]) if paged else count)
