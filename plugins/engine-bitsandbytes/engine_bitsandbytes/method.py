"""Tells bitsandbytes' two formats apart, and reads the 8-bit one."""

from collections.abc import Iterable
from pathlib import Path

import torch
from core_engine.plugin import (
    ConfigError,
    PackedWeight,
    QuantizationMethod,
    QuantizationSpec,
    QuantizedSample,
    StoredLinear,
    WriteJob,
)
from torch import Tensor

from engine_bitsandbytes.four_bits import quantize_to_nf4, read_four_bits
from engine_bitsandbytes.writer import write_checkpoint


class BitsAndBytes(QuantizationMethod):
    @classmethod
    def unsupported(cls, *, spec: QuantizationSpec) -> list[str]:
        kind = spec.settings.get("bnb_4bit_quant_type") or "nf4"
        return [] if kind in ("nf4", "fp4") else [f"its bnb_4bit_quant_type is {kind!r}, and only nf4 and fp4 are read"]

    def read(self, *, layer: StoredLinear) -> PackedWeight | None:
        settings = self.spec.settings
        if any(part.startswith("weight.") for part in layer.tensors):
            self._refuse_if("load_in_8bit", layer, bits=4)
            return read_four_bits(layer, settings)
        if "SCB" in layer.tensors or "weight_format" in layer.tensors:
            self._refuse_if("load_in_4bit", layer, bits=8)
            return read_eight_bits(layer)
        return None

    def _refuse_if(self, setting: str, layer: StoredLinear, *, bits: int) -> None:
        if self.spec.settings.get(setting):
            raise ConfigError(
                f"{layer.name}.weight is stored with {bits} bits, and the checkpoint's settings say {setting}\n"
                "  fix: check its quantization_config against the checkpoint's source"
            )

    def quantize(self, *, weight: Tensor) -> PackedWeight:
        return quantize_to_nf4(weight)

    @classmethod
    def samples(cls) -> Iterable[QuantizedSample]:
        return QuantizedSample.stored_in(Path(__file__).with_name("samples.safetensors"))

    @classmethod
    def write(cls, *, job: WriteJob) -> None:
        write_checkpoint(job)


def read_eight_bits(layer: StoredLinear) -> PackedWeight:
    """The weight is `weight * SCB / 127`, with one SCB for each output."""
    outputs, inputs = layer.out_features, layer.in_features
    if "weight_format" in layer.tensors and layer.tensors["weight_format"].any():
        raise ConfigError(
            f"{layer.name}.weight_format says that the weight is tiled for one kind of GPU, and only rows are read\n"
            "  fix: quantize the model again with a current bitsandbytes"
        )
    return PackedWeight(
        codes=layer.tensor("weight", shape=(outputs, inputs), dtype="int8").view(torch.uint8) ^ 128,
        bits=8,
        scales=layer.tensor("SCB", shape=(outputs,), dtype="float").float()[:, None] / 127,
        zeros=torch.full((outputs, 1), 128, dtype=torch.uint8),
        groups=torch.zeros(inputs, dtype=torch.int32),
    )
