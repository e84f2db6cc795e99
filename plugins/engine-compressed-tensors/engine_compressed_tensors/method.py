"""Reads a layer by the scheme of its group. The tensors show whether it is quantized, so `ignore` is not needed."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from core_engine.plugin import (
    ConfigError,
    PackedWeight,
    QuantizationMethod,
    QuantizationSpec,
    QuantizedSample,
    StoredEmbedding,
    StoredExpert,
    StoredLinear,
    layouts,
)

from engine_compressed_tensors.integers import read_integers
from engine_compressed_tensors.scheme import Scheme
from engine_compressed_tensors.settings import Settings

PARTS = ("weight_packed", "weight_scale", "weight_global_scale", "weight_zero_point", "weight_g_idx")
REMEDY = "\n  fix: download the checkpoint again, or check its config_groups against its source"


class CompressedTensors(QuantizationMethod):
    def __init__(self, *, spec: QuantizationSpec) -> None:
        super().__init__(spec=spec)
        self._settings = Settings(spec.settings)

    @classmethod
    def unsupported(cls, *, spec: QuantizationSpec) -> list[str]:
        return Settings(spec.settings).problems

    def read(self, *, layer: StoredLinear) -> PackedWeight | None:
        if not any(part in layer.tensors for part in PARTS):
            return None
        shape = [layer.out_features, layer.in_features]
        is_stated = "weight_shape" in layer.tensors and not isinstance(layer, StoredExpert)  # a stack has one for all
        if is_stated and (stated := layer.tensor("weight_shape", shape=(2,)).tolist()) != shape:
            raise ConfigError(f"{layer.name}.weight_shape is {stated}, but config.json calls for {shape}{REMEDY}")
        layer = layouts.only(layer, "weight", *PARTS, unused=["weight_shape"])
        return layouts.first_fitting(partial(_read, layer, scheme) for scheme in self._settings.schemes(layer))

    def read_embedding(self, *, layer: StoredEmbedding) -> PackedWeight | None:
        return self.read(layer=layer)

    def read_expert(self, *, layer: StoredExpert) -> PackedWeight | None:
        return self.read(layer=layer)

    @classmethod
    def samples(cls) -> Iterable[QuantizedSample]:
        return QuantizedSample.stored_in(Path(__file__).with_name("samples.safetensors"))


def _read(layer: StoredLinear, scheme: Scheme) -> PackedWeight:
    if not scheme.floats:
        weight = read_integers(layer, scheme)
    elif scheme.bits == 8:
        weight = layouts.fp8(layer, "weight_scale", scheme.block(layer))
    elif scheme.columns == 16:
        weight = layouts.nvfp4(layer, "weight_packed", "weight_scale", "weight_global_scale", divides=True)
    else:
        weight = layouts.mxfp4(layer, "weight_packed", "weight_scale")

    if "weight_global_scale" in layer.tensors and weight.super_scales is None:
        raise ConfigError(f"{layer.name_of('weight_global_scale')} is applied only to NVFP4{REMEDY}")
    # Early releases stored the zeros of a symmetric layer.
    if scheme.symmetric and "weight_zero_point" in layer.tensors and layer.tensor("weight_zero_point").float().any():
        raise ConfigError(f"{layer.name_of('weight_zero_point')} is not zero, but the settings say symmetric{REMEDY}")
    if not scheme.scattered and "weight_g_idx" not in layer.tensors:
        return weight
    order = layer.tensor("weight_g_idx", shape=(layer.in_features,), dtype="int32")
    if (order == -1).all():  # as the library leaves it where nothing was reordered
        return weight
    if not order.sort().values.equal(weight.groups):
        raise ConfigError(f"{layer.name_of('weight_g_idx')} does not put the inputs into whole groups{REMEDY}")
    return replace(weight, groups=order)
