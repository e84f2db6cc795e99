"""Trials of a quantization method: its own samples read back, and a weight quantized on load."""

import torch
from torch import Tensor

from core_engine.contracts.packed import PackedWeight
from core_engine.contracts.quantization import (
    CustomLinear,
    QuantizationMethod,
    QuantizedSample,
    StoredEmbedding,
    StoredExpert,
    StoredLinear,
)
from core_engine.model.packed_checks import first_fault
from core_engine.trials.failures import Failed, require
from core_engine.trials.tensors import NO_MARGIN, TOLERANCES, Margin, normal, torch_dtype

ROUNDING_ERRORS = {2: 0.7, 3: 0.35, 4: 0.2, 5: 0.1, 6: 0.05, 8: 0.02}
"""By bits, the most that quantizing may change normal weights, as a share of their norm: about twice plain rounding."""


def read(method: QuantizationMethod, layer: StoredLinear) -> PackedWeight | CustomLinear | None:
    if isinstance(layer, StoredEmbedding):
        return method.read_embedding(layer=layer)
    return method.read_expert(layer=layer) if isinstance(layer, StoredExpert) else method.read(layer=layer)


def dense(
    weight: PackedWeight | CustomLinear | None, layer: StoredLinear, device: str = "cpu", dtype: str = "float32"
) -> Tensor:
    """On the host. A CustomLinear computes on `device`, in `dtype`."""
    if isinstance(weight, CustomLinear):
        return weight.forward(torch.eye(layer.in_features, dtype=torch_dtype(dtype), device=device)).T.float().cpu()
    return _checked(weight, (layer.out_features, layer.in_features)).dequantize()


def difference(sample: QuantizedSample, found: Tensor, expected: Tensor, margin: Margin = NO_MARGIN) -> str | None:
    """As exact as the dtype of the sample's `expected` allows."""
    dtype = str(sample.expected.dtype).removeprefix("torch.")
    return margin.difference(found, expected, TOLERANCES.get(dtype, TOLERANCES["float32"]) / 4)


def quantizes(method: QuantizationMethod, shape: tuple[int, int], dtype: str) -> PackedWeight:
    weight = (0.02 * normal(torch.Generator().manual_seed(0), *shape)).to(torch_dtype(dtype))
    weight[2] = 0
    given = weight.clone()
    packed = _checked(method.quantize(weight=given), shape)
    require(given.equal(weight), "`quantize` changed the weight it was given")
    errors, sizes, limit = packed.dequantize() - weight, weight.float(), ROUNDING_ERRORS[packed.bits]
    error = float(errors.norm() / sizes.norm())
    require(error <= limit, f"the weight changed by {error:.1%}, and {packed.bits} bits explain at most {limit:.0%}")
    for axis, dim in ("output", 1), ("input", 0):  # a few wrong ones are lost in the whole
        worst, index = (errors.square().mean(dim) / sizes.square().mean()).sqrt().max(0)
        require(worst <= 3 * limit, f"the weights of {axis} {int(index)} changed by {float(worst):.1%}")
    return packed


def _checked(weight: object, shape: tuple[int, int]) -> PackedWeight:
    if not isinstance(weight, PackedWeight):
        raise Failed(f"it returned {type(weight).__name__} for a quantized layer, not a PackedWeight")
    if fault := first_fault(weight, shape):
        raise Failed(fault)
    return weight
