"""What the calls of a state layer are told of their tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

SLOTS, UNUSED_SLOT = 8, 2


@dataclass(frozen=True)
class Run:
    """One sequence's tokens in one call."""

    slot: int
    start: int
    stop: int
    snapshots: Mapping[int, int] = field(default_factory=dict)
    """By position, the slot that gets the state after it."""

    def __repr__(self) -> str:
        copies = "".join(f", after {position} copied to {slot}" for position, slot in self.snapshots.items())
        return f"(slot {self.slot}: positions {self.start} to {self.stop - 1}{copies})"


Calls = Sequence[Sequence[Run]]
PADDING = Run(0, 0, 1)


def count_tokens(runs: Sequence[Run]) -> int:
    return sum(run.stop - run.start for run in runs)


def rows_of(runs: Sequence[Run]) -> Tensor:
    return torch.tensor([[run.slot, at, run.snapshots.get(at, 0)] for run in runs for at in range(run.start, run.stop)])
