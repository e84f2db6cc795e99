"""Signed integer weights: one in each int8 of `weight`, or a little-endian bit stream in `weight_packed`."""

import torch
from core_engine.plugin import PackedWeight, StoredLinear, layouts
from torch import Tensor
from torch.nn.functional import pad

from engine_compressed_tensors.scheme import Scheme


def read_integers(layer: StoredLinear, scheme: Scheme) -> PackedWeight:
    outputs, inputs, bits = layer.out_features, layer.in_features, scheme.bits
    scales = layouts.scales(layer, "weight_scale", scheme.block(layer))
    if "weight" in layer.tensors:
        codes = _unsigned(layer.tensor("weight", shape=(outputs, inputs), dtype="int8"), bits)
    else:
        codes = _unpack(layer.tensor("weight_packed", shape=(outputs, _words(inputs, bits)), dtype="int32"), bits)
    return PackedWeight(
        codes=codes[:, :inputs],
        bits=8 if bits == 7 else bits,
        scales=scales,
        zeros=_zeros(layer, scheme, scales.shape[1]),
        groups=layouts.groups(inputs, scheme.block(layer)[1]),
    )


def _zeros(layer: StoredLinear, scheme: Scheme, groups: int) -> Tensor:
    outputs, bits, part = layer.out_features, scheme.bits, "weight_zero_point"
    if scheme.symmetric:
        return torch.tensor(2 ** (bits - 1), dtype=torch.uint8).expand(outputs, groups)
    if layer.tensor(part).dtype == torch.int32:  # packed along the outputs
        return _unpack(layer.tensor(part, shape=(_words(outputs, bits), groups)).T, bits)[:, :outputs].T
    return _unsigned(layouts.scales(layer, part, scheme.block(layer), dtype="int8"), bits)


def _unsigned(values: Tensor, bits: int) -> Tensor:
    return values.view(torch.uint8) + (1 << bits - 1)


def _words(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def _unpack(streams: Tensor, bits: int) -> Tensor:
    """To one code a byte. Packing has already made them unsigned."""
    data = streams.contiguous().flatten().view(torch.uint8).view(len(streams), -1)
    if bits in (4, 8):
        return layouts.nibbles(data) if bits == 4 else data
    octets = pad(data, (0, -data.shape[1] % bits)).unflatten(1, (-1, bits))  # eight codes fill `bits` bytes
    joined = pad(octets, (0, 8 - bits)).view(torch.int64)[..., 0]
    codes = torch.stack([(joined >> bits * index).byte() for index in range(8)], dim=-1)
    return codes.bitwise_and_(2**bits - 1).flatten(1)
