"""The one form in which quantization plugins hand weights to kernels."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from core_engine.contracts import features

if TYPE_CHECKING:
    from torch import Tensor

FloatCode = Literal["e4m3", "e5m2", "e2m1"]

_BY_GROUP = ("scales", "zeros", "offsets")
_BY_SUPER_GROUP = ("super_scales", "super_offsets")
_BY_OUTPUT = ("codes", *_BY_GROUP, *_BY_SUPER_GROUP)
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True, kw_only=True, eq=False)
class PackedWeight:
    """A linear layer's [outputs, inputs] weight, on the host, on its way to a device's own layout.

    With g = groups[k], the weight at [n, k] is level * scales[n, g] + offsets[n, g]. The level of the code c is
    c - zeros[n, g], or code_book[c], or c's bits read as `floats`. Exactly one of the three is given, or none beside
    offsets, and then the level is c. Any tensor may have any strides, so a constant can be an expanded one.

    Kernels see what is marked with a feature only if they claim it.
    """

    codes: Tensor
    """uint8 [outputs, inputs], one code a byte."""
    bits: int
    """2, 3, 4 or 8. FIVE_AND_SIX_BITS: or those."""
    scales: Tensor
    """[outputs, groups], in a floating type that holds them exactly. BYTE_SCALES: or in any type of one byte."""
    groups: Tensor
    """int32 [inputs]. Groups may be scattered (act-order), uneven or empty (a shard)."""
    zeros: Tensor | None = None
    """uint8 [outputs, groups]."""
    code_book: Tensor | None = None
    """float32 [2 ** bits]."""
    floats: FloatCode | None = None
    """FLOAT_CODES: the bits of exponent and mantissa that follow the sign. Every code is finite."""
    offsets: Tensor | None = None
    """FLOAT_OFFSETS: [outputs, groups], in the types that scales may have."""
    super_groups: Tensor | None = None
    """TWO_LEVEL_SCALES: int32 [groups]. With s = super_groups[g], a scale is scales[n, g] * super_scales[n, s]."""
    super_scales: Tensor | None = None
    """[outputs, super groups], in a floating type of 16 or 32 bits."""
    super_offsets: Tensor | None = None
    """As `super_scales`, for the offsets. Given if both they and `super_groups` are."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1]

    @property
    def features(self) -> frozenset[str]:
        """What kernels must claim, beside PACKED_WEIGHTS, to be given this weight as it is."""
        needs = {
            features.FIVE_AND_SIX_BITS: self.bits in (5, 6),
            features.FLOAT_CODES: self.floats is not None,
            features.FLOAT_OFFSETS: self.offsets is not None,
            features.BYTE_SCALES: any(part.itemsize == 1 for part in (self.scales, self.offsets) if part is not None),
            features.TWO_LEVEL_SCALES: self.super_groups is not None,
        }
        return frozenset(feature for feature, needed in needs.items() if needed)

    def levels(self) -> Tensor | None:
        """float32 [2 ** bits]: the code book, or that of the floats, with 0 for a code that is not finite."""
        import torch

        if self.floats is None:
            return self.code_book
        if self.floats == "e2m1":
            return torch.tensor([*_E2M1, *(-level for level in _E2M1)], dtype=torch.float32, device=self.codes.device)
        codes = torch.arange(256, dtype=torch.uint8, device=self.codes.device)
        dtype = torch.float8_e4m3fn if self.floats == "e4m3" else torch.float8_e5m2
        return codes.view(dtype).float().nan_to_num(0, 0, 0)

    def flattened(self) -> PackedWeight:
        """The same weight with one level of scales and offsets, in float32."""

        def product(part: Tensor, factors: Tensor | None) -> Tensor:
            return part.float() if factors is None else part.float() * factors.float()[:, self.super_groups]

        return replace(
            self,
            scales=product(self.scales, self.super_scales),
            offsets=None if self.offsets is None else product(self.offsets, self.super_offsets),
            super_groups=None,
            super_scales=None,
            super_offsets=None,
        )

    def dequantize(self) -> Tensor:
        """The dense float32 weight."""
        flat, table = self.flattened(), self.levels()
        dense = self.codes.float() if table is None else table[self.codes.int()]
        if self.zeros is not None:
            dense -= self.zeros[:, self.groups]
        dense *= flat.scales[:, self.groups]
        return dense if flat.offsets is None else dense.add_(flat.offsets[:, self.groups])

    def within(self, claimed: Collection[str]) -> PackedWeight | None:
        """The same numbers in a form that needs only these features, and so more memory. None if there is none."""
        import torch

        weight, lacking = self, self.features.difference(claimed)
        if features.FLOAT_OFFSETS in lacking:
            return None
        if lacking & {features.BYTE_SCALES, features.TWO_LEVEL_SCALES}:
            weight = weight.flattened()
        if features.FLOAT_CODES in lacking:
            weight = replace(weight, floats=None, code_book=weight.levels())
        if features.FIVE_AND_SIX_BITS in lacking:
            book = weight.code_book
            padded = None if book is None else torch.nn.functional.pad(book, (0, 256 - len(book)))
            weight = replace(weight, bits=8, code_book=padded)
        return weight

    def outputs(self, start: int, stop: int) -> PackedWeight:
        return self._changed(_BY_OUTPUT, lambda part: part[start:stop])

    def select(self, rows: Sequence[int] | Tensor) -> PackedWeight:
        """These outputs, in this order."""
        return self._changed(_BY_OUTPUT, lambda part: part[rows])

    def inputs(self, start: int, stop: int) -> PackedWeight:
        used, groups = self.groups[start:stop].unique(return_inverse=True)
        share = replace(self, codes=self.codes[:, start:stop], groups=groups.int())
        share = share._changed(_BY_GROUP, lambda part: part[:, used])
        if self.super_groups is None:
            return share
        supers, super_groups = self.super_groups[used].unique(return_inverse=True)
        return replace(share, super_groups=super_groups.int())._changed(_BY_SUPER_GROUP, lambda part: part[:, supers])

    def clone(self) -> PackedWeight:
        """Apart from the weight that this one may be a view of."""
        return self._changed(_BY_OUTPUT, lambda part: part.clone())

    def to(self, device: str) -> PackedWeight:
        return self._changed((*_BY_OUTPUT, "groups", "super_groups", "code_book"), lambda part: part.to(device))

    def stacks_with(self, other: PackedWeight) -> bool:
        """Whether the two can be one weight that has the outputs of both."""

        def layout(part: Tensor | None) -> object:
            # Wider types are promoted exactly, and those of one byte are not.
            return part is not None and (part.shape[1], part.dtype if part.itemsize == 1 else None)

        def same(ours: Tensor | None, theirs: Tensor | None) -> bool:
            return ours is theirs or (ours is not None and theirs is not None and ours.equal(theirs))

        return (
            (self.bits, self.floats) == (other.bits, other.floats)
            and all(layout(getattr(self, name)) == layout(getattr(other, name)) for name in _BY_OUTPUT)
            and all(same(getattr(self, name), getattr(other, name)) for name in ("groups", "super_groups", "code_book"))
        )

    @staticmethod
    def stack(weights: Sequence[PackedWeight]) -> PackedWeight:
        """The outputs of weights that `stacks_with` accepts, one after another."""
        import torch

        names = [name for name in _BY_OUTPUT if getattr(weights[0], name) is not None]
        parts: dict[str, Any] = {name: torch.cat([getattr(weight, name) for weight in weights]) for name in names}
        return replace(weights[0], **parts)

    def _changed(self, names: Sequence[str], change: Callable[[Tensor], Tensor]) -> PackedWeight:
        parts: dict[str, Any] = {name: change(part) for name in names if (part := getattr(self, name)) is not None}
        return replace(self, **parts)
