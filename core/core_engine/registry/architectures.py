"""Choosing the architecture plugin for a configuration."""

import logging
from dataclasses import dataclass, replace

from core_engine.contracts.architecture import ArchitectureSpec
from core_engine.contracts.errors import ConfigError, PluginError, Unsupported, lacking
from core_engine.contracts.model.spec import ModelSpec, TransformersSpec
from core_engine.registry.plugin_code import PluginCode
from core_engine.registry.registry import Registry, refusal
from core_engine.registry.report import Plugin, problems_in
from core_engine.registry.spec_checks import BadDescription, check_spec

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ChosenArchitecture:
    name: str
    spec: ModelSpec | TransformersSpec
    passed_over: tuple[tuple[str, str], ...]


def choose_architecture(registry: Registry, model: ArchitectureSpec, name: str = "auto") -> ChosenArchitecture:
    """The first that can describe the model: of those that name its type, and then of those that take any."""
    takers = [plugin for plugin in registry.of_kind("architecture") if _takes(plugin, model)]
    takers.sort(key=lambda plugin: not plugin.descriptor.model_types)
    candidates = (
        [p for p in takers if p.descriptor.priority >= 0] if name == "auto" else [_named(registry, model, name)]
    )
    unasked = _family_left_out(registry, model, candidates)
    remedy = "leave out trust_remote_code" if unasked not in takers else "--model-impl auto"
    failures: dict[Plugin, Unsupported | PluginError] = {}
    for plugin in candidates:
        try:
            spec = _described_by(registry, plugin, model)
        except (Unsupported, PluginError) as error:
            failures[plugin] = error
            continue
        lost = {
            loser: f"it does not implement {error}" if isinstance(error, Unsupported) else str(error)
            for loser, error in failures.items()
        }
        for loser, why in lost.items():
            logger.warning("architecture %r: %s\n  using %r instead", loser.name, why, plugin.name)
        if name == "auto" and unasked:
            logger.warning("the checkpoint's own code runs, and more slowly; %s to use %s", remedy, unasked)
        if name == "auto":
            rivals = (p for p in takers if p.descriptor.model_types and p is not plugin and p not in lost)
            lost |= {rival: _not_asked(rival, plugin) for rival in rivals}
        return ChosenArchitecture(plugin.name, spec, tuple((loser.name, why) for loser, why in lost.items()))

    for entry in registry.broken:  # it may be the one that knows this family
        logger.warning("%s", refusal(entry, [entry.problem]))
    model_type = model.config.model_type
    # The first knows the family best, and so the true cause.
    first = next(iter(failures.values()), PluginError(f"no installed and enabled architecture takes '{model_type}'"))
    if unasked and isinstance(first, Unsupported):
        raise ConfigError(
            f"the architecture '{model_type}' needs {first}, which {next(iter(failures))} does not implement\n"
            f"  fix: {remedy}, to use {unasked}"
        )
    raise lacking(model_type, str(first)) if isinstance(first, Unsupported) else first


def _family_left_out(registry: Registry, model: ArchitectureSpec, candidates: list[Plugin]) -> Plugin | None:
    """One that would be asked, but for trust_remote_code or model_impl."""
    untrusted = replace(model, remote_code=False)
    families = (p for p in registry.of_kind("architecture") if p.descriptor.model_types and p.descriptor.priority >= 0)
    return next((family for family in families if _takes(family, untrusted) and family not in candidates), None)


def _named(registry: Registry, model: ArchitectureSpec, name: str) -> Plugin:
    plugin = registry.find("architecture", name)
    if not _takes(plugin, model):
        types = ", ".join(plugin.descriptor.model_types)
        code = ", without trust_remote_code" if model.remote_code else ""
        found = " around a ".join(map(repr, dict.fromkeys([model.config.model_type, model.text.model_type])))
        raise ConfigError(f"{plugin} is for {types}{code}, and not this {found}\n  fix: --model-impl auto")
    return plugin


def _takes(plugin: Plugin, model: ArchitectureSpec) -> bool:
    """Code that stands in for transformers' own may compute something else under the same `model_type`."""
    from transformers import CONFIG_MAPPING

    types = {model.config.model_type, model.text.model_type}
    replaced = model.remote_code and model.config.model_type in CONFIG_MAPPING
    return not plugin.descriptor.model_types or (types <= set(plugin.descriptor.model_types) and not replaced)


def _not_asked(loser: Plugin, winner: Plugin) -> str:
    if loser.descriptor.priority < 0:
        return "it is used only when asked for by name"
    return f"{winner.name} comes first: priority {winner.descriptor.priority} to {loser.descriptor.priority}"


def _described_by(registry: Registry, plugin: Plugin, model: ArchitectureSpec) -> ModelSpec | TransformersSpec:
    architecture, findings = registry.checker.load(plugin)  # by its name, a built-in namesake would answer for it
    if architecture is None:
        raise PluginError(refusal(plugin, problems_in(findings)))
    with PluginCode() as attempt:
        return check_spec(architecture(spec=model).describe())
    if isinstance(attempt.error, ConfigError):
        raise attempt.error
    if isinstance(attempt.error, BadDescription):
        raise PluginError(f"{plugin} gave a description that cannot be run: {attempt.error}")
    raise PluginError(f"{plugin} failed on this config.json: {attempt.description}") from attempt.error
