"""AWQ's GEMM layout: `qweight` [inputs, outputs / 8] and `qzeros` [groups, outputs / 8], eight nibbles a word."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from core_engine.plugin import (
    PackedWeight,
    QuantizationMethod,
    QuantizationSpec,
    QuantizedSample,
    StoredLinear,
    WriteJob,
)
from torch import Tensor

from engine_awq.writer import write_checkpoint

PARTS = ("qweight", "qzeros", "scales")
OUTPUT_OF_NIBBLE = (0, 2, 4, 6, 1, 3, 5, 7)


class Awq(QuantizationMethod):
    @classmethod
    def unsupported(cls, *, spec: QuantizationSpec) -> list[str]:
        settings = spec.settings
        reasons = [
            f"its {key} is {settings[key]!r}, and only AWQ's GEMM layout is read"
            for key in ("version", "format", "checkpoint_format")
            if str(settings.get(key) or "gemm").lower() != "gemm"
        ]
        if settings.get("backend") == "llm-awq":
            reasons.append("its backend is 'llm-awq', and only AWQ's GEMM layout is read")
        if settings.get("adapter"):
            reasons.append("it comes with an adapter, which is not applied")
        if (bits := settings.get("bits", settings.get("w_bit", 4))) != 4:
            reasons.append(f"AWQ has 4 bits, not {bits!r}")
        size = stated_group_size(settings)
        if not isinstance(size, int) or not (size > 0 or size == -1):
            reasons.append(f"its group size is {size!r}, and must be positive or -1")
        return reasons

    def read(self, *, layer: StoredLinear) -> PackedWeight | None:
        if not any(part in layer.tensors for part in PARTS):
            return None
        inputs, outputs = layer.in_features, layer.out_features
        size = stated_group_size(self.spec.settings)
        size = inputs if size == -1 else size
        groups, words = -(-inputs // size), -(-outputs // 8)
        return PackedWeight(
            codes=unpack(layer.tensor("qweight", shape=(inputs, words), dtype="int32"))[:outputs],
            bits=4,
            scales=layer.tensor("scales", shape=(groups, outputs), dtype="float").T,
            zeros=unpack(layer.tensor("qzeros", shape=(groups, words), dtype="int32"))[:outputs],
            groups=torch.arange(inputs, dtype=torch.int32) // size,
        )

    @classmethod
    def samples(cls) -> Iterable[QuantizedSample]:
        return QuantizedSample.stored_in(Path(__file__).with_name("samples.safetensors"))

    @classmethod
    def write(cls, *, job: WriteJob) -> None:
        write_checkpoint(job)


def stated_group_size(settings: Mapping[str, Any]) -> Any:
    return settings.get("group_size", settings.get("q_group_size", 128))


def unpack(words: Tensor) -> Tensor:
    """From int32 [columns, outputs / 8] to uint8 [outputs, columns]."""
    words = words.T.contiguous()  # transposed while it is an eighth of the elements
    codes = torch.empty(len(words), 8, words.shape[1], dtype=torch.uint8)
    for nibble, output in enumerate(OUTPUT_OF_NIBBLE):
        codes[:, output] = words >> 4 * nibble
    return codes.bitwise_and_(15).flatten(0, 1)
