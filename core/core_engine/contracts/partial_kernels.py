"""Kernels that write some operations and leave the others to the next best plugin."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from core_engine.contracts.features import HOST_SAMPLING, PACKED_FORMS, PACKED_WEIGHTS
from core_engine.contracts.kernels import Activation, Kernels, KernelSpec
from core_engine.contracts.packed import PackedWeight

if TYPE_CHECKING:
    from torch import Tensor

PREPARED_BY: Mapping[str, str] = {
    "linear": "prepare_linear",
    "embed": "prepare_embedding",
    "gated_linear": "prepare_gated",
    "linear_by_head": "prepare_by_head",
    "mixture": "prepare_mixture",
    "experts": "prepare_experts",
}
"""What the one returns only the other can read, so one plugin writes both."""

_FUSES: Mapping[str, tuple[str, ...]] = {
    "add_rms_norm": ("rms_norm",),
    "gated_linear": ("linear", "gated_activation"),
    "activated_linear": ("linear", "gated_activation"),
    "experts": ("route", "mixture"),
    "prepare_tied": ("linear", "embed"),
    "prepare_packed_embedding": ("linear", "embed"),
}
"""The next plugin's own version of each would go around these operations."""


class PartialKernels(Kernels):
    """Write any of the operations of `Kernels`, each with its `prepare_*`."""

    rest: Kernels
    """The next best kernels. They can also take a call that yours would rather not."""
    _rest_class: ClassVar[type[Kernels]]

    def __init__(self, *, spec: KernelSpec) -> None:
        super().__init__(spec=spec)
        self.rest = self._rest_class(spec=spec)
        written = written_operations(type(self))
        kept = written | {name for name, parts in _FUSES.items() if written.intersection(parts)}
        kept |= {PREPARED_BY[name] for name in kept & PREPARED_BY.keys()}
        vars(self).update({name: getattr(self.rest, name) for name in _OPERATIONS - kept})

    def prepare_linear(self, *, weight: Tensor | PackedWeight, bias: Tensor | None) -> Any:
        return self.rest.prepare_linear(weight=weight, bias=bias)

    def linear(self, *, x: Tensor, weight: Any, out: Tensor) -> None:
        self.rest.linear(x=x, weight=weight, out=out)

    def rms_norm(self, *, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        self.rest.rms_norm(x=x, weight=weight, eps=eps, out=out)

    def rotary(self, *, query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
        self.rest.rotary(query=query, key=key, positions=positions, cos_sin=cos_sin)

    def gated_activation(self, *, gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
        self.rest.gated_activation(gate=gate, up=up, activation=activation, out=out)

    def prepare_tied(self, *, weight: Tensor) -> tuple[Any, Any]:
        return self.prepare_embedding(weight=weight), self.prepare_linear(weight=weight, bias=None)

    def prepare_packed_embedding(self, *, weight: PackedWeight) -> tuple[Any, Any]:
        return self.rest.prepare_packed_embedding(weight=weight)[0], self.prepare_linear(weight=weight, bias=None)

    def add_rms_norm(self, *, x: Tensor, residual: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        self.scale_add(x=x, factor=1.0, addend=residual, out=residual)
        self.rms_norm(x=residual, weight=weight, eps=eps, out=out)


_OPERATIONS = frozenset(name for name in vars(Kernels) if not name.startswith("_")) - {"unsupported"}


def written_operations(cls: type[PartialKernels]) -> set[str]:
    return {name for name in _OPERATIONS if getattr(cls, name) is not getattr(PartialKernels, name)}


def features_left_to_the_rest(cls: type) -> frozenset[str]:
    """Kernels that never see a matrix serve every form of it that the next plugin does, and so with sampling."""
    if not issubclass(cls, PartialKernels):
        return frozenset()
    written = written_operations(cls)
    forms = () if any(name.startswith("prepare_") for name in written) else (PACKED_WEIGHTS, *PACKED_FORMS)
    return frozenset(forms if "sample" in written else (*forms, HOST_SAMPLING))


def backed_by(cls: type[Kernels], rest: type[Kernels]) -> type[Kernels]:
    """Whole kernels, made of partial ones and the next best."""
    return type(cls.__name__, (cls,), {"_rest_class": rest, "__module__": cls.__module__})
