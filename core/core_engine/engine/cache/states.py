"""Keeps sequences' states, and snapshots of them.

A state cannot be cut at a block or rolled back. So a step also writes it to other slots on its way: at the block
boundaries from which a later prompt may go on, and before each guessed token. Snapshots only ever take free slots.
"""

from core_engine.contracts.attention import NULL_BLOCK
from core_engine.contracts.step import BlockCopy
from core_engine.engine.cache.block_pool import BlockPool
from core_engine.engine.cache.kind import CacheKind
from core_engine.engine.cache.sequence import Sequence

_REWRITTEN_TAIL = 16
"""Templates open a reply with a few tokens that they drop from the next turn's prompt."""


class States(CacheKind):
    def __init__(self, block_size: int, pool: BlockPool, number: int, *, prefix_caching: bool) -> None:
        self._size, self._pool, self._number, self._prefix_caching = block_size, pool, number, prefix_caching
        self._provisional: set[int] = set()
        """Snapshots that give way to their sequence's next one."""

    def hits(self, sequence: Sequence, blocks: int) -> list[int]:
        lengths = range(self._size, blocks * self._size + 1, self._size)
        return [length for length in lengths if self._find(sequence, length)]

    def attach(self, sequence: Sequence, length: int) -> None:
        if length:
            sequence.state = self._find(sequence, length)
            self._pool.retain(sequence.state)
            self._provisional.discard(sequence.state)
        last = len(sequence.token_ids) - 1
        sequence.worth_keeping = {(last - tail) // self._size * self._size for tail in (0, _REWRITTEN_TAIL)}

    def share(self, source: Sequence, sequence: Sequence) -> None:
        sequence.state, sequence.latest_snapshot = source.state, source.latest_snapshot
        if sequence.state:
            self._pool.retain(sequence.state)

    def room(self, sequence: Sequence, start: int, count: int) -> int:
        return count if self._pool.free or self._pool.references.get(sequence.state) == 1 else 0

    def grow(self, sequence: Sequence, start: int, count: int, copies: list[BlockCopy]) -> None:
        pool, source = self._pool, sequence.state
        if not source:
            sequence.state = self._allocate()
        elif not pool.free:
            pool.withdraw(source)
        elif pool.references[source] > 1 or pool.is_published(source):
            sequence.state = self._allocate()
            copies.append(BlockCopy(self._number, source, sequence.state))
            pool.release(source)

    @property
    def room_for_guesses(self) -> int:
        """They leave most of a small pool to the snapshots that save whole prompts."""
        return min(self._pool.free, 1 + self._pool.size // 4)

    def plan_guesses(self, sequence: Sequence, count: int) -> None:
        """A snapshot before each of the tokens that follow the known ones."""
        known, sequence.is_guessing = len(sequence.token_ids), True
        for length in range(known, known + count):
            sequence.snapshots[length] = sequence.snapshots.get(length) or self._allocate()

    def plan_snapshots(self, sequence: Sequence, start: int, stop: int) -> None:
        """For the prefix cache, in a step from `start` to `stop`."""
        known, snapshots = len(sequence.token_ids), sequence.snapshots
        for length in (
            sorted({*sequence.worth_keeping, stop // self._size * self._size}) if self._prefix_caching else ()
        ):
            is_new = start < length <= stop and length not in snapshots
            if is_new and self._pool.free and not (length <= known and self._refresh(sequence, length)):
                snapshots[length] = self._allocate()

    def commit(self, sequence: Sequence, computed: int) -> None:
        # Without guesses, those past `computed` belong to a step that runs ahead.
        for length in sorted(length for length in sequence.snapshots if length <= computed or sequence.is_guessing):
            slot = sequence.snapshots.pop(length)
            if self._prefix_caching and length <= computed and length % self._size == 0:
                self._publish(sequence, length, slot)
            if length == computed and sequence.is_guessing:
                slot, sequence.state = sequence.state, slot
            self._pool.release(slot)
        sequence.is_guessing = False

    def release(self, sequence: Sequence) -> None:
        for slot in filter(None, [sequence.state, *sequence.snapshots.values()]):
            self._pool.release(slot)
        sequence.state, sequence.snapshots, sequence.is_guessing = NULL_BLOCK, {}, False

    def _allocate(self) -> int:
        self._provisional.discard(slot := self._pool.allocate())
        return slot

    def _find(self, sequence: Sequence, length: int) -> int:
        return self._pool.find(sequence.digest(length // self._size - 1, self._size)) or NULL_BLOCK

    def _refresh(self, sequence: Sequence, length: int) -> bool:
        """Whether that snapshot exists already. It then counts as just used, and stays for this sequence's sake."""
        if slot := self._find(sequence, length):
            self._provisional.discard(slot)
            self._pool.retain(slot)
            self._pool.release(slot)
        return bool(slot)

    def _publish(self, sequence: Sequence, length: int, slot: int) -> None:
        if self._refresh(sequence, length):
            return
        self._pool.publish(slot, digest := sequence.digest(length // self._size - 1, self._size))
        if length not in sequence.worth_keeping:
            if (earlier := self._pool.find(sequence.latest_snapshot)) in self._provisional:
                self._pool.withdraw(earlier)
            self._provisional.add(slot)
            sequence.latest_snapshot = digest
