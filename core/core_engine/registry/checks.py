"""Every check of one plugin, in order: what source and metadata show, and then what only importing can."""

from collections.abc import Sequence
from dataclasses import replace

from core_engine.contracts.libraries import Library, LibraryCall
from core_engine.registry.implementations import import_implementation, read_implementation
from core_engine.registry.libraries import import_library, read_library
from core_engine.registry.remedies import do_without, switch_off
from core_engine.registry.report import Finding, LibraryReport, Plugin, Report, status_of
from core_engine.registry.source.declarations import declared_calls
from core_engine.registry.source.files import installed_file, installed_path
from core_engine.registry.source.names import Sources


class Checker:
    """Checks a plugin when first asked about it, and remembers the answer."""

    def __init__(self, plugins: Sequence[Plugin]) -> None:
        self._plugins = plugins
        self._sources = Sources(installed_file)
        self._declarations: dict[str, tuple[list[LibraryCall], list[str]]] = {}
        self._read: dict[tuple[Plugin, str | None], Report] = {}
        self._loaded: dict[tuple[Plugin, str | None], tuple[type | None, Report]] = {}

    def read(self, plugin: Plugin, capability: str | None = None) -> Report:
        """Runs none of the plugin's code, nor its libraries'. Those of other capabilities are left out."""
        if (plugin, capability) not in self._read:
            own = [*self._clashes(plugin), *read_implementation(plugin, self._sources), *self._stray_calls(plugin)]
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
        return read_library(library, self.calls(plugin, library), self._sources)

    def import_library(self, plugin: Plugin, report: LibraryReport) -> LibraryReport:
        if not report.present or status_of(report.findings) == "incompatible":
            return report
        return import_library(report, self.calls(plugin, report.library))

    def calls(self, plugin: Plugin, library: Library) -> list[LibraryCall]:
        return [call for call in self._declared(plugin)[0] if _targets(call, library)]

    def _import(self, report: Report) -> tuple[type | None, Report]:
        if status_of(report.own) == "incompatible":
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
        return implementation if status_of(report.findings) == "ok" else None, report

    def _declared(self, plugin: Plugin) -> tuple[list[LibraryCall], list[str]]:
        module = plugin.descriptor.implementation.partition(":")[0]
        package = plugin.origin.target.partition(":")[0]
        if not f"{module}.".startswith(f"{package}."):
            package = module.rpartition(".")[0] or module
        if package not in self._declarations:
            root = installed_path(package)
            self._declarations[package] = declared_calls(root) if root else ([], [])
        return self._declarations[package]

    def _stray_calls(self, plugin: Plugin) -> list[Finding]:
        """Declarations that would escape the checks. A package's plugins need not all use the same libraries."""
        calls, unreadable = self._declared(plugin)
        libraries = [lib for p in self._plugins if p.origin == plugin.origin for lib in p.descriptor.libraries]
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
    return f"{call.target.partition(':')[0]}.".startswith(f"{library.module}.")
