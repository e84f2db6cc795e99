"""The decoder's arithmetic. Nothing here waits for the device or depends on its data, so all of it can be recorded."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from core_engine.plugin import Activation, ExpertWeights, Kernels, KernelSpec, PackedWeight, Routing
from torch import Tensor
from triton import cdiv, next_power_of_2

from core_engine_builtin.triton import device
from core_engine_builtin.triton.matrices import Matrices, stack
from core_engine_builtin.triton.products import dense, multiply_one_token, multiply_tokens
from core_engine_builtin.triton.programs import pointwise
from core_engine_builtin.triton.programs.routing import choose_experts, list_pairs, sum_pairs

COLUMNS = 1024
"""How many elements a pointwise program takes."""
MOST_PACKED_ROWS = 128
"""Beyond this many rows, unpacking a matrix once for cuBLAS is less work than unpacking it for every tile of rows."""


class Linear(NamedTuple):
    matrix: Matrices
    bias: Tensor | None


class Experts(NamedTuple):
    gated: Matrices
    down: Matrices


class TritonKernels(Kernels):
    def __init__(self, *, spec: KernelSpec) -> None:
        super().__init__(spec=spec)
        self._dtype: torch.dtype = getattr(torch, spec.activation_dtype)
        self._processors = device.processors(spec.device)

    @classmethod
    def unsupported(cls, *, spec: KernelSpec) -> list[str]:
        return device.unsupported(spec.device, spec.activation_dtype)

    def prepare_embedding(self, *, weight: Tensor) -> Tensor:
        return weight.to(self.spec.device, self._dtype).contiguous()

    def embed(self, *, token_ids: Tensor, table: Tensor, out: Tensor) -> None:
        torch.index_select(table, 0, token_ids, out=out)

    def prepare_linear(self, *, weight: Tensor | PackedWeight, bias: Tensor | None) -> Linear:
        return Linear(self._stack([weight]), None if bias is None else bias.to(self.spec.device).contiguous())

    def linear(self, *, x: Tensor, weight: Linear, out: Tensor) -> None:
        matrix, bias = weight
        if len(x) == 1:
            multiply_one_token(x, matrix, out, bias=bias)
        elif matrix.bits and len(x) <= MOST_PACKED_ROWS:
            multiply_tokens(x, matrix, out, processors=self._processors, bias=bias)
        elif bias is None:
            torch.mm(x, dense(matrix, x.dtype).T, out=out)
        else:
            torch.addmm(bias, x, dense(matrix, x.dtype).T, out=out)

    def prepare_gated(self, *, gate: Tensor | PackedWeight, up: Tensor | PackedWeight) -> Matrices:
        return self._stack([gate, up])

    def gated_linear(self, *, x: Tensor, weight: Matrices, activation: Activation, out: Tensor) -> None:
        if len(x) == 1:
            multiply_one_token(x, weight, out, activation=activation)
        elif weight.bits and len(x) <= MOST_PACKED_ROWS:
            multiply_tokens(x, weight, out, processors=self._processors, activation=activation)
        else:
            gate, up = torch.mm(x, dense(weight, x.dtype).T).chunk(2, dim=1)
            self.gated_activation(gate=gate, up=up, activation=activation, out=out)

    def gated_activation(self, *, gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
        tokens, width = gate.shape
        pointwise.gated_activation[(tokens, cdiv(width, COLUMNS))](
            gate, gate.stride(0), up, up.stride(0), out, out.stride(0), width, COLUMNS, activation
        )

    def rms_norm(self, *, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        _normalize(x, None, weight, eps, out)

    def add_rms_norm(self, *, x: Tensor, residual: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        _normalize(x, residual, weight, eps, out)

    def rotary(self, *, query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
        tokens, heads, head_dim = query.shape
        pointwise.rotary[(tokens, 2)](
            *(query, *query.stride()[:2], key, *key.stride()[:2], positions, cos_sin, cos_sin.stride(0)),
            QUERY_HEADS=heads,
            KEY_HEADS=key.shape[1],
            PADDED_HEADS=next_power_of_2(max(heads, key.shape[1])),
            HALF=head_dim // 2,
            PADDED_HALF=next_power_of_2(head_dim // 2),
        )

    def prepare_experts(self, *, experts: Sequence[ExpertWeights]) -> Experts:
        gated = self._stack([weight for expert in experts for weight in (expert.gate, expert.up)])
        return Experts(gated, self._stack([expert.down for expert in experts]))

    def experts(
        self,
        *,
        x: Tensor,
        router_logits: Tensor,
        weights: Experts,
        routing: Routing,
        activation: Activation,
        out: Tensor,
    ) -> None:
        (tokens, experts), top_k, width = router_logits.shape, routing.top_k, out.shape[1]
        chosen = x.new_empty(tokens * top_k, dtype=torch.int32)
        shares = x.new_empty(tokens * top_k, dtype=torch.float32)
        choose_experts[(tokens,)](
            *(router_logits, router_logits.stride(0), chosen, shares),
            *(experts, next_power_of_2(experts), top_k, next_power_of_2(top_k), routing.renormalize),
            num_warps=1,
        )
        inner, results = x.new_empty(len(chosen), weights.gated.outputs), x.new_empty(len(chosen), width)
        if tokens == 1:
            multiply_one_token(x, weights.gated, inner, activation=activation, chosen=chosen)
            multiply_one_token(inner, weights.down, results, chosen=chosen)
        else:
            lists = chosen.new_empty(experts, tokens + 1)
            list_pairs[(experts,)](chosen, lists, tokens, top_k, COLUMNS)
            multiply_tokens(x, weights.gated, inner, processors=self._processors, activation=activation, lists=lists)
            multiply_tokens(inner, weights.down, results, processors=self._processors, lists=lists)
        sum_pairs[(tokens, cdiv(width, COLUMNS))](results, shares, out, out.stride(0), width, top_k, COLUMNS)

    def _stack(self, weights: Sequence[Tensor | PackedWeight]) -> Matrices:
        return stack(weights, self.spec.device, self._dtype)


def _normalize(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, out: Tensor) -> None:
    heads, width = x.shape[1] if x.dim() == 3 else 1, x.shape[-1]
    padded_heads, padded_width = next_power_of_2(heads), next_power_of_2(width)
    pointwise.rms_norm[(len(x),)](
        *(x, x.stride(0), x.stride(-2), out, out.stride(0), out.stride(-2)),
        *(residual, 0 if residual is None else residual.stride(0), weight, eps),
        *(heads, padded_heads, width, padded_width),
        num_warps=min(16, max(1, padded_heads * padded_width // 256)),
    )
