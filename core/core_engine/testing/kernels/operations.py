"""Each operation, prepared and bound to its operands. What is returned is the part that a worker may record."""

from collections.abc import Callable, Sequence
from functools import partial

from core_engine.contracts.kernels import Activation, ExpertWeights, Kernels, Routing
from core_engine.testing.kernels.operands import DENSE, Form, Operands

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


def rotary(kernels: Kernels, make: Operands, *, heads: int, kv_heads: int, head_dim: int) -> Call:
    query, key = make.input("query", heads, head_dim), make.input("key", kv_heads, head_dim)
    positions, cos_sin = make.indices("positions", 100), make.cos_sin(100, head_dim)
    return partial(kernels.rotary, query=query, key=key, positions=positions, cos_sin=cos_sin)


def gated_activation(
    kernels: Kernels, make: Operands, *, width: int, activation: Activation, size: float = 2.0, in_place: bool = False
) -> Call:
    gate, up = make.input("gate", width, size=size), make.input("up", width)
    out = gate if in_place else make.out(width)
    return partial(kernels.gated_activation, gate=gate, up=up, activation=activation, out=out)


def embed(kernels: Kernels, make: Operands, *, vocabulary: int, width: int) -> Call:
    table = kernels.prepare_embedding(weight=make.dense(vocabulary, width))
    return partial(kernels.embed, token_ids=make.indices("token_ids", vocabulary), table=table, out=make.out(width))


def tied(kernels: Kernels, make: Operands, *, vocabulary: int, width: int) -> Call:
    table, head = kernels.prepare_tied(weight=make.dense(vocabulary, width))
    token_ids, embedded = make.indices("token_ids", vocabulary), make.input("embedded", width)
    x, out = make.input("x", width), make.out(vocabulary)

    def call() -> None:
        kernels.embed(token_ids=token_ids, table=table, out=embedded)
        kernels.linear(x=x, weight=head, out=out)

    return call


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
) -> Call:
    shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    stored = [ExpertWeights(**{name: make.weight(*shape, form) for name, shape in shapes.items()}) for form in forms]
    return partial(
        kernels.experts,
        x=make.input("x", width),
        router_logits=make.router_logits(len(forms)),
        weights=kernels.prepare_experts(experts=stored),
        routing=routing,
        activation=activation,
        out=make.out(width),
    )
