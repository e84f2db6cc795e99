"""What NVIDIA's ModelOpt exports, with its settings in config.json or hf_quant_config.json."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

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

NVFP4 = ("NVFP4", "W4A16_NVFP4")
MXFP4 = ("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8")
ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", *NVFP4, *MXFP4)
FIXED_GROUPS = {"MXFP8": 32, **dict.fromkeys(NVFP4, 16), **dict.fromkeys(MXFP4, 32)}


class ModelOpt(QuantizationMethod):
    def __init__(self, *, spec: QuantizationSpec) -> None:
        super().__init__(spec=spec)
        self._by_layer = {name: (algorithm, size) for name, algorithm, size in _stated(spec.settings)}
        self._schemes = list(dict.fromkeys(self._by_layer.values()))

    @classmethod
    def unsupported(cls, *, spec: QuantizationSpec) -> list[str]:
        found = []
        for _, algorithm, size in _stated(spec.settings):
            if algorithm not in ALGORITHMS:
                found.append(f"its quant_algo is {algorithm!r}, and only {', '.join(ALGORITHMS)} are read")
            elif size is not None and (
                not isinstance(size, int) or size < 1 or size != FIXED_GROUPS.get(algorithm, size)
            ):
                found.append(f"its group_size is {size!r}, which {algorithm} does not have")
        return list(dict.fromkeys(found))

    def read(self, *, layer: StoredLinear) -> PackedWeight | None:
        if "weight_scale" not in layer.tensors and "weight_scale_2" not in layer.tensors:
            return None
        if not self._schemes:
            raise ConfigError(
                f"{layer.name} is quantized, but the checkpoint's settings name no quant_algo\n"
                "  fix: restore config.json and hf_quant_config.json from the checkpoint's source"
            )
        layer = layouts.only(layer, "weight", "weight_scale", "weight_scale_2")
        # The settings name modules, and a checkpoint may name their tensors otherwise. No two schemes look alike.
        schemes = [self._by_layer[layer.name]] if layer.name in self._by_layer else self._schemes
        return layouts.first_fitting(partial(_read, layer, *scheme) for scheme in schemes)

    def read_embedding(self, *, layer: StoredEmbedding) -> PackedWeight | None:
        return self.read(layer=layer)

    def read_expert(self, *, layer: StoredExpert) -> PackedWeight | None:
        return self.read(layer=layer)

    @classmethod
    def samples(cls) -> Iterable[QuantizedSample]:
        return QuantizedSample.stored_in(Path(__file__).with_suffix(".safetensors"))


def _stated(settings: Mapping[str, Any]) -> list[tuple[str, Any, Any]]:
    """Each layer's name, algorithm and group size. The name is empty if all share them."""
    inner = settings.get("quantization")
    settings = inner if isinstance(inner, Mapping) else settings
    layers = settings.get("quantized_layers")
    if settings.get("quant_algo") != "MIXED_PRECISION" or not isinstance(layers, Mapping):
        layers = {"": settings} if settings.get("quant_algo") else {}  # none if only the cache is quantized
    return [
        (name, one.get("quant_algo"), one.get("group_size") or None) if isinstance(one, Mapping) else (name, one, None)
        for name, one in layers.items()
    ]


def _read(layer: StoredLinear, algorithm: str, size: int | None) -> PackedWeight:
    if algorithm in NVFP4:
        return layouts.nvfp4(layer, "weight", "weight_scale", "weight_scale_2")
    if "weight_scale_2" in layer.tensors:
        raise ConfigError(
            f"{layer.name_of('weight_scale_2')} is no part of {algorithm}\n"
            "  fix: check quant_algo against the checkpoint's source"
        )
    if algorithm in MXFP4:
        return layouts.mxfp4(layer, "weight", "weight_scale")
    blocks = {
        "FP8": (layer.out_features, layer.in_features),
        "FP8_PER_CHANNEL_PER_TOKEN": (1, layer.in_features),
        "FP8_PB_WO": (size or 128, size or 128),
        "MXFP8": (1, 32),
    }
    return layouts.fp8(layer, "weight_scale", blocks[algorithm])
