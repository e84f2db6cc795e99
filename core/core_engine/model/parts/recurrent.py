"""The mixers that keep a state of fixed size."""

from collections.abc import Callable, Sequence
from typing import Any

from core_engine.contracts.model.mixers import GatedDeltaNet, Mamba2, ShortConvolution
from core_engine.contracts.model.tensors import Convolution, Linear
from core_engine.model.builder import Builder
from core_engine.model.matrix import Matrix
from core_engine.model.program import Buffer

Run = tuple[int, int]
"""Some of a projection's outputs: so many heads, of that size."""


def gated_delta_net(build: Builder, part: GatedDeltaNet, x: Buffer, out: Buffer) -> None:
    keys, values, scalars = (part.key_heads, part.key_dim), (part.value_heads, part.value_dim), (part.value_heads, 1)
    linears = (part.query, part.key, part.value, part.gate, part.beta, part.dt)
    runs = (keys, keys, values, values, scalars, scalars)
    *convolved, gate, beta, dt = _project(build, x, linears, runs)
    query, key, value = _convolve(build, part.convolution, convolved, runs[:3], silu=True)

    mixed = build.buffer("mixed", value.width)
    _add_on_state(
        build,
        build.kernels.gated_delta_rule,
        1,
        query=query.heads(part.key_dim),
        key=key.heads(part.key_dim),
        value=value.heads(part.value_dim),
        beta=beta,
        dt=dt,
        dt_bias=build.by_head(part.dt_bias, part.value_heads),
        rates=build.by_head(part.a_log, part.value_heads).exp(),
        out=mixed.heads(part.value_dim),
    )
    build.mark_mixed(mixed)
    build.norm(part.norm, mixed.heads(part.value_dim), mixed.heads(part.value_dim))
    build.add(build.kernels.gated_activation, gate=gate, up=mixed, activation="silu", out=gate)
    build.project_back(part.output, part.value_heads * part.value_dim, build.ranks.share(*values), gate, out)


def mamba2(build: Builder, part: Mamba2, x: Buffer, out: Buffer) -> None:
    values, keys = (part.heads, part.head_dim), (part.groups, part.state_dim)
    runs = (values, values, keys, keys, (part.heads, 1))
    gate, *convolved, dt = _project(build, x, part.input.split(*(count * size for count, size in runs)), runs)
    value, key, query = _convolve(build, part.convolution, convolved, runs[1:4], silu=True)

    mixed = build.buffer("mixed", value.width)
    _add_on_state(
        build,
        build.kernels.selective_scan,
        1,
        query=query.heads(part.state_dim),
        key=key.heads(part.state_dim),
        value=value.heads(part.head_dim),
        dt=dt,
        dt_bias=build.by_head(part.dt_bias, part.heads),
        dt_limits=part.dt_limits,
        rates=build.by_head(part.a_log, part.heads).exp(),
        skip=build.by_head(part.skip, part.heads),
        out=mixed.heads(part.head_dim),
    )
    build.mark_mixed(mixed)
    build.add(build.kernels.gated_activation, gate=gate, up=mixed, activation="silu", out=gate)
    build.wide_norm(part.norm, gate, heads=part.heads, head_dim=part.head_dim, groups=part.groups)
    build.project_back(part.output, part.heads * part.head_dim, build.ranks.share(*values), gate, out)


def short_convolution(build: Builder, part: ShortConvolution, x: Buffer, out: Buffer) -> None:
    runs = [(part.channels, 1)] * 3
    before, after, value = _project(build, x, part.input.split(*[part.channels] * 3), runs)
    build.add(build.kernels.gate, gate=before, up=value, function="identity", out=value)
    [mixed] = _convolve(build, part.convolution, [value], runs[:1], silu=False)
    build.mark_mixed(mixed)
    build.add(build.kernels.gate, gate=after, up=mixed, function="identity", out=mixed)
    build.project_back(part.output, part.channels, build.ranks.share(part.channels), mixed, out)


def _project(build: Builder, x: Buffer, linears: Sequence[Linear], runs: Sequence[Run]) -> list[Buffer]:
    def share(linear: Linear, count: int, size: int) -> Matrix:
        return build.matrix(linear, count * size, x.width).outputs(build.ranks.share(count, size))

    return build.project("projected", x, *(share(linear, *run) for linear, run in zip(linears, runs, strict=True)))


def _convolve(
    build: Builder, convolution: Convolution, inputs: Sequence[Buffer], runs: Sequence[Run], *, silu: bool
) -> list[Buffer]:
    """`inputs` lie side by side, and are this rank's share of each run of the stored channels."""
    channels: list[int] = []
    total = 0
    for count, size in runs:
        channels += [total + channel for channel in build.ranks.share(count, size)]
        total += count * size
    weight = build.floats(f"{convolution.name}.weight", total, 1, convolution.size)[channels, 0].T
    bias = build.on_device(build.floats(f"{convolution.name}.bias", total)[channels]) if convolution.bias else None
    first, out = inputs[0].first_column, build.buffer("convolved", len(channels))
    x = inputs[0].root.columns(first, first + len(channels))
    _add_on_state(build, build.kernels.convolve, 0, x=x, weight=build.on_device(weight), bias=bias, silu=silu, out=out)
    return out.split(*(one.width for one in inputs))


def _add_on_state(build: Builder, operation: Callable[..., None], part: int, **arguments: Any) -> None:
    """The state is allocated later, and again whenever its size changes."""
    caches, place = build.caches, build.place
    build.operations.note_call(operation)
    build.add(
        lambda **given: operation(state=caches.state(place, part), **given), rows=build.inputs.state_rows, **arguments
    )
