"""Kernels do a decoder's arithmetic outside attention."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from core_engine.contracts.features import PACKED_WEIGHTS
from core_engine.contracts.packed import PackedWeight

if TYPE_CHECKING:
    from torch import Tensor

Activation = Literal["silu", "gelu", "gelu_tanh"]


@dataclass(frozen=True, kw_only=True)
class KernelSpec:
    device: str
    dtype: str
    """Of dense weights. With "float32" nothing may be computed in less; otherwise inputs may be rounded for speed."""
    activation_dtype: str
    max_tokens: int
    """No call has more rows."""
    packed_weights: bool = False

    @property
    def features(self) -> frozenset[str]:
        return frozenset({PACKED_WEIGHTS} if self.packed_weights else ())


@dataclass(frozen=True, kw_only=True, eq=False)
class ExpertWeights:
    gate: Tensor | PackedWeight
    up: Tensor | PackedWeight
    down: Tensor | PackedWeight


@dataclass(frozen=True, kw_only=True)
class Routing:
    """Each token goes to the `top_k` experts of highest softmax probability and is weighted by it."""

    top_k: int
    renormalize: bool
    """Whether the chosen probabilities are scaled to sum to one."""


class Kernels(ABC):
    """`prepare_*` methods take host tensors once, at load, and return whatever their operation wants to be given.

    Every other tensor is on the device, in the activation dtype unless stated, with a contiguous last dimension and
    any other strides. Operations overwrite `out`, whatever it held, and change nothing else unless stated. Those with
    a body here are built from the abstract ones; to fuse one, override it together with its `prepare_*`.
    """

    def __init__(self, *, spec: KernelSpec) -> None:
        self.spec = spec

    @classmethod
    def unsupported(cls, *, spec: KernelSpec) -> list[str]:
        """The reasons why these kernels cannot serve `spec`. The core has already compared devices and features."""
        return []

    @abstractmethod
    def prepare_linear(self, *, weight: Tensor | PackedWeight, bias: Tensor | None) -> Any:
        """`weight` is [outputs, inputs], with any strides. `bias` is in the activation dtype."""

    @abstractmethod
    def linear(self, *, x: Tensor, weight: Any, out: Tensor) -> None:
        """out = x @ weight.T + bias, for x of [tokens, inputs]."""

    @abstractmethod
    def rms_norm(self, *, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        """Normalize the last dimension of [tokens, width] or [tokens, heads, width]. `out` may be `x`."""

    @abstractmethod
    def rotary(self, *, query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
        """Rotate [tokens, heads, head_dim] in place, pairing element i with element i + head_dim / 2.

        `positions` is int32 [tokens]. `cos_sin` is float32 [positions, head_dim]: the cosines, then the sines.
        """

    @abstractmethod
    def gated_activation(self, *, gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
        """out = activation(gate) * up. `out` may be `gate`."""

    def prepare_embedding(self, *, weight: Tensor) -> Any:
        """`weight` is [vocabulary, width]."""
        return weight.to(self.spec.device)

    def prepare_tied(self, *, weight: Tensor) -> tuple[Any, Any]:
        """One matrix as an embedding table and as a linear layer. Override it if `prepare_linear` makes a copy."""
        table = self.prepare_embedding(weight=weight)
        return table, self.prepare_linear(weight=table, bias=None)

    def embed(self, *, token_ids: Tensor, table: Any, out: Tensor) -> None:
        """`token_ids` is int32 [tokens]."""
        out.copy_(table[token_ids])

    def add_rms_norm(self, *, x: Tensor, residual: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        """residual += x, then out = rms_norm(residual). `out` may be `x`."""
        residual += x
        self.rms_norm(x=residual, weight=weight, eps=eps, out=out)

    def prepare_gated(self, *, gate: Tensor | PackedWeight, up: Tensor | PackedWeight) -> Any:
        """Two projections of one shape, without biases. Their formats may differ."""
        return self.prepare_linear(weight=gate, bias=None), self.prepare_linear(weight=up, bias=None)

    def gated_linear(self, *, x: Tensor, weight: Any, activation: Activation, out: Tensor) -> None:
        """out = activation(x @ gate.T) * (x @ up.T)."""
        gate_weight, up_weight = weight
        up = out.new_empty(out.shape)
        self.linear(x=x, weight=gate_weight, out=out)
        self.linear(x=x, weight=up_weight, out=up)
        self.gated_activation(gate=out, up=up, activation=activation, out=out)

    def prepare_experts(self, *, experts: Sequence[ExpertWeights]) -> Any:
        """One layer's experts, all of one shape. Their formats may differ."""
        return [
            (e.gate.shape[0], self.prepare_gated(gate=e.gate, up=e.up), self.prepare_linear(weight=e.down, bias=None))
            for e in experts
        ]

    def experts(
        self, *, x: Tensor, router_logits: Tensor, weights: Any, routing: Routing, activation: Activation, out: Tensor
    ) -> None:
        """The weighted sum of each token's experts. `router_logits` is [tokens, experts]; `out` is not `x`."""
        shares, chosen = router_logits.float().softmax(-1).topk(routing.top_k)
        if routing.renormalize:
            shares = shares / shares.sum(-1, keepdim=True)
        out.zero_()
        for index in chosen.unique().tolist():
            width, gated, down = weights[index]
            rows, choices = (chosen == index).nonzero(as_tuple=True)
            inner, result = x.new_empty(len(rows), width), x.new_empty(len(rows), out.shape[1])
            self.gated_linear(x=x[rows], weight=gated, activation=activation, out=inner)
            self.linear(x=inner, weight=down, out=result)
            out.index_add_(0, rows, (result * shares[rows, choices, None]).to(out.dtype))
