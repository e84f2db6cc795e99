"""`quant_method: fp8`: a `weight` of 8-bit floats, times a scale for the tensor, each output or each block."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from core_engine.plugin import (
    PackedWeight,
    QuantizationMethod,
    QuantizationSpec,
    QuantizedSample,
    StoredEmbedding,
    StoredExpert,
    StoredLinear,
    layouts,
)

# Despite its name, an "inv" scale multiplies the codes. Those of a stack have no "weight_".
SCALES = ("weight_scale_inv", "weight_scale", "scale_inv", "scale")
CHOICES = {
    "activation_scheme": ("dynamic", "static"),
    "fmt": ("e4m3", "e5m2"),
    "scale_fmt": ("float", "ue8m0"),
    "expert_dtype": ("fp8",),
    "store_dtype": ("fp8",),
}


class Fp8(QuantizationMethod):
    @classmethod
    def unsupported(cls, *, spec: QuantizationSpec) -> list[str]:
        found = [
            f"its {key} is {value!r}, and only {' or '.join(choices)} is read"
            for key, choices in CHOICES.items()
            if (value := spec.settings.get(key)) is not None and str(value).lower() not in choices
        ]
        block = spec.settings.get("weight_block_size")
        is_pair = isinstance(block, list | tuple) and len(block) == 2
        if block is not None and not (is_pair and all(isinstance(size, int) and size > 0 for size in block)):
            found.append(f"its weight_block_size is {block!r}, and must be two positive numbers")
        return found

    def read(self, *, layer: StoredLinear) -> PackedWeight | None:
        scale = next((part for part in SCALES if part in layer.tensors), None)
        if scale is None:
            return None
        layer = layouts.only(layer, "weight", scale)
        blocks = _blocks(self.spec.settings, layer)
        return layouts.first_fitting(partial(layouts.fp8, layer, scale, block) for block in blocks)

    def read_embedding(self, *, layer: StoredEmbedding) -> PackedWeight | None:
        return self.read(layer=layer)

    def read_expert(self, *, layer: StoredExpert) -> PackedWeight | None:
        return self.read(layer=layer)

    @classmethod
    def samples(cls) -> Iterable[QuantizedSample]:
        return QuantizedSample.stored_in(Path(__file__).with_suffix(".safetensors"))


def _blocks(settings: Mapping[str, Any], layer: StoredLinear) -> list[tuple[int, int]]:
    """The outputs and inputs that may share one of this layer's scales."""
    outputs, inputs = layer.out_features, layer.in_features
    whole = [(outputs, inputs), (1, inputs)]
    if stated := settings.get("weight_block_size") or (settings.get("quant_method") == "mxfp8" and (1, 32)):
        return [(stated[0], stated[1]), *(whole if isinstance(layer, StoredEmbedding) else ())]
    if isinstance(layer, StoredExpert) and not layer.transposed and outputs % 2 == 0:
        whole.append((outputs // 2, inputs))  # a gate and an up projection that were scaled apart
    if "weight_block_size" not in settings:  # transformers has a default, and vLLM takes it for none
        whole.append((128, 128))
    return whole
