"""The one layer loop, which runs any `ModelSpec`."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from core_engine.config.setup import ModelSetup
from core_engine.contracts.model import feed_forward, mixers
from core_engine.contracts.model.spec import Layer, ModelSpec, Sublayer
from core_engine.contracts.model.tensors import HEAD, Norm
from core_engine.model import program
from core_engine.model.builder import Builder
from core_engine.model.caches import Caches
from core_engine.model.inputs import Inputs
from core_engine.model.matrix import Origin
from core_engine.model.operations import Operation, Operations
from core_engine.model.parts import (
    added_embeddings,
    attention,
    experts,
    images,
    layer_embeddings,
    mlp,
    prediction,
    recurrent,
)
from core_engine.model.pooling_head import PoolingHead
from core_engine.model.program import Buffer
from core_engine.model.unread import HEADS, refuse_unread

_PARTS: Mapping[type, Callable[[Builder, Any, Buffer, Buffer], None]] = {
    mixers.Attention: attention.attention,
    mixers.LatentAttention: attention.latent_attention,
    mixers.GatedDeltaNet: recurrent.gated_delta_net,
    mixers.Mamba2: recurrent.mamba2,
    mixers.ShortConvolution: recurrent.short_convolution,
    feed_forward.MLP: mlp.mlp,
    feed_forward.CustomPart: mlp.custom_part,
    feed_forward.Experts: experts.experts,
    feed_forward.LayerEmbedding: layer_embeddings.layer_embedding,
}
"""Each adds the calls that take its part from the first buffer, which they leave as it is, to the second."""


class Decoder:
    def __init__(
        self,
        spec: ModelSpec,
        setup: ModelSetup,
        operations: Operations,
        caches: Caches,
        inputs: Inputs,
        main: "Decoder | None" = None,
    ) -> None:
        """A layer for multi-token prediction is given the `main` decoder, whose embedding and head it shares."""
        build = Builder(spec, setup, operations, caches, inputs)
        stream = _ResidualStream(build)
        head = build.weights.checkpoint.find(HEAD, f"{build.root.partition('.')[0]}.{HEAD}")
        embedding, shape = build.root + spec.embedding, (spec.vocab_size, spec.width)
        unused = tuple(f"{build.root}{module}." for module in spec.unused)
        self._embed: Operation
        self._project: Operation
        if main:
            self._embed, self._project = main._embed, main._project
        elif pooler := setup.model.pooler:
            self._embed, self.pooling_head = operations.embedding(embedding, shape), PoolingHead(build, pooler, head)
            unused += () if pooler.reads_classifier else HEADS
        else:
            self._embed, self._project = operations.vocabulary(embedding, head, shape, tied=spec.tied)
        build.add(self._embed, inputs.token_ids, stream.residual)
        build.adapt(inputs.token_ids, stream.residual, Origin.whole(spec.embedding, (spec.width, spec.vocab_size)))
        build.scale(stream.residual, spec.embedding_multiplier)
        if main and spec.mtp:
            self.hidden_taken_in = prediction.join(build, spec.mtp, stream.residual).whole
        if spec.added_embeddings:
            added_embeddings.add(build, spec.added_embeddings, stream.residual)
        self._image_calls: list[tuple[int, images.ImageCall]] = []
        """Each with the number of calls that come before it."""
        if spec.vision:
            self._image_calls.append((len(build.calls), images.embed(build, spec.vision, stream.residual)))
        if spec.layer_embeddings:
            layer_embeddings.embed(build, spec.layer_embeddings, stream.residual)
        for build.layer, layer in enumerate(spec.layers):
            stream.add_layer(layer)
            if spec.vision and build.layer < spec.vision.added_layers:
                self._image_calls.append((len(build.calls), images.add(1 + build.layer, stream.residual)))
        self.hidden = stream.read(spec.final_norm).whole
        if not main:
            refuse_unread(build.weights.checkpoint, unused)

        split, mixed = build.mixed or (len(build.calls), stream.residual)
        self._mixing, self._rest = build.calls[:split], build.calls[split:]
        self._carried = [buffer.whole for buffer in program.roots(self._mixing) & program.roots(self._rest)]
        self._spec, self._kernels = spec, operations.kernels
        self.adapters = build.adapters
        self._head_updates = self.adapters and self.adapters.add([Origin.whole(HEAD, (spec.vocab_size, spec.width))])
        self.attended = mixed.whole
        self.recordable = operations.recordable

    def forward(self, count: int) -> None:
        self.begin(count)
        program.run(self._rest, count)

    def forward_with_images(self, count: int, step_images: images.StepImages) -> None:
        calls, done = self._mixing + self._rest, 0
        for place, call in self._image_calls:
            program.run(calls[done:place], count)
            call(step_images)
            done = place
        program.run(calls[done:], count)

    def begin(self, count: int) -> None:
        program.run(self._mixing, count)

    def conclude(self, rows: Tensor) -> None:
        count = len(rows)
        for buffer in self._carried:
            buffer[:count] = buffer[rows]
        program.run(self._rest, count)
        self.hidden[rows] = self.hidden[:count].clone()

    def logits(self, hidden: Tensor, out: Tensor, adapter_slots: Tensor | None = None) -> None:
        self._project(hidden, out)
        if self._head_updates and adapter_slots is not None:
            self._kernels.add_low_rank(x=hidden, slots=adapter_slots, updates=self._head_updates, out=out)
        if self._spec.logit_multiplier != 1:
            self._kernels.scale_add(x=out, factor=self._spec.logit_multiplier, addend=None, out=out)
        if self._spec.logit_cap:
            self._kernels.soft_cap(x=out, cap=self._spec.logit_cap)


class _ResidualStream:
    """A sublayer's result joins it only when it is next read, since a norm can do both in one pass."""

    def __init__(self, build: Builder) -> None:
        self._build = build
        self.residual, self._normed, self._update = (
            build.buffer(role, build.spec.width) for role in ("residual", "normed", "update")
        )
        self._behind = False

    def read(self, norm: Norm | None) -> Buffer:
        build, behind, self._behind = self._build, self._behind, False
        if norm is None:
            if behind:
                build.accumulate(self._update, self.residual)
            return self.residual
        if behind:
            weight = build.norm_weight(norm, self.residual.width)
            build.add(
                build.kernels.add_rms_norm,
                x=self._update,
                residual=self.residual,
                weight=weight,
                eps=norm.eps,
                out=self._normed,
            )
        else:
            build.norm(norm, self.residual, self._normed)
        return self._normed

    def add_layer(self, layer: Layer) -> None:
        for sublayer in layer.sublayers:
            _add_sublayer(self._build, sublayer, self.read(sublayer.norm), self._update)
            if sublayer.sum_norm:
                self._build.layer_norm(sublayer.sum_norm, self._update, self.residual)
            else:
                self._behind = True
        if layer.scale and (factor := self._build.floats(layer.scale, 1).item()) != 1:
            self._build.scale(self.read(None), factor)


def _add_sublayer(build: Builder, sublayer: Sublayer, x: Buffer, out: Buffer, depth: int = 0) -> None:
    """All but its first norm."""
    if isinstance(sublayer.part, tuple):
        for number, inner in enumerate(sublayer.part):
            normed = build.buffer(("normed", depth), x.width) if inner.norm else x
            if inner.norm:
                build.norm(inner.norm, x, normed)
            result = build.buffer(("result", depth), x.width) if number else out
            _add_sublayer(build, inner, normed, result, depth + 1)
            if number:
                build.accumulate(result, out)
    else:
        if isinstance(sublayer.part, mixers.Mixer):
            build.place += 1
        _PARTS[type(sublayer.part)](build, sublayer.part, x, out)
        if isinstance(sublayer.part, mixers.Mixer) and build.ranks.size > 1:
            build.mark_mixed(out)  # only the sum shows every rank a number of another's that is not finite
    if sublayer.post_norm:
        build.norm(sublayer.post_norm, out, out)
    build.scale(out, sublayer.multiplier)
