"""Keeps sequences' block tables: prefix hits, growth, copy on write, and release behind a window."""

from array import array
from dataclasses import dataclass

from core_engine.contracts.attention import NULL_BLOCK
from core_engine.engine.block_pool import BlockPool
from core_engine.engine.capacity import CacheLayout
from core_engine.engine.sequence import Sequence


@dataclass(frozen=True)
class Prefix:
    """Cached blocks that hold a sequence's first `length` tokens, as far as its next query can see."""

    length: int
    tables: "list[array[int]]"


class KVCache:
    def __init__(self, layout: CacheLayout, num_blocks: int, *, prefix_caching: bool) -> None:
        self.layout = layout
        self.pool = BlockPool(num_blocks)
        self._prefix_caching = prefix_caching

    def find_prefix(self, sequence: Sequence, limit: int) -> Prefix:
        """The longest usable prefix of at most `limit` tokens."""
        layout, size = self.layout, self.layout.block_size
        count = limit // size if self._prefix_caching else 0
        found: list[list[int]] = [[] for _ in layout.windows]
        last_miss = [-1] * len(found)
        usable = 0
        for index in range(count):
            digest = sequence.digest(index, size)
            for group, blocks in enumerate(found):
                blocks.append(self.pool.find((group, digest)) or NULL_BLOCK)
                if blocks[-1] == NULL_BLOCK:
                    last_miss[group] = index
            misses = list(zip(last_miss, layout.windows, strict=True))
            if all(miss < layout.first_visible((index + 1) * size, window) for miss, window in misses):
                usable = index + 1
            elif any(miss >= layout.first_visible(count * size, window) for miss, window in misses):
                break
        tables = []
        for blocks, window in zip(found, layout.windows, strict=True):
            first = layout.first_visible(usable * size, window)
            tables.append(array("i", [NULL_BLOCK] * first + blocks[first:usable]))
        return Prefix(usable * size, tables)

    def blocks_in_use(self, prefix: Prefix) -> int:
        return sum(block in self.pool.references for table in prefix.tables for block in table)

    def attach(self, sequence: Sequence, prefix: Prefix) -> None:
        sequence.computed = prefix.length
        sequence.tables = [table[:] for table in prefix.tables]
        for table in sequence.tables:
            for block in table:
                if block != NULL_BLOCK:
                    self.pool.retain(block)

    def share(self, source: Sequence, sequence: Sequence) -> None:
        """Give `sequence` all that `source` has computed. A partial last block is copied when one of them writes."""
        self.attach(sequence, Prefix(source.computed, source.tables))

    def release(self, sequence: Sequence) -> None:
        # The end goes first, so that it is evicted before the beginning that more prompts share.
        for blocks in reversed(list(zip(*sequence.tables, strict=True))):
            for block in blocks:
                if block != NULL_BLOCK:
                    self.pool.release(block)
        sequence.tables, sequence.computed = [], 0

    def grow(self, sequence: Sequence, start: int, count: int, copies: list[tuple[int, int]]) -> int:
        """Make up to `count` slots from position `start` the sequence's own, and say how many there was room for."""
        pool, tables, size = self.pool, sequence.tables, self.layout.block_size
        index, held = start // size, len(tables[0])
        shared = [table for table in tables if index < held and pool.references[table[index]] > 1]
        if len(shared) > pool.free:
            return 0
        for table in shared:
            source, table[index] = table[index], pool.allocate()
            copies.append((source, table[index]))
            pool.release(source)
        added = min(self.layout.blocks(start + count) - held, pool.free // len(tables))
        for _ in range(added):
            for table in tables:
                table.append(pool.allocate())
        return min(count, len(tables[0]) * size - start)

    def commit(self, sequence: Sequence, computed: int) -> None:
        """Record that the tokens up to `computed` are confirmed and in the cache."""
        layout, size, before = self.layout, self.layout.block_size, sequence.computed
        sequence.computed = computed
        for group, (table, window) in enumerate(zip(sequence.tables, layout.windows, strict=True)):
            if self._prefix_caching:
                for index in range(before // size, computed // size):
                    self.pool.publish(table[index], (group, sequence.digest(index, size)))
            if window is not None:
                for index in range(layout.first_visible(before, window), layout.first_visible(computed, window)):
                    self.pool.release(table[index])
                    table[index] = NULL_BLOCK
