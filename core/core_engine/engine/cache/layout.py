"""How many blocks a sequence needs, and so how long a sequence the pools can hold."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import gt
from typing import NamedTuple


class Group(NamedTuple):
    """Paged caches that share a block table."""

    window: int | None = None
    pool: int = 0


@dataclass(frozen=True, kw_only=True)
class CacheLayout:
    block_size: int
    groups: tuple[Group, ...]
    has_state: bool = False
    """There is one more pool, the last, whose blocks are states."""
    rope_switch: int | None = None
    longest_span: int = 0

    @cached_property
    def groups_by_pool(self) -> tuple[int, ...]:
        """How many groups each paged pool has."""
        pools = [group.pool for group in self.groups]
        return tuple(pools.count(pool) for pool in sorted(set(pools)))

    @cached_property
    def growing_pools(self) -> list[int]:
        """Those that hold a sequence's every token."""
        return sorted({group.pool for group in self.groups if group.window is None})

    def blocks(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def first_visible(self, position: int, window: int | None) -> int:
        """The first block that a query at `position` reads."""
        return 0 if window is None else max(0, position - window + 1) // self.block_size

    def blocks_needed(self, length: int, *, branches: int = 1, shared: int = 0) -> tuple[int, ...]:
        """With so many in each pool, `branches` sequences that have `shared` tokens in common always reach `length`.

        A window counts for one query or one span only, since the scheduler shortens a chunk to fit.
        """
        common = shared // self.block_size
        whole = common + branches * (self.blocks(length) - common)
        needed = [0] * len(self.groups_by_pool) + [branches] * self.has_state
        ahead = max(0, self.longest_span - 1)
        for window, pool in self.groups:
            needed[pool] += whole if window is None else min(whole, branches * (self.blocks(window - 1 + ahead) + 1))
        return tuple(needed)

    def longest_sequence(self, num_blocks: Sequence[int], limit: int) -> int:
        return bisect_right(range(1, limit + 1), False, key=lambda n: any(map(gt, self.blocks_needed(n), num_blocks)))
