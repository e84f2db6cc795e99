"""Reads the weights that a model expects from a checkpoint, dense or quantized, and checks them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from core_engine.contracts.errors import ConfigError
from core_engine.contracts.model.tensors import Linear
from core_engine.contracts.packed import PackedWeight
from core_engine.contracts.quantization import (
    CustomLinear,
    QuantizationMethod,
    StoredEmbedding,
    StoredExpert,
    StoredLinear,
)
from core_engine.model.checkpoint import Checkpoint, ModuleTensors
from core_engine.model.lowering import Lowering
from core_engine.model.matrix import Matrix, Origin
from core_engine.model.packed_checks import first_fault
from core_engine.model.stacks import ExpertTensors, Stack

_KEPT_TENSORS = 4
DENSE_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


@dataclass(frozen=True, kw_only=True)
class Weights:
    checkpoint: Checkpoint
    method: QuantizationMethod | None
    method_name: str | None
    dtype: torch.dtype
    activation_dtype: torch.dtype
    lowering: Lowering
    modules: Mapping[str, Mapping[str, Tensor]] = field(default_factory=dict)
    """By folder, the tensors of a pooling model's dense modules."""
    _recent: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def _reader(self) -> QuantizationMethod | None:
        """The method that the checkpoint is stored in."""
        return None if self.method is None or self.method.spec.on_load else self.method

    def tensor(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = self._converted(name, self.checkpoint.read(name), dtype)
        _check_shape(name, tensor.shape, shape)
        return tensor

    def _converted(self, name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype.is_floating_point and tensor.dtype not in DENSE_TYPES:
            raise self._unexplained(f"{name} of type {tensor.dtype}")
        return tensor.to(dtype)

    def table(self, name: str, shape: tuple[int, int]) -> Tensor | PackedWeight:
        """An embedding's. It is packed only if the kernels can look tokens up in it."""
        tensors = ModuleTensors(self.checkpoint, name)
        if self._reader is not None and tensors:
            layer = StoredEmbedding(name=name, tensors=tensors, in_features=shape[1], out_features=shape[0])
            if (weight := self._reader.read_embedding(layer=layer)) is not None:
                self.checkpoint.accounted.update(f"{name}.{part}" for part in tensors)
                return self._accepted(name, weight, shape, table=True)
        return self._dense(name, shape)

    def _dense(self, module: str, shape: tuple[int, int]) -> Tensor:
        """A weight that is missing or of another shape, beside tensors named after it, is in a format of codes."""
        name = f"{module}.weight"
        stored = self._converted(name, self.checkpoint.read(name), self.dtype) if name in self.checkpoint else None
        if stored is None or stored.shape != shape:
            others = [part for part in self.checkpoint.under(module) if "weight" in part and part != "weight"]
            if others:
                raise self._unexplained(f"{module}.{others[0]}")
        if stored is None:
            return self.tensor(name, shape, self.dtype)  # which says that it is missing
        _check_shape(name, stored.shape, shape)
        return stored

    def _stored(self, name: str, shape: tuple[int, int], *, bias: bool, transposed: bool) -> Matrix:
        tensors = ModuleTensors(self.checkpoint, name)
        weight: Tensor | PackedWeight | CustomLinear | None = None
        if self._reader is not None and tensors:
            layer = StoredLinear(name=name, tensors=tensors, in_features=shape[1], out_features=shape[0])
            weight = self._reader.read(layer=layer)
        if weight is None:
            dense = self._dense(name, shape[::-1] if transposed else shape)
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
        stacks = [
            name for name, one in zip(names, spellings, strict=True) if expert is not None and "{}" not in one.name
        ]
        name = self.checkpoint.find(*names)
        if name not in self.checkpoint and not self.checkpoint.under(name):  # a stack's parts may all have suffixes
            name = next((stack for stack in stacks if self._stack(stack).names), name)
        linear = spellings[names.index(name)]
        whole = (linear.piece.total, shape[1]) if linear.piece else shape
        if expert is not None and name in stacks:
            key, stored = (name, expert), partial(self._from_stack, name, expert, whole, linear)
        else:
            key, stored = (name, 0), partial(self._stored, name, whole, bias=linear.bias, transposed=linear.transposed)
        matrix: Matrix = self._recently(key, stored) if linear.piece else stored()
        matrix = replace(matrix, origin=Origin.whole(name.removeprefix(root), whole))
        if linear.piece:
            matrix = matrix.select(linear.piece.rows())
            _check_shape(f"{name}, in its part {linear.piece.index},", matrix.shape, shape)
        if isinstance(matrix.weight, Tensor):
            return replace(matrix, weight=self._on_load(name, matrix.weight, precise))
        return matrix

    def _stack(self, name: str) -> Stack:
        stack: Stack = self._recently(name, partial(Stack, self.checkpoint, name))
        return stack

    def _from_stack(self, name: str, expert: int, shape: tuple[int, int], linear: Linear) -> Matrix:
        stack = self._stack(name)

        def dense(part: str, usual: str, dtype: torch.dtype) -> Tensor:
            if part not in stack.names:
                raise ConfigError(
                    f"the tensor {usual} is missing from '{self.checkpoint.source}', whose config.json calls for it"
                )
            return self._converted(stack.names[part], stack.slice(part, expert), dtype)

        packed = None
        if self._reader is not None:
            layer = StoredExpert(
                name=name,
                tensors=ExpertTensors(stack, expert),
                in_features=shape[1],
                out_features=shape[0],
                expert=expert,
                transposed=linear.transposed,
            )
            packed = self._reader.read_expert(layer=layer)
        weight: Tensor | PackedWeight
        if packed is None:
            if "weight" not in stack.names and (others := sorted(stack.names.keys() - {"bias"})):
                raise self._unexplained(stack.names[others[0]])
            weight = dense("weight", name, self.dtype)
            weight = weight.t() if linear.transposed and weight.ndim == 2 else weight
            if weight.shape != shape and weight.shape == shape[::-1]:  # some families were published both ways
                weight = weight.T
            _check_shape(f"{name}, for each expert,", weight.shape, shape)
        else:
            self.checkpoint.accounted.update(stored for part, stored in stack.names.items() if part != "bias")
            weight = self._accepted(f"{name}, for each expert,", packed, shape)
        bias = dense("bias", f"{name}_bias", self.activation_dtype) if linear.bias else None
        if bias is not None:
            _check_shape(f"{name}_bias, for each expert,", bias.shape, shape[:1])
        return Matrix(name, shape, weight, bias)

    def _recently(self, key: Hashable, read: Callable[[], Any]) -> Any:
        """A fused or stacked tensor is read once for all its parts, which are asked for one after another."""
        self._recent[key] = found = self._recent.pop(key) if key in self._recent else read()
        while len(self._recent) > _KEPT_TENSORS:
            del self._recent[next(iter(self._recent))]
        return found

    def forget(self) -> None:
        self._recent.clear()

    def _accepted(
        self, name: str, weight: PackedWeight, shape: tuple[int, int], *, table: bool = False
    ) -> Tensor | PackedWeight:
        """A plugin's weight, checked, and in a form that the kernels take."""
        _check_shape(name, weight.shape, shape)
        if fault := first_fault(weight, shape):
            raise ConfigError(
                f"the quantization plugin '{self.method_name}' made of {name} a PackedWeight that is not valid: {fault}"
                f"\n  fix: download the checkpoint again, or run `core-engine check quantization {self.method_name}`"
            )
        return self.lowering.fitted(weight, self.dtype, table=table)

    def _on_load(self, name: str, weight: Tensor, precise: bool) -> Tensor | PackedWeight:
        if self.method is None or not self.method.spec.on_load or precise:
            return weight
        return self._accepted(name, self.method.quantize(weight=weight), (weight.shape[0], weight.shape[1]))

    def _unexplained(self, tensor: str) -> ConfigError:
        if self._reader is not None:
            return ConfigError(
                f"'{self.checkpoint.source}' holds the quantized tensor {tensor}, which its quantization method does "
                "not read: its scales are missing, or it is in another format\n"
                "  fix: download the checkpoint again, or upgrade the plugin for its format"
            )
        return ConfigError(
            f"'{self.checkpoint.source}' holds the quantized tensor {tensor}, but no quantization settings that "
            "an installed plugin reads; restore quantization_config in its config.json, or install or upgrade the "
            "plugin for its format"
        )


def _check_shape(name: str, found: Sequence[int], expected: Sequence[int]) -> None:
    if list(found) != list(expected):
        raise ConfigError(f"the tensor {name} has shape {list(found)}, but config.json calls for {list(expected)}")
