"""`quant_method: mxfp4`, as gpt-oss ships it: only the stacks of experts are quantized."""

from collections.abc import Iterable
from pathlib import Path

from core_engine.plugin import PackedWeight, QuantizationMethod, QuantizedSample, StoredExpert, StoredLinear, layouts

PARTS = ("blocks", "scales")


class Mxfp4(QuantizationMethod):
    def read(self, *, layer: StoredLinear) -> None:
        return None

    def read_expert(self, *, layer: StoredExpert) -> PackedWeight | None:
        if not any(part in layer.tensors for part in PARTS):
            return None
        return layouts.mxfp4(layouts.only(layer, *PARTS), *PARTS)

    @classmethod
    def samples(cls) -> Iterable[QuantizedSample]:
        return QuantizedSample.stored_in(Path(__file__).with_suffix(".safetensors"))
