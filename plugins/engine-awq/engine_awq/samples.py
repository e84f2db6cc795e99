"""Layers that the method's own library packed, with its own dequantized values. tests/make_samples.py writes them."""

import json
from collections.abc import Iterator
from pathlib import Path

from core_engine.plugin import QuantizedSample, StoredLinear
from safetensors import safe_open


def load_samples() -> Iterator[QuantizedSample]:
    with safe_open(Path(__file__).with_suffix(".safetensors"), "pt") as file:
        keys = file.keys()
        for name, settings in sorted(file.metadata().items()):
            prefix = f"{name}."
            tensors = {key.removeprefix(prefix): file.get_tensor(key) for key in keys if key.startswith(prefix)}
            expected = tensors.pop("expected")
            outputs, inputs = expected.shape
            layer = StoredLinear(name=name, tensors=tensors, in_features=inputs, out_features=outputs)
            yield QuantizedSample(settings=json.loads(settings), layer=layer, expected=expected)
