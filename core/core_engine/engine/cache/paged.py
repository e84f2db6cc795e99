"""Keeps sequences' block tables: prefix hits, growth, copy on write, and release behind a window."""

from array import array

from core_engine.contracts.attention import NULL_BLOCK
from core_engine.contracts.step import BlockCopy
from core_engine.engine.cache.block_pool import BlockPool
from core_engine.engine.cache.kind import CacheKind
from core_engine.engine.cache.layout import CacheLayout
from core_engine.engine.cache.sequence import Sequence


class PagedBlocks(CacheKind):
    def __init__(self, layout: CacheLayout, pools: list[BlockPool], *, prefix_caching: bool) -> None:
        self._layout, self._size, self._prefix_caching = layout, layout.block_size, prefix_caching
        self._pools = pools
        self._groups = [(window, pools[pool]) for window, pool in layout.groups]

    def hits(self, sequence: Sequence, blocks: int) -> list[int]:
        first_visible, size = self._layout.first_visible, self._size
        last_miss, lengths = [-1] * len(self._groups), []
        for index in range(blocks):
            digest = sequence.digest(index, size)
            for group, (_, pool) in enumerate(self._groups):
                if pool.find((group, digest)) is None:
                    last_miss[group] = index
            misses = [(miss, window) for miss, (window, _) in zip(last_miss, self._groups, strict=True)]
            if all(miss < first_visible((index + 1) * size, window) for miss, window in misses):
                lengths.append((index + 1) * size)
            elif any(miss >= first_visible(blocks * size, window) for miss, window in misses):
                break
        return lengths

    def tables_of_hit(self, sequence: Sequence, length: int) -> "list[array[int]]":
        """As far back as the next query can see."""
        tables = []
        for group, (window, pool) in enumerate(self._groups):
            first = self._layout.first_visible(length, window)
            keys = ((group, sequence.digest(index, self._size)) for index in range(first, length // self._size))
            tables.append(array("i", [NULL_BLOCK] * first + [pool.find(key) or NULL_BLOCK for key in keys]))
        return tables

    def attach(self, sequence: Sequence, length: int) -> None:
        self._hold(sequence, self.tables_of_hit(sequence, length))

    def share(self, source: Sequence, sequence: Sequence) -> None:
        self._hold(sequence, [table[:] for table in source.tables])

    def room(self, sequence: Sequence, start: int, count: int) -> int:
        index, held = start // self._size, len(sequence.tables[0])
        free = [pool.free for pool in self._pools]
        if index < held:
            for table, (_, number) in zip(sequence.tables, self._layout.groups, strict=True):
                free[number] -= self._pools[number].references[table[index]] > 1
        added = min(blocks // groups for blocks, groups in zip(free, self._layout.groups_by_pool, strict=False))
        return 0 if added < 0 else min(count, (held + added) * self._size - start)

    def grow(self, sequence: Sequence, start: int, count: int, copies: list[BlockCopy]) -> None:
        index, held = start // self._size, len(sequence.tables[0])
        for table, (_, number) in zip(sequence.tables, self._layout.groups, strict=True):
            pool = self._pools[number]
            if index < held and pool.references[table[index]] > 1:
                source, table[index] = table[index], pool.allocate()
                copies.append(BlockCopy(number, source, table[index]))
                pool.release(source)
        for _ in range(self._layout.blocks(start + count) - held):
            for table, (_, pool) in zip(sequence.tables, self._groups, strict=True):
                table.append(pool.allocate())

    def commit(self, sequence: Sequence, computed: int) -> None:
        first_visible, size, before = self._layout.first_visible, self._size, sequence.computed
        for group, (table, (window, pool)) in enumerate(zip(sequence.tables, self._groups, strict=True)):
            if self._prefix_caching:
                for index in range(before // size, computed // size):
                    pool.publish(table[index], (group, sequence.digest(index, size)))
            if window is not None:
                for index in range(first_visible(before, window), first_visible(computed, window)):
                    pool.release(table[index])
                    table[index] = NULL_BLOCK

    def release(self, sequence: Sequence) -> None:
        # The end goes first, so that it is evicted before the beginning that more prompts share.
        for blocks in reversed(list(zip(*sequence.tables, strict=True))):
            for block, (_, pool) in zip(blocks, self._groups, strict=True):
                if block != NULL_BLOCK:
                    pool.release(block)
        sequence.tables = []

    def _hold(self, sequence: Sequence, tables: "list[array[int]]") -> None:
        sequence.tables = tables
        for table, (_, pool) in zip(tables, self._groups, strict=True):
            for block in table:
                if block != NULL_BLOCK:
                    pool.retain(block)
