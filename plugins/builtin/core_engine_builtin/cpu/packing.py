"""Hands weights to the native module, which copies them into its own layouts."""

import torch
from core_engine.plugin import PackedWeight
from torch import Tensor
from torch.utils.dlpack import to_dlpack as lend

from core_engine_builtin.cpu import _native
from core_engine_builtin.cpu.threads import current_plan

Numbers = tuple[object, _native.Number]


class Packer:
    def __init__(self, isa: _native.Isa, *, exact: bool) -> None:
        self._packer = _native.Packer(isa, exact)

    def pack(self, weight: Tensor | PackedWeight, bias: Tensor | None = None) -> _native.Matrix:
        threads = current_plan()
        if isinstance(weight, Tensor):
            return self._packer.dense(lend(weight), _vector(bias), threads)
        if weight.bits == 8 and weight.floats and weight.super_groups is not None:
            weight = weight.flattened()  # rounding them to integers takes a level of scales
        scales, offsets = _scales_and_offsets(weight)
        return self._packer.packed(
            codes=lend(weight.codes),
            bits=weight.bits,
            groups=_vector(weight.groups),
            scales=scales,
            zeros=None if weight.zeros is None else lend(weight.zeros),
            code_book=_vector(weight.levels()),
            floats=weight.floats is not None,
            offsets=offsets,
            super_groups=_vector(weight.super_groups),
            super_scales=_numbers(weight.super_scales),
            super_offsets=_numbers(weight.super_offsets),
            bias=_vector(bias),
            threads=threads,
        )


def _scales_and_offsets(weight: PackedWeight) -> tuple[Numbers | None, Numbers | None]:
    scales, offsets = weight.scales, weight.offsets
    if offsets is not None and all(part.dtype == torch.uint8 and part.amax() < 16 for part in (scales, offsets)):
        both = scales | offsets << 4  # beside codes of two bits, a second byte would be a fifth of the weight
        return (lend(both), _native.Number.low_nibble), (lend(both), _native.Number.high_nibble)
    return _numbers(scales), _numbers(offsets)


def _numbers(tensor: Tensor | None) -> Numbers | None:
    if tensor is None:
        return None
    kind = _native.Number.__members__.get(str(tensor.dtype).removeprefix("torch."))
    if kind is None:
        return lend(tensor.float()), _native.Number.float32
    return lend(tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor), kind


def _vector(tensor: Tensor | None) -> object:
    return None if tensor is None else lend(tensor.contiguous())
