"""The one form in which quantization plugins hand weights to kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True, eq=False)
class PackedWeight:
    """A linear layer's [outputs, inputs] weight, on the host, on its way to a device's own layout.

    With g = groups[k], the weight at [n, k] is (codes[n, k] - zeros[n, g]) * scales[n, g], or, with a code book,
    code_book[codes[n, k]] * scales[n, g]. Exactly one of `zeros` and `code_book` is given.
    """

    codes: Tensor
    """uint8 [outputs, inputs], one code a byte, with any strides."""
    bits: int
    """2, 3, 4 or 8."""
    scales: Tensor
    """[outputs, groups], in the floating type that holds them exactly."""
    groups: Tensor
    """int32 [inputs]. Groups may be scattered (act-order), uneven or empty (a shard)."""
    zeros: Tensor | None = None
    """uint8 [outputs, groups]."""
    code_book: Tensor | None = None
    """float32 [2 ** bits]."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1]

    def dequantize(self) -> Tensor:
        """The dense float32 weight."""
        if self.zeros is not None:
            levels = self.codes.float() - self.zeros[:, self.groups]
        elif self.code_book is not None:
            levels = self.code_book[self.codes.int()]
        else:
            raise ValueError("a PackedWeight needs either zeros or a code_book")
        return levels * self.scales.float()[:, self.groups]

    def outputs(self, start: int, stop: int) -> PackedWeight:
        zeros = None if self.zeros is None else self.zeros[start:stop]
        return replace(self, codes=self.codes[start:stop], scales=self.scales[start:stop], zeros=zeros)

    def inputs(self, start: int, stop: int) -> PackedWeight:
        used, groups = self.groups[start:stop].unique(return_inverse=True)
        zeros = None if self.zeros is None else self.zeros[:, used]
        return replace(
            self, codes=self.codes[:, start:stop], scales=self.scales[:, used], zeros=zeros, groups=groups.int()
        )

    def stacks_with(self, other: PackedWeight) -> bool:
        """Whether the two can be one weight that has the outputs of both."""
        if self.code_book is None or other.code_book is None:
            same_levels = self.code_book is other.code_book
        else:
            same_levels = self.code_book.equal(other.code_book)
        return (
            same_levels
            and self.bits == other.bits
            and self.scales.shape[1] == other.scales.shape[1]
            and self.groups.equal(other.groups)
        )

    @staticmethod
    def stack(weights: Sequence[PackedWeight]) -> PackedWeight:
        """The outputs of weights that `stacks_with` accepts, one after another."""
        import torch

        zeros = [weight.zeros for weight in weights if weight.zeros is not None]
        return replace(
            weights[0],
            codes=torch.cat([weight.codes for weight in weights]),
            scales=torch.cat([weight.scales for weight in weights]),
            zeros=torch.cat(zeros) if zeros else None,
        )
