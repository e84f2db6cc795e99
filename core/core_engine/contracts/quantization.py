"""Quantization methods read a checkpoint's format. Kernels do the multiplying."""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from core_engine.contracts.errors import ConfigError
from core_engine.contracts.features import QUANTIZE_ON_LOAD
from core_engine.contracts.options import Configurable
from core_engine.contracts.packed import PackedWeight

if TYPE_CHECKING:
    from torch import Tensor

ACTIVATION_SCALES = re.compile(r"(^|\.)(input|output|activation|prob|q|k|v|kv)_((global_)?scale|zero_point)$")
"""Tensors that say how to round activations or the cache. They are never applied."""


@dataclass(frozen=True, kw_only=True)
class QuantizationSpec:
    settings: Mapping[str, Any]
    """The checkpoint's `quantization_config`, or the side file that stands for it. Empty for a dense checkpoint."""
    on_load: bool = False
    """The checkpoint is dense, and its weights go through `quantize`."""

    @property
    def features(self) -> frozenset[str]:
        return frozenset({QUANTIZE_ON_LOAD} if self.on_load else ())


@dataclass(frozen=True, kw_only=True)
class StoredLinear:
    """One linear layer as a checkpoint stores it."""

    name: str
    """For messages: "model.layers.0.mlp.up_proj"."""
    tensors: Mapping[str, Tensor]
    """By the rest of their names ("weight", "weight_scale"), read when looked up. The core reads the bias."""
    in_features: int
    out_features: int

    def name_of(self, part: str) -> str:
        """For messages."""
        return f"{self.name}.{part}"

    def tensor(self, part: str, *, shape: tuple[int, ...] | None = None, dtype: str | None = None) -> Tensor:
        """`tensors[part]`, or a ConfigError that names it. `dtype` is torch's name, or "float" for finite floats."""
        name = self.name_of(part)
        remedy = "\n  fix: download the checkpoint again, or check its quantization settings against its source"
        if part not in self.tensors:
            raise ConfigError(f"the checkpoint lacks the tensor {name}{remedy}")
        tensor = self.tensors[part]
        if shape is not None and tuple(tensor.shape) != shape:
            raise ConfigError(
                f"{name} has shape {list(tensor.shape)}, and the checkpoint's settings need {list(shape)}{remedy}"
            )
        found = str(tensor.dtype).removeprefix("torch.")
        if dtype not in (None, found, "float" if tensor.is_floating_point() else None):
            raise ConfigError(f"{name} holds {found}, and the format needs {dtype}{remedy}")
        if dtype == "float" and not tensor.float().isfinite().all():
            raise ConfigError(f"{name} holds values that are not finite{remedy}")
        return tensor


@dataclass(frozen=True, kw_only=True)
class StoredEmbedding(StoredLinear):
    """A table with a row for each token, described as the output head that it may also be."""


@dataclass(frozen=True, kw_only=True)
class StoredExpert(StoredLinear):
    """One expert's slice of each tensor of a stack. A tensor of one element is every expert's.

    The tensor that bears the stack's own name is "weight". The others go by what follows that name and a dot or an
    underscore, so "gate_up_proj_blocks" is "blocks". A fused gate and up projection is one layer, which the core cuts.
    """

    expert: int = 0
    transposed: bool = False
    """The family stores a dense stack as [experts, inputs, outputs]."""

    def name_of(self, part: str) -> str:
        return f"{self.name}{'' if part == 'weight' else f'_{part}'}[{self.expert}]"


@dataclass(frozen=True, kw_only=True)
class CustomLinear:
    """For a format that no PackedWeight can hold. It is never sharded, merged or captured."""

    forward: Callable[[Tensor], Tensor]
    """From [tokens, inputs] to [tokens, outputs], without the bias, on the input's device and in its dtype."""


@dataclass(frozen=True, kw_only=True)
class QuantizedSample:
    """A small stored layer and the dense weight it stands for, for the conformance kit."""

    settings: Mapping[str, Any]
    layer: StoredLinear
    """A StoredEmbedding goes to `read_embedding`, and a StoredExpert to `read_expert`."""
    expected: Tensor

    @classmethod
    def stored_in(cls, path: Path) -> Iterator[QuantizedSample]:
        """From a safetensors file that holds each sample's tensors as NAME.PART, with NAME.expected.

        Its metadata maps each NAME to its settings, as JSON. A NAME may begin with "embedding" or "expert".
        """
        from safetensors import safe_open

        with safe_open(path, "pt") as file:
            keys = file.keys()
            for name, settings in sorted(file.metadata().items()):
                prefix = f"{name}."
                tensors = {key.removeprefix(prefix): file.get_tensor(key) for key in keys if key.startswith(prefix)}
                expected = tensors.pop("expected")
                kind = {"embedding": StoredEmbedding, "expert": StoredExpert}.get(name.partition("_")[0], StoredLinear)
                layer = kind(name=name, tensors=tensors, in_features=expected.shape[1], out_features=len(expected))
                yield cls(settings=json.loads(settings), layer=layer, expected=expected)


@dataclass(frozen=True, kw_only=True)
class WriteJob:
    model: str
    """A local folder with a dense checkpoint."""
    out: Path
    """An empty folder, which the core moves into place once it is whole."""
    bits: int
    group_size: int | None
    """None leaves it to the method."""
    input_widths: Sequence[int]
    """The numbers of inputs that the model's linear layers have."""
    calibration: Sequence[Sequence[int]]
    """Windows of token ids, all of one length. Empty without the CALIBRATION feature."""
    trust_remote_code: bool = False

    def fitting_group_size(self) -> int:
        """The size asked for, or else the largest usual one, provided that it divides every layer's inputs."""
        fitting = [size for size in (128, 64, 32, 16) if not any(width % size for width in self.input_widths)]
        size = self.group_size or max(fitting, default=128)
        if size != -1 and any(width % size for width in self.input_widths):
            raise ConfigError(
                f"groups of {size} do not divide this model's layers, which have {list(self.input_widths)} inputs\n"
                f"  fix: --group-size {max(fitting, default=-1)}"
            )
        return size


class QuantizationMethod(Configurable, ABC):
    def __init__(self, *, spec: QuantizationSpec) -> None:
        self.spec = spec

    @classmethod
    def unsupported(cls, *, spec: QuantizationSpec) -> list[str]:
        """The reasons why these settings cannot be read, such as an unknown layout."""
        return []

    @abstractmethod
    def read(self, *, layer: StoredLinear) -> PackedWeight | CustomLinear | None:
        """None if the layer was left dense. Raise ConfigError, naming the tensor, where something does not fit."""

    def read_embedding(self, *, layer: StoredEmbedding) -> PackedWeight | None:
        """As `read`, for a table."""
        return None

    def read_expert(self, *, layer: StoredExpert) -> PackedWeight | None:
        """As `read`, for one expert of a stack. Experts that are stored one by one go to `read`."""
        return None

    @classmethod
    def samples(cls) -> Iterable[QuantizedSample]:
        """What `core-engine check` reads back."""
        return ()

    def quantize(self, *, weight: Tensor) -> PackedWeight:
        """Quantize a dense [outputs, inputs] weight. Called only with the QUANTIZE_ON_LOAD feature."""
        raise NotImplementedError

    @classmethod
    def write(cls, *, job: WriteJob) -> None:
        """Write a quantized checkpoint. The core adds the tokenizer. Called only with WRITE_CHECKPOINTS."""
        raise NotImplementedError
