"""Weights in the layout that the product programs read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from core_engine.plugin import PackedWeight
from torch import Tensor

SPANS = (128, 64, 32, 16, 8)
MOST_PADDING = 1 / 8


@dataclass(frozen=True, kw_only=True, eq=False)
class Matrices:
    """Matrices of one shape and format: a projection, a gate and its up projection, or those of a layer's experts.

    A packed matrix has its inputs sorted by group, and each group padded to whole spans. So whatever the checkpoint's
    groups were, a span of columns has one scale. With w words in a span, word i holds its codes i, w + i, 2w + i...
    from the low bits up, so that neighbouring words meet neighbouring inputs.
    """

    data: Tensor
    """[matrices, outputs, inputs], or int32 [matrices, outputs, words]."""
    inputs: int
    bits: int = 0
    """4 or 8, and 0 if dense."""
    span: int = 1
    scales: Tensor | None = None
    """[matrices, outputs, spans], as are the zeros."""
    zeros: Tensor | None = None
    code_book: Tensor | None = None
    order: Tensor | None = None
    """int32 [matrices, columns]: each column's input, or `inputs` for padding. None if that is the column itself."""

    @property
    def outputs(self) -> int:
        return self.data.shape[1]

    @property
    def columns(self) -> int:
        return self.data.shape[2] * 32 // self.bits if self.bits else self.inputs

    @cached_property
    def arguments(self) -> dict[str, Any]:
        tensors = {name: getattr(self, name) for name in ("data", "scales", "zeros", "code_book", "order")}
        sizes = {name.upper(): getattr(self, name) for name in ("outputs", "inputs", "columns", "bits", "span")}
        return tensors | sizes


def stack(weights: Sequence[Tensor | PackedWeight], device: str, dtype: torch.dtype) -> Matrices:
    """Weights stay packed if all have zero points or all have one code book. Any other mixture becomes dense."""
    packed = [weight for weight in weights if isinstance(weight, PackedWeight)]
    books = {None if weight.code_book is None else tuple(weight.code_book.tolist()) for weight in packed}
    if len(packed) == len(weights) and len(books) == 1:
        return _stack_packed(packed, device)
    outputs, inputs = weights[0].shape
    if len(weights) == 1 and isinstance(weights[0], Tensor):  # a tied head must not be copied
        return Matrices(data=weights[0].to(device, dtype).contiguous()[None], inputs=inputs)
    data = torch.empty(len(weights), outputs, inputs, dtype=dtype, device=device)
    for matrix, weight in zip(data, weights, strict=True):
        matrix.copy_(weight.dequantize() if isinstance(weight, PackedWeight) else weight)
    return Matrices(data=data, inputs=inputs)


def _stack_packed(weights: Sequence[PackedWeight], device: str) -> Matrices:
    inputs, code_book = weights[0].shape[1], weights[0].code_book
    bits = 4 if all(weight.bits <= 4 for weight in weights) else 8
    sizes = [weight.groups.bincount() for weight in weights]
    widths = {span: max(int(_round_up(size, span).sum()) for size in sizes) for span in SPANS}
    span = next((span for span in SPANS if widths[span] <= inputs * (1 + MOST_PADDING)), SPANS[-1])
    orders = torch.stack([_order(weight.groups, span, widths[span]) for weight in weights])
    in_place = bool((orders == torch.arange(widths[span]).clamp(max=inputs)).all())

    data, scales, zeros = [], [], []
    for weight, order in zip(weights, orders.clamp(max=inputs - 1), strict=True):
        groups = weight.groups[order[::span]].to(device)
        data.append(_words(weight.codes.to(device)[:, order.to(device)], bits, span))
        scales.append(weight.scales.to(device)[:, groups])
        if weight.zeros is not None:
            zeros.append(weight.zeros.to(device)[:, groups])
    matrices = Matrices(
        data=torch.stack(data),
        inputs=inputs,
        bits=bits,
        span=span,
        scales=torch.stack(scales).contiguous(),
        order=None if in_place else orders.to(device, torch.int32),
    )
    if code_book is not None:
        return replace(matrices, code_book=code_book.to(device).contiguous())
    return replace(matrices, zeros=torch.stack(zeros).contiguous())


def _order(groups: Tensor, span: int, columns: int) -> Tensor:
    sizes = groups.bincount()
    padding = _round_up(sizes, span) - sizes
    sorted_groups, by_group = groups.sort(stable=True)
    order = torch.full((columns,), len(groups))
    order[torch.arange(len(groups)) + (padding.cumsum(0) - padding)[sorted_groups]] = by_group
    return order


def _words(codes: Tensor, bits: int, span: int) -> Tensor:
    by_word: Tensor = codes.unflatten(1, (-1, 32 // bits, span * bits // 32)).transpose(2, 3).flatten(1)
    if bits == 4:
        by_word = by_word[:, 0::2] | by_word[:, 1::2] << 4
    return by_word.contiguous().view(torch.int32)


def _round_up(sizes: Tensor, multiple: int) -> Tensor:
    return (sizes + multiple - 1) // multiple * multiple
