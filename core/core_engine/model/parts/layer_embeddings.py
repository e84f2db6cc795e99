"""A second embedding of each token for every layer. Its projections are small, and every rank runs them whole."""

from core_engine.contracts.model.feed_forward import LayerEmbedding, LayerEmbeddings
from core_engine.model.builder import Builder
from core_engine.model.program import Buffer

_HALF_ROOT = 0.5**0.5


def embed(build: Builder, part: LayerEmbeddings, embedded: Buffer) -> None:
    total = len(build.spec.layers) * part.width
    looked_up = build.buffer("layer embeddings", total)
    table = build.operations.embedding(build.root + part.table, (part.vocab_size, total))
    build.add(table, build.inputs.token_ids, looked_up)

    [projected] = build.project("layer projections", embedded, build.matrix(part.projection, total, embedded.width))
    build.scale(projected, embedded.width**-0.5)
    build.norm(part.norm, projected.heads(part.width), projected.heads(part.width))
    build.add(build.kernels.scale_add, x=looked_up, factor=part.width**0.5, addend=projected, out=looked_up)
    build.scale(looked_up, _HALF_ROOT)


def layer_embedding(build: Builder, part: LayerEmbedding, x: Buffer, out: Buffer) -> None:
    assert build.spec.layer_embeddings  # checked with the description
    width = build.spec.layer_embeddings.width
    own = build.buffer("layer embeddings", len(build.spec.layers) * width).columns(
        build.layer * width, (build.layer + 1) * width
    )
    [gate] = build.project("layer gate", x, build.matrix(part.gate, width, x.width))
    build.add(build.kernels.gated_activation, gate=gate, up=own, activation=part.activation, out=gate)
    build.linear(gate, out, build.matrix(part.output, out.width, width))
