"""The `Kernels` contract on the native module. Weights are repacked at load, and the originals let go."""

from collections.abc import Iterable, Sequence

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
from torch.utils.dlpack import to_dlpack as lend  # Several times cheaper than letting the bindings ask a tensor.

from core_engine_builtin.cpu import _native
from core_engine_builtin.cpu.isa import choose_isa
from core_engine_builtin.cpu.packing import Packer
from core_engine_builtin.cpu.recording import submit


class CpuKernels(Kernels):
    def __init__(self, *, spec: KernelSpec) -> None:
        super().__init__(spec=spec)
        self._isa = choose_isa()
        self._packer = Packer(self._isa, exact=spec.dtype == "float32")

    @classmethod
    def unsupported(cls, *, spec: KernelSpec) -> list[str]:
        return [] if spec.activation_dtype == "float32" else [f"takes float32 activations, not {spec.activation_dtype}"]

    def prepare_linear(self, *, weight: Tensor | PackedWeight, bias: Tensor | None) -> _native.Layer:
        return _native.Layer(self._packer.pack(weight, bias))

    def linear(self, *, x: Tensor, weight: _native.Layer, out: Tensor) -> None:
        submit(_native.linear(weight, _native.Activation.identity, lend(x), lend(out)))

    def activated_linear(self, *, x: Tensor, weight: _native.Layer, activation: Activation, out: Tensor) -> None:
        submit(_native.linear(weight, _native.Activation[activation], lend(x), lend(out)))

    def prepare_gated(self, *, gate: Tensor | PackedWeight, up: Tensor | PackedWeight) -> _native.Layer:
        return _native.Layer(self._packer.pack(up), gate=self._packer.pack(gate))

    def gated_linear(self, *, x: Tensor, weight: _native.Layer, activation: Activation, out: Tensor) -> None:
        submit(_native.linear(weight, _native.Activation[activation], lend(x), lend(out)))

    def gated_activation(self, *, gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
        submit(_native.gated_activation(self._isa, lend(gate), lend(up), _native.Activation[activation], lend(out)))

    def prepare_embedding(self, *, weight: Tensor) -> _native.Matrix:
        return self._packer.pack(weight)

    def prepare_tied(self, *, weight: Tensor) -> tuple[_native.Matrix, _native.Layer]:
        table = self.prepare_embedding(weight=weight)
        return table, _native.Layer(table)

    def prepare_packed_embedding(self, *, weight: PackedWeight) -> tuple[_native.Matrix, _native.Layer]:
        table = self._packer.pack(weight)
        return table, _native.Layer(table)

    def embed(self, *, token_ids: Tensor, table: _native.Matrix, out: Tensor) -> None:
        submit(_native.embed(table, lend(token_ids), lend(out)))

    def rms_norm(self, *, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        submit(_native.rms_norm(self._isa, lend(x), lend(weight), eps, lend(out)))

    def add_rms_norm(self, *, x: Tensor, residual: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        submit(_native.add_rms_norm(self._isa, lend(x), lend(residual), lend(weight), eps, lend(out)))

    def layer_norm(
        self, *, x: Tensor, addend: Tensor | None, weight: Tensor, bias: Tensor, eps: float, out: Tensor
    ) -> None:
        submit(_native.layer_norm(self._isa, lend(x), _optional(addend), lend(weight), lend(bias), eps, lend(out)))

    def rotary(self, *, query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
        submit(_native.rotary(self._isa, lend(query), lend(key), lend(positions), lend(cos_sin)))

    def scale_add(self, *, x: Tensor, factor: float, addend: Tensor | None, out: Tensor) -> None:
        submit(_native.scale_add(self._isa, lend(x), factor, _optional(addend), lend(out)))

    def gate(self, *, gate: Tensor, up: Tensor, function: GateFunction, out: Tensor) -> None:
        submit(_native.gated_activation(self._isa, lend(gate), lend(up), _native.Activation[function], lend(out)))

    def soft_cap(self, *, x: Tensor, cap: float) -> None:
        submit(_native.soft_cap(self._isa, lend(x), cap))

    def add_low_rank(self, *, x: Tensor, slots: Tensor, updates: LowRankUpdates, out: Tensor) -> None:
        add = _native.add_low_rank if x.dim() == 2 else _native.add_low_rank_rows
        down, up = (factor.view(-1, factor.shape[-1]) for factor in (updates.down, updates.up))
        submit(add(self._isa, *map(lend, (x, slots, down, up, updates.ranks)), updates.widths, lend(out)))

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
        if chosen.shape[-1] != routing.top_k:
            raise ValueError("chosen and shares must be [tokens, top_k]")
        rule = routing.renormalize, routing.score == "sigmoid", routing.groups, routing.top_groups
        submit(
            _native.route(
                self._isa, lend(router_logits), lend(chosen), lend(shares), *rule, _optional(bias), _optional(scales)
            )
        )

    def prepare_mixture(self, *, experts: Sequence[Expert], activation: ExpertActivation) -> _native.Experts:
        def layers(projections: Iterable[Projection]) -> list[_native.Layer]:
            return [self.prepare_linear(weight=one.weight, bias=one.bias) for one in projections]

        gates, ups = [expert.gate for expert in experts if expert.gate], [expert.up for expert in experts]
        if len(gates) != (0 if activation == "relu2" else len(experts)):
            raise ValueError("experts have a gate unless their activation is relu2")
        downs = layers(expert.down for expert in experts)
        if isinstance(activation, ClampedSwiGLU):
            clamp = _native.Clamp(activation.limit, activation.alpha)
            return _native.Experts(layers(gates), layers(ups), downs, _native.Activation.silu, clamp)
        if activation == "relu2":
            return _native.Experts([], layers(ups), downs, _native.Activation.relu)
        if any(one.bias is not None for one in gates + ups):
            return _native.Experts(layers(gates), layers(ups), downs, _native.Activation[activation])
        fused = [self.prepare_gated(gate=gate.weight, up=up.weight) for gate, up in zip(gates, ups, strict=True)]
        return _native.Experts([], fused, downs, _native.Activation[activation])

    def mixture(self, *, x: Tensor, chosen: Tensor, shares: Tensor, weights: _native.Experts, out: Tensor) -> None:
        submit(_native.mixture(weights, lend(x), lend(chosen), lend(shares), lend(out)))

    def convolve(
        self, *, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: Tensor, rows: Tensor, out: Tensor
    ) -> None:
        submit(
            _native.convolve(self._isa, lend(x), lend(weight), _optional(bias), silu, *map(lend, (state, rows, out)))
        )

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
        tensors = query, key, value, dt, dt_bias, rates, beta, state, rows, out
        submit(_native.gated_delta_rule(self._isa, *map(lend, tensors)))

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
        tensors = query, key, value, dt, dt_bias, rates, skip, state, rows, out
        submit(_native.selective_scan(self._isa, *map(lend, tensors), *dt_limits))

    def sample(self, *, logits: Tensor, settings: Tensor | None, tokens: Tensor, finite: Tensor) -> None:
        submit(_native.sample(self._isa, lend(logits), _optional(settings), lend(tokens), lend(finite)))


def _optional(tensor: Tensor | None) -> object:
    return None if tensor is None else lend(tensor)
