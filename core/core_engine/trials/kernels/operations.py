"""Each operation, prepared and bound to its operands. What is returned is the part that a worker may record."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, cast

import torch
from torch import Tensor

from core_engine.contracts import plain
from core_engine.contracts.kernels import (
    Activation,
    Expert,
    ExpertActivation,
    ExpertWeights,
    GateFunction,
    Kernels,
    LowRankUpdates,
    Projection,
    Routing,
)
from core_engine.contracts.packed import PackedWeight
from core_engine.trials.failures import require
from core_engine.trials.kernels.forms import DENSE, Form
from core_engine.trials.kernels.operands import Operands
from core_engine.trials.kernels.runs import Calls, count_tokens
from core_engine.trials.tensors import normal

Call = Callable[[], None]


def linear(
    kernels: Kernels, make: Operands, *, outputs: int, inputs: int, form: Form = DENSE, bias: bool = False
) -> Call:
    weight = kernels.prepare_linear(
        weight=make.weight(outputs, inputs, form), bias=make.bias(outputs) if bias else None
    )
    return partial(kernels.linear, x=make.input("x", inputs), weight=weight, out=make.out(outputs))


def rms_norm(
    kernels: Kernels, make: Operands, *, shape: tuple[int, ...], size: float = 1.0, in_place: bool = False
) -> Call:
    x, weight = make.input("x", *shape, size=size), make.norm_weight(shape[-1])
    return partial(kernels.rms_norm, x=x, weight=weight, eps=1e-5, out=x if in_place else make.out(*shape))


def add_rms_norm(kernels: Kernels, make: Operands, *, width: int, size: float = 1.0, in_place: bool = False) -> Call:
    x, residual = make.input("x", width, size=size), make.input("residual", width, size=size)
    out = x if in_place else make.out(width)
    return partial(kernels.add_rms_norm, x=x, residual=residual, weight=make.norm_weight(width), eps=1e-5, out=out)


def layer_norm(
    kernels: Kernels, make: Operands, *, width: int, size: float = 1.0, out: Literal["out", "x", "addend"] = "out"
) -> Call:
    """It has an addend unless it writes into x."""
    x, addend = make.input("x", width, size=size), None if out == "x" else make.input("addend", width, size=size)
    weight, bias = make.norm_weight(width), make.norm_weight(width).flip(0)
    target = make.out(width) if out == "out" else make.tensors[out]
    return partial(kernels.layer_norm, x=x, addend=addend, weight=weight, bias=bias, eps=1e-5, out=target)


def activated_linear(
    kernels: Kernels,
    make: Operands,
    *,
    activation: Activation,
    outputs: int,
    inputs: int = 64,
    form: Form = DENSE,
    bias: bool = True,
) -> Call:
    weight = kernels.prepare_linear(
        weight=make.weight(outputs, inputs, form), bias=make.bias(outputs) if bias else None
    )
    x, out = make.input("x", inputs), make.out(outputs)
    return partial(kernels.activated_linear, x=x, weight=weight, activation=activation, out=out)


def rotary(
    kernels: Kernels,
    make: Operands,
    *,
    heads: int,
    kv_heads: int,
    head_dim: int,
    before: int = 0,
    after: int = 0,
    length: int = 100,
) -> Call:
    """`before` and `after` count the elements of each head that do not turn."""
    query, key = (
        make.input(name, count, before + head_dim + after)[..., before : before + head_dim]
        for name, count in (("query", heads), ("key", kv_heads))
    )
    positions, cos_sin = make.indices("positions", length), make.cos_sin(length, head_dim)
    return partial(kernels.rotary, query=query, key=key, positions=positions, cos_sin=cos_sin)


def gated_activation(
    kernels: Kernels, make: Operands, *, width: int, activation: Activation, size: float = 2.0, in_place: bool = False
) -> Call:
    gate, up = make.input("gate", width, size=size), make.input("up", width)
    out = gate if in_place else make.out(width)
    return partial(kernels.gated_activation, gate=gate, up=up, activation=activation, out=out)


def scale_add(
    kernels: Kernels, make: Operands, *, width: int, adds: bool = True, out: Literal["out", "x", "addend"] = "out"
) -> Call:
    x, addend = make.input("x", width), make.input("addend", width) if adds else None
    target = make.out(width) if out == "out" else make.tensors[out]
    return partial(kernels.scale_add, x=x, factor=-1.7, addend=addend, out=target)


def gate(
    kernels: Kernels,
    make: Operands,
    *,
    width: int,
    function: GateFunction,
    size: float = 2.0,
    one_column: bool = False,
    out: Literal["out", "gate", "up", "both"] = "out",
) -> Call:
    gates = make.input("gate", 1 if one_column else width, size=size)
    up = gates if out == "both" else make.input("up", width)
    target = make.out(width) if out == "out" else gates if out == "gate" else up
    return partial(kernels.gate, gate=gates, up=up, function=function, out=target)


def soft_cap(kernels: Kernels, make: Operands, *, width: int, size: float = 5.0) -> Call:
    return partial(kernels.soft_cap, x=make.input("x", width, size=size), cap=3.0)


def add_low_rank(
    kernels: Kernels, make: Operands, *, inputs: int, widths: tuple[int, ...], rank: int, of_ids: bool = False
) -> Call:
    """Three adapters, whose parts have all of the rank, none of it or some. What lies past a rank is NaN."""
    ranks = torch.tensor(
        [[(rank, 1, 0, -(-rank // 2))[(slot + part) % 4] for part in range(len(widths))] for slot in range(3)]
    )
    unused = torch.arange(rank)[:, None] >= ranks[:, :, None, None]
    down = make.dense(ranks.numel() * rank, inputs).view(*ranks.shape, rank, inputs)
    ups = make.dense(3 * sum(widths), rank).view(3, -1, rank).mT.split(widths, 2)
    updates = LowRankUpdates(
        down=make.on_device(down.masked_fill(unused, torch.nan)),
        up=make.on_device(torch.cat([up.masked_fill(unused[:, part], torch.nan) for part, up in enumerate(ups)], 2)),
        ranks=make.on_device(ranks.int()),
        widths=widths,
    )
    x, slots = make.indices("x", inputs) if of_ids else make.input("x", inputs), make.indices("slots", 4)
    return partial(kernels.add_low_rank, x=x, slots=slots, updates=updates, out=make.input("out", sum(widths)))


def embed(kernels: Kernels, make: Operands, *, vocabulary: int, width: int) -> Call:
    table = kernels.prepare_embedding(weight=make.dense(vocabulary, width))
    return partial(kernels.embed, token_ids=make.indices("token_ids", vocabulary), table=table, out=make.out(width))


def tied(kernels: Kernels, make: Operands, *, vocabulary: int, width: int) -> Call:
    return _embed_and_project(
        kernels, make, *kernels.prepare_tied(weight=make.dense(vocabulary, width)), vocabulary, width
    )


def packed_embedding(kernels: Kernels, make: Operands, *, vocabulary: int, width: int, form: Form) -> Call:
    weight = cast(PackedWeight, make.weight(vocabulary, width, form))
    return _embed_and_project(kernels, make, *kernels.prepare_packed_embedding(weight=weight), vocabulary, width)


def _embed_and_project(kernels: Kernels, make: Operands, table: Any, head: Any, vocabulary: int, width: int) -> Call:
    token_ids, embedded = make.indices("token_ids", vocabulary), make.input("embedded", width)
    x, out = make.input("x", width), make.out(vocabulary)

    def call() -> None:
        kernels.embed(token_ids=token_ids, table=table, out=embedded)
        kernels.linear(x=x, weight=head, out=out)

    return call


def linear_by_head(kernels: Kernels, make: Operands, *, heads: int, outputs: int, inputs: int, rest: int = 0) -> Call:
    weight = kernels.prepare_by_head(weight=make.dense(heads * outputs, inputs).unflatten(0, (heads, outputs)))
    x, out = make.input("x", heads, inputs + rest), make.out(heads, outputs + rest)
    return partial(kernels.linear_by_head, x=x, weight=weight, out=out)


def gated_linear(
    kernels: Kernels,
    make: Operands,
    *,
    outputs: int,
    inputs: int,
    activation: Activation = "silu",
    gate: Form = DENSE,
    up: Form = DENSE,
) -> Call:
    weight = kernels.prepare_gated(gate=make.weight(outputs, inputs, gate), up=make.weight(outputs, inputs, up))
    x, out = make.input("x", inputs), make.out(outputs)
    return partial(kernels.gated_linear, x=x, weight=weight, activation=activation, out=out)


def experts(
    kernels: Kernels,
    make: Operands,
    *,
    forms: Sequence[Form],
    routing: Routing,
    activation: Activation = "silu",
    width: int = 64,
    inner: int = 96,
    nan: bool = False,
) -> Call:
    shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    stored = [ExpertWeights(**{name: make.weight(*shape, form) for name, shape in shapes.items()}) for form in forms]
    return partial(
        kernels.experts,
        x=make.input("x", width),
        router_logits=make.router_logits(len(forms), nan=nan),
        weights=kernels.prepare_experts(experts=stored),
        routing=routing,
        activation=activation,
        out=make.out(width, filler=0.0 if nan else torch.nan),
    )


def route(
    kernels: Kernels,
    make: Operands,
    *,
    experts: int,
    routing: Routing,
    bias: bool = False,
    scales: bool = False,
    ties: bool = False,
) -> Call:
    shifts = make.floats("bias", experts, size=0.2) if bias else None
    is_close = not ties and (bias or routing.groups > 1)
    change = partial(_without_near_ties, routing, shifts) if is_close else torch.clone
    return partial(
        kernels.route,
        router_logits=make.router_logits(experts, ties=ties, change=change),
        routing=routing,
        bias=shifts,
        scales=make.floats("scales", experts, mean=2.0, size=0.5) if scales else None,
        **make.choices(routing.top_k, compared=True),
    )


def _without_near_ties(routing: Routing, bias: Tensor | None, logits: Tensor) -> Tensor:
    """Rows whose choice a rounding error could change give way to one whose choice it cannot."""
    exact = logits.new_zeros(logits.shape[1]) if bias is None else bias.cpu()
    errors = 3e-6 * normal(torch.Generator().manual_seed(0), 2, len(exact))
    chosen, *others = (plain.choose(logits, routing, exact + error)[0] for error in (0, *errors, *-errors))
    is_clear = torch.stack([(other == chosen).all(1) for other in others]).all(0)
    return logits.where(is_clear[:, None], logits[is_clear.int().argmax()])


def mixture(
    kernels: Kernels,
    make: Operands,
    *,
    forms: Sequence[Form],
    routing: Routing,
    activation: ExpertActivation = "silu",
    biased: Sequence[str] = (),
    width: int = 64,
    inner: int = 32,
    nan: bool = False,
) -> Call:
    """After `route`, as a model calls it. `biased` names the projections that have a bias."""

    def projection(name: str, form: Form) -> Projection:
        outputs, inputs = (width, inner) if name == "down" else (inner, width)
        bias = make.bias(outputs) if name in biased else None
        return Projection(weight=make.weight(outputs, inputs, form), bias=bias)

    stored = [
        Expert(
            gate=None if activation == "relu2" else projection("gate", form),
            up=projection("up", form),
            down=projection("down", form),
        )
        for form in forms
    ]
    weights = kernels.prepare_mixture(experts=stored, activation=activation)
    x, logits = make.input("x", width), make.router_logits(len(forms), nan=nan)
    choices, out = make.choices(routing.top_k, compared=False), make.out(width, filler=0.0 if nan else torch.nan)

    def call() -> None:
        kernels.route(router_logits=logits, routing=routing, bias=None, scales=None, **choices)
        kernels.mixture(x=x, weights=weights, out=out, **choices)

    def check_choices() -> None:
        chosen = choices["chosen"].unique().tolist()
        require(set(chosen) <= set(range(len(forms))), f"`route` chose {chosen}, and there are {len(forms)} experts")

    make.checks.append(check_choices)
    return call


def convolve(
    kernels: Kernels,
    make: Operands,
    *,
    calls: Calls,
    filler: float = 0.0,
    channels: int = 32,
    size: int = 4,
    bias: bool = True,
    silu: bool = True,
) -> Call:
    return _in_turn(
        kernels.convolve,
        make,
        calls,
        {"x": make.input("x", channels), "out": make.out(channels)},
        weight=make.floats("weight", size, channels),
        bias=make.floats("bias", channels) if bias else None,
        silu=silu,
        state=make.state(size - 1, channels, filler=filler),
    )


def gated_delta_rule(kernels: Kernels, make: Operands, *, calls: Calls, heads: int = 2, **sizes: Any) -> Call:
    by_token, constants = _scan_operands(make, heads, **sizes)
    return _in_turn(kernels.gated_delta_rule, make, calls, by_token | {"beta": make.input("beta", heads)}, **constants)


def selective_scan(
    kernels: Kernels,
    make: Operands,
    *,
    calls: Calls,
    heads: int = 2,
    dt_limits: tuple[float, float] = (0.0, torch.inf),
    **sizes: Any,
) -> Call:
    by_token, constants = _scan_operands(make, heads, **sizes)
    skip = make.floats("skip", heads, mean=1.0, size=0.3)
    return _in_turn(kernels.selective_scan, make, calls, by_token, dt_limits=dt_limits, skip=skip, **constants)


def _scan_operands(
    make: Operands,
    heads: int,
    *,
    filler: float = 0.0,
    groups: int = 2,
    key_dim: int = 16,
    value_dim: int = 16,
    key_size: float = 1.0,
    dt_size: float = 1.0,
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    by_token = {
        "query": make.input("query", groups, key_dim, size=key_size),
        "key": make.input("key", groups, key_dim, size=key_size),
        "value": make.input("value", heads, value_dim),
        "dt": make.input("dt", heads, size=dt_size),
        "out": make.out(heads, value_dim),
    }
    state = make.state(heads, key_dim, value_dim, filler=filler)
    return by_token, {"dt_bias": make.floats("dt_bias", heads), "rates": make.rates(heads), "state": state}


def _in_turn(
    operation: Callable[..., None], make: Operands, calls: Calls, by_token: dict[str, Tensor], **constants: Any
) -> Call:
    """Each call takes the next rows of the same tensors, so that one `out` shows what every state held."""
    by_token = by_token | {"rows": make.rows([run for runs in calls for run in runs])}
    parts = [tensor.split([count_tokens(runs) for runs in calls]) for tensor in by_token.values()]
    arguments = [dict(zip(by_token, tensors, strict=True)) for tensors in zip(*parts, strict=True)]

    def call() -> None:
        for tensors in arguments:
            operation(**tensors, **constants)

    return call
