"""Gives kernels a packed weight in a form that they take, and keeps count of what that costs."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from core_engine.contracts.features import PACKED_EMBEDDINGS
from core_engine.contracts.packed import PackedWeight


@dataclass
class Lowering:
    claimed: frozenset[str]
    """The kernels' features."""
    _lacking: set[str] = field(default_factory=set)
    _stored_bytes: int = 0
    _held_bytes: int = 0

    def fitted(self, weight: PackedWeight, dtype: torch.dtype, *, table: bool = False) -> Tensor | PackedWeight:
        lacking = weight.features.union([PACKED_EMBEDDINGS] * table) - self.claimed
        if not lacking:
            return weight
        packed = None if PACKED_EMBEDDINGS in lacking else weight.within(self.claimed)
        held = packed or _dense(weight, dtype)
        self._lacking |= lacking
        self._stored_bytes += _size(weight)
        self._held_bytes += _size(held)
        return held

    def cost(self) -> str | None:
        """Of the whole model, since weights are fitted before a rank takes its share."""
        if not self._lacking:
            return None
        return (
            f"lack {', '.join(sorted(self._lacking))}, so {self._stored_bytes / 1e6:,.1f} MB of weights are held in "
            f"another form, which takes at least {self._held_bytes / 1e6:,.1f} MB and may be slower"
        )


def _dense(weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    """A few rows at a time, as a whole table would take gigabytes in float32."""
    dense, rows = torch.empty(weight.shape, dtype=dtype), 2048
    for start in range(0, len(dense), rows):
        dense[start : start + rows] = weight.outputs(start, start + rows).dequantize()
    return dense


def _size(weight: Tensor | PackedWeight) -> int:
    if isinstance(weight, Tensor):
        return weight.nbytes
    parts = (weight.scales, weight.zeros, weight.offsets, weight.super_scales, weight.super_offsets)
    return weight.codes.numel() * weight.bits // 8 + sum(p.nbytes for p in parts if p is not None and any(p.stride()))
