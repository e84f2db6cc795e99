"""What the kinds of cache have in common. One that a layer shares with an earlier one needs no blocks."""

from abc import ABC, abstractmethod

from core_engine.contracts.step import BlockCopy
from core_engine.engine.cache.sequence import Sequence


class CacheKind(ABC):
    @abstractmethod
    def hits(self, sequence: Sequence, blocks: int) -> list[int]:
        """The lengths, of up to so many blocks, from which the sequence could go on with what is cached. Ascending."""

    @abstractmethod
    def attach(self, sequence: Sequence, length: int) -> None:
        """Take hold of a hit."""

    @abstractmethod
    def share(self, source: Sequence, sequence: Sequence) -> None:
        """Give `sequence` all that `source` has computed. What either then writes to is copied first."""

    @abstractmethod
    def room(self, sequence: Sequence, start: int, count: int) -> int:
        """For how many of `count` tokens from position `start` there are blocks."""

    @abstractmethod
    def grow(self, sequence: Sequence, start: int, count: int, copies: list[BlockCopy]) -> None:
        """Make the blocks for tokens that there is room for the sequence's own."""

    @abstractmethod
    def commit(self, sequence: Sequence, computed: int) -> None:
        """The tokens from `sequence.computed` up to `computed` are confirmed, and any guesses after them are wrong."""

    @abstractmethod
    def release(self, sequence: Sequence) -> None: ...
