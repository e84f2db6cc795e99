"""A mixture of experts: a router chooses, and the chosen experts run. Each rank holds its share of every expert."""

import torch

from core_engine.contracts.model.feed_forward import Experts
from core_engine.contracts.model.tensors import Norm
from core_engine.model.builder import Builder
from core_engine.model.program import Buffer


def experts(build: Builder, part: Experts, x: Buffer, out: Buffer) -> None:
    router = build.matrix(part.router, part.count, x.width, precise=True)
    [logits] = build.project("router", _normed(build, part.router_norm, x), router)
    x, result = _normed(build, part.norm, x), out
    if part.latent:
        [x] = build.project("expert input", x, build.matrix(part.latent[1], part.latent[0], x.width))
        result = build.buffer("expert output", x.width)

    operations, routing = build.operations, part.routing
    matrices = operations.read_experts(
        part.gate, part.up, part.down, count=part.count, width=x.width, inner=part.width, root=build.root
    )
    bias = build.on_device(build.floats(part.router_bias, part.count)) if part.router_bias else None
    scales = None
    if part.scales or part.multiplier != 1:
        stored = build.floats(part.scales, part.count) if part.scales else torch.ones(part.count)
        scales = build.on_device(stored * part.multiplier)

    if bias is None and scales is None and (fused := operations.fused_experts(matrices, routing, part.activation)):
        build.add(fused, x=x, router_logits=logits, out=result)
    else:
        chosen = build.buffer("chosen", routing.top_k, torch.int32)
        shares = build.buffer("shares", routing.top_k, torch.float32)
        choices = {"chosen": chosen, "shares": shares}
        build.add(build.kernels.route, router_logits=logits, routing=routing, bias=bias, scales=scales, **choices)
        build.add(operations.mixture(matrices, part.activation), x=x, out=result, **choices)
    if build.ranks.size > 1:
        build.add(build.ranks.sum, result)
    if part.latent:
        build.linear(result, out, build.matrix(part.latent[2], out.width, result.width))


def _normed(build: Builder, norm: Norm | None, x: Buffer) -> Buffer:
    if norm is None:
        return x
    build.norm(norm, x, normed := build.buffer("normed for experts", x.width))
    return normed
