"""The `Kernels` contract on the native module. Weights are repacked at load, and the originals let go."""

from collections.abc import Sequence

import torch
from core_engine.plugin import Activation, ExpertWeights, Kernels, KernelSpec, PackedWeight, Routing
from torch import Tensor
from torch.utils.dlpack import to_dlpack as lend  # Several times cheaper than letting the bindings ask a tensor.

from core_engine_builtin.cpu import _native
from core_engine_builtin.cpu.isa import choose_isa
from core_engine_builtin.cpu.recording import submit


class CpuKernels(Kernels):
    def __init__(self, *, spec: KernelSpec) -> None:
        super().__init__(spec=spec)
        self._isa = choose_isa()
        self._packer = _native.Packer(self._isa, spec.dtype == "float32")

    @classmethod
    def unsupported(cls, *, spec: KernelSpec) -> list[str]:
        return [] if spec.activation_dtype == "float32" else [f"takes float32 activations, not {spec.activation_dtype}"]

    def prepare_linear(self, *, weight: Tensor | PackedWeight, bias: Tensor | None) -> _native.Layer:
        return _native.Layer(self._pack(weight, bias))

    def linear(self, *, x: Tensor, weight: _native.Layer, out: Tensor) -> None:
        submit(_native.linear(weight, _native.Activation.silu, lend(x), lend(out)))

    def prepare_gated(self, *, gate: Tensor | PackedWeight, up: Tensor | PackedWeight) -> _native.Layer:
        return _native.Layer(self._pack(up), gate=self._pack(gate))

    def gated_linear(self, *, x: Tensor, weight: _native.Layer, activation: Activation, out: Tensor) -> None:
        submit(_native.linear(weight, _native.Activation[activation], lend(x), lend(out)))

    def gated_activation(self, *, gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
        submit(_native.gated_activation(self._isa, lend(gate), lend(up), _native.Activation[activation], lend(out)))

    def prepare_embedding(self, *, weight: Tensor) -> _native.DenseMatrix:
        return self._packer.dense(lend(weight), None, torch.get_num_threads())

    def prepare_tied(self, *, weight: Tensor) -> tuple[_native.DenseMatrix, _native.Layer]:
        table = self.prepare_embedding(weight=weight)
        return table, _native.Layer(table)

    def embed(self, *, token_ids: Tensor, table: _native.DenseMatrix, out: Tensor) -> None:
        submit(_native.embed(table, lend(token_ids), lend(out)))

    def rms_norm(self, *, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        submit(_native.rms_norm(self._isa, lend(x), lend(weight), eps, lend(out)))

    def add_rms_norm(self, *, x: Tensor, residual: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        submit(_native.add_rms_norm(self._isa, lend(x), lend(residual), lend(weight), eps, lend(out)))

    def rotary(self, *, query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
        submit(_native.rotary(self._isa, lend(query), lend(key), lend(positions), lend(cos_sin)))

    def prepare_experts(self, *, experts: Sequence[ExpertWeights]) -> _native.Experts:
        gated = [self.prepare_gated(gate=expert.gate, up=expert.up) for expert in experts]
        return _native.Experts(gated, [self.prepare_linear(weight=expert.down, bias=None) for expert in experts])

    def experts(
        self,
        *,
        x: Tensor,
        router_logits: Tensor,
        weights: _native.Experts,
        routing: Routing,
        activation: Activation,
        out: Tensor,
    ) -> None:
        tensors = lend(x), lend(router_logits), lend(out)
        submit(_native.experts(weights, routing.top_k, routing.renormalize, _native.Activation[activation], *tensors))

    def _pack(self, weight: Tensor | PackedWeight, bias: Tensor | None = None) -> _native.Matrix:
        threads = torch.get_num_threads()
        if isinstance(weight, Tensor):
            return self._packer.dense(lend(weight), _vector(bias), threads)
        return self._packer.packed(
            codes=lend(weight.codes),
            bits=weight.bits,
            scales=lend(weight.scales),
            groups=_vector(weight.groups),
            zeros=None if weight.zeros is None else lend(weight.zeros),
            code_book=_vector(weight.code_book),
            bias=_vector(bias),
            threads=threads,
        )


def _vector(tensor: Tensor | None) -> object:
    return None if tensor is None else lend(tensor.contiguous())
