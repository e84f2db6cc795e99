"""A whole model. Cache sizes, sharding and what is asked of backends all follow from this."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass

from core_engine.contracts.model.caches import Cache, PagedCache
from core_engine.contracts.model.feed_forward import FeedForward, LayerEmbeddings
from core_engine.contracts.model.mixers import Attention, LatentAttention, Mixer
from core_engine.contracts.model.tensors import LayerNorm, Linear, Norm
from core_engine.contracts.model.vision import Vision


@dataclass(frozen=True)
class Sublayer:
    """Adds multiplier * post_norm(part(norm(x))) to the residual stream x."""

    part: Mixer | FeedForward | tuple[Sublayer, ...]
    """Several sublayers take the same input, and their results are summed."""
    norm: Norm | None = None
    post_norm: Norm | None = None
    _: KW_ONLY
    multiplier: float = 1.0
    sum_norm: LayerNorm | None = None
    """Of the residual stream itself, once the result is added."""

    def parts(self) -> Iterator[Mixer | FeedForward]:
        if isinstance(self.part, tuple):
            yield from (part for sublayer in self.part for part in sublayer.parts())
        else:
            yield self.part


@dataclass(frozen=True)
class Layer:
    sublayers: tuple[Sublayer, ...]
    _: KW_ONLY
    scale: str | None = None
    """A tensor of one number, which multiplies the residual stream after them."""


@dataclass(frozen=True, kw_only=True)
class AddedEmbeddings:
    """Tables whose rows are added to a token's embedding: one for its position, and one for its text in a pair."""

    positions: str
    position_count: int
    types: str
    type_count: int
    norm: LayerNorm
    """Of the sum."""
    padding_id: int | None = None
    """As in RoBERTa, this token's position is its id, and the other tokens are numbered from the next on."""


@dataclass(frozen=True, kw_only=True)
class Classifier:
    """The head of a `…ForSequenceClassification` checkpoint, under its whole names: output(tanh(hidden(x))).

    It reads an encoder's first token, or a decoder's last.
    """

    output: Linear
    hidden: Linear | None = None


@dataclass(frozen=True, kw_only=True)
class MultiTokenPrediction:
    """A layer that guesses the token after the next. It shares the model's embedding and output head.

    It takes in projection([embedding_norm(a token's embedding), hidden_norm(the hidden state that chose it)]), where
    that state is what the model's final norm gave, or for a later guess what its own did.
    """

    embedding_norm: Norm
    hidden_norm: Norm
    projection: Linear
    layer: Layer
    final_norm: Norm
    """Its names count from the first of the model's `roots` that has this one."""


_SCORE = Classifier(output=Linear("score"))


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    vocab_size: int
    width: int
    max_positions: int
    layers: tuple[Layer, ...]
    final_norm: Norm | None
    embedding: str = "embed_tokens"
    tied: bool = False
    """The embedding is also the output head, unless the checkpoint has an `lm_head` that differs."""
    embedding_multiplier: float = 1.0
    logit_multiplier: float = 1.0
    logit_cap: float | None = None
    layer_embeddings: LayerEmbeddings | None = None
    added_embeddings: AddedEmbeddings | None = None
    classifier: Classifier = _SCORE
    encoder: bool = False
    """It generates nothing, and each input is one span."""
    vision: Vision | None = None
    roots: tuple[str, ...] = ("model.", "", "model.language_model.", "language_model.model.", "model.text_model.")
    """What may come before the tensors' names. The first with the final norm, or else the embedding, counts."""
    unused: tuple[str, ...] = ()
    """Modules that checkpoints hold and the model does not use. Any other tensor in a layer must be read."""
    longest_span: int = 0
    """The most tokens that attend both ways together. A step and the cache always have room for so many."""
    mtp: MultiTokenPrediction | None = None
    """Read only for speculation, which is refused if the checkpoint turns out not to have it."""

    def mixers(self) -> Iterator[tuple[int, Mixer]]:
        """Each with the number of its layer."""
        for number, layer in enumerate(self.layers):
            for sublayer in layer.sublayers:
                yield from ((number, part) for part in sublayer.parts() if isinstance(part, Mixer))

    @property
    def caches(self) -> tuple[Cache, ...]:
        return tuple(mixer.cache for _, mixer in self.mixers())

    @property
    def rope_switch(self) -> int | None:
        ropes = (mixer.rope for _, mixer in self.mixers() if isinstance(mixer, Attention | LatentAttention))
        return next((rope.switch for rope in ropes if rope and rope.switch), None)


@dataclass(frozen=True, kw_only=True)
class TransformersSpec:
    """A model that runs through transformers' own modules, with our attention, linear layers and experts put in."""

    vision: None = None
    vocab_size: int
    max_positions: int
    caches: tuple[PagedCache, ...]
    """One for each call that a forward pass makes to transformers' attention interface."""
    rope_switch: None = None
    longest_span: int = 0
