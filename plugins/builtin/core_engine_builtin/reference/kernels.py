"""Each operation as its definition."""

import torch
from core_engine.plugin import Activation, Kernels, PackedWeight
from torch import Tensor
from torch.nn import functional

Prepared = tuple[Tensor | PackedWeight, Tensor | None]


class ReferenceKernels(Kernels):
    def prepare_linear(self, *, weight: Tensor | PackedWeight, bias: Tensor | None) -> Prepared:
        device = self.spec.device
        return weight.to(device), None if bias is None else bias.to(device)

    def prepare_packed_embedding(self, *, weight: PackedWeight) -> tuple[PackedWeight, Prepared]:
        table = weight.to(self.spec.device)
        return table, (table, None)

    def embed(self, *, token_ids: Tensor, table: Tensor | PackedWeight, out: Tensor) -> None:
        out.copy_(table.select(token_ids).dequantize() if isinstance(table, PackedWeight) else table[token_ids])

    def linear(self, *, x: Tensor, weight: Prepared, out: Tensor) -> None:
        matrix, bias = weight
        dense = matrix.dequantize() if isinstance(matrix, PackedWeight) else matrix
        out.copy_(functional.linear(x, dense.to(x.dtype), bias))

    def rms_norm(self, *, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        x = x.float()
        out.copy_(x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight)

    def rotary(self, *, query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
        cos, sin = cos_sin[positions, None].chunk(2, dim=-1)
        for heads in (query, key):
            first, second = heads.float().chunk(2, dim=-1)
            heads.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1))

    def gated_activation(self, *, gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
        if activation == "silu":
            activated = functional.silu(gate.float())
        else:
            activated = functional.gelu(gate.float(), approximate="tanh" if activation == "gelu_tanh" else "none")
        out.copy_(activated * up)
