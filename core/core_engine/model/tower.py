"""transformers' vision tower, with its linear layers on our kernels. Every rank runs it whole."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText

from core_engine.contracts.errors import ConfigError
from core_engine.contracts.model.vision import Vision
from core_engine.model.fallback.modules import initialize_buffers, load_tower
from core_engine.model.operations import Operations


class Tower:
    def __init__(self, vision: Vision, config: Any, operations: Operations) -> None:
        self._vision, self._dtype = vision, operations.weights.activation_dtype
        self._device = operations.kernels.spec.device
        with torch.device("meta"):
            model = AutoModelForImageTextToText.from_config(config, dtype=self._dtype)
        self._model = model.base_model
        initialize_buffers(model)
        try:
            load_tower(model, [self._model.get_submodule(name) for name in vision.modules], operations)
        except ConfigError as error:
            raise ConfigError(
                f"cannot load the vision tower: {error}\n  or: run on text alone, with --language-model-only"
            ) from error

    def encode(self, inputs: Mapping[str, Any]) -> Tensor:
        """One image alone, so that its bits depend on no other: [1 + added layers, rows, width]."""
        tensors = {name: torch.tensor(array, device=self._device) for name, array in inputs.items()}
        tensors = {name: one.to(self._dtype) if one.is_floating_point() else one for name, one in tensors.items()}
        return torch.stack(list(self._vision.encode(self._model, **tensors))).to(self._dtype)
