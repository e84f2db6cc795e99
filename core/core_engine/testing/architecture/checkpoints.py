"""A tiny random checkpoint of any model type that transformers can build."""

import copy
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from core_engine.testing.architecture.sizes import FEATURES, LAYERS, SIZES, SOFT_CAPS, TOWER_SIZES

MOST_PARAMETERS = 60_000_000

Settings = Mapping[str, Any]


def generates_text(model_type: str) -> bool:
    """Some text models exist only inside a checkpoint with a vision tower."""
    return model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def pattern(*kinds: Any) -> list[Any]:
    """A value for each layer."""
    return [kinds[layer % len(kinds)] for layer in range(LAYERS)]


def declared(config: Any) -> dict[str, Any]:
    """The settings that a configuration's class declares, as opposed to those that it derives."""
    values = config.to_dict()
    return {field.name: values[field.name] for field in dataclasses.fields(config) if field.name in values}


def tiny_config(default: Any, tuned: Mapping[str, Settings], text_type: str | None = None) -> Any:
    """Of the same class as `default`, with its towers. `tuned` has settings for any of these parts, by model type."""
    text_type = text_type or default.get_text_config(decoder=True).model_type
    settings = _text_settings(default) if default.model_type == text_type else _tower_settings(default)
    settings |= tuned.get(default.model_type, {})
    for name in default.sub_configs.keys() - settings.keys():
        if isinstance(part := getattr(default, name, None), PreTrainedConfig):
            settings[name] = tiny_config(part, tuned, text_type)
    return type(default)(**copy.deepcopy(settings))


def write_checkpoint(config: Any, folder: Path, auto: Any = None) -> Any:
    """Returns the model as transformers loads it from there."""
    has_tower = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    auto = auto or (AutoModelForImageTextToText if has_tower else AutoModelForCausalLM)
    with torch.device("meta"):
        count = auto.from_config(copy.deepcopy(config)).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters, so some of its sizes must be given")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(7)
        model = auto.from_config(config, dtype=torch.float32)
        # Norms start at one and biases at zero, where ignoring them would go unseen. Routers keep biases in buffers.
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor += torch.randn_like(tensor) * 0.1
        model.save_pretrained(folder)
        return auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def _text_settings(default: Any) -> dict[str, Any]:
    old = declared(default)
    new: dict[str, Any] = {name: value for name, value in (SIZES | FEATURES).items() if name in old}
    new |= _small_token_ids(old)
    new |= {name: 2.0 if name.startswith("attn") else 5.0 for name in SOFT_CAPS if old.get(name)}
    if "kv_lora_rank" in old:  # latent attention has a key for every head, and derives head_dim
        new["num_key_value_heads"] = new["num_attention_heads"]
        new.pop("head_dim", None)
    depth = getattr(default, "num_hidden_layers", None)
    for name, value in old.items():
        if isinstance(value, list) and len(value) == depth:  # a value for each layer: keep one of each kind
            new[name] = pattern(*dict.fromkeys(value))
    return new


def _tower_settings(default: Any) -> dict[str, Any]:
    old = declared(default)
    return {name: size for name, size in TOWER_SIZES.items() if isinstance(old.get(name), int)} | _small_token_ids(old)


def _small_token_ids(settings: Settings) -> dict[str, int]:
    names = [name for name in settings if name.endswith(("_token_id", "_token_index"))]
    return {name: 3 + n for n, name in enumerate(names) if isinstance(settings[name], int | list)}
