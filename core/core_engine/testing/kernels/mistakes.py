"""The usual mistakes in kernels, each as a change to one argument that makes `reference` commit it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, get_args

import torch

from core_engine.contracts.kernels import Activation, ClampedSwiGLU, ExpertActivation, GateFunction, Kernels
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
    yield Mistake("`factor` is ignored", "scale_add", "factor", lambda _: 1.0)
    yield Mistake("`addend` is ignored", "scale_add", "addend", lambda _: None)
    yield from map(_always_gates_by, get_args(GateFunction))
    yield from _routing_mistakes()
    yield from _state_mistakes()
    yield _packed(
        "`groups` is ignored: inputs are taken to be in group order", "groups", lambda groups: groups.sort()[0]
    )
    yield _packed("zero points are off by one", "zeros", lambda zeros: zeros.float() + 1)
    yield _packed("zero points are off by one", "zeros", lambda zeros: zeros.float() - 1)
    yield _packed("zero points are ignored", "zeros", torch.zeros_like)


def _routing_mistakes() -> Iterator[Mistake]:
    for method in "experts", "route":
        yield Mistake(
            "`renormalize` is not followed", method, "routing", lambda r: replace(r, renormalize=not r.renormalize)
        )
        yield Mistake(
            "a NaN among the router's logits is dropped; it must show in the token's result",
            method,
            "router_logits",
            lambda logits: logits.nan_to_num(-torch.inf),
        )
    yield Mistake("`score` is ignored", "route", "routing", lambda r: replace(r, score="softmax"))
    yield Mistake("the groups of experts are ignored", "route", "routing", lambda r: replace(r, top_groups=r.groups))
    yield Mistake("the router's bias is ignored", "route", "bias", lambda _: None)
    yield Mistake("`scales` is ignored", "route", "scales", lambda _: None)
    yield Mistake("the activation's limit is ignored", "prepare_mixture", "activation", _without_limit)


def _state_mistakes() -> Iterator[Mistake]:
    for method in "convolve", "gated_delta_rule", "selective_scan":
        yield Mistake("the state is not kept for the next call", method, "state", torch.clone)
        yield Mistake("a slot is not cleared at position 0", method, "rows", lambda r: r + torch.tensor([0, 1, 0]))
        yield Mistake("snapshots are not written", method, "rows", lambda r: r * torch.tensor([1, 1, 0]))
    yield Mistake("the weight is reversed: its last row is for the token itself", "convolve", "weight", torch.flipud)
    yield Mistake("the bias is ignored", "convolve", "bias", lambda _: None)
    yield Mistake("`silu` is not followed", "convolve", "silu", lambda silu: not silu)
    for method in "gated_delta_rule", "selective_scan":
        yield Mistake("`dt_bias` is ignored", method, "dt_bias", torch.zeros_like)
        yield Mistake("`rates` is taken for its logarithm", method, "rates", torch.exp)
    yield Mistake("`skip` is ignored", "selective_scan", "skip", torch.zeros_like)
    yield Mistake("`dt_limits` is ignored", "selective_scan", "dt_limits", lambda _: (0.0, torch.inf))


def _without_limit(activation: ExpertActivation) -> ExpertActivation:
    return replace(activation, limit=torch.inf) if isinstance(activation, ClampedSwiGLU) else activation


def _always_gates_by(function: GateFunction) -> Mistake:
    return Mistake(f"the gate's function is computed as {function}", "gate", "function", lambda _: function)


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
