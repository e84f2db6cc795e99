"""The configurations that an architecture is tried on: its model types, its samples, and its switches turned."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig

from core_engine.testing.architecture.checkpoints import Settings, declared, generates_text, pattern, tiny_config
from core_engine.testing.architecture.encoders import is_encoder
from core_engine.testing.architecture.sizes import FACTOR, FEATURES, SHARED_EXPERTS, SWITCHES
from core_engine.trials.failures import require


@dataclass(frozen=True, kw_only=True)
class Variant:
    name: str
    model_type: str
    settings: Settings
    """Of the text model."""
    text_type: str | None = None
    """The text model to put in a wrapper that takes any."""
    is_sample: bool = False
    is_encoder: bool = False

    def config(self) -> Any:
        inside: Settings = {"text_config": {"model_type": self.text_type}} if self.text_type else {}
        default = CONFIG_MAPPING[self.model_type](**inside)
        return tiny_config(default, {_text_of(default).model_type: self.settings})


def variants(model_types: Sequence[str], samples: Iterable[Settings]) -> Iterator[Variant]:
    """A type's first sample stands in for its default, which may not suit tiny sizes, in every case of that type."""
    by_type: dict[str, list[Settings]] = {model_type: [] for model_type in model_types}
    for sample in samples:
        require(isinstance(sample, Mapping) and "model_type" in sample, f'the sample {sample!r} has no "model_type"')
        model_type = sample["model_type"]
        require(model_type in by_type or not model_types, f"a sample is a {model_type!r}, which `model_types` lacks")
        by_type.setdefault(model_type, []).append({name: sample[name] for name in sample if name != "model_type"})

    for model_type, own in by_type.items():
        if model_types and is_encoder(model_type):
            for number, settings in enumerate(own or [{}]):
                name = f"{model_type}, sample {number + 1}" if number else model_type
                yield Variant(name=name, model_type=model_type, settings=settings, is_encoder=True)
        elif model_type not in CONFIG_MAPPING:
            yield Variant(name=model_type, model_type=model_type, settings={})
        elif generates_text(model_type):
            yield from _of_type(model_type, own, by_type, model_types)


def _of_type(
    model_type: str, own: list[Settings], samples: Mapping[str, list[Settings]], model_types: Sequence[str]
) -> Iterator[Variant]:
    first = Variant(name=model_type, model_type=model_type, settings={})
    try:
        text = _text_of(CONFIG_MAPPING[model_type]())
    except Exception:  # its case will say why
        yield first
        return
    text_type = text.model_type
    if model_types and text_type not in model_types:
        takes_any = CONFIG_MAPPING[model_type].sub_configs.get("text_config") is AutoConfig
        require(takes_any, f"{model_type!r} holds a {text_type!r}, which `model_types` must name too")
        first = replace(first, text_type=(text_type := model_types[0]))
    inherited = samples.get(text_type, []) if text_type != model_type else []
    alone = text_type == model_type or not generates_text(text_type)  # no other case has this text model
    given = own or inherited[: None if alone else 1]
    for number, settings in enumerate(given or [{}]):
        name = f"{model_type}, sample {number + 1}" if number else model_type
        yield replace(first, name=name, settings=settings, is_sample=bool(own) or (alone and bool(given)))

    base = given[0] if given else {}
    stated = declared(text) | dict(base)
    if alone and (turned := {name: not stated[name] for name in SWITCHES if isinstance(stated.get(name), bool)}):
        name = f"{model_type} with {', '.join(f'{name}={value}' for name, value in turned.items())}"
        yield replace(first, name=name, settings={**base, **turned})
    if alone and (shown := _brought_to_light(stated, base)):
        yield replace(first, name=f"{model_type}, changing {', '.join(shown)}", settings={**base, **shown})


def _brought_to_light(stated: Settings, given: Settings) -> dict[str, Any]:
    """Settings whose usual values hide a description that ignores them: factors of one, and windows in no layer."""
    shown: dict[str, Any] = {name: 2 for name in SHARED_EXPERTS if stated.get(name) and name not in given}
    factors = [name for name in stated if FACTOR.search(name) and name not in FEATURES and name not in given]
    for number, name in enumerate(factors):
        value, other = stated[name], 0.7 + 0.05 * number
        if type(value) is float and value == 1:
            shown[name] = round(other, 2)
        elif isinstance(value, list | tuple) and set(value) == {1}:
            shown[name] = [round(other + 0.13 * place, 2) for place in range(len(value))]
    if "sliding_window" in stated and set(stated.get("layer_types") or ()) == {"full_attention"}:
        shown["layer_types"] = pattern("sliding_attention", "full_attention")
    return shown


def _text_of(config: Any) -> Any:
    return config.get_text_config(decoder=True)
