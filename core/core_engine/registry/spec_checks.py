"""Refuses a model's description that could not be run, before any weight is read.

What only the plugin can have got wrong is a `BadDescription`. What config.json may have is a ConfigError.
"""

import pickle
from collections.abc import Iterator
from typing import Any

from core_engine.contracts.errors import ConfigError
from core_engine.contracts.model.caches import PagedCache
from core_engine.contracts.model.feed_forward import MLP, CustomPart, Experts, LayerEmbedding
from core_engine.contracts.model.mixers import Attention, LatentAttention, Rope
from core_engine.contracts.model.spec import ModelSpec, Sublayer, TransformersSpec
from core_engine.registry.field_types import type_fault

_SIZES = (
    "heads", "kv_heads", "key_heads", "value_heads", "groups", "count", "window", "width", "channels", "rank",
    "head_dim", "key_dim", "value_dim", "state_dim",
)  # fmt: skip


class BadDescription(Exception):
    pass


def check_spec(spec: object) -> ModelSpec | TransformersSpec:
    if not isinstance(spec, ModelSpec | TransformersSpec):
        raise BadDescription(f"describe() returned {spec!r:.60}, and not a ModelSpec")
    _require_positive(vocab_size=spec.vocab_size, max_position_embeddings=spec.max_positions)
    if fault := type_fault(spec):
        raise BadDescription(fault.removeprefix("."))
    if isinstance(spec, TransformersSpec):
        _require_positive(num_hidden_layers=len(spec.caches))
        return spec
    _require_positive(num_hidden_layers=len(spec.layers), hidden_size=spec.width)
    owners: dict[int, PagedCache] = {}
    switch = spec.rope_switch
    for number, layer in enumerate(spec.layers):
        for index, sublayer in enumerate(layer.sublayers):
            for where, part in _parts(sublayer, f"layers[{number}].sublayers[{index}]"):
                _check_sizes(part, where)
                for fault in _faults(part, spec, owners, switch):
                    raise BadDescription(f"{where} {fault}")
                if isinstance(part, Attention) and part.keys_from is None:
                    owners[number] = part.paged
    if not spec.caches:
        raise BadDescription("no layer has a mixer, such as Attention")
    if added := spec.added_embeddings:
        _require_positive(type_vocab_size=added.type_count)
        if not spec.encoder:
            raise BadDescription("added_embeddings are only for an encoder")
    if spec.vision and not _can_be_sent(spec.vision):
        raise BadDescription("vision cannot be sent to workers: give a module's own functions, not lambdas")
    if spec.vision and not 0 <= spec.vision.added_layers <= len(spec.layers):
        raise ConfigError(f"config.json adds images to {spec.vision.added_layers} of {len(spec.layers)} layers")
    if not spec.roots:
        raise BadDescription("roots is empty")
    return spec


def _require_positive(**sizes: object) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ConfigError(f"config.json needs a positive {name}, and has {size}")


def _parts(sublayer: Sublayer, where: str) -> Iterator[tuple[str, Any]]:
    if sublayer.part == ():
        raise BadDescription(f"{where}.part is empty")
    if isinstance(sublayer.part, tuple):
        for index, inner in enumerate(sublayer.part):
            if inner.sum_norm:
                raise BadDescription(f"{where}.part[{index}] has a sum_norm, which only a layer's own sublayers take")
            yield from _parts(inner, f"{where}.part[{index}]")
    else:
        yield f"{where}.part", sublayer.part


def _check_sizes(part: Any, where: str) -> None:
    for name, size in vars(part).items():
        if name in _SIZES and size is not None and size < 1:
            raise ConfigError(
                f"config.json needs a positive {name} for {type(part).__name__} in {where}, and has {size}"
            )
    if isinstance(part, Experts):
        routing = part.routing
        if not 1 <= routing.top_groups <= routing.groups or part.count % routing.groups:
            raise ConfigError(
                f"config.json takes {routing.top_groups} of {routing.groups} groups of {part.count} experts"
            )
        if not 1 <= routing.top_k <= part.count // routing.groups * routing.top_groups:
            raise ConfigError(f"config.json sends a token to {routing.top_k} experts, and it cannot have that many")


def _faults(part: Any, spec: ModelSpec, owners: dict[int, PagedCache], switch: int | None) -> Iterator[str]:
    if isinstance(part, Attention | LatentAttention) and part.rope:
        yield from _rope_faults(part.rope, switch)
    if isinstance(part, Attention):
        if part.rope and 2 * (count := len(part.rope.frequencies)) > part.head_dim:
            yield f"has {count} rope frequencies, and a head_dim of {part.head_dim} takes at most {part.head_dim // 2}"
        if part.rope and part.rope.interleaved and part.norms_span_heads:
            yield "has interleaved rope, which cannot be combined with norms_span_heads"
        if part.keys_from is not None and owners.get(part.keys_from) != part.paged:
            yield f"has keys_from={part.keys_from}, which is no earlier layer with a cache like its own"
    if isinstance(part, MLP | Experts) and part.gate and part.activation == "relu2":
        yield "has the activation relu2, which takes gate=None"
    if isinstance(part, Experts) and not part.gate and part.activation != "relu2":
        yield "has no gate, which only experts with the activation relu2 may lack"
    if isinstance(part, LayerEmbedding) and spec.layer_embeddings is None:
        yield "is a LayerEmbedding, which needs the model's layer_embeddings"
    if isinstance(part, CustomPart) and not _can_be_sent(part.forward):
        yield "has a `forward` that cannot be sent to workers: make it a module's own function, not a lambda"


def _can_be_sent(value: object) -> bool:
    try:
        pickle.dumps(value)
    except Exception:
        return False
    return True


def _rope_faults(rope: Rope, switch: int | None) -> Iterator[str]:
    if not rope.frequencies:
        yield "has a rope without frequencies: give rope=None"
    if rope.switch and len(rope.long_frequencies) != len(rope.frequencies):
        yield "has a rope with a switch, which needs as many long_frequencies as frequencies"
    if rope.axes and (rope.switch or len(rope.axes) != len(rope.frequencies)):
        yield "has a rope with axes, which needs one for each frequency and no switch"
    if switch and rope.switch != switch:
        yield f"has a rope with switch={rope.switch}, and all of a model's must have the same, {switch}"
