"""Finds the first sublayer whose result differs from transformers', and tries the usual mistakes on it."""

import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any, get_args

from safetensors import safe_open
from torch import Tensor

from core_engine.config.args import EngineArgs
from core_engine.contracts.errors import EngineError
from core_engine.contracts.kernels import Activation, Routing
from core_engine.contracts.model.feed_forward import MLP, Experts
from core_engine.contracts.model.mixers import Attention, LatentAttention, Rope
from core_engine.contracts.model.spec import ModelSpec, Sublayer
from core_engine.contracts.model.tensors import Norm
from core_engine.registry.description import describe_model
from core_engine.testing.architecture.comparison import prompts
from core_engine.testing.architecture.sizes import WINDOW
from core_engine.testing.architecture.states import our_states, their_states
from core_engine.testing.subject import Subject
from core_engine.trials.tensors import TOLERANCES, constant_factor, wrong_elements

_TOLERANCE = 2 * TOLERANCES["float32"]
_ALTERNATIVES: tuple[tuple[type, str, tuple[Any, ...]], ...] = (
    (Rope, "interleaved", (False, True)),
    (Attention, "rope", (None,)),
    (Attention, "window", (None, WINDOW)),
    (Attention, "scale", (1.0,)),
    (Attention, "soft_cap", (None,)),
    (Norm, "offset", (0.0, 1.0)),
    (MLP, "activation", get_args(Activation)),
    (Experts, "activation", get_args(Activation)),
    (Routing, "renormalize", (False, True)),
    (Routing, "score", ("softmax", "sigmoid")),
)


def stored_tensors(folder: Path) -> str:
    """For a description that names other tensors than the checkpoint has."""
    with safe_open(folder / "model.safetensors", framework="pt") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    alike = {f"{re.sub(r'[.][0-9]+[.]', '.N.', name)} {shape}" for name, shape in shapes.items()}
    return "\n  ".join(["a name or a size in the description. The checkpoint has these tensors:", *sorted(alike)])


def likely_cause(subject: Subject, reference: Any, folder: Path) -> str | None:
    args = EngineArgs(model=str(folder), model_impl=subject.descriptor.name, dtype="float32")
    model, tokens = describe_model(args, subject.registry), prompts()[0]
    if not isinstance(spec := model.spec, ModelSpec):
        return None
    theirs = their_states(reference, tokens, spec.width)

    def rows_right(state: Tensor) -> int:
        """Before the first wrong one."""
        return max(int((~wrong_elements(state, one, _TOLERANCE).any(1)).cumprod(0).sum()) for one in theirs)

    def states_right(states: list[Tensor]) -> int:
        """Up to the last right one: transformers may not show some of those before it."""
        return max((count + 1 for count, state in enumerate(states) if rows_right(state) == len(tokens)), default=0)

    ours = our_states(subject, model, spec, tokens)
    places = [(layer, index) for layer, one in enumerate(spec.layers) for index in range(len(one.sublayers))]
    right = states_right(ours)
    if right == 0:
        return "the first layer's input differs: look at `embedding` and `embedding_multiplier`"
    if right == len(ours):
        return "every layer and the final norm agree: look at `logit_multiplier`, `logit_cap` and `tied`"
    if right > len(places):
        return "every layer that is described agrees: look at `final_norm`, and at the number of layers"

    layer, index = places[right - 1]
    sublayer = spec.layers[layer].sublayers[index]
    parts = " + ".join(type(part).__name__ for part in sublayer.parts())
    where = f"layers[{layer}].sublayers[{index}] ({parts}) is the first that differs"
    if factor := _factor(ours[right - 1], ours[right], theirs):
        return f"{where}: it agrees with `multiplier={sublayer.multiplier * factor:.4g}`"
    for change, other in _alternatives(sublayer):
        try:
            if states_right(our_states(subject, model, _with(spec, layer, index, other), tokens)) > right:
                return f"{where}: it agrees {change}"
        except EngineError:  # not every change suits every part
            continue
    is_routed = any(isinstance(part, Experts) for part in sublayer.parts())
    routing = "; look at the routing's groups, and at `router_bias`, `scales` and `multiplier`" * is_routed
    if first := rows_right(ours[right]):
        attends = any(isinstance(part, Attention | LatentAttention) for part in sublayer.parts())
        hint = ": look at its rope, scale, window and soft cap, and the norms of its queries and keys"
        return f"{where}, from position {first}{hint if attends else routing}"
    return f"{where}, from position 0: look at which tensor stands where, and at its norms{routing}"


def _factor(before: Tensor, after: Tensor, theirs: list[Tensor]) -> float | None:
    """By which the sublayer's result would have to be multiplied."""
    for state in theirs:
        factor = constant_factor(state - before, after - before)
        if abs(factor) > _TOLERANCE and not wrong_elements(before + factor * (after - before), state, _TOLERANCE).any():
            return factor
    return None


def _alternatives(sublayer: Sublayer) -> Iterator[tuple[str, Sublayer]]:
    for cls, field, values in _ALTERNATIVES:
        for value in values:
            if (other := _changed(sublayer, cls, field, value)) != sublayer:
                yield f"with `{cls.__name__}({field}={value!r})`", other
    if isinstance(part := sublayer.part, MLP | Experts) and part.gate:
        yield "with `gate` and `up` swapped", replace(sublayer, part=replace(part, gate=part.up, up=part.gate))
    yield "with `norm` and `post_norm` swapped", replace(sublayer, norm=sublayer.post_norm, post_norm=sublayer.norm)


def _changed(node: Any, cls: type, field: str, value: Any) -> Any:
    """With that field changed wherever it occurs."""
    if isinstance(node, tuple):
        return tuple(_changed(item, cls, field, value) for item in node)
    if not is_dataclass(node) or isinstance(node, type):
        return node
    inner = {one.name: _changed(getattr(node, one.name), cls, field, value) for one in fields(node)}
    return replace(node, **inner | ({field: value} if isinstance(node, cls) else {}))


def _with(spec: ModelSpec, layer: int, index: int, sublayer: Sublayer) -> ModelSpec:
    layers, sublayers = list(spec.layers), list(spec.layers[layer].sublayers)
    sublayers[index] = sublayer
    layers[layer] = replace(layers[layer], sublayers=tuple(sublayers))
    return replace(spec, layers=tuple(layers))
