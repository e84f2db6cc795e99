"""Reads the weights that a model expects from a checkpoint, dense or quantized, and checks them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from core_engine.contracts.errors import ConfigError
from core_engine.contracts.model.tensors import Linear
from core_engine.contracts.packed import PackedWeight
from core_engine.contracts.quantization import CustomLinear, QuantizationMethod, StoredLinear
from core_engine.model.checkpoint import Checkpoint, ModuleTensors
from core_engine.model.matrix import Matrix
from core_engine.model.packed_checks import first_fault

_KEPT_TENSORS = 4
_DENSE_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_SIGNS_OF_QUANTIZATION = ("qweight", "weight_packed", "weight.absmax", "SCB")


@dataclass(frozen=True, kw_only=True)
class Weights:
    checkpoint: Checkpoint
    method: QuantizationMethod | None
    dtype: torch.dtype
    activation_dtype: torch.dtype
    kernel_features: frozenset[str]
    _recent: dict[str, Any] = field(default_factory=dict)

    def tensor(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = self._read(name, dtype)
        _check_shape(name, tensor.shape, shape)
        return tensor

    def _read(self, name: str, dtype: torch.dtype) -> Tensor:
        tensor = self.checkpoint.read(name)
        if dtype.is_floating_point and tensor.dtype not in _DENSE_TYPES:
            raise self._unexplained(f"{name} of type {tensor.dtype}")
        return tensor.to(dtype)

    def _stored(self, name: str, shape: tuple[int, int], *, bias: bool, transposed: bool) -> Matrix:
        tensors = ModuleTensors(self.checkpoint, name)
        weight: Tensor | PackedWeight | CustomLinear | None = None
        if self.method is not None and not self.method.spec.on_load and tensors:
            layer = StoredLinear(name=name, tensors=tensors, in_features=shape[1], out_features=shape[0])
            weight = self.method.read(layer=layer)
        if weight is None:
            if sign := next((sign for sign in _SIGNS_OF_QUANTIZATION if sign in tensors), None):
                raise self._unexplained(f"{name}.{sign}")
            dense = self.tensor(f"{name}.weight", shape[::-1] if transposed else shape, self.dtype)
            weight = dense.T if transposed else dense
        else:
            self.checkpoint.accounted.update(f"{name}.{part}" for part in tensors)
            bias = bias or "bias" in tensors  # quantizers add biases to layers that had none
            if isinstance(weight, PackedWeight):
                weight = self._accepted(name, weight, shape)
        offsets = self.tensor(f"{name}.bias", shape[:1], self.activation_dtype) if bias else None
        return Matrix(name, shape, weight, offsets if offsets is not None and offsets.any() else None)

    def matrix(
        self,
        linear: Linear,
        shape: tuple[int, int],
        *,
        root: str = "",
        expert: int | None = None,
        precise: bool = False,
    ) -> Matrix:
        """The first of a layer's spellings that the checkpoint has. `shape` is that of the piece, if it is one.

        `precise` ones are not quantized on load.
        """
        spellings = [linear]
        while other := spellings[-1].otherwise:
            spellings.append(other)
        names = [root + one.name.replace("{}", str(expert)) for one in spellings]
        linear = spellings[names.index(name := self.checkpoint.find(*names))]
        whole = (linear.piece.total, shape[1]) if linear.piece else shape
        if expert is not None and "{}" not in linear.name:
            matrix = self._from_stack(name, expert, whole, linear)
        else:
            stored = partial(self._stored, name, whole, bias=linear.bias, transposed=linear.transposed)
            matrix = self._recently(name, stored) if linear.piece else stored()
        if linear.piece:
            matrix = matrix.select(linear.piece.rows())
            _check_shape(f"{name}, in its part {linear.piece.index},", matrix.shape, shape)
        if isinstance(matrix.weight, Tensor):
            return replace(matrix, weight=self._on_load(name, matrix.weight, precise))
        return matrix

    def _from_stack(self, name: str, expert: int, shape: tuple[int, int], linear: Linear) -> Matrix:
        def of_expert(name: str, dtype: torch.dtype) -> Tensor:
            stack: Tensor = self._recently(name, partial(self._read, name, dtype))
            if stack.ndim < 2 or expert >= len(stack):
                raise ConfigError(f"the tensor {name} has shape {list(stack.shape)}, and lacks expert {expert}")
            return stack[expert]

        weight = of_expert(f"{name}.weight" if f"{name}.weight" in self.checkpoint else name, self.dtype)
        weight = weight.t() if linear.transposed and weight.ndim == 2 else weight
        if weight.shape != shape and weight.shape == shape[::-1]:  # some families were published both ways
            weight = weight.T
        _check_shape(f"{name}, for each expert,", weight.shape, shape)
        bias = of_expert(f"{name}_bias", self.activation_dtype) if linear.bias else None
        if bias is not None:
            _check_shape(f"{name}_bias, for each expert,", bias.shape, shape[:1])
        return Matrix(name, shape, weight, bias)

    def _recently(self, name: str, read: Callable[[], Any]) -> Any:
        """A fused or stacked tensor is read once for all its parts, which are asked for one after another."""
        if name not in self._recent:
            self._recent[name] = read()
            while len(self._recent) > _KEPT_TENSORS:
                del self._recent[next(iter(self._recent))]
        return self._recent[name]

    def forget(self) -> None:
        self._recent.clear()

    def _accepted(self, name: str, weight: PackedWeight, shape: tuple[int, int]) -> Tensor | PackedWeight:
        """A plugin's weight, checked, and in a form that the kernels take."""
        _check_shape(name, weight.shape, shape)
        if fault := first_fault(weight, shape):
            raise ConfigError(
                f"{name} was read into a PackedWeight that is not valid: {fault}\n"
                "  fix: download the checkpoint again, or run `core-engine check` on the plugin that reads its format"
            )
        return weight.within(self.kernel_features) or weight.dequantize().to(self.dtype)

    def _on_load(self, name: str, weight: Tensor, precise: bool) -> Tensor | PackedWeight:
        if self.method is None or not self.method.spec.on_load or precise:
            return weight
        return self._accepted(name, self.method.quantize(weight=weight), (weight.shape[0], weight.shape[1]))

    def _unexplained(self, tensor: str) -> ConfigError:
        return ConfigError(
            f"'{self.checkpoint.source}' holds the quantized tensor {tensor}, but no quantization settings that "
            "an installed plugin reads; restore quantization_config in its config.json, or install or upgrade the "
            "plugin for its format"
        )


def _check_shape(name: str, found: Sequence[int], expected: Sequence[int]) -> None:
    if list(found) != list(expected):
        raise ConfigError(f"the tensor {name} has shape {list(found)}, but config.json calls for {list(expected)}")
