"""ggml's block types as `PackedWeight`s, with no number changed.

Each function takes the blocks of a matrix, as uint8 [outputs, blocks, bytes].
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from core_engine.plugin import PackedWeight
from gguf.quants import IQ4_NL
from torch import Tensor

from engine_gguf.threads import by_rows

_CACHED_BYTES = 1 << 18


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Bytes cut into fields of so many bits: the lowest field of each byte in a `run`, then the next, and so on."""
    # Several times quicker than torch: NumPy moves a run as one element, and asks for huge pages.
    (outputs, blocks, size), mask = data.shape, (2**bits - 1) * 0x0101
    stored, fields = data.numpy().view(f"V{size}"), np.empty((outputs, blocks, size // run, 8 // bits), f"V{run}")
    step = max(1, _CACHED_BYTES // (blocks * size))

    def cut(first: int, stop: int) -> None:
        for rows in (slice(start, min(start + step, stop)) for start in range(first, stop, step)):
            words = stored[rows].copy().view(np.uint16)
            for index in range(8 // bits):
                fields[rows, ..., index] = (words >> index * bits & mask).view(fields.dtype)

    by_rows(cut, outputs, stored.nbytes)
    return torch.from_numpy(fields.view(np.uint8)).flatten(2)


def _joined(low: Tensor, high: Tensor, shift: int) -> Tensor:
    return low.add_(high, alpha=2**shift)


def _half(blocks: Tensor, start: int) -> Tensor:
    return torch.from_numpy(blocks[..., start : start + 2].numpy().view(np.float16)[..., 0].copy())


def _weight(codes: Tensor, bits: int, scales: Tensor, *, zero: int | None = None, **parts: Any) -> PackedWeight:
    codes, scales = codes.flatten(1), scales.flatten(1)
    if zero is not None:
        parts["zeros"] = torch.tensor(zero, dtype=torch.uint8).expand(scales.shape)
    if "super_scales" in parts:
        parts["super_groups"] = _evenly(scales.shape[1], parts["super_scales"].shape[1])
    return PackedWeight(codes=codes, bits=bits, scales=scales, groups=_evenly(codes.shape[1], scales.shape[1]), **parts)


def _evenly(members: int, groups: int) -> Tensor:
    return torch.arange(members, dtype=torch.int32) // (members // groups)


def _supers(blocks: Tensor, start: int) -> dict[str, Any]:
    """ggml subtracts its minimums."""
    return {"super_scales": _half(blocks, start), "super_offsets": -_half(blocks, start + 2)}


def _book() -> Tensor:
    return torch.tensor(IQ4_NL.kvalues, dtype=torch.float32)


def _q8_0(blocks: Tensor) -> PackedWeight:
    return _weight(_fields(blocks[..., 2:], 8, 32).bitwise_xor_(128), 8, _half(blocks, 0), zero=128)


def _q4_0(blocks: Tensor) -> PackedWeight:
    return _weight(_fields(blocks[..., 2:], 4, 16), 4, _half(blocks, 0), zero=8)


def _q4_1(blocks: Tensor) -> PackedWeight:
    return _weight(_fields(blocks[..., 4:], 4, 16), 4, _half(blocks, 0), offsets=_half(blocks, 2))


def _five_bits(data: Tensor) -> Tensor:
    high = np.unpackbits(_fields(data[..., :4], 8, 4).numpy(), bitorder="little").reshape(*data.shape[:2], 32)
    return _joined(_fields(data[..., 4:], 4, 16), torch.from_numpy(high), 4)


def _q5_0(blocks: Tensor) -> PackedWeight:
    return _weight(_five_bits(blocks[..., 2:]), 5, _half(blocks, 0), zero=16)


def _q5_1(blocks: Tensor) -> PackedWeight:
    return _weight(_five_bits(blocks[..., 4:]), 5, _half(blocks, 0), offsets=_half(blocks, 2))


def _q2_k(blocks: Tensor) -> PackedWeight:
    pairs, supers = blocks[..., :16], _supers(blocks, 80)
    return _weight(_fields(blocks[..., 16:80], 2, 32), 2, pairs & 15, offsets=(pairs >> 4).flatten(1), **supers)


def _q3_k(blocks: Tensor) -> PackedWeight:
    codes = _joined(_fields(blocks[..., 32:96], 2, 32), _fields(blocks[..., :32], 1, 32), 2)
    scales = _joined(_fields(blocks[..., 96:104], 4, 8), _fields(blocks[..., 104:108], 2, 4), 4)
    return _weight(codes, 3, scales.view(torch.int8) - 32, zero=4, super_scales=_half(blocks, 108))


def _with_minimums(blocks: Tensor, codes: Tensor, bits: int) -> PackedWeight:
    """Eight scales and minimums of 6 bits, in 12 bytes. The last four of each borrow the top bits of the first four."""
    first, rest = _fields(blocks[..., 4:12], 8, 8), _fields(blocks[..., 12:16], 4, 4)
    halves = (first & 63).view(torch.int32), _joined(rest, first >> 6, 4).view(torch.int32)
    scales, minimums = (torch.stack([half[..., i] for half in halves], 2).view(torch.uint8) for i in (0, 1))
    return _weight(codes, bits, scales, offsets=minimums.flatten(1), **_supers(blocks, 0))


def _q4_k(blocks: Tensor) -> PackedWeight:
    return _with_minimums(blocks, _fields(blocks[..., 16:], 4, 32), 4)


def _q5_k(blocks: Tensor) -> PackedWeight:
    return _with_minimums(blocks, _joined(_fields(blocks[..., 48:], 4, 32), _fields(blocks[..., 16:48], 1, 32), 4), 5)


def _q6_k(blocks: Tensor) -> PackedWeight:
    codes = _joined(_fields(blocks[..., :128], 4, 64), _fields(blocks[..., 128:192], 2, 32), 4)
    return _weight(
        codes, 6, blocks[..., 192:208].contiguous().view(torch.int8), zero=32, super_scales=_half(blocks, 208)
    )


def _iq4_nl(blocks: Tensor) -> PackedWeight:
    return _weight(_fields(blocks[..., 2:], 4, 16), 4, _half(blocks, 0), code_book=_book())


def _iq4_xs(blocks: Tensor) -> PackedWeight:
    scales = _joined(_fields(blocks[..., 4:8], 4, 1), _fields(blocks[..., 2:4], 2, 1), 4).view(torch.int8) - 32
    return _weight(_fields(blocks[..., 8:], 4, 16), 4, scales, code_book=_book(), super_scales=_half(blocks, 0))


def _mxfp4(blocks: Tensor) -> PackedWeight:
    scales = blocks[..., 0].contiguous().view(torch.float8_e8m0fnu)
    return _weight(_fields(blocks[..., 1:], 4, 16), 4, scales, floats="e2m1")


UNPACK: Mapping[str, Callable[[Tensor], PackedWeight]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}
