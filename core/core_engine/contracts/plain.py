"""The PyTorch bodies of the longer operations of `Kernels`, for any device. They wait for it, and are not recorded."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from core_engine.contracts.kernels import (
        Activation,
        Expert,
        ExpertActivation,
        Kernels,
        LowRankUpdates,
        Projection,
        Routing,
    )

    Function = Callable[[Tensor], Tensor]

GATE_FUNCTIONS: Mapping[str, Function] = {
    "identity": lambda x: x,
    "sigmoid": lambda x: x.sigmoid(),
    "relu": lambda x: x.relu(),
}


def add_low_rank(x: Tensor, slots: Tensor, updates: LowRankUpdates, out: Tensor) -> None:
    for slot in set(slots.tolist()) - {0}:
        tokens, ups = (slots == slot).nonzero()[:, 0], updates.up[slot - 1].split(updates.widths, 1)
        parts = updates.ranks[slot - 1].tolist(), updates.down[slot - 1], ups, out.split(updates.widths, 1)
        for rank, down, up, sums in zip(*parts, strict=True):
            thin = down[:rank, x[tokens]].T.float() if x.dim() == 1 else x[tokens].float() @ down[:rank].T.float()
            sums[tokens] = (sums[tokens] + thin @ up[:rank].float()).to(out.dtype)


def layer_norm(x: Tensor, addend: Tensor | None, weight: Tensor, bias: Tensor, eps: float, out: Tensor) -> None:
    import torch

    total = x.float() if addend is None else x.float() + addend
    out.copy_(torch.layer_norm(total, weight.shape, weight.float(), bias.float(), eps))


def choose(logits: Tensor, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    scores = logits.float().softmax(-1) if routing.score == "softmax" else logits.float().sigmoid()
    merits = scores if bias is None else scores + bias
    if routing.top_groups < routing.groups:
        grouped = merits.unflatten(1, (routing.groups, -1))
        sums = grouped.topk(min(2, grouped.shape[2])).values.sum(-1)
        losers = sums.argsort(descending=True, stable=True)[:, routing.top_groups :]
        merits = grouped.scatter(1, losers[..., None].expand(-1, -1, grouped.shape[2]), -float("inf")).flatten(1)
    chosen = merits.argsort(descending=True, stable=True)[:, : routing.top_k]
    shares = scores.gather(1, chosen)
    return chosen, shares / (shares.sum(-1, keepdim=True) + 1e-20) if routing.renormalize else shares


def route(
    logits: Tensor, routing: Routing, bias: Tensor | None, scales: Tensor | None, chosen: Tensor, shares: Tensor
) -> None:
    experts, scores = choose(logits, routing, bias)
    chosen.copy_(experts)
    shares.copy_(scores if scales is None else scores * scales[experts])


def mixture(x: Tensor, chosen: Tensor, shares: Tensor, experts: Sequence[Function], out: Tensor) -> None:
    out.zero_()
    for index in chosen.unique().tolist():
        rows, choices = (chosen == index).nonzero(as_tuple=True)
        out.index_add_(0, rows, (experts[index](x[rows]) * shares[rows, choices, None]).to(out.dtype))


def gated_expert(kernels: Kernels, width: int, gated: Any, down: Any, activation: Activation) -> Function:
    def run(x: Tensor) -> Tensor:
        inner, result = x.new_empty(len(x), width), x.new_empty(x.shape)
        kernels.gated_linear(x=x, weight=gated, activation=activation, out=inner)
        kernels.linear(x=inner, weight=down, out=result)
        return result

    return run


def prepare_expert(kernels: Kernels, expert: Expert, activation: ExpertActivation) -> Function:
    def linear(projection: Projection) -> Function:
        prepared = kernels.prepare_linear(weight=projection.weight, bias=projection.bias)
        outputs = projection.weight.shape[0]

        def run(x: Tensor) -> Tensor:
            kernels.linear(x=x, weight=prepared, out=(out := x.new_empty(len(x), outputs)))
            return out

        return run

    return expert_of(
        kernels, linear(expert.gate) if expert.gate else None, linear(expert.up), linear(expert.down), activation
    )


def expert_of(
    kernels: Kernels, gate: Function | None, up: Function, down: Function, activation: ExpertActivation
) -> Function:
    def run(x: Tensor) -> Tensor:
        inner = up(x)
        if gate is None or activation == "relu2":
            inner = inner.relu().square()
        elif isinstance(activation, str):
            kernels.gated_activation(gate=(gates := gate(x)), up=inner, activation=activation, out=gates)
            inner = gates
        else:
            gates = gate(x).clamp(max=activation.limit)
            inner = (
                gates * (gates * activation.alpha).sigmoid() * (inner.clamp(-activation.limit, activation.limit) + 1)
            )
        return down(inner)

    return run


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: Tensor, rows: Tensor, out: Tensor
) -> None:
    for token, history in _each_token(state, rows):
        result = (history * weight[:-1]).sum(0) + x[token] * weight[-1] + (0 if bias is None else bias)
        out[token] = result * result.sigmoid() if silu else result
        history.copy_(history.roll(-1, 0))
        history[-1:] = x[token]


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    beta: Tensor,
    dt: Tensor,
    dt_bias: Tensor,
    rates: Tensor,
    state: Tensor,
    rows: Tensor,
    out: Tensor,
) -> None:
    query, key = (_for_each_head(x, value) for x in (query, key))
    query, key = (x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    decays, strengths = (-rates * _softplus(dt + dt_bias)).exp()[..., None, None], beta.float().sigmoid()[..., None]
    for token, matrices in _each_token(state, rows):
        matrices *= decays[token]
        matrices += key[token] * (strengths[token] * (value[token] - (matrices * key[token]).sum(1)))[:, None]
        out[token] = (matrices * query[token]).sum(1) * query.shape[2] ** -0.5


def selective_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dt: Tensor,
    dt_bias: Tensor,
    dt_limits: tuple[float, float],
    rates: Tensor,
    skip: Tensor,
    state: Tensor,
    rows: Tensor,
    out: Tensor,
) -> None:
    query, key = (_for_each_head(x, value) for x in (query, key))
    steps = _softplus(dt + dt_bias).clamp(*dt_limits)
    decays, inputs = (-rates * steps).exp()[..., None, None], (steps[..., None] * value)[:, :, None]
    for token, matrices in _each_token(state, rows):
        matrices.mul_(decays[token]).add_(key[token] * inputs[token])
        out[token] = (matrices * query[token]).sum(1) + skip[:, None] * value[token]


def _each_token(state: Tensor, rows: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each token with its sequence's state, which the caller advances in place."""
    for token, (slot, position, snapshot) in enumerate(rows.tolist()):
        yield token, state[slot].zero_() if position == 0 else state[slot]
        if snapshot:
            state[snapshot] = state[slot]


def _for_each_head(grouped: Tensor, value: Tensor) -> Tensor:
    """As columns: [tokens, heads, key_dim, 1]."""
    return grouped.float().repeat_interleave(value.shape[1] // grouped.shape[1], dim=1)[..., None]


def _softplus(x: Tensor) -> Tensor:
    return x.logaddexp(x.new_zeros(()))
