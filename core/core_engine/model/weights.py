"""Reads the weights that a model expects from a checkpoint, dense or quantized, and checks them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from core_engine.contracts.errors import ConfigError
from core_engine.contracts.packed import PackedWeight
from core_engine.contracts.quantization import CustomLinear, QuantizationMethod, StoredLinear
from core_engine.model.checkpoint import Checkpoint, ModuleTensors
from core_engine.model.matrix import Matrix

_DENSE_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_SIGNS_OF_QUANTIZATION = ("qweight", "weight_packed", "weight.absmax", "SCB")


@dataclass(frozen=True, kw_only=True)
class Weights:
    checkpoint: Checkpoint
    method: QuantizationMethod | None
    dtype: torch.dtype
    activation_dtype: torch.dtype

    def tensor(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = self.checkpoint.read(name)
        if dtype.is_floating_point and tensor.dtype not in _DENSE_TYPES:
            raise self._unexplained(f"{name} of type {tensor.dtype}")
        _check_shape(name, tensor.shape, shape)
        return tensor.to(dtype)

    def linear(
        self, name: str, shape: tuple[int, int], *, bias: bool = False, transposed: bool = False, precise: bool = False
    ) -> Matrix:
        """`transposed` layers store a dense weight as [inputs, outputs]. `precise` ones are not quantized on load."""
        tensors = ModuleTensors(self.checkpoint, name)
        weight: Tensor | PackedWeight | CustomLinear | None = None
        if self.method is not None and not self.method.spec.on_load and tensors:
            layer = StoredLinear(name=name, tensors=tensors, in_features=shape[1], out_features=shape[0])
            weight = self.method.read(layer=layer)
        if weight is None:
            if sign := next((sign for sign in _SIGNS_OF_QUANTIZATION if sign in tensors), None):
                raise self._unexplained(f"{name}.{sign}")
            dense = self.tensor(f"{name}.weight", shape[::-1] if transposed else shape, self.dtype)
            weight = self._on_load(dense.T if transposed else dense, precise)
        else:
            self.checkpoint.accounted.update(f"{name}.{part}" for part in tensors)
            bias = bias or "bias" in tensors  # quantizers add biases to layers that had none
            if isinstance(weight, PackedWeight):
                _check_shape(name, weight.shape, shape)
        offsets = self.tensor(f"{name}.bias", shape[:1], self.activation_dtype) if bias else None
        return Matrix(name, shape, weight, offsets if offsets is not None and offsets.any() else None)

    def experts(self, name: str, *, count: int, width: int, inner: int) -> Iterator[tuple[Matrix, Matrix, Matrix]]:
        """Each expert's gate, up and down projections, whether they are stored one by one or stacked."""
        if f"{name}.gate_up_proj" in self.checkpoint:
            gates_and_ups = self.tensor(f"{name}.gate_up_proj", (count, 2 * inner, width), self.dtype)
            downs = self.tensor(f"{name}.down_proj", (count, width, inner), self.dtype)
            for both, down in zip(gates_and_ups, downs, strict=True):
                yield (
                    Matrix(name, (inner, width), self._on_load(both[:inner])),
                    Matrix(name, (inner, width), self._on_load(both[inner:])),
                    Matrix(name, (width, inner), self._on_load(down)),
                )
            return
        numbered = self.checkpoint.under(f"{name}.0.w2") or "block_sparse_moe" in name
        gate_name, up_name, down_name = ("w1", "w3", "w2") if numbered else ("gate_proj", "up_proj", "down_proj")
        for index in range(count):
            yield (
                self.linear(f"{name}.{index}.{gate_name}", (inner, width)),
                self.linear(f"{name}.{index}.{up_name}", (inner, width)),
                self.linear(f"{name}.{index}.{down_name}", (width, inner)),
            )

    def _on_load(self, weight: Tensor, precise: bool = False) -> Tensor | PackedWeight:
        if self.method is None or not self.method.spec.on_load or precise:
            return weight
        return self.method.quantize(weight=weight)

    def _unexplained(self, tensor: str) -> ConfigError:
        return ConfigError(
            f"'{self.checkpoint.source}' holds the quantized tensor {tensor}, but no quantization settings that "
            "describe it; restore quantization_config in its config.json"
        )


def _check_shape(name: str, found: Sequence[int], expected: Sequence[int]) -> None:
    if list(found) != list(expected):
        raise ConfigError(f"the tensor {name} has shape {list(found)}, but config.json calls for {list(expected)}")
