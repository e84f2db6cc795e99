"""Quantization methods read a checkpoint's format. Kernels do the multiplying."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from core_engine.contracts.features import QUANTIZE_ON_LOAD
from core_engine.contracts.packed import PackedWeight

if TYPE_CHECKING:
    from torch import Tensor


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
    """By the rest of their names ("qweight", "weight.absmax"), read when looked up. The core reads the bias."""
    in_features: int
    out_features: int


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
    expected: Tensor


@dataclass(frozen=True, kw_only=True)
class WriteJob:
    model: str
    out: Path
    """An empty folder, which the core moves into place once it is whole."""
    bits: int
    group_size: int | None
    """None leaves it to the method."""
    calibration: Sequence[str]
    trust_remote_code: bool = False


class QuantizationMethod(ABC):
    def __init__(self, *, spec: QuantizationSpec) -> None:
        self.spec = spec

    @classmethod
    def unsupported(cls, *, spec: QuantizationSpec) -> list[str]:
        """The reasons why these settings cannot be read, such as an unknown layout."""
        return []

    @abstractmethod
    def read(self, *, layer: StoredLinear) -> PackedWeight | CustomLinear | None:
        """None if the layer was left dense. Raise ConfigError, naming the tensor, where something does not fit."""

    @classmethod
    def samples(cls) -> Iterable[QuantizedSample]:
        """What `core-engine check` reads back."""
        return ()

    def quantize(self, *, weight: Tensor) -> PackedWeight:
        """Quantize a dense [outputs, inputs] weight. Called only with the QUANTIZE_ON_LOAD feature."""
        raise NotImplementedError

    @classmethod
    def write(cls, *, job: WriteJob) -> None:
        """Write a quantized checkpoint. Called only with the WRITE_CHECKPOINTS feature."""
        raise NotImplementedError
