"""What a `PackedWeight` must be where a plugin hands it over. Native kernels take its types and ranges on trust."""

from collections.abc import Iterator

import torch
from torch import Tensor

from core_engine.contracts.packed import PackedWeight

_WIDE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SCALE_TYPES = (*_WIDE, torch.uint8, torch.int8, torch.float8_e4m3fn, torch.float8_e8m0fnu)
_FLOAT_CODES = {"e2m1": (4, None), "e4m3": (8, 0x7F), "e5m2": (8, 0x7C)}
"""The bits of each, and its lowest code that is not finite."""


def first_fault(weight: PackedWeight, shape: tuple[int, int]) -> str | None:
    return next(_faults(weight, shape), None)


def _faults(weight: PackedWeight, shape: tuple[int, int]) -> Iterator[str]:
    """Each check may rely on those before it."""
    if weight.bits not in (2, 3, 4, 5, 6, 8):
        yield f"`bits` is {weight.bits}, not 2, 3, 4, 5, 6 or 8"
    kinds = sum(kind is not None for kind in (weight.zeros, weight.code_book, weight.floats))
    if kinds > 1 or (not kinds and weight.offsets is None):
        yield "give exactly one of `zeros`, `code_book` and `floats`, or none beside `offsets`"
    float_bits, not_finite = _FLOAT_CODES.get(weight.floats or "", (None, None))
    if weight.floats is not None and float_bits != weight.bits:
        yield f"`floats` is {weight.floats!r} in {weight.bits} bits, not 'e2m1' in 4, or 'e4m3' or 'e5m2' in 8"
    two_levels = weight.super_groups is not None
    if (weight.super_scales is not None) != two_levels:
        yield "give both `super_scales` and `super_groups`, or neither"
    if (weight.super_offsets is not None) != (two_levels and weight.offsets is not None):
        yield "give `super_offsets` exactly when there are `offsets` and `super_groups`"

    outputs, groups = shape[0], weight.scales.shape[-1] if weight.scales.ndim else 0
    supers = weight.super_scales.shape[-1] if weight.super_scales is not None and weight.super_scales.ndim else 0
    parts = {
        "codes": ((torch.uint8,), shape, 2**weight.bits),
        "scales": (_SCALE_TYPES, (outputs, groups), None),
        "groups": ((torch.int32,), shape[1:], groups),
        "zeros": ((torch.uint8,), (outputs, groups), None),
        "code_book": ((torch.float32,), (2**weight.bits,), None),
        "offsets": (_SCALE_TYPES, (outputs, groups), None),
        "super_scales": (_WIDE, (outputs, supers), None),
        "super_groups": ((torch.int32,), (groups,), supers),
        "super_offsets": (_WIDE, (outputs, supers), None),
    }
    for name, (dtypes, size, limit) in parts.items():
        if (tensor := getattr(weight, name)) is None:
            continue
        if tensor.dtype not in dtypes or tuple(tensor.shape) != size or tensor.device.type != "cpu":
            needed = f"{' or '.join(map(str, dtypes))} {list(size)} on cpu"
            yield f"`{name}` is {tensor.dtype} {list(tensor.shape)} on {tensor.device}, and must be {needed}"
        if limit is not None and not _is_below(tensor, limit):
            yield f"`{name}` must lie in 0 to {limit - 1}"
        if tensor.is_floating_point() and not tensor.float().isfinite().all():
            yield f"`{name}` holds values that are not finite"
    # As unsigned bytes the negative codes are the highest, and as signed ones the positive codes.
    if not_finite and max(int(weight.codes.amax()) - 128, int(weight.codes.view(torch.int8).amax())) >= not_finite:
        yield "`codes` holds values that are not finite"


def _is_below(tensor: Tensor, limit: int) -> bool:
    if tensor.dtype == torch.uint8:
        return limit == 256 or int(tensor.amax()) < limit
    return 0 <= int(tensor.amin()) <= int(tensor.amax()) < limit
