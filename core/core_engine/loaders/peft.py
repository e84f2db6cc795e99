"""Reads a LoRA adapter as PEFT saves it, and refuses whatever in it would not be applied."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import regex

from core_engine.contracts.errors import MERGE_THE_ADAPTER, ConfigError
from core_engine.contracts.loader import Files
from core_engine.contracts.step import Factors

if TYPE_CHECKING:
    from torch import Tensor

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_TENSOR = regex.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.weight)?")
_SHOWN_BY_TENSORS = {
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("fan_in_fan_out", "modules_to_save", "ensure_weight_tying"),
}
_ONLY_FOR_TRAINING = {
    *("lora_dropout", "inference_mode", "peft_version", "auto_mapping", "runtime_config", "megatron_core"),
    *("qalora_group_size", "eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
_READ = {
    *("peft_type", "task_type", "lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights"),
    *("base_model_name_or_path", "revision"),
}
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica")
"""PEFT's other initialisations change the base's weights, again on every load."""
_PATTERN_SECONDS = 0.1


@dataclass(frozen=True, kw_only=True, eq=False)
class StoredAdapter:
    source: str
    factors: Mapping[str, Factors]
    """By the module's name in transformers' model."""
    copies: Mapping[str, Tensor]
    """Whole weights, by module. PEFT saves the base's embedding beside an adapter of it."""


def base_of(files: Files) -> tuple[str, str | None] | None:
    """The name and revision of an adapter's base. None if the base's weights lie beside it."""
    if files.names("config.json") and set(files.names("*.safetensors", "*model*.bin")) - set(WEIGHTS):
        return None
    config = read_config(files)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not name or not isinstance(name, str):
        raise ConfigError(f"the adapter '{files.source}' names no base; set base_model_name_or_path in its {CONFIG}")
    return name, revision if isinstance(revision, str) else None


def read_adapter(files: Files) -> StoredAdapter:
    from core_engine.loaders.weight_files import read_all  # it imports torch

    config = read_config(files)
    path = next(filter(None, map(files.path, WEIGHTS)), None)
    if path is None:
        raise ConfigError(f"the adapter '{files.source}' has no {WEIGHTS[0]}; copy or download it again")
    halves: dict[str, dict[str, Tensor]] = defaultdict(dict)
    copies = {}
    for stored, tensor in read_all(path).items():
        name = stored.removeprefix("base_model.model.")
        if match := _TENSOR.fullmatch(name):
            halves[match[1]][match[3]] = tensor
        elif name.endswith(".weight") and ".lora_" not in name:
            copies[name.removesuffix(".weight").removesuffix(".base_layer")] = tensor
        else:
            raise cannot_apply(files.source, f"it holds the tensor {stored}")
    if not halves:
        raise cannot_apply(files.source, f"{path.name} holds no LoRA tensors")
    factors = {module: _factors(files.source, config, module, pair) for module, pair in halves.items()}
    # Modules that training never reached, such as a vision tower's, add nothing.
    return StoredAdapter(
        source=files.source,
        factors={module: pair for module, pair in factors.items() if pair.down.any() and pair.up.any()},
        copies=copies,
    )


def cannot_apply(source: str, reason: str) -> ConfigError:
    return ConfigError(f"the adapter '{source}' cannot be applied: {reason}\n  fix: {MERGE_THE_ADAPTER}")


def read_config(files: Files) -> Mapping[str, Any]:
    config = files.json(CONFIG)
    if config is None:
        raise ConfigError(f"'{files.source}' has no {CONFIG}; give a folder that PEFT's save_pretrained wrote")
    allowed: Mapping[str, tuple[Any, ...]] = {
        "peft_type": ("LORA",),
        "task_type": (None, "CAUSAL_LM", "FEATURE_EXTRACTION"),
        "init_lora_weights": (None, *_KEEP_THE_BASE),
        "use_rslora": (None, True, False),
    }
    # A setting that is unknown and in use is one of PEFT's variants, each of which computes something else.
    known = _SHOWN_BY_TENSORS | _ONLY_FOR_TRAINING | _READ
    refused = [name for name, values in allowed.items() if config.get(name) not in values]
    refused += [name for name, value in config.items() if value and name not in known]
    if refused:
        raise cannot_apply(files.source, f"its {CONFIG} sets {refused[0]} to {config.get(refused[0])!r:.100}")
    return config


def _factors(source: str, config: Mapping[str, Any], module: str, halves: Mapping[str, Tensor]) -> Factors:
    if len(halves) < 2:
        raise ConfigError(f"the adapter '{source}' has only one of lora_A and lora_B for {module}; save it again")
    down, up = halves["A"], halves["B"]
    if down.ndim != 2 or up.ndim != 2 or not 0 < len(down) == up.shape[1] or not down.is_floating_point():
        raise cannot_apply(source, f"{module} has factors of shapes {list(down.shape)} and {list(up.shape)}")
    down, up = down.float(), up.float()
    up = up * (_alpha(source, config, module) / (math.sqrt(len(down)) if config.get("use_rslora") else len(down)))
    if not (down.isfinite().all() and up.isfinite().all()):
        raise ConfigError(f"the adapter '{source}' holds numbers that are not finite in {module}; train it again")
    return Factors(down.contiguous().numpy(), up.contiguous().numpy())


def _alpha(source: str, config: Mapping[str, Any], module: str) -> float:
    try:
        for pattern, alpha in (config.get("alpha_pattern") or {}).items():
            if regex.fullmatch(rf"(?:.*\.)?(?:{pattern})", module, timeout=_PATTERN_SECONDS):
                return float(alpha)
        return float(config.get("lora_alpha", 8))
    except (AttributeError, TypeError, ValueError, TimeoutError, regex.error) as error:
        raise ConfigError(f"cannot use lora_alpha and alpha_pattern in {CONFIG} of '{source}': {error}") from error
