"""The quantization method. A layer's blocks are one uint8 tensor, [outputs, bytes], that is named after their type."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from core_engine.plugin import (
    ConfigError,
    PackedWeight,
    QuantizationMethod,
    QuantizedSample,
    StoredEmbedding,
    StoredLinear,
)
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize

from engine_gguf.blocks import UNPACK

COLUMNS = "columns"
"""Beside the blocks, where the converter moved the inputs: int32 [inputs], the stored column of each."""


class Gguf(QuantizationMethod):
    def read(self, *, layer: StoredLinear) -> PackedWeight | None:
        kind = next((part for part in layer.tensors if part in UNPACK), None)
        if kind is None:
            return None
        weights, size = GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
        count, rest = divmod(layer.in_features, weights)
        if rest:
            raise ConfigError(f"{layer.name} has {layer.in_features} inputs, and {kind} needs a multiple of {weights}")
        blocks = layer.tensor(kind, shape=(layer.out_features, count * size), dtype="uint8")
        weight = UNPACK[kind](blocks.unflatten(1, (count, size)))
        if COLUMNS not in layer.tensors:
            return weight
        columns = layer.tensor(COLUMNS, shape=(layer.in_features,), dtype="int32")
        return replace(weight, codes=weight.codes[:, columns], groups=weight.groups[columns])

    def read_embedding(self, *, layer: StoredEmbedding) -> PackedWeight | None:
        return self.read(layer=layer)

    @classmethod
    def samples(cls) -> Iterator[QuantizedSample]:
        for kind in UNPACK:
            blocks = random_blocks(GGMLQuantizationType[kind], 6, 512)
            tensors = {kind: torch.from_numpy(blocks)}
            layer = StoredLinear(name=f"{kind} sample", tensors=tensors, in_features=512, out_features=6)
            expected = torch.from_numpy(dequantize(blocks, GGMLQuantizationType[kind]))
            yield QuantizedSample(settings={}, layer=layer, expected=expected)


def random_blocks(kind: GGMLQuantizationType, outputs: int, inputs: int) -> np.ndarray:
    """Any bytes are a block, provided that its scales are finite. `gguf` cannot write most types, but reads them."""
    weights, size = GGML_QUANT_SIZES[kind]
    needed = outputs * inputs // weights
    drawn = np.random.default_rng(0).integers(0, 256, (64 * needed, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(dequantize(drawn, kind)).max(axis=1)
    return np.reshape(drawn[(largest > 0.01) & (largest < 10)][:needed], (outputs, -1))
