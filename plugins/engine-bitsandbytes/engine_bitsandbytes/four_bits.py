"""nf4 and fp4: codes into a book of 16 levels, with one scale (`absmax`) for each block of the flattened weight."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from core_engine.plugin import ConfigError, PackedWeight, StoredLinear
from torch import Tensor
from torch.nn.functional import pad

STATE = "weight.quant_state.bitsandbytes__"
REMEDY = "\n  fix: download the checkpoint again, or check its quantization_config against its source"

BLOCK = 64
NF4 = (
    -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
)  # fmt: skip
BLOCKS_AT_ONCE = 4096  # keeps the float32 temporaries in the cache


@dataclass(frozen=True)
class State:
    """The JSON that bitsandbytes stores in a tensor beside each weight."""

    block: int
    nested_block: int | None
    nested_offset: float


def read_four_bits(layer: StoredLinear, settings: Mapping[str, Any]) -> PackedWeight:
    count = layer.out_features * layer.in_features
    state = read_state(layer, settings)
    stored = layer.tensor("weight")  # bytes, though perhaps under another type's name
    needed = -(-count // (2 * stored.itemsize)) * stored.itemsize
    if stored.nbytes != needed:
        raise ConfigError(f"{layer.name}.weight has {stored.nbytes} bytes, and the layer needs {needed}{REMEDY}")
    pairs = stored.flatten().view(torch.uint8).to(torch.int16)
    pairs = (pairs >> 4).bitwise_or_(pairs.bitwise_and_(15).bitwise_left_shift_(8))  # the high nibble comes first
    return from_blocks(
        codes=pairs.view(torch.uint8)[:count].view(layer.out_features, layer.in_features),
        absmax=read_absmax(layer, state, blocks=-(-count // state.block)),
        block=state.block,
        code_book=layer.tensor("weight.quant_map", shape=(16,), dtype="float").float(),
    )


def read_state(layer: StoredLinear, settings: Mapping[str, Any]) -> State:
    kind = settings.get("bnb_4bit_quant_type") or ("fp4" if f"{STATE}fp4" in layer.tensors else "nf4")
    name, text = f"{layer.name}.{STATE}{kind}", layer.tensor(STATE + kind, dtype="uint8")
    try:
        fields = json.loads(bytes(text.flatten().tolist()))
        shape, nested = fields["shape"], "nested_blocksize" in fields
        state = State(
            block=int(fields["blocksize"]),
            nested_block=int(fields["nested_blocksize"]) if nested else None,
            nested_offset=float(fields["nested_offset"]) if nested else 0.0,
        )
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise ConfigError(f"{name} cannot be read: {error!r}{REMEDY}") from error
    if not all(size is None or 0 < size < 2**31 for size in (state.block, state.nested_block)):
        raise ConfigError(f"{name} holds an impossible block size{REMEDY}")
    if not math.isfinite(state.nested_offset):
        raise ConfigError(f"{name} holds an offset that is not finite{REMEDY}")
    if shape != (needed := [layer.out_features, layer.in_features]):
        raise ConfigError(f"{name} describes a weight of shape {shape}, and the model needs {needed}{REMEDY}")
    if settings.get("bnb_4bit_use_double_quant", nested) != nested:
        raise ConfigError(f"{name} contradicts the checkpoint's bnb_4bit_use_double_quant{REMEDY}")
    return state


def read_absmax(layer: StoredLinear, state: State, *, blocks: int) -> Tensor:
    if state.nested_block is None:
        return layer.tensor("weight.absmax", shape=(blocks,), dtype="float").float()
    codes = layer.tensor("weight.absmax", shape=(blocks,), dtype="uint8")
    levels = layer.tensor("weight.nested_quant_map", shape=(256,), dtype="float").float()
    scales = layer.tensor("weight.nested_absmax", shape=(-(-blocks // state.nested_block),), dtype="float").float()
    return levels[codes.int()] * scales[torch.arange(blocks) // state.nested_block] + state.nested_offset


def from_blocks(*, codes: Tensor, absmax: Tensor, block: int, code_book: Tensor) -> PackedWeight:
    outputs, inputs = codes.shape
    size = math.gcd(inputs, block)  # blocks run on from row to row, and a group of this size never straddles two
    scales = absmax[torch.arange(codes.numel() // size) // (block // size)].view(outputs, -1)
    groups = torch.arange(inputs, dtype=torch.int32) // size
    return PackedWeight(codes=codes, bits=4, scales=scales, groups=groups, code_book=code_book)


def quantize_to_nf4(weight: Tensor) -> PackedWeight:
    """The nearest nf4 levels, as bitsandbytes chooses them."""
    levels = torch.tensor(NF4, dtype=torch.float32)
    midpoints = (levels[:-1] + levels[1:]) / 2
    flat = weight.flatten()
    blocks = (pad(flat, (0, -len(flat) % BLOCK)) if len(flat) % BLOCK else flat).view(-1, BLOCK)
    codes = torch.empty(blocks.shape, dtype=torch.uint8)
    absmax = torch.empty(len(blocks), dtype=torch.float32)
    for start in range(0, len(blocks), BLOCKS_AT_ONCE):
        some = slice(start, start + BLOCKS_AT_ONCE)
        values = blocks[some].float()
        absmax[some] = values.abs().amax(dim=1)
        codes[some] = torch.bucketize(values * absmax[some, None].clamp(min=1e-38).reciprocal(), midpoints)
    codes = codes.flatten()[: len(flat)].view(weight.shape)
    return from_blocks(codes=codes, absmax=absmax, block=BLOCK, code_book=levels)
