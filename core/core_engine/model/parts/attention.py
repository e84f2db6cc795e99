"""Attention, plain and latent."""

import torch
from torch import Tensor

from core_engine.contracts.model.mixers import Attention, LatentAttention
from core_engine.contracts.model.tensors import Linear, Norm
from core_engine.contracts.quantization import CustomLinear
from core_engine.model.builder import Builder
from core_engine.model.matrix import Matrix
from core_engine.model.parts.rope import halves_order, rotate
from core_engine.model.program import Buffer


def attention(build: Builder, part: Attention, x: Buffer, out: Buffer) -> None:
    size, share = part.head_dim, build.ranks.share(part.heads, part.head_dim)
    order = halves_order(part.rope, size)

    def read(linear: Linear, heads: int, order: list[int] | None = None) -> Matrix:
        return _reordered(build.matrix(linear, heads * size, x.width), order).outputs(build.ranks.share(heads, size))

    def normalize(norm: Norm | None, states: Buffer, heads: int, order: list[int] | None = None) -> None:
        if norm and part.norms_span_heads:
            build.wide_norm(norm, states, heads=heads, head_dim=size)
        elif norm:
            build.norm(norm, states.heads(size), states.heads(size), order)

    matrices = {"query": read(part.query, part.heads, order)}
    if part.keys_from is None:
        matrices["key"] = read(part.key, part.kv_heads, order)
        if part.value != part.key or order:
            matrices["value"] = read(part.value, part.kv_heads)
    if part.gate:
        matrices["gate"] = read(part.gate, part.heads)
    if part.head_gate:
        matrices["head gate"] = build.matrix(part.head_gate, part.heads, x.width).outputs(build.ranks.share(part.heads))
    # Later layers that share this one's cache write the same keys and values into it again, so those must last.
    is_source = any(isinstance(one, Attention) and one.keys_from == build.layer for _, one in build.spec.mixers())
    role = ("projected", build.layer) if is_source else "projected"
    states = dict(zip(matrices, build.project(role, x, *matrices.values()), strict=True))

    query = states["query"]
    normalize(part.query_norm, query, part.heads, order)
    if part.keys_from is None:
        key, value = states["key"], states.get("value") or build.buffer((role, "value"), states["key"].width)
        if "value" not in states:
            build.copy(key, value)
        normalize(part.key_norm, key, part.kv_heads, order)
        normalize(part.value_norm, value, part.kv_heads)
        build.keys_of[build.layer] = {"place": build.place, "key": key.heads(size), "value": value.heads(size)}
    cached = build.keys_of[build.layer if part.keys_from is None else part.keys_from]
    if part.rope:
        rotate(build, part.rope, query.heads(size), cached["key"] if part.keys_from is None else None)

    attended = build.buffer("mixed", len(share))
    sinks = {"sinks": build.by_head(part.sinks, part.heads)} if part.sinks else {}
    build.add(build.caches.attend, query=query.heads(size), out=attended.heads(size), **cached, **sinks)
    if part.gate:
        build.add(build.kernels.gate, gate=states["gate"], up=attended, function="sigmoid", out=attended)
    if part.head_gate:
        for gate, head in zip(_each(states["head gate"], 1), _each(attended, size), strict=True):
            build.add(build.kernels.gate, gate=gate, up=head, function="sigmoid", out=head)
    build.mark_mixed(attended)
    build.project_back(part.output, part.heads * size, share, attended, out)


def latent_attention(build: Builder, part: LatentAttention, x: Buffer, out: Buffer) -> None:
    """Keys and values are never expanded: each query is taken into the latent's space, and its result out of it."""
    rank, nope, rotary = part.rank, part.nope_dim, 2 * len(part.rope.frequencies)
    heads, size = build.ranks.share(part.heads), rank + rotary

    compress = _reordered(build.matrix(part.compress, size, x.width), halves_order(part.rope, size, rank))
    if part.query_latent:
        width, linear, norm = part.query_latent
        latent, source = build.project("latents", x, compress, build.matrix(linear, width, x.width))
        build.norm(norm, source, source)
    else:
        [latent], source = build.project("latents", x, compress), x
    build.norm(part.norm, latent.columns(0, rank), latent.columns(0, rank))
    queries = build.matrix(part.query, part.heads * (nope + rotary), source.width)
    queries = _reordered(queries, halves_order(part.rope, nope + rotary, nope))
    [query] = build.project("projected", source, queries.outputs(build.ranks.share(part.heads, nope + rotary)))

    expand = _dense(build.matrix(part.expand, part.heads * (nope + part.value_dim), rank, precise=True), build)
    to_keys, to_values = expand.unflatten(0, (part.heads, -1))[heads.start : heads.stop].split(
        [nope, part.value_dim], 1
    )
    absorbed, attended = (build.buffer(role, len(heads) * size) for role in ("absorbed", "mixed"))
    _by_head(build, to_keys.transpose(1, 2), query.heads(nope + rotary), absorbed.heads(size))
    key = latent.heads(size)
    rotate(build, part.rope, absorbed.heads(size).columns(rank, size), key.columns(rank, size))
    build.add(
        build.caches.attend, place=build.place, query=absorbed.heads(size), key=key, value=key, out=attended.heads(size)
    )
    build.mark_mixed(attended)

    values = build.buffer("values", len(heads) * part.value_dim)
    _by_head(build, to_values, attended.heads(size).columns(0, rank), values.heads(part.value_dim))
    build.project_back(
        part.output, part.heads * part.value_dim, build.ranks.share(part.heads, part.value_dim), values, out
    )


def _reordered(matrix: Matrix, order: list[int] | None) -> Matrix:
    """With each head's outputs in that order."""
    return (
        matrix.select([head + row for head in range(0, matrix.shape[0], len(order)) for row in order])
        if order
        else matrix
    )


def _each(heads: Buffer, size: int) -> list[Buffer]:
    return heads.split(*[size] * (heads.width // size))


def _dense(matrix: Matrix, build: Builder) -> Tensor:
    weight = matrix.weight
    if isinstance(weight, CustomLinear):
        inputs = torch.eye(matrix.shape[1], dtype=build.weights.activation_dtype, device=build.kernels.spec.device)
        weight = weight.forward(inputs).T.cpu()
    return (weight if isinstance(weight, Tensor) else weight.dequantize()).to(build.weights.dtype)


def _by_head(build: Builder, weight: Tensor, x: Buffer, out: Buffer) -> None:
    kernels = build.kernels
    build.operations.note_call(kernels.scale_add)  # the inherited body copies with it
    build.add(kernels.linear_by_head, x=x, weight=kernels.prepare_by_head(weight=weight), out=out)
