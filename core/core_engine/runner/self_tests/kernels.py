"""What kernels are put through for one model: each operation that it calls, at this rank's sizes.

A whole matrix would take as long as loading it. So one trial has all its inputs, one all its outputs, and one few of
both and as many rows as a step.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from core_engine.config.setup import ModelSetup
from core_engine.contracts.features import HOST_SAMPLING, PACKED_EMBEDDINGS
from core_engine.contracts.kernels import ClampedSwiGLU, ExpertActivation, Kernels, Routing, fuses_experts
from core_engine.contracts.model.caches import StateCache
from core_engine.contracts.model.feed_forward import MLP, Experts, LayerEmbedding
from core_engine.contracts.model.mixers import Attention, GatedDeltaNet, LatentAttention, Mamba2, ShortConvolution
from core_engine.contracts.model.spec import ModelSpec, TransformersSpec
from core_engine.runner.self_tests.quantization import Forms
from core_engine.trials.kernels import operations as op
from core_engine.trials.kernels import sampling
from core_engine.trials.kernels.forms import DENSE
from core_engine.trials.kernels.runs import Run
from core_engine.trials.kernels.scenario import Scenario, on_state, scenario

Planned = Iterator[tuple[Scenario, bool]]
"""Each with whether it is replayed too."""

_MOST_ROWS = 1030
_MOST_POSITIONS = 5000
_MOST_WIDE_RANK = 16
_SMALL_MATRIX = 2**16
_LEAST_OUTPUTS = 16
"""Fewer would not show how large a row's values usually are."""

_MIXED = [[Run(4, 0, 5, {2: 5}), Run(1, 0, 1)], [Run(1, 1, 2), Run(5, 3, 5), Run(4, 5, 6)], [Run(4, 6, 7)]]
_LONG = [[Run(1, 0, 267, {69: 3})], [Run(3, 70, 72), Run(1, 267, 268)]]


def _fewer(size: int, unit: int) -> int:
    """It leaves the same part of a tile over."""
    return min(size, unit + size % unit)


class KernelScenarios:
    def __init__(self, setup: ModelSetup, kernels: Kernels, features: frozenset[str], forms: Forms) -> None:
        self._setup, self._kernels, self._features, self._forms = setup, kernels, features, forms
        self._few = self._within(1, 19)
        self._many = self._within(1, 5, 19, 67, _MOST_ROWS)

    def all(self) -> Planned:
        spec, forms = self._setup.model.spec, self._forms
        yield from self._decoder(spec) if isinstance(spec, ModelSpec) else self._fallback(spec)
        yield scenario(op.linear, tokens=self._many, outputs=200, inputs=288, form=forms.usual, bias=True), True
        for form in forms.others:
            yield scenario(op.linear, tokens=self._few, outputs=72, inputs=512, form=form), False
        for form in (forms.usual, forms.head) if PACKED_EMBEDDINGS in self._features else ():
            if form.bits:
                yield scenario(op.packed_embedding, tokens=self._few, vocabulary=131, width=256, form=form), True
        if self._kernels.spec.device != "cpu":
            yield from self._sampling(spec.vocab_size)
        elif HOST_SAMPLING in self._features:  # `reference` takes long over a whole vocabulary
            yield from self._drawing(_fewer(spec.vocab_size, 8192))

    def _decoder(self, spec: ModelSpec) -> Planned:
        width = spec.width
        yield from self._vocabulary(spec.vocab_size, width, tied=spec.tied)
        yield from self._rowwise(op.rms_norm, "shape", width)
        yield from self._rowwise(op.add_rms_norm, "width", width)
        yield from self._rowwise(op.scale_add, "width", width, out="addend")
        if spec.added_embeddings or any(one.sum_norm for layer in spec.layers for one in layer.sublayers):
            yield from self._rowwise(op.layer_norm, "width", width, out="addend")
        parts = [part for layer in spec.layers for one in layer.sublayers for part in one.parts()]
        if self._setup.adapter_slots:
            inner = (self._share(part.width) for part in parts if isinstance(part, MLP))
            yield from self._adapters(width, max([width, *inner]), spec.vocab_size)
        if spec.logit_cap:
            yield scenario(op.soft_cap, tokens=self._within(2), width=spec.vocab_size), False
        if self._setup.model.pooler:  # the tanh of its head
            yield scenario(op.soft_cap, tokens=self._few, width=width), False
        for part in parts:
            match part:
                case Attention():
                    yield from self._attention(part, width)
                case LatentAttention():
                    yield from self._latent_attention(part, width)
                case GatedDeltaNet() | Mamba2() | ShortConvolution():
                    yield from self._recurrent(part, width)
                case MLP():
                    yield from self._mlp(part, width)
                case Experts():
                    yield from self._experts(part, width)
                case LayerEmbedding():
                    yield from self._rowwise(op.gated_activation, "width", 256, activation=part.activation)

    def _fallback(self, spec: TransformersSpec) -> Planned:
        """transformers' modules use the kernels for matrices and experts, and tell only their attention's sizes."""
        width = max((self._share(cache.heads) * cache.head_dim for cache in spec.caches), default=256)
        yield from self._vocabulary(spec.vocab_size, width, tied=False)
        yield from self._matrix(width, width)
        yield self._mixture(4, Routing(top_k=2, renormalize=True), "silu", self._many, width=64, inner=64), False

    def _vocabulary(self, size: int, width: int, *, tied: bool) -> Planned:
        size, few, rows = self._share(size), _fewer(width, 32), self._within(3)
        yield scenario(op.embed, tokens=self._few, vocabulary=_fewer(size, 64), width=width), True
        if tied and self._forms.head == DENSE:
            yield scenario(op.tied, tokens=rows, vocabulary=size, width=few), False
        else:
            yield scenario(op.embed, tokens=self._within(67), vocabulary=size, width=_fewer(width, 16)), False
            yield scenario(op.linear, tokens=rows, outputs=size, inputs=few, form=self._forms.head), False

    def _adapters(self, width: int, widest: int, vocabulary: int) -> Planned:
        highest, few = self._setup.max_adapter_rank, _fewer(width, 32)
        yield scenario(op.add_low_rank, tokens=self._many, inputs=160, widths=(136, 40), rank=highest), True
        low: dict[str, Any] = {"tokens": self._few, "rank": min(highest, _MOST_WIDE_RANK)}
        for inputs, outputs in (widest, few), (few, widest):
            yield scenario(op.add_low_rank, inputs=inputs, widths=(outputs, 40), **low), False
        yield scenario(op.add_low_rank, inputs=_fewer(vocabulary, 8192), widths=(width,), of_ids=True, **low), True

    def _attention(self, part: Attention, width: int) -> Planned:
        heads, kv_heads, size = self._share(part.heads), self._share(part.kv_heads), part.head_dim
        yield from self._matrix((heads + 2 * kv_heads) * size, width, bias=part.query.bias)
        yield from self._matrix(width, heads * size, bias=part.output.bias)
        if part.query_norm or part.key_norm or part.value_norm:
            yield scenario(op.rms_norm, tokens=self._few, shape=(heads, size), in_place=True), True
        if part.rope:
            turned = 2 * len(part.rope.frequencies)
            yield from self._rotary(heads, kv_heads, head_dim=turned, after=size - turned)
        if part.gate or part.head_gate:
            gate = {"function": "sigmoid", "one_column": not part.gate, "out": "up"}
            yield from self._rowwise(op.gate, "width", heads * size, **gate)

    def _latent_attention(self, part: LatentAttention, width: int) -> Planned:
        heads, turned = self._share(part.heads), 2 * len(part.rope.frequencies)
        yield from self._matrix(heads * (part.nope_dim + turned), part.query_latent[0] if part.query_latent else width)
        yield from self._matrix(part.rank + turned, width)
        yield from self._matrix(width, heads * part.value_dim)
        yield from self._rowwise(op.rms_norm, "shape", part.rank, in_place=True)
        yield from self._rotary(heads, 1, head_dim=turned, before=part.rank)
        for outputs, inputs, rest in (part.rank, part.nope_dim, turned), (part.value_dim, part.rank, 0):
            sizes = {"heads": min(heads, 5), "outputs": outputs, "inputs": inputs, "rest": rest}
            yield scenario(op.linear_by_head, tokens=self._within(1, 67), **sizes), True

    def _rotary(self, heads: int, kv_heads: int, **sizes: int) -> Planned:
        yield scenario(op.rotary, tokens=self._few, heads=heads, kv_heads=kv_heads, **sizes), True
        far = {"head_dim": sizes["head_dim"], "length": min(self._setup.max_model_len, _MOST_POSITIONS)}
        yield scenario(op.rotary, tokens=self._many[-1:], heads=2, kv_heads=1, **far), False

    def _mlp(self, part: MLP, width: int) -> Planned:
        inner, form = self._share(part.width), self._forms.usual
        yield from self._matrix(width, inner, bias=part.down.bias)
        if part.activation != "relu2" and part.gate and not (part.gate.bias or part.up.bias):
            gated = {"activation": part.activation, "gate": form, "up": form}
            yield from self._product(op.gated_linear, inner, width, **gated)
            yield scenario(op.gated_linear, tokens=self._many, outputs=136, inputs=160, **gated), True
        else:
            yield from self._matrix(inner, width, bias=part.up.bias)
        if part.activation != "relu2" and not part.gate:
            activated = {"activation": part.activation, "form": form, "bias": part.up.bias}
            yield from self._product(op.activated_linear, inner, width, **activated)
            yield scenario(op.activated_linear, tokens=self._many, outputs=136, inputs=160, **activated), True
        if part.activation == "relu2":
            yield from self._rowwise(op.gate, "width", inner, function="relu", out="both")
        else:  # also where a quantized checkpoint has added biases
            yield from self._rowwise(op.gated_activation, "width", inner, activation=part.activation)
        if part.output_gate:
            yield from self._rowwise(op.gate, "width", width, function="sigmoid", one_column=True, out="up")

    def _experts(self, part: Experts, width: int) -> Planned:
        yield from self._product(op.linear, part.count, width, form=DENSE, bias=part.router.bias)
        has_bias, has_scales = bool(part.router_bias), bool(part.scales) or part.multiplier != 1
        choice = {"experts": part.count, "routing": part.routing, "bias": has_bias, "scales": has_scales}
        yield scenario(op.route, tokens=self._within(1, 19, 131), **choice), True

        width, inner, activation = part.latent[0] if part.latent else width, self._share(part.width), part.activation
        if isinstance(activation, ClampedSwiGLU):  # random values would never come near a model's own limit
            activation = replace(activation, limit=1.0)
        biased = [name for name in ("gate", "up", "down") if getattr(getattr(part, name), "bias", False)]
        is_fused = fuses_experts(self._kernels, part.routing, activation) and not (has_bias or has_scales or biased)
        routing = Routing(top_k=part.routing.top_k, renormalize=part.routing.renormalize)
        for count, tokens, sizes, is_replayed in (
            (3, self._many, (64, 64), True),
            (part.count, self._within(19), (32, 32), False),
            (2, self._few, (width, _fewer(inner, 32)), False),
            (2, self._few, (_fewer(width, 32), inner), False),
        ):
            its = replace(routing, top_k=routing.top_k if count == part.count else min(2, routing.top_k))
            more = {"width": sizes[0], "inner": sizes[1]} | ({} if is_fused else {"biased": biased})
            yield self._mixture(count, its, activation, tokens, fused=is_fused, **more), is_replayed

    def _mixture(
        self,
        count: int,
        routing: Routing,
        activation: ExpertActivation,
        tokens: tuple[int, ...],
        *,
        fused: bool = False,
        **sizes: Any,
    ) -> Scenario:
        operation, forms = op.experts if fused else op.mixture, [self._forms.usual] * count
        return scenario(operation, tokens=tokens, routing=routing, activation=activation, **sizes, forms=forms)

    def _recurrent(self, part: GatedDeltaNet | Mamba2 | ShortConvolution, width: int) -> Planned:
        state: StateCache = part.cache
        (history, channels), (heads, key_dim, value_dim) = state.shapes(self._setup.world_size)
        inner, is_short = heads * value_dim, isinstance(part, ShortConvolution)
        yield from self._matrix(3 * inner if is_short else channels + inner + heads, width)
        yield from self._matrix(width, inner)
        convolution = {"size": history + 1, "bias": part.convolution.bias, "silu": not is_short}
        yield on_state(op.convolve, "", _MIXED, channels=channels, **convolution), True
        yield on_state(op.convolve, "", _LONG, channels=_fewer(channels, 32), **convolution), False
        if is_short:
            yield from self._rowwise(op.gate, "width", inner, function="identity", out="up")
            return
        yield from self._rowwise(op.gated_activation, "width", inner, activation="silu", in_place=True)
        scan = op.selective_scan if isinstance(part, Mamba2) else op.gated_delta_rule
        sizes: dict[str, Any] = {"key_dim": key_dim, "value_dim": value_dim}
        if isinstance(part, Mamba2):
            sizes["dt_limits"] = part.dt_limits
        yield on_state(scan, "", _MIXED, heads=heads, groups=self._share(state.groups), **sizes), True
        yield on_state(scan, "", _LONG, heads=1, groups=1, **sizes), False

    def _sampling(self, vocabulary: int) -> Planned:
        yield from self._drawing(vocabulary)
        for operation in sampling.best_tokens, sampling.rank_tokens:
            yield scenario(operation, tokens=self._within(2), vocabulary=vocabulary, count=min(5, vocabulary)), False

    def _drawing(self, vocabulary: int) -> Planned:
        yield scenario(sampling.sample, tokens=self._within(2), vocabulary=vocabulary, greedy=True), False
        yield scenario(sampling.sample, tokens=self._within(9), vocabulary=vocabulary, few=True), False

    def _matrix(self, outputs: int, inputs: int, *, bias: bool = False) -> Planned:
        return self._product(op.linear, outputs, inputs, form=self._forms.usual, bias=bias)

    def _product(self, operation: Callable[..., op.Call], outputs: int, inputs: int, **more: Any) -> Planned:
        outputs += _LEAST_OUTPUTS * (outputs < _LEAST_OUTPUTS)
        cuts = [(_fewer(outputs, 32), inputs), (outputs, _fewer(inputs, 32))]
        for rows, columns in [(outputs, inputs)] if outputs * inputs <= _SMALL_MATRIX else cuts:
            yield scenario(operation, tokens=self._few, outputs=rows, inputs=columns, **more), False

    def _rowwise(self, operation: Callable[..., op.Call], argument: str, width: int, **more: Any) -> Planned:
        for tokens, size in (self._few, width), (self._many[-1:], _fewer(width, 32)):
            sized: dict[str, Any] = {argument: (size,) if argument == "shape" else size}
            yield scenario(operation, tokens=tokens, **sized, **more), tokens is self._few

    def _within(self, *rows: int) -> tuple[int, ...]:
        return tuple(sorted({min(count, self._setup.max_tokens) for count in rows}))

    def _share(self, count: int) -> int:
        return max(1, count // self._setup.world_size)
