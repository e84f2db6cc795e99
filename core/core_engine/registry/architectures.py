"""Choosing the architecture plugin for a configuration, and checking the description that it gives."""

import logging
import pickle
from dataclasses import dataclass

from core_engine.contracts.architecture import ArchitectureSpec
from core_engine.contracts.errors import ConfigError, PluginError, Unsupported, lacking
from core_engine.contracts.model.mixers import Attention
from core_engine.contracts.model.spec import ModelSpec, TransformersSpec
from core_engine.registry.plugin_code import PluginCode
from core_engine.registry.registry import Registry
from core_engine.registry.report import Plugin

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ChosenArchitecture:
    name: str
    spec: ModelSpec | TransformersSpec
    passed_over: tuple[tuple[str, str], ...]


def choose_architecture(registry: Registry, model: ArchitectureSpec, name: str = "auto") -> ChosenArchitecture:
    """The first that can describe the model: of those that name its type, and then of those that take any."""
    model_type = model.config.model_type
    if name == "auto":
        candidates = [p for p in registry.of_kind("architecture") if p.descriptor.priority >= 0 and _takes(p, model)]
        candidates.sort(key=lambda plugin: not plugin.descriptor.model_types)
    else:
        candidates = [registry.find("architecture", name)]
        if not _takes(candidates[0], model):
            types = ", ".join(candidates[0].descriptor.model_types)
            code = ", without trust_remote_code" if model.remote_code else ""
            raise ConfigError(
                f"{candidates[0]} is for {types}{code}, and not this '{model_type}'\n  fix: --model-impl auto"
            )
    failures: dict[str, ConfigError | PluginError] = {}
    for plugin in candidates:
        try:
            spec = _described_by(registry, plugin, model)
        except Unsupported as need:
            failures[plugin.name] = ConfigError(f"it does not implement {need}")
            failures[plugin.name].__cause__ = need
        except PluginError as error:
            failures[plugin.name] = error
        else:
            for loser, failure in failures.items():
                logger.warning("architecture %r: %s\n  using %r instead", loser, failure, plugin.name)
            return ChosenArchitecture(plugin.name, spec, tuple((loser, str(why)) for loser, why in failures.items()))
    # The first knows the family best, and so the true cause.
    first = next(iter(failures.values()), PluginError(f"no installed and enabled architecture takes '{model_type}'"))
    if isinstance(first.__cause__, Unsupported):
        raise lacking(model_type, str(first.__cause__)) from None
    raise first


def _takes(plugin: Plugin, model: ArchitectureSpec) -> bool:
    """Code that stands in for transformers' own may compute something else under the same `model_type`."""
    from transformers import CONFIG_MAPPING

    types = {model.config.model_type, model.text.model_type}
    replaced = model.remote_code and model.config.model_type in CONFIG_MAPPING
    return not plugin.descriptor.model_types or (types <= set(plugin.descriptor.model_types) and not replaced)


def _described_by(registry: Registry, plugin: Plugin, model: ArchitectureSpec) -> ModelSpec | TransformersSpec:
    architecture = registry.load("architecture", plugin.name)
    with PluginCode() as attempt:
        spec = architecture(spec=model).describe()
        if not isinstance(spec, ModelSpec | TransformersSpec):
            raise TypeError(f"describe() returned {spec!r:.60}, and not a ModelSpec")
        pickle.dumps(spec)
        _check(spec)
        return spec
    if isinstance(attempt.error, ConfigError):
        raise attempt.error
    raise PluginError(f"{plugin} failed on this config.json: {attempt.description}") from attempt.error


def _check(spec: ModelSpec | TransformersSpec) -> None:
    sizes = {"vocab_size": spec.vocab_size, "max_position_embeddings": spec.max_positions}
    for name, size in (sizes | {"num_hidden_layers": len(spec.caches)}).items():
        if not isinstance(size, int) or size < 1:
            raise ConfigError(f"config.json needs a positive {name}, and has {size}")
    if isinstance(spec, ModelSpec):
        owners = {}
        for layer, mixer in spec.mixers():
            if isinstance(mixer, Attention):
                if mixer.rope and 2 * len(mixer.rope.frequencies) > mixer.head_dim:
                    raise ValueError(f"layer {layer} has more rope frequencies than half its head_dim")
                if mixer.keys_from is None:
                    owners[layer] = mixer.paged
                elif owners.get(mixer.keys_from) != mixer.paged:
                    raise ValueError(
                        f"layer {layer} takes keys from {mixer.keys_from}, which is no earlier layer like it"
                    )
