"""Every check of one plugin, in order: what source and metadata show, and then what only importing can."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from packaging.utils import canonicalize_name

from core_engine.contracts.libraries import Library, LibraryCall
from core_engine.registry.drift.distributions import Environment
from core_engine.registry.drift.installed import InstalledPackage
from core_engine.registry.drift.requirements import Demand, requirements_of
from core_engine.registry.drift.uses import Use
from core_engine.registry.implementations import import_implementation, read_implementation
from core_engine.registry.libraries import compare_release, import_library, read_library
from core_engine.registry.ranges import Ranges
from core_engine.registry.remedies import do_without, is_installed, switch_off
from core_engine.registry.report import Finding, LibraryReport, Plugin, Report, explain, status_of, warnings_in
from core_engine.registry.source.archive import Archive
from core_engine.registry.source.declarations import declared_calls
from core_engine.registry.source.files import installed_file, installed_path, is_within, top_of
from core_engine.registry.source.names import Sources
from core_engine.registry.usage import finding_of, is_fault, library_report, unmet_demands, uses_against

logger = logging.getLogger(__name__)


class Checker:
    """Checks a plugin when first asked about it, and remembers the answer."""

    def __init__(self, plugins: Sequence[Plugin]) -> None:
        self._plugins = plugins
        self.ranges = Ranges(plugins)
        self._sources, self._environment = Sources(installed_file), Environment()
        self._packages = {plugin.package: InstalledPackage(plugin.package) for plugin in plugins}
        self._declarations: dict[str, tuple[list[LibraryCall], list[str]]] = {}
        self._read: dict[tuple[Plugin, str | None], Report] = {}
        self._loaded: dict[tuple[Plugin, str | None], tuple[type | None, Report]] = {}

    def read(self, plugin: Plugin, capability: str | None = None) -> Report:
        """Runs none of the plugin's code, nor its libraries'. Those of other capabilities are left out."""
        if (plugin, capability) not in self._read:
            own = [*self._clashes(plugin), *read_implementation(plugin, self._sources), *self._stray_calls(plugin)]
            own += [*self._unmet(plugin), *self._undeclared(plugin)]
            needed = [library for library in plugin.descriptor.libraries if library.capability in (None, capability)]
            libraries = tuple(self.read_library(plugin, library) for library in needed)
            self._read[plugin, capability] = Report(plugin=plugin, own=tuple(own), libraries=libraries)
        return self._read[plugin, capability]

    def load(self, plugin: Plugin, capability: str | None = None) -> tuple[type | None, list[Finding]]:
        """The class, unless one of the findings is a problem."""
        implementation, report = self.examine(plugin, capability)
        return implementation, report.findings

    def examine(self, plugin: Plugin, capability: str | None = None) -> tuple[type | None, Report]:
        """`read`, and then import whatever that has not ruled out."""
        if (plugin, capability) not in self._loaded:
            self._loaded[plugin, capability] = self._import(self.read(plugin, capability))
        return self._loaded[plugin, capability]

    def rule_out(self, report: Report) -> None:
        """Take another process's word that a plugin cannot be used, so that it is never imported here."""
        self._read[report.plugin, None] = report
        self._loaded[report.plugin, None] = None, report

    def read_library(self, plugin: Plugin, library: Library) -> LibraryReport:
        return read_library(library, self.calls(plugin, library), self._uses(plugin), self._sources, self.ranges)

    def against(self, archive: Archive) -> Iterator[Report]:
        """How a release that is not installed would suit each plugin that has anything to do with its library."""
        for package in self._packages:
            installed = {plugin: self._uses(plugin) for plugin in self._plugins if plugin.package == package}
            uses = uses_against(package, [use for its in installed.values() for use in its], archive)
            for plugin, its in installed.items():
                modules = {use.module for use in its}
                if report := self._against(plugin, [use for use in uses if use.module in modules], archive):
                    yield report

    def _against(self, plugin: Plugin, uses: Sequence[Use], archive: Archive) -> Report | None:
        name, environment = canonicalize_name(archive.distribution), Environment([archive])
        sources = Sources(archive.file)
        libraries = [
            compare_release(
                library,
                self.calls(plugin, library),
                uses,
                sources,
                name=archive.distribution,
                version=archive.version,
                remedy=partial(self.ranges.install, library, instead_of=archive.version),
            )
            for library in plugin.descriptor.libraries
            if name in map(canonicalize_name, (library.distribution, *library.former_names))
        ]
        modules = sorted({use.library for use in uses} - self._declared_modules(plugin))
        libraries += [library_report(module, uses, environment, self.ranges) for module in modules]
        demands = [demand for demand in self._demands(plugin) if demand.name == name]
        own = tuple(unmet_demands(demands, environment, self.ranges))
        return Report(plugin=plugin, own=own, libraries=tuple(libraries)) if libraries or demands else None

    def import_library(self, plugin: Plugin, report: LibraryReport) -> LibraryReport:
        if not report.present or status_of(report.findings) == "incompatible":
            return report
        return import_library(report, self.calls(plugin, report.library), self.ranges)

    def calls(self, plugin: Plugin, library: Library) -> list[LibraryCall]:
        return [call for call in self._declared(plugin)[0] if _targets(call, library)]

    def _import(self, report: Report) -> tuple[type | None, Report]:
        if status_of(report.own) != "ok":
            return None, report
        libraries: list[LibraryReport] = []
        for library in report.libraries:
            if not any(earlier.stands_in_for(library) for earlier in libraries):
                libraries.append(self.import_library(report.plugin, library))
        report = replace(report, libraries=tuple(libraries))
        if status_of(report.findings) == "incompatible" or not all(library.present for library in report.needed):
            return None, report
        implementation, findings = import_implementation(report.plugin)
        report = report.adding(*findings)
        if status_of(report.findings) != "ok":
            return None, report
        if warnings := warnings_in(report.findings):
            logger.warning("%s", "\n  ".join([f"{report.plugin} may not work as it was tested", *explain(warnings)]))
        return implementation, report

    def _uses(self, plugin: Plugin) -> list[Use]:
        return self._packages[plugin.package].uses([plugin.module])

    def _undeclared(self, plugin: Plugin) -> Iterator[Finding]:
        """Faults in its use of itself, of the core, and of libraries that no descriptor names, such as torch."""
        faults = list(filter(is_fault, self._uses(plugin)))
        for module in sorted({use.library for use in faults} - self._declared_modules(plugin)):
            if module == plugin.package:
                release, remedy = f"{plugin.origin.distribution} {plugin.origin.version}", partial(do_without, plugin)
                yield from (finding_of(use, release, remedy) for use in faults if use.library == module)
            else:
                yield from library_report(module, faults, self._environment, self.ranges).findings

    def _unmet(self, plugin: Plugin) -> Iterator[Finding]:
        """A declared library that is missing, or outside its declared range, has a report of its own."""
        declared = {canonicalize_name(library.distribution): library for library in self._libraries_beside(plugin)}
        for demand in self._demands(plugin):
            library = declared.get(canonicalize_name(demand.name))
            if library is None or is_installed(f"{library.distribution}{library.versions}"):
                yield from unmet_demands([demand], self._environment, self.ranges)

    def _demands(self, plugin: Plugin) -> list[Demand]:
        """Those of the built-in plugins are the core's."""
        name = plugin.origin.distribution
        return [] if plugin.origin.built_in else [Demand(name, requirement) for requirement in requirements_of(name)]

    def _libraries_beside(self, plugin: Plugin) -> list[Library]:
        """Its own, and those of the other plugins of its entry point."""
        return [library for p in self._plugins if p.origin == plugin.origin for library in p.descriptor.libraries]

    def _declared_modules(self, plugin: Plugin) -> set[str]:
        return {top_of(library.module) for library in self._libraries_beside(plugin)} - {plugin.package}

    def _declared(self, plugin: Plugin) -> tuple[list[LibraryCall], list[str]]:
        package = plugin.origin.target.partition(":")[0]
        if not is_within(plugin.module, package):
            package = plugin.module.rpartition(".")[0] or plugin.module
        if package not in self._declarations:
            root = installed_path(package)
            self._declarations[package] = declared_calls(root) if root else ([], [])
        return self._declarations[package]

    def _stray_calls(self, plugin: Plugin) -> list[Finding]:
        """Declarations that would escape the checks. A package's plugins need not all use the same libraries."""
        calls, unreadable = self._declared(plugin)
        libraries = self._libraries_beside(plugin)
        messages = [
            f'the LibraryCall in {place} cannot be read: write its "module:name", keywords and count as literals'
            for place in unreadable
        ]
        messages += [
            f"it calls {call.target}, and its descriptor has no Library for that module"
            for call in calls
            if not any(_targets(call, library) for library in libraries)
        ]
        return [Finding("incompatible", message, do_without(plugin)) for message in messages]

    def _clashes(self, plugin: Plugin) -> list[Finding]:
        """A built-in backend keeps its name. Between two others there is no telling which the user means."""
        namesakes = [p for p in self._plugins if (p.kind, p.name) == (plugin.kind, plugin.name) and p is not plugin]
        return [
            Finding(
                "incompatible",
                f"{other.origin.distribution} {other.origin.version} has a backend of the same name",
                switch_off(plugin.origin.distribution if other.origin.built_in else other.origin.distribution),
            )
            for other in namesakes
            if other.origin.built_in or not plugin.origin.built_in
        ]


def _targets(call: LibraryCall, library: Library) -> bool:
    return is_within(call.target.partition(":")[0], library.module)
