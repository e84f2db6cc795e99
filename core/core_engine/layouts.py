"""What several checkpoint formats share: floats of 8 and 4 bits, and scales by tensor, row or block.

For quantization plugins. Each function refuses, by name, a tensor that does not fit.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from core_engine.contracts.errors import ConfigError
from core_engine.contracts.packed import PackedWeight
from core_engine.contracts.quantization import ACTIVATION_SCALES, StoredExpert, StoredLinear

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["first_fitting", "fp8", "groups", "mxfp4", "nibbles", "nvfp4", "only", "scales"]

# A cache that is rounded about a mean keeps that mean with the layer that makes its keys or values.
_NOT_OF_THE_WEIGHT = ("bias", "k_bias", "v_bias")


def only(layer: StoredLinear, *parts: str, unused: Collection[str] = ()) -> StoredLinear:
    """The layer with these parts, each read once. Any other that might change its values is refused.

    An expert whose "weight" has its outputs last is transposed, with its scales.
    """
    for part in layer.tensors:
        if part not in (*parts, *unused, *_NOT_OF_THE_WEIGHT) and not ACTIVATION_SCALES.search(part):
            raise ConfigError(
                f"{layer.name_of(part)} is no part of this format as it is read here, and the layer would be wrong "
                "without it\n  fix: upgrade the format's plugin, or use a checkpoint that was quantized another way"
            )
    tensors = {part: layer.tensors[part] for part in parts if part in layer.tensors}
    if isinstance(layer, StoredExpert) and (weight := tensors.get("weight")) is not None and weight.ndim == 2:
        first, last = (size == layer.out_features for size in weight.shape)
        if last and (layer.transposed or not first):
            tensors = {part: tensor.T if tensor.ndim == 2 else tensor for part, tensor in tensors.items()}
    return replace(layer, tensors=tensors)


def first_fitting(readers: Iterable[Callable[[], PackedWeight]]) -> PackedWeight:
    """Where the settings allow several layouts, the tensors decide. If none fits, the first one says why."""
    refusals = []
    for read in readers:
        try:
            return read()
        except ConfigError as refusal:
            refusals.append(refusal)
    raise refusals[0]


def groups(inputs: int, size: int) -> Tensor:
    """`PackedWeight.groups`, for groups that follow each other."""
    import torch

    return torch.arange(inputs, dtype=torch.int32) // min(size, inputs)


def scales(layer: StoredLinear, part: str, block: tuple[int, int], *, dtype: str | None = "float") -> Tensor:
    """[outputs, groups], from one value for each `block` of outputs and inputs. The last blocks may be partial."""
    outputs = layer.out_features
    grid = -(-outputs // block[0]), -(-layer.in_features // block[1])
    stored = layer.tensor(part, dtype=dtype)
    if [size for size in stored.shape if size != 1] != [size for size in grid if size != 1]:
        layer.tensor(part, shape=grid)
    stored = stored.reshape(grid)
    if grid[0] in (1, outputs):
        return stored.expand(outputs, -1)
    return stored[groups(outputs, block[0])]


def nibbles(data: Tensor) -> Tensor:
    """From two codes a byte, the first in its low half, to one. `data` is uint8, and its last dimension doubles."""
    import torch

    pairs = data.to(torch.int16, memory_format=torch.contiguous_format)
    return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)


def fp8(layer: StoredLinear, scale: str, block: tuple[int, int]) -> PackedWeight:
    """The layer's "weight" in e4m3 or e5m2. Scales of uint8 are exponents, as in MXFP8."""
    import torch

    weight = layer.tensor("weight", shape=(layer.out_features, layer.in_features))
    if weight.dtype != torch.float8_e5m2:
        layer.tensor("weight", dtype="float8_e4m3fn")
    are_exponents = layer.tensor(scale).dtype == torch.uint8
    return PackedWeight(
        codes=weight.view(torch.uint8),
        bits=8,
        floats="e5m2" if weight.dtype == torch.float8_e5m2 else "e4m3",
        scales=_exponents(layer, scale, block) if are_exponents else scales(layer, scale, block),
        groups=groups(layer.in_features, block[1]),
    )


def mxfp4(layer: StoredLinear, codes: str, scale: str) -> PackedWeight:
    """e2m1, with a power of two for each 32 inputs."""
    return _fp4(layer, codes, _exponents(layer, scale, (1, 32)), 32)


def nvfp4(layer: StoredLinear, codes: str, scale: str, overall: str, *, divides: bool = False) -> PackedWeight:
    """e2m1, with an e4m3 scale for each 16 inputs. One `overall` number multiplies them all, or `divides` them."""
    import torch

    weight = _fp4(layer, codes, scales(layer, scale, (1, 16), dtype="float8_e4m3fn"), 16)
    factor = scales(layer, overall, weight.shape)[:1].float()
    if not weight.scales.float().isfinite().all() or (divides and not factor.any()):
        raise ConfigError(
            f"{layer.name_of(scale)} and {overall} give scales that are not finite\n"
            "  fix: download the checkpoint again, or quantize the model again"
        )
    return replace(
        weight,
        super_scales=(1 / factor if divides else factor).expand(layer.out_features, 1),
        super_groups=torch.zeros(weight.scales.shape[1], dtype=torch.int32),
    )


def _fp4(layer: StoredLinear, part: str, by_group: Tensor, size: int) -> PackedWeight:
    outputs, inputs = layer.out_features, layer.in_features
    shape = (outputs, inputs // size, size // 2) if layer.tensor(part).ndim == 3 else (outputs, inputs // 2)
    codes = nibbles(layer.tensor(part, shape=shape, dtype="uint8").flatten(1))
    return PackedWeight(codes=codes, bits=4, floats="e2m1", scales=by_group, groups=groups(inputs, size))


def _exponents(layer: StoredLinear, part: str, block: tuple[int, int]) -> Tensor:
    import torch

    return scales(layer, part, block, dtype="uint8").view(torch.float8_e8m0fnu)
