"""Lays `hf_overrides` over config.json, so that no other spelling of a setting outlives its override."""

from collections.abc import Mapping
from typing import Any

from core_engine.contracts.errors import ConfigError
from core_engine.loaders.rope import KEPT_BY_ANY_SCALING, by_layer_type
from core_engine.spelling import misspelt

_ROPE = ("rope_parameters", "rope_scaling", *KEPT_BY_ANY_SCALING)
_ANY_MODEL_MAY_HAVE = (*_ROPE, "max_position_embeddings", "dtype", "torch_dtype")


def overridden(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A value replaces the stored one, but a nested configuration such as `text_config` is updated."""
    result, own = dict(stored), dict(overrides)
    if isinstance(text := stored.get("text_config"), dict):
        inner = {name: value for name, value in own.items() if name in _ROPE or (name in text and name != "model_type")}
        own = {name: value for name, value in own.items() if name in stored or name not in inner}
        result["text_config"] = overridden(text, inner)
    for name, value in own.items():
        if name not in (known := [*stored, *_ANY_MODEL_MAY_HAVE]) and (meant := misspelt(name, known)):
            raise ConfigError(f"hf_overrides has {name!r}, which config.json has not; did you mean {meant!r}?")
        is_nested = name.endswith("_config") and isinstance(value, dict) and isinstance(result.get(name), dict)
        result[name] = overridden(result[name], value) if is_nested else value
    if "torch_dtype" in own and "dtype" not in own:
        result["dtype"] = own["torch_dtype"]
    if "rope_parameters" in own and "rope_scaling" not in own:
        result.pop("rope_scaling", None)
    if own.keys() & _ROPE and isinstance(before := stored.get("rope_parameters"), dict):
        result["rope_parameters"] = _rope(before, own)
    return result


def _rope(before: dict[str, Any], overrides: Mapping[str, Any]) -> Any:
    """A new scaling keeps the model's theta, unless that is overridden too."""
    given = overrides.get("rope_parameters") or {}
    if not isinstance(given, dict):
        return given
    if by_layer_type(before):
        if overrides.keys() & KEPT_BY_ANY_SCALING or (given and not by_layer_type(given)):
            raise ConfigError(f"this model's rope differs by layer; override rope_parameters under {', '.join(before)}")
        rest = {name: value for name, value in overrides.items() if name == "rope_scaling" and not value}
        return given | {
            kind: _rope(rope or {}, rest | ({"rope_parameters": given[kind]} if kind in given else {}))
            for kind, rope in before.items()
            if rope or kind in given
        }
    if "rope_parameters" in overrides or not overrides.get("rope_scaling", True):
        before = {name: before[name] for name in KEPT_BY_ANY_SCALING if name in before}
    return before | {name: overrides[name] for name in KEPT_BY_ANY_SCALING if name in overrides} | given
