"""The scheduler's one view of a model's caches, whatever their kinds."""

from collections import abc

from core_engine.contracts.step import BlockCopy
from core_engine.engine.cache.block_pool import BlockPool
from core_engine.engine.cache.kind import CacheKind
from core_engine.engine.cache.layout import CacheLayout
from core_engine.engine.cache.paged import PagedBlocks
from core_engine.engine.cache.sequence import Sequence
from core_engine.engine.cache.states import States


class CacheManager:
    def __init__(self, layout: CacheLayout, num_blocks: abc.Sequence[int], *, prefix_caching: bool) -> None:
        self.layout = layout
        self.pools = [BlockPool(size) for size in num_blocks]
        self._prefix_caching = prefix_caching
        self._paged = PagedBlocks(layout, self.pools, prefix_caching=prefix_caching)
        self._kinds: list[CacheKind] = [self._paged] if layout.groups else []
        self.states = None
        if layout.has_state:
            self.states = States(layout.block_size, self.pools[-1], len(self.pools) - 1, prefix_caching=prefix_caching)
            self._kinds.append(self.states)

    @property
    def free(self) -> list[int]:
        return [pool.free for pool in self.pools]

    def emptied(self) -> "CacheManager":
        return CacheManager(self.layout, [pool.size for pool in self.pools], prefix_caching=self._prefix_caching)

    def admit(self, sequence: Sequence, limit: int, needed: abc.Sequence[int]) -> bool:
        """If the pools have the `needed` blocks, give it its longest cached prefix of at most `limit` tokens."""
        sequence.set_long(self.is_past_switch(len(sequence.token_ids)))
        blocks = limit // self.layout.block_size if self._prefix_caching else 0
        hits = [[0, *kind.hits(sequence, blocks)] for kind in self._kinds]
        length = max(hit for hit in set(hits[0]).intersection(*hits[1:]) if sequence.last_cut(hit) == hit)

        free = self.free
        for table, (_, pool) in zip(self._paged.tables_of_hit(sequence, length), self.layout.groups, strict=True):
            free[pool] += sum(block in self.pools[pool].references for block in table)  # shared, and so costing nothing
        if any(wanted > there for wanted, there in zip(needed, free, strict=True)):
            return False
        for kind in self._kinds:
            kind.attach(sequence, length)
        sequence.computed, sequence.is_cached = length, True
        sequence.worth_keeping.add(hits[0][-1])  # prompts part ways there, so more of them may come
        return True

    def is_past_switch(self, length: int) -> bool:
        return self.layout.rope_switch is not None and length > self.layout.rope_switch

    def share(self, source: Sequence, sequence: Sequence) -> None:
        sequence.set_long(source.is_long)
        sequence.computed, sequence.is_cached = source.computed, True
        for kind in self._kinds:
            kind.share(source, sequence)

    def can_extend(self, sequences: int) -> bool:
        """Whether so many sequences that are decoding can each take one more token."""
        by_pool = zip(self.pools, self.layout.groups_by_pool, strict=False)
        return all(pool.free >= sequences * groups for pool, groups in by_pool)

    def grow(self, sequence: Sequence, start: int, count: int, copies: list[BlockCopy]) -> int:
        """Make room for up to `count` tokens from position `start`, and say for how many there was."""
        for kind in self._kinds:
            count = kind.room(sequence, start, count)
        if sequence.spans:
            count = sequence.last_cut(start + count) - start
        for kind in self._kinds if count else ():
            kind.grow(sequence, start, count, copies)
        return count

    def grow_for_guesses(self, sequence: Sequence, count: int, copies: list[BlockCopy]) -> int:
        """As `grow`, past the known tokens, which have their room. Each guess needs a state to go back to."""
        known = len(sequence.token_ids)
        count = self.grow(sequence, known, min(count, self.states.room_for_guesses) if self.states else count, copies)
        if self.states and count:
            self.states.plan_guesses(sequence, count)
            self.states.plan_snapshots(sequence, known, known + count)
        return count

    def commit(self, sequence: Sequence, computed: int) -> None:
        """Record that the tokens up to `computed` are confirmed and in the cache."""
        for kind in self._kinds:
            kind.commit(sequence, computed)
        sequence.computed = computed

    def release(self, sequence: Sequence) -> None:
        for kind in self._kinds:
            kind.release(sequence)
        sequence.computed, sequence.is_cached = 0, False
