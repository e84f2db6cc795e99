"""The installed plugins, and the one way to get at their implementations."""

import os
from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata

from packaging.utils import canonicalize_name

from core_engine.contracts.descriptor import Descriptor
from core_engine.contracts.errors import PluginError
from core_engine.contracts.hooks import CONTRACTS, Kind
from core_engine.contracts.kernels import Kernels
from core_engine.contracts.partial_kernels import backed_by, features_left_to_the_rest
from core_engine.registry.catalogue import separate_plugins
from core_engine.registry.checks import Checker
from core_engine.registry.discovery import installed_origins, run_hooks
from core_engine.registry.options import with_values
from core_engine.registry.remedies import pip
from core_engine.registry.report import (
    CORE_DISTRIBUTION,
    DISABLE_VARIABLE,
    BrokenEntry,
    Finding,
    Origin,
    Plugin,
    explain,
    problems_in,
)
from core_engine.spelling import nearest


def discover(options: Mapping[str, object] | None = None) -> "Registry":
    """Ask every entry point what it offers. No backend and no library is imported. `options` are the plugins' own."""
    return Registry(run_hooks(origin) for origin in enabled_origins()).with_options(options)


def core_version() -> str:
    return metadata.version(CORE_DISTRIBUTION)


def disabled_names() -> list[str]:
    return [name.strip() for name in os.environ.get(DISABLE_VARIABLE, "").split(",") if name.strip()]


def enabled_origins() -> list[Origin]:
    return [origin for origin in installed_origins() if not _disabled(origin.name, origin.distribution)]


def _disabled(*names: str) -> bool:
    return bool({canonicalize_name(name) for name in disabled_names()} & {canonicalize_name(name) for name in names})


def refusal(plugin: Plugin | BrokenEntry, problems: Iterable[Finding]) -> str:
    return "\n  ".join([f"{plugin} cannot be used", *explain(problems)])


class Registry:
    def __init__(self, entries: Iterable[list[Plugin] | BrokenEntry]) -> None:
        self.plugins: list[Plugin] = []
        self.broken: list[BrokenEntry] = []
        for entry in entries:
            if isinstance(entry, BrokenEntry):
                self.broken.append(entry)
            else:
                self.plugins += [p for p in entry if not _disabled(p.name, f"{p.kind}:{p.name}")]
        self.checker = Checker(self.plugins)

    def of_kind(self, kind: Kind) -> list[Plugin]:
        """Highest priority first."""
        return sorted((p for p in self.plugins if p.kind == kind), key=lambda plugin: -plugin.descriptor.priority)

    def has(self, kind: Kind, name: str) -> bool:
        return any(plugin.name == name for plugin in self.of_kind(kind))

    def find(self, kind: Kind, name: str) -> Plugin:
        if kind not in CONTRACTS:
            raise PluginError(f"there is no kind of plugin named {kind!r}: the kinds are {', '.join(CONTRACTS)}")
        for plugin in self.plugins:
            if (plugin.kind, plugin.name) == (kind, name):
                return plugin
        raise PluginError(self._not_found(kind, name))

    def descriptor(self, kind: Kind, name: str) -> Descriptor:
        return self.find(kind, name).descriptor

    def load(self, kind: Kind, name: str, *, capability: str | None = None) -> type:
        """Check the plugin and import its class, with the libraries that `capability` needs besides the usual ones."""
        plugin = self.find(kind, name)
        if capability is not None and capability not in plugin.descriptor.features:
            raise PluginError(f"{plugin} does not support {capability}")
        implementation, findings = self.checker.load(plugin, capability)
        if implementation is None:
            raise PluginError(refusal(plugin, problems_in(findings)))
        return implementation

    def with_options(self, options: Mapping[str, object] | None) -> "Registry":
        return Registry([[with_values(one, options) for one in self.plugins], *self.broken]) if options else self

    def load_kernels(self, chain: Sequence[str]) -> tuple[type[Kernels], frozenset[str]]:
        """The first plugin with the others behind it, and the features that they share."""
        first = self.load("kernels", chain[0])
        features = self.descriptor("kernels", chain[0]).features | features_left_to_the_rest(first)
        if len(chain) == 1:
            return first, features
        rest, its_features = self.load_kernels(chain[1:])
        return backed_by(first, rest), features & its_features

    def versions(self, names: Mapping[Kind, str], kernels: Sequence[str] = ()) -> dict[str, str]:
        """By distribution: the core, these plugins, and the libraries that they need to run a model."""
        versions = {CORE_DISTRIBUTION: core_version()}
        for plugin in [*map(self.find, names, names.values()), *(self.find("kernels", name) for name in kernels)]:
            versions[plugin.origin.distribution] = plugin.origin.version
            for report in self.checker.read(plugin).libraries:
                if report.version is not None:
                    versions[report.library.distribution] = report.version
        return versions

    def _not_found(self, kind: Kind, name: str) -> str:
        catalogue = separate_plugins(kind)
        separate = catalogue[name].distribution if name in catalogue else None
        for entry in self.broken:
            if name == entry.origin.name or separate == entry.origin.distribution:
                return refusal(entry, [entry.problem])
        if _disabled(name, f"{kind}:{name}", separate or name):
            return f"{kind} backend {name!r} is switched off by {DISABLE_VARIABLE}\n  fix: unset {DISABLE_VARIABLE}"
        installed = list(dict.fromkeys(plugin.name for plugin in self.of_kind(kind)))
        lines = [f"no {kind} backend named {name!r} is installed (installed: {', '.join(installed) or 'none'})"]
        if separate:
            lines.append(f"{separate} has it: install it from within a checkout of core-engine or a folder of wheels")
            lines.append(f"fix: {pip('install', f'./plugins/{separate}')}")
            lines.append(f"or:  {pip('install', '--find-links', '.', separate)}")
        elif meant := nearest(str(name), [*installed, *catalogue]):
            lines.append(f"did you mean {meant!r}?")
        lines += [f"{entry} might offer it, but {entry.problem.message}" for entry in self.broken]
        if disabled := disabled_names():
            lines.append(f"{DISABLE_VARIABLE} switches off {', '.join(disabled)}")
        return "\n  ".join(lines)
