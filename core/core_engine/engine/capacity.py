"""How many blocks a sequence needs, and so how long a sequence a pool can hold."""

from bisect import bisect_right
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class CacheLayout:
    block_size: int
    windows: tuple[int | None, ...]
    """One for each cache group."""

    def blocks(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def first_visible(self, position: int, window: int | None) -> int:
        """The first block that a query at `position` reads."""
        return 0 if window is None else max(0, position - window + 1) // self.block_size

    def blocks_needed(self, length: int, *, branches: int = 1, shared: int = 0) -> int:
        """With this many blocks, `branches` sequences that have `shared` tokens in common always reach `length`.

        A window counts for one query only, since the scheduler shortens a chunk to fit.
        """
        common = shared // self.block_size
        whole = common + branches * (self.blocks(length) - common)
        return sum(whole if w is None else min(whole, branches * (self.blocks(w - 1) + 1)) for w in self.windows)

    def longest_sequence(self, num_blocks: int, limit: int) -> int:
        return bisect_right(range(1, limit + 1), num_blocks, key=self.blocks_needed)
