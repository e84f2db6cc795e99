"""Weights in the layout that the product programs read."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from core_engine.plugin import PackedWeight
from torch import Tensor

SPANS = (128, 64, 32, 16, 8)
MOST_PADDING = 1 / 8
_EXPONENT_BITS = {"e2m1": 2, "e4m3": 4, "e5m2": 5, torch.float8_e4m3fn: 4, torch.float8_e8m0fnu: 8}


class Form(NamedTuple):
    """What a program is compiled for."""

    outputs: int
    inputs: int
    columns: int
    bits: int = 0
    """Of a code in its word: 4 or 8, and 0 if dense."""
    high_bits: int = 0
    span: int = 1
    zero: int = 0
    """Of every span, if there are no `zeros`."""
    exponent_bits: int = 0
    """If the codes are floats."""
    scale_exponent_bits: int = 0
    """If the scales and offsets are floats of one byte, which are held as integers: older cards have no such types."""
    supers: int = 0


class Stored(NamedTuple):
    data: Tensor
    """[matrices, outputs, inputs], or int32 [matrices, outputs, words]."""
    biases: Tensor | None = None
    """[matrices, outputs]."""
    high: Tensor | None = None
    """For each word, its codes' fifth and sixth bits."""
    scales: Tensor | None = None
    """[matrices, outputs, spans], as are the zeros and the offsets."""
    zeros: Tensor | None = None
    offsets: Tensor | None = None
    supers: Tensor | None = None
    """int32 [matrices, spans]: each span's column in the next two."""
    super_scales: Tensor | None = None
    super_offsets: Tensor | None = None
    code_book: Tensor | None = None
    order: Tensor | None = None
    """int32 [matrices, columns]: each column's input, or `inputs` for padding. None if that is the column itself."""


class Matrices(NamedTuple):
    """Matrices of one shape and format: a projection, a gate and its up projection, or those of a layer's experts.

    A packed matrix has its inputs sorted by group, and each group padded to whole spans. So whatever the checkpoint's
    groups were, a span of columns has one scale. With w words in a span, word i holds its codes i, w + i, 2w + i...
    from the low bits up, so that neighbouring words meet neighbouring inputs.
    """

    stored: Stored
    form: Form


def stack(
    weights: Sequence[Tensor | PackedWeight], biases: Sequence[Tensor | None], device: str, dtype: torch.dtype
) -> Matrices:
    """Packed weights stay packed if their codes mean the same. Any other mixture becomes dense."""
    packed = [weight for weight in weights if isinstance(weight, PackedWeight)]
    outputs, inputs = weights[0].shape
    if len(packed) == len(weights) and len(set(map(_meaning, packed))) == 1:
        stored, form = _stack_packed(packed, device)
    elif len(weights) == 1 and isinstance(weights[0], Tensor):  # a tied head must not be copied
        stored, form = Stored(weights[0].to(device, dtype).contiguous()[None]), Form(outputs, inputs, inputs)
    else:
        data = torch.empty(len(weights), outputs, inputs, dtype=dtype, device=device)
        for matrix, weight in zip(data, weights, strict=True):
            matrix.copy_(weight.to(device).dequantize() if isinstance(weight, PackedWeight) else weight)
        stored, form = Stored(data), Form(outputs, inputs, inputs)
    if any(bias is not None for bias in biases):
        rows = [torch.zeros(outputs, dtype=dtype) if bias is None else bias for bias in biases]
        stored = stored._replace(biases=torch.stack(rows).to(device))
    return Matrices(stored, form)


def _meaning(weight: PackedWeight) -> object:
    book = None if weight.code_book is None else tuple(weight.code_book.tolist())
    return book, weight.floats, weight.offsets is None, weight.zeros is None


def _scale_types(weight: PackedWeight) -> set[object]:
    supers = None if weight.super_scales is None else weight.super_scales.shape[1]
    return {(part.dtype, supers) for part in (weight.scales, weight.offsets) if part is not None}


def _stack_packed(weights: Sequence[PackedWeight], device: str) -> Matrices:
    if len(set().union(*map(_scale_types, weights))) > 1:
        weights = [weight.flattened() for weight in weights]
    first, widest = weights[0], max(weight.bits for weight in weights)
    outputs, inputs = first.shape
    sizes = [weight.groups.bincount() for weight in weights]
    widths = {span: max(int(_round_up(size, span).sum()) for size in sizes) for span in SPANS}
    span = next((span for span in SPANS if widths[span] <= inputs * (1 + MOST_PADDING)), SPANS[-1])
    orders = torch.stack([_order(weight.groups, span, widths[span]) for weight in weights])
    in_place = bool((orders == torch.arange(widths[span]).clamp(max=inputs)).all())
    zeros = {int(end) for weight in weights if weight.zeros is not None for end in weight.zeros.aminmax()}
    form = Form(
        outputs=outputs,
        inputs=inputs,
        columns=widths[span],
        bits=8 if widest == 8 else 4,
        high_bits=widest - 4 if widest in (5, 6) else 0,
        span=span,
        zero=min(zeros) if len(zeros) == 1 else 0,
        exponent_bits=_EXPONENT_BITS.get(first.floats, 0),
        scale_exponent_bits=_EXPONENT_BITS.get(first.scales.dtype, 0),
        supers=0 if first.super_scales is None else first.super_scales.shape[1],
    )
    each = [
        _lay_out(weight.to(device), order.to(device), form, with_zeros=len(zeros) > 1)
        for weight, order in zip(weights, orders.clamp(max=inputs - 1), strict=True)
    ]
    stacked = {name: torch.stack([one[name] for one in each]).contiguous() for name in each[0]}
    code_book = None if first.code_book is None else first.code_book.to(device).contiguous()
    order = None if in_place else orders.to(device, torch.int32)
    return Matrices(Stored(**stacked, code_book=code_book, order=order), form)


def _lay_out(weight: PackedWeight, order: Tensor, form: Form, *, with_zeros: bool) -> dict[str, Tensor]:
    """One matrix's share of the fields of `Stored`."""
    groups = weight.groups[order[:: form.span]]
    places = 32 // form.bits
    codes = weight.codes[:, order].unflatten(1, (-1, places, form.span // places)).transpose(2, 3).flatten(1)

    def by_span(part: Tensor | None) -> Tensor | None:
        return None if part is None else (part.view(torch.uint8) if form.scale_exponent_bits else part)[:, groups]

    high_type = torch.int16 if form.high_bits == 2 else torch.uint8
    parts = {
        "data": _bytes(codes, form.bits).view(torch.int32),
        "high": _bytes(codes >> 4, form.high_bits).view(high_type) if form.high_bits else None,
        "scales": by_span(weight.scales),
        "zeros": by_span(weight.zeros) if with_zeros else None,
        "offsets": by_span(weight.offsets),
        "supers": None if weight.super_groups is None else weight.super_groups[groups],
        "super_scales": weight.super_scales,
        "super_offsets": weight.super_offsets,
    }
    return {name: part for name, part in parts.items() if part is not None}


def _bytes(codes: Tensor, bits: int) -> Tensor:
    """The low `bits` of each code, from a byte's low bits up."""
    count = 8 // bits
    packed: Tensor = codes[:, ::count] & (2**bits - 1)
    for place in range(1, count):
        packed |= (codes[:, place::count] & (2**bits - 1)) << (place * bits)
    return packed.contiguous()


def _order(groups: Tensor, span: int, columns: int) -> Tensor:
    sizes = groups.bincount()
    padding = _round_up(sizes, span) - sizes
    sorted_groups, by_group = groups.sort(stable=True)
    order = torch.full((columns,), len(groups))
    order[torch.arange(len(groups)) + (padding.cumsum(0) - padding)[sorted_groups]] = by_group
    return order


def _round_up(sizes: Tensor, multiple: int) -> Tensor:
    return (sizes + multiple - 1) // multiple * multiple
