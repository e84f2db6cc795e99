"""Reference-counted cache blocks, and the index that finds a full block again by its content."""

from collections import OrderedDict
from collections.abc import Hashable


class BlockPool:
    """Blocks are numbered from 1; 0 is the null block. Every operation takes constant time."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.references: dict[int, int] = {}
        self._touched = 0
        self._empty: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._block_by_key: dict[Hashable, int] = {}
        self._key_by_block: dict[int, Hashable] = {}

    @property
    def free(self) -> int:
        return self.size - len(self.references)

    def allocate(self) -> int:
        """Used memory first, so that pages are touched only as needed; cached content last, the oldest first."""
        if self._empty:
            block = self._empty.pop()
        elif self._touched < self.size:
            block = self._touched = self._touched + 1
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_by_key[self._key_by_block.pop(block)]
        self.references[block] = 1
        return block

    def retain(self, block: int) -> None:
        """Add a reference to a block that is in use, or that `find` returned."""
        if block in self.references:
            self.references[block] += 1
        else:
            del self._evictable[block]
            self.references[block] = 1

    def release(self, block: int) -> None:
        self.references[block] -= 1
        if self.references[block]:
            return
        del self.references[block]
        if block in self._key_by_block:
            self._evictable[block] = None
        else:
            self._empty.append(block)

    def publish(self, block: int, key: Hashable) -> None:
        if key not in self._block_by_key:
            self._block_by_key[key] = block
            self._key_by_block[block] = key

    def withdraw(self, block: int) -> None:
        """Its content can no longer be found."""
        if block in self._key_by_block:
            del self._block_by_key[self._key_by_block.pop(block)]
        if block in self._evictable:
            del self._evictable[block]
            self._empty.append(block)

    def is_published(self, block: int) -> bool:
        return block in self._key_by_block

    def find(self, key: Hashable) -> int | None:
        return self._block_by_key.get(key)
