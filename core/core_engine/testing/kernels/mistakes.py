"""The usual mistakes in kernels, each as a change to one argument that makes `reference` commit it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, get_args

import torch

from core_engine.contracts.kernels import Activation, Kernels
from core_engine.contracts.packed import PackedWeight


@dataclass(frozen=True)
class Mistake:
    cause: str
    method: str
    argument: str
    change: Callable[[Any], Any]

    def plant(self, kernels: Kernels) -> None:
        right = getattr(kernels, self.method)

        def wrong(**arguments: Any) -> Any:
            return right(**{**arguments, self.argument: self.change(arguments[self.argument])})

        setattr(kernels, self.method, wrong)


def mistakes() -> Iterator[Mistake]:
    yield Mistake("the bias is ignored", "prepare_linear", "bias", lambda _: None)
    yield Mistake("eps is ignored", "rms_norm", "eps", lambda _: 0.0)
    yield Mistake("the norm's weight is ignored", "rms_norm", "weight", torch.ones_like)
    yield Mistake("`positions` is ignored", "rotary", "positions", lambda positions: torch.arange(len(positions)))
    yield Mistake(
        "cosines and sines are swapped", "rotary", "cos_sin", lambda table: table.roll(table.shape[1] // 2, 1)
    )
    yield Mistake("the rotation goes the wrong way", "rotary", "cos_sin", _negate_sines)
    for activation in get_args(Activation):
        yield _always(activation)
    yield Mistake(
        "`renormalize` is not followed", "experts", "routing", lambda r: replace(r, renormalize=not r.renormalize)
    )
    yield _packed(
        "`groups` is ignored: inputs are taken to be in group order", "groups", lambda groups: groups.sort()[0]
    )
    yield _packed("zero points are off by one", "zeros", lambda zeros: zeros.float() + 1)
    yield _packed("zero points are off by one", "zeros", lambda zeros: zeros.float() - 1)
    yield _packed("zero points are ignored", "zeros", torch.zeros_like)


def _negate_sines(table: torch.Tensor) -> torch.Tensor:
    cos, sin = table.chunk(2, dim=-1)
    return torch.cat([cos, -sin], dim=-1)


def _always(activation: Activation) -> Mistake:
    return Mistake(
        f"the activation is computed as {activation}", "gated_activation", "activation", lambda _: activation
    )


def _packed(cause: str, field: str, change: Callable[[torch.Tensor], Any]) -> Mistake:
    def change_weight(weight: torch.Tensor | PackedWeight) -> torch.Tensor | PackedWeight:
        if not isinstance(weight, PackedWeight) or getattr(weight, field) is None:
            return weight
        return replace(weight, **{field: change(getattr(weight, field))})

    return Mistake(cause, "prepare_linear", "weight", change_weight)
