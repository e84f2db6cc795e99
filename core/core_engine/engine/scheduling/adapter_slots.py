"""Which LoRA adapter each of a replica's slots holds. Slots are numbered from 1, and 0 is the base model."""

from collections.abc import Iterable, Sequence

from core_engine.contracts.step import AdapterWeights
from core_engine.engine.adapters import Adapter


class AdapterSlots:
    def __init__(self, count: int) -> None:
        self.count = count
        self._slots: dict[str, int] = {}
        """By digest, least recently used first."""

    def clear(self) -> None:
        self._slots.clear()

    def can_hold(self, adapters: Iterable[Adapter | None]) -> bool:
        return len({adapter.digest for adapter in adapters if adapter}) <= self.count

    def place(self, adapters: Sequence[Adapter | None]) -> tuple[list[int], list[tuple[int, AdapterWeights]]]:
        """The slots of one step's adapters, and what must be loaded for it."""
        wanted, slots, loads = {one.digest: one for one in adapters if one}, self._slots, []
        for digest in wanted.keys() & slots.keys():
            slots[digest] = slots.pop(digest)
        for digest, adapter in wanted.items():
            if digest not in slots:
                slots[digest] = len(slots) + 1 if len(slots) < self.count else slots.pop(next(iter(slots)))
                loads.append((slots[digest], adapter.weights))
        return [slots[one.digest] if one else 0 for one in adapters], loads
