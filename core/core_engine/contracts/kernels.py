"""Kernels do a decoder's arithmetic outside attention."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

from core_engine.contracts import plain, plain_sampling
from core_engine.contracts.features import PACKED_WEIGHTS
from core_engine.contracts.options import Configurable
from core_engine.contracts.packed import PackedWeight

if TYPE_CHECKING:
    from torch import Tensor

Activation = Literal["silu", "gelu", "gelu_tanh"]
GateFunction = Literal["identity", "sigmoid", "relu"]


@dataclass(frozen=True, kw_only=True)
class ClampedSwiGLU:
    """g * sigmoid(alpha * g) * (u + 1), where g is the gate up to `limit`, and u is `up` within plus and minus it."""

    limit: float
    alpha: float


ExpertActivation = Activation | Literal["relu2"] | ClampedSwiGLU
"""Experts have no gate if it is "relu2", the square of ReLU."""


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


@dataclass(frozen=True, kw_only=True, eq=False)
class Projection:
    """The arguments of `prepare_linear`."""

    weight: Tensor | PackedWeight
    bias: Tensor | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Expert:
    gate: Projection | None
    up: Projection
    down: Projection


@dataclass(frozen=True, kw_only=True)
class Routing:
    """Each token goes to the `top_k` experts of highest score and is weighted by it. Of equals the first is taken."""

    top_k: int
    renormalize: bool
    """Whether the chosen scores are scaled to sum to one."""
    score: Literal["softmax", "sigmoid"] = "softmax"
    groups: int = 1
    top_groups: int = 1
    """Experts are chosen only from this many of the equal `groups`: those with the best two scores in sum."""


@dataclass(frozen=True, kw_only=True, eq=False)
class LowRankUpdates:
    """The LoRA adapters of one product. These contiguous tensors are on the device, and change between steps."""

    down: Tensor
    """[slots, parts, highest rank, inputs], in the weights' dtype."""
    up: Tensor
    """[slots, highest rank, outputs], likewise. Each part has its own columns."""
    ranks: Tensor
    """int32 [slots, parts]. Rows past a part's rank, which may be 0, hold anything."""
    widths: tuple[int, ...]
    """How many of the outputs each part has."""


class Kernels(Configurable, ABC):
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

    def prepare_packed_embedding(self, *, weight: PackedWeight) -> tuple[Any, Any]:
        """As `prepare_tied`, whether or not the linear layer is used. Called only with PACKED_EMBEDDINGS."""
        raise NotImplementedError

    def embed(self, *, token_ids: Tensor, table: Any, out: Tensor) -> None:
        """`token_ids` is int32 [tokens]."""
        out.copy_(table[token_ids])

    def add_rms_norm(self, *, x: Tensor, residual: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        """residual += x, then out = rms_norm(residual). `out` may be `x`."""
        residual += x
        self.rms_norm(x=residual, weight=weight, eps=eps, out=out)

    def layer_norm(
        self, *, x: Tensor, addend: Tensor | None, weight: Tensor, bias: Tensor, eps: float, out: Tensor
    ) -> None:
        """out = LayerNorm(x + addend), for matrices. `out` may be either."""
        plain.layer_norm(x, addend, weight, bias, eps, out)

    def activated_linear(self, *, x: Tensor, weight: Any, activation: Activation, out: Tensor) -> None:
        """out = activation(x @ weight.T + bias)."""
        self.linear(x=x, weight=weight, out=out)
        self.gated_activation(gate=out, up=out.new_ones(out.shape), activation=activation, out=out)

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

    def prepare_by_head(self, *, weight: Tensor) -> Any:
        """`weight` is [heads, outputs, inputs]."""
        return weight.shape[1:], [self.prepare_linear(weight=matrix.contiguous(), bias=None) for matrix in weight]

    def linear_by_head(self, *, x: Tensor, weight: Any, out: Tensor) -> None:
        """Each head by its own matrix, from [tokens, heads, inputs + rest] to [tokens, heads, outputs + rest].

        The rest, which may be empty, is copied.
        """
        (outputs, inputs), matrices = weight
        for head, matrix in enumerate(matrices):
            self.linear(x=x[:, head, :inputs], weight=matrix, out=out[:, head, :outputs])
            if inputs < x.shape[2]:
                self.scale_add(x=x[:, head, inputs:], factor=1.0, addend=None, out=out[:, head, outputs:])

    def scale_add(self, *, x: Tensor, factor: float, addend: Tensor | None, out: Tensor) -> None:
        """out = factor * x + addend, for matrices. `out` may be either."""
        out.copy_(x.float() * factor if addend is None else x.float() * factor + addend)

    def gate(self, *, gate: Tensor, up: Tensor, function: GateFunction, out: Tensor) -> None:
        """out = function(gate) * up, for matrices. `gate` may have one column. `out` may be either."""
        out.copy_(plain.GATE_FUNCTIONS[function](gate.float()) * up)

    def soft_cap(self, *, x: Tensor, cap: float) -> None:
        """x = cap * tanh(x / cap), for a matrix."""
        x.copy_((x.float() / cap).tanh() * cap)

    def add_low_rank(self, *, x: Tensor, slots: Tensor, updates: LowRankUpdates, out: Tensor) -> None:
        """out += x @ down.T @ up, part by part, each token with its own adapter.

        `slots` is int32 [tokens]: 0 leaves a token's row as it is, and n takes slot n - 1. For an embedding `x` is
        int32 [tokens], and stands for those rows of the identity.
        """
        plain.add_low_rank(x, slots, updates, out)

    # Experts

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
        """Fill int32 `chosen` and float32 `shares`, both [tokens, top_k], best first, from [tokens, experts].

        `bias` is added to the scores for the choice alone, and `scales` multiplies the shares last. Both are float32
        [experts]. A row that holds NaN anywhere must still choose experts that exist, and get a share of NaN.
        """
        plain.route(router_logits, routing, bias, scales, chosen, shares)

    def prepare_mixture(self, *, experts: Sequence[Expert], activation: ExpertActivation) -> Any:
        """One layer's experts, all of one shape. Their formats may differ, and any projection may have a bias."""
        return [plain.prepare_expert(self, expert, activation) for expert in experts]

    def mixture(self, *, x: Tensor, chosen: Tensor, shares: Tensor, weights: Any, out: Tensor) -> None:
        """The sum of each token's chosen experts, weighted by their shares. `out` is not `x`."""
        plain.mixture(x, chosen, shares, weights, out)

    def prepare_experts(self, *, experts: Sequence[ExpertWeights]) -> Any:
        """As `prepare_mixture`, for gated experts without biases."""
        return [
            (e.gate.shape[0], self.prepare_gated(gate=e.gate, up=e.up), self.prepare_linear(weight=e.down, bias=None))
            for e in experts
        ]

    def experts(
        self, *, x: Tensor, router_logits: Tensor, weights: Any, routing: Routing, activation: Activation, out: Tensor
    ) -> None:
        """`route` and `mixture` fused, for a softmax with no groups, bias or scales. Used only if it is overridden.

        A token whose logits hold NaN gets a result of NaN.
        """
        chosen, shares = plain.choose(router_logits, routing)
        plain.mixture(
            x,
            chosen,
            shares,
            [plain.gated_expert(self, width, gated, down, activation) for width, gated, down in weights],
            out,
        )

    # State layers. `state` is contiguous float32 [slots, ...]: the order of a slot's elements is the kernels' own, and
    # a slot of zeros is the empty state. `rows` is int32 [tokens, 3], with any strides: each token's slot, its
    # position, and a second slot that gets a copy of the state after it, or 0. A sequence's tokens follow each other,
    # and its slot is cleared at position 0, whatever it held. Padding rows share slot 0. `out` is none of the inputs.

    def convolve(
        self, *, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: Tensor, rows: Tensor, out: Tensor
    ) -> None:
        """A causal convolution of [tokens, channels], then SiLU if asked. `state` is [slots, size - 1, channels].

        `weight` is float32 [size, channels], whose last row multiplies the token itself. `bias` is float32.
        """
        plain.convolve(x, weight, bias, silu, state, rows, out)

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
        """Gated DeltaNet: S *= exp(-rate * softplus(dt + dt_bias)), then S += k (sigmoid(beta) * (v - S.T k)).T.

        The result is S.T q / sqrt(key_dim).
        `query` and `key` are [tokens, groups, key_dim], and are first divided by sqrt(their sum of squares + 1e-6).
        `value` and `out` are [tokens, heads, value_dim], `beta` and `dt` [tokens, heads], `dt_bias` and `rates` float32
        [heads], and `state` [slots, heads, key_dim, value_dim]. Neighbouring heads share a group.
        """
        plain.gated_delta_rule(query, key, value, beta, dt, dt_bias, rates, state, rows, out)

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
        """Mamba 2, whose C, B, x and D are `query`, `key`, `value` and `skip`. Shapes are as in `gated_delta_rule`.

        With d = softplus(dt + dt_bias) within its limits: S = exp(-rate * d) * S + d * k v.T; out = S.T q + skip * v.
        """
        plain.selective_scan(query, key, value, dt, dt_bias, dt_limits, rates, skip, state, rows, out)

    # Sampling. On the host only `sample` is called, and only with HOST_SAMPLING. `logits` is [rows, vocabulary], in the
    # activation dtype or in float32, and may hold minus infinity. Tokens are ordered by logit, and those that tie by
    # id. Ids and ranks are int32. These are never recorded, and must not wait for the device.

    def sample(self, *, logits: Tensor, settings: Tensor | None, tokens: Tensor, finite: Tensor) -> None:
        """Fill `tokens` and int32 `finite`, both [rows]. A row whose highest logit is not finite gets 0 in both.

        `settings` is float32 [rows, 5]: temperature, min-p, top-k, top-p and a number in [0, 1). The token is the
        first by id at which the running weight of those kept passes that share. A temperature of 0 takes the best
        token, and so does every row without `settings`.
        """
        plain_sampling.sample(logits, settings, tokens, finite)

    def best_tokens(self, *, logits: Tensor, out: Tensor) -> None:
        """`out` is [rows, count], best first."""
        plain_sampling.best_tokens(logits, out)

    def rank_tokens(self, *, logits: Tensor, tokens: Tensor, ranks: Tensor, log_sums: Tensor) -> None:
        """The ranks of [rows, count] `tokens`, from 1, and as float32 [rows] the log of each row's sum of exp."""
        plain_sampling.rank_tokens(logits, tokens, ranks, log_sums)


_UNRECORDED_BODIES = (
    *(Kernels.scale_add, Kernels.gate, Kernels.soft_cap, Kernels.route, Kernels.mixture, Kernels.experts),
    *(Kernels.activated_linear, Kernels.add_low_rank),
    *(Kernels.convolve, Kernels.gated_delta_rule, Kernels.selective_scan, Kernels.layer_norm),
)


def is_recordable(operation: object) -> bool:
    """Kernels may inherit these bodies and still claim a worker's capture, since no step that calls one is recorded."""
    return getattr(operation, "__func__", None) not in _UNRECORDED_BODIES


def fuses_experts(kernels: Kernels, routing: Routing, activation: ExpertActivation) -> bool:
    """Whether `experts` is called in place of `route` and `mixture`, where there are no biases or scales."""
    is_plain = routing == Routing(top_k=routing.top_k, renormalize=routing.renormalize)
    is_written = getattr(kernels.experts, "__func__", None) is not Kernels.experts
    return is_written and is_plain and activation in get_args(Activation)
