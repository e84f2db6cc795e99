"""Dense feed-forward parts."""

from torch import Tensor

from core_engine.contracts.kernels import Activation, is_recordable
from core_engine.contracts.model.feed_forward import MLP, CustomPart
from core_engine.contracts.quantization import CustomLinear
from core_engine.model.builder import Builder
from core_engine.model.matrix import Matrix
from core_engine.model.program import Buffer


def mlp(build: Builder, part: MLP, x: Buffer, out: Buffer) -> None:
    share = build.ranks.share(part.width)
    inner = build.buffer("inner", len(share))
    gate = build.matrix(part.gate, part.width, x.width).outputs(share) if part.gate else None
    up = build.matrix(part.up, part.width, x.width).outputs(share)
    if part.activation == "relu2":
        build.linear(x, inner, up)
        build.add(build.kernels.gate, gate=inner, up=inner, function="relu", out=inner)
    elif gate:
        build.gated(x, inner, gate, up, part.activation)
    else:
        _activated(build, up, part.activation, x, inner)
    build.project_back(part.down, part.width, share, inner, out)
    if part.output_gate:
        [factor] = build.project("output gate", x, build.matrix(part.output_gate, 1, x.width, precise=True))
        build.add(build.kernels.gate, gate=factor, up=out, function="sigmoid", out=out)


def _activated(build: Builder, up: Matrix, activation: Activation, x: Buffer, out: Buffer) -> None:
    kernels = build.kernels
    if is_recordable(kernels.activated_linear) and not (isinstance(up.weight, CustomLinear) or build.adapters):
        weight = kernels.prepare_linear(weight=up.weight, bias=up.bias)
        build.add(kernels.activated_linear, x=x, weight=weight, activation=activation, out=out)
        return
    ones = build.buffer("ones", out.width)  # the inherited body would make these in every call, and not be recorded
    ones.whole.fill_(1)
    build.linear(x, out, up)
    build.add(kernels.gated_activation, gate=out, up=ones, activation=activation, out=out)


def custom_part(build: Builder, part: CustomPart, x: Buffer, out: Buffer) -> None:
    dtype = build.weights.activation_dtype
    tensors = [build.on_device(build.floats(name, *shape).to(dtype)) for name, shape in part.tensors]

    def run(x: Tensor, out: Tensor) -> None:
        out.copy_(part.forward(x, *tensors))

    build.operations.only_kernels = False
    build.add(run, x, out)
