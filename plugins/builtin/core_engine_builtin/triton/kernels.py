"""The decoder's arithmetic. Nothing here waits for the device or depends on its data, so all of it can be recorded."""

from collections.abc import Sequence

import torch
from core_engine.plugin import (
    Activation,
    ClampedSwiGLU,
    Expert,
    ExpertActivation,
    GateFunction,
    Kernels,
    KernelSpec,
    LowRankUpdates,
    PackedWeight,
    Projection,
    Routing,
)
from torch import Tensor
from triton import cdiv, next_power_of_2

from core_engine_builtin.triton import device, experts, low_rank, products, recurrent, sampling
from core_engine_builtin.triton.experts import Mixture
from core_engine_builtin.triton.matrices import Matrices, stack
from core_engine_builtin.triton.products import Ending
from core_engine_builtin.triton.programs import pointwise

COLUMNS = 1024
"""How many elements a pointwise program takes."""
MOST_PACKED_ROWS = 512
"""Beyond this many rows, unpacking each weight once for cuBLAS is less work than once for every tile of rows."""


class TritonKernels(Kernels):
    def __init__(self, *, spec: KernelSpec) -> None:
        super().__init__(spec=spec)
        self._dtype: torch.dtype = getattr(torch, spec.activation_dtype)
        self._card = device.card(spec.device)

    @classmethod
    def unsupported(cls, *, spec: KernelSpec) -> list[str]:
        return device.unsupported(spec.device, spec.activation_dtype)

    def prepare_embedding(self, *, weight: Tensor) -> Tensor:
        return weight.to(self.spec.device, self._dtype).contiguous()

    def prepare_packed_embedding(self, *, weight: PackedWeight) -> tuple[Matrices, Matrices]:
        table = self.prepare_linear(weight=weight, bias=None)
        return table, table

    def embed(self, *, token_ids: Tensor, table: Tensor | Matrices, out: Tensor) -> None:
        if isinstance(table, Tensor):
            torch.index_select(table, 0, token_ids, out=out)
        else:
            products.unpack(table, out, wanted=token_ids)

    def prepare_linear(self, *, weight: Tensor | PackedWeight, bias: Tensor | None) -> Matrices:
        return self._stack([Projection(weight=weight, bias=bias)])

    def linear(self, *, x: Tensor, weight: Matrices, out: Tensor) -> None:
        if len(x) == 1:
            products.multiply_rows(x, weight, out)
        elif weight.form.bits and len(x) <= MOST_PACKED_ROWS:
            products.multiply_tokens(x, weight, out, self._card)
        else:
            products.multiply_by_library(x, weight, out)

    def prepare_gated(self, *, gate: Tensor | PackedWeight, up: Tensor | PackedWeight) -> Matrices:
        return self._stack([Projection(weight=gate), Projection(weight=up)])

    def gated_linear(self, *, x: Tensor, weight: Matrices, activation: Activation, out: Tensor) -> None:
        if len(x) == 1:
            products.multiply_rows(x, weight, out, ending=Ending(activation))
        elif weight.form.bits and len(x) <= MOST_PACKED_ROWS:
            products.multiply_tokens(x, weight, out, self._card, ending=Ending(activation))
        else:
            products.multiply_by_library(x, weight, both := x.new_empty(len(x), 2 * out.shape[1]))
            gate, up = both.chunk(2, dim=1)
            _gate(gate, up, activation, out)

    def prepare_by_head(self, *, weight: Tensor) -> Tensor:
        return weight.to(self.spec.device, self._dtype).contiguous()

    def linear_by_head(self, *, x: Tensor, weight: Tensor, out: Tensor) -> None:
        _, outputs, inputs = weight.shape
        torch.bmm(x[..., :inputs].transpose(0, 1), weight.mT, out=out[..., :outputs].transpose(0, 1))
        if inputs < x.shape[2]:
            out[..., outputs:] = x[..., inputs:]

    def gated_activation(self, *, gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
        _gate(gate, up, activation, out)

    def gate(self, *, gate: Tensor, up: Tensor, function: GateFunction, out: Tensor) -> None:
        _gate(gate, up, function, out)

    def scale_add(self, *, x: Tensor, factor: float, addend: Tensor | None, out: Tensor) -> None:
        pointwise.scale_add[_by_columns(x)](
            *(x, x.stride(0), addend, 0 if addend is None else addend.stride(0), out, out.stride(0)),
            *(float(factor), x.shape[1], COLUMNS),
        )

    def soft_cap(self, *, x: Tensor, cap: float) -> None:
        pointwise.soft_cap[_by_columns(x)](x, x.stride(0), float(cap), x.shape[1], COLUMNS)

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

    def add_low_rank(self, *, x: Tensor, slots: Tensor, updates: LowRankUpdates, out: Tensor) -> None:
        low_rank.add(x, slots, updates, out)

    def route(
        self,
        *,
        router_logits: Tensor,
        routing: Routing,
        bias: Tensor | None,
        scales: Tensor | None,
        chosen: Tensor,
        shares: Tensor,
    ) -> None:
        experts.route(router_logits, routing, bias, scales, chosen, shares)

    def prepare_mixture(self, *, experts: Sequence[Expert], activation: ExpertActivation) -> Mixture:
        if isinstance(activation, ClampedSwiGLU):
            ending = Ending("clamped", float(activation.limit), float(activation.alpha))
        else:
            ending = Ending(activation)
        first = [one for expert in experts for one in (expert.gate, expert.up)[-ending.parts :] if one]
        return Mixture(self._stack(first), ending, self._stack([expert.down for expert in experts]))

    def mixture(self, *, x: Tensor, chosen: Tensor, shares: Tensor, weights: Mixture, out: Tensor) -> None:
        experts.mix(x, chosen, shares, weights, out, self._card)

    def convolve(
        self, *, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: Tensor, rows: Tensor, out: Tensor
    ) -> None:
        recurrent.convolve(x, weight, bias, silu, state, rows, out)

    def gated_delta_rule(
        self,
        *,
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
        recurrent.scan((query, key, value, out), dt=dt, dt_bias=dt_bias, rates=rates, state=state, rows=rows, beta=beta)

    def selective_scan(
        self,
        *,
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
        heads = query, key, value, out
        recurrent.scan(
            heads, dt=dt, dt_bias=dt_bias, rates=rates, state=state, rows=rows, dt_limits=dt_limits, skip=skip
        )

    def sample(self, *, logits: Tensor, settings: Tensor | None, tokens: Tensor, finite: Tensor) -> None:
        sampling.sample(logits, settings, tokens, finite)

    def best_tokens(self, *, logits: Tensor, out: Tensor) -> None:
        if out.shape[1] <= sampling.MOST_PASSES:
            sampling.best_tokens(logits, out)
        else:
            super().best_tokens(logits=logits, out=out)

    def rank_tokens(self, *, logits: Tensor, tokens: Tensor, ranks: Tensor, log_sums: Tensor) -> None:
        sampling.rank_tokens(logits, tokens, ranks, log_sums)

    def _stack(self, projections: Sequence[Projection]) -> Matrices:
        weights, biases = [one.weight for one in projections], [one.bias for one in projections]
        return stack(weights, biases, self.spec.device, self._dtype)


def _by_columns(matrix: Tensor) -> tuple[int, int]:
    return len(matrix), cdiv(matrix.shape[1], COLUMNS)


def _gate(gate: Tensor, up: Tensor, function: str, out: Tensor) -> None:
    pointwise.gated_activation[_by_columns(up)](
        *(gate, gate.stride(0), up, up.stride(0), out, out.stride(0)),
        *(up.shape[1], COLUMNS, function, gate.shape[1] == 1),
    )


def _normalize(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, out: Tensor) -> None:
    heads, width = x.shape[1] if x.dim() == 3 else 1, x.shape[-1]
    padded_heads, padded_width = next_power_of_2(heads), next_power_of_2(width)
    pointwise.rms_norm[(len(x),)](
        *(x, x.stride(0), x.stride(-2), out, out.stride(0), out.stride(-2)),
        *(residual, 0 if residual is None else residual.stride(0), weight, eps),
        *(heads, padded_heads, width, padded_width),
        num_warps=min(16, max(1, padded_heads * padded_width // 256)),
    )
