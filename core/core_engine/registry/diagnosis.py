"""What `doctor` finds. No plugin's code runs in the calling process, so no plugin can spoil the report."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module

from core_engine.config.args import EngineArgs
from core_engine.config.speculation import read_speculation
from core_engine.contracts.errors import EngineError, PluginError
from core_engine.contracts.hooks import CONTRACTS
from core_engine.contracts.libraries import Library
from core_engine.contracts.worker import DeviceSpec
from core_engine.registry.blame import naming_broken_libraries
from core_engine.registry.checks import Checker
from core_engine.registry.core_checks import CoreReport, core_against, core_uses, import_libraries, read_core
from core_engine.registry.description import describe_model
from core_engine.registry.devices import idle_device
from core_engine.registry.discovery import broken_entry, run_hooks
from core_engine.registry.drafts import describe_draft
from core_engine.registry.isolation import Crash, run_isolated
from core_engine.registry.libraries import import_library
from core_engine.registry.registry import Registry, enabled_origins
from core_engine.registry.remedies import do_without, find_device
from core_engine.registry.report import Finding, LibraryReport, Plugin, Report, problems_in, status_of
from core_engine.registry.selection import Choices, choose_backends, objections
from core_engine.registry.source.archive import Archive


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    report: Report
    """Of ordinary use. This alone decides the plugin's status."""
    capabilities: Mapping[str, Report] = field(default_factory=dict)
    """The libraries that only one capability needs."""


def discover_in_isolation(*, timeout: float) -> Registry:
    origins = enabled_origins()
    outcomes = run_isolated([partial(run_hooks, origin) for origin in origins], timeout=timeout)
    return Registry(
        broken_entry(origin, outcome.what_happened) if isinstance(outcome, Crash) else outcome
        for origin, outcome in zip(origins, outcomes, strict=True)
    )


def diagnose_core(registry: Registry, *, timeout: float) -> CoreReport:
    uses = core_uses()
    report = read_core(uses, registry.checker.ranges)
    [outcome] = run_isolated([partial(import_libraries, uses)], timeout=timeout)
    if isinstance(outcome, Crash):
        outcome = [Finding("incompatible", f"importing the core's libraries {outcome.what_happened}")]
    return replace(report, own=[*outcome, *report.own])


def diagnose(registry: Registry, *, timeout: float) -> list[Diagnosis]:
    """Every plugin is read and then imported, with every library that it has."""
    checker = registry.checker
    plugins = [plugin for kind in CONTRACTS for plugin in registry.of_kind(kind)]
    for plugin in plugins:  # here, so that the processes share what is read of torch
        checker.read(plugin)
    with suppress(Exception):  # if it is broken, the plugins that need it will say so
        import_module("torch")
    jobs = {(plugin, None): partial(_examine, checker, plugin) for plugin in plugins} | {
        (plugin, library): partial(_examine_apart, checker, plugin, library)
        for plugin in plugins
        for library in plugin.descriptor.libraries
        if library.capability is not None
    }
    reports: dict[Plugin, Report] = {}
    apart: dict[Plugin, list[LibraryReport]] = {plugin: [] for plugin in plugins}
    for (plugin, library), outcome in zip(jobs, run_isolated(list(jobs.values()), timeout=timeout), strict=True):
        if library is None:
            reports[plugin] = _after_crash(checker, plugin, outcome) if isinstance(outcome, Crash) else outcome
            if status_of(reports[plugin].findings) == "incompatible":
                checker.rule_out(reports[plugin])
        elif isinstance(outcome, Crash):
            message = f"importing {library.distribution} {outcome.what_happened}"
            problem = Finding("incompatible", message, checker.ranges.install(library, afresh=True))
            apart[plugin].append(checker.read_library(plugin, library).adding(problem))
        else:
            apart[plugin] += outcome.libraries
    workers = [report for plugin, report in reports.items() if plugin.kind == "worker"]
    return [
        Diagnosis(report=report.adding(*_lacks_device(plugin, workers)), capabilities=_grouped(plugin, apart[plugin]))
        for plugin, report in reports.items()
    ]


def choose_in_isolation(registry: Registry, args: EngineArgs, *, timeout: float) -> Choices:
    def choose() -> Choices | EngineError:
        try:
            with naming_broken_libraries():
                configured = registry.with_options(args.plugin_options)
                choices = choose_backends(configured, args, describe_model(args, configured))
                if draft := read_speculation(args).draft:
                    choose_backends(configured, *describe_draft(configured, args, draft, choices))
                return choices
        except EngineError as error:
            return error

    [outcome] = run_isolated([choose], timeout=timeout)
    if isinstance(outcome, Crash):
        raise PluginError(f"a backend that was asked about this model {outcome.what_happened}")
    if isinstance(outcome, EngineError):
        raise outcome
    return outcome


def against(registry: Registry, archive: Archive) -> tuple[CoreReport, list[Report]]:
    """How a release that is not installed would suit the core and the plugins, of those that use its library."""
    checker = registry.checker
    core = core_against(archive, checker.ranges)
    reports = list(checker.against(archive))
    if core is None and not reports:
        raise PluginError(
            f"no installed plugin uses {archive.distribution}, nor does the core\n"
            "  fix: to check another package against it, run `core-engine drift PACKAGE --against ARCHIVE`"
        )
    return core or CoreReport(own=(), libraries=()), reports


def _examine(checker: Checker, plugin: Plugin) -> Report:
    if status_of((report := checker.read(plugin)).findings) == "incompatible":
        # Start-up stops at drift that source shows. Whether the libraries import at all is worth knowing too.
        libraries = (import_library(one, (), checker.ranges) if one.present else one for one in report.libraries)
        return replace(report, libraries=tuple(libraries))
    implementation, report = checker.examine(plugin)
    if plugin.kind == "worker" and implementation is not None:
        reasons = objections(plugin, implementation, [DeviceSpec(dtype="float32")])
        idle = idle_device(implementation) if reasons else None
        remedy = idle.remedy if idle else find_device(plugin)
        return report.adding(*(replace(reason, remedy=reason.remedy or remedy) for reason in reasons))
    return report


def _examine_apart(checker: Checker, plugin: Plugin, library: Library) -> Report:
    return Report(plugin=plugin, libraries=(checker.import_library(plugin, checker.read_library(plugin, library)),))


def _after_crash(checker: Checker, plugin: Plugin, crash: Crash) -> Report:
    message = f"importing {plugin.descriptor.implementation} or its libraries {crash.what_happened}"
    return checker.read(plugin).adding(Finding("incompatible", message, do_without(plugin)))


def _lacks_device(plugin: Plugin, workers: list[Report]) -> list[Finding]:
    devices = plugin.descriptor.devices
    own = [worker for worker in workers if worker.plugin.descriptor.devices[0] in devices]
    if plugin.kind == "worker" or not devices or any(status_of(worker.findings) == "ok" for worker in own):
        return []
    reasons = [problem.message for worker in own for problem in problems_in(worker.findings)]
    why = "; ".join(reasons) or "no worker for it is installed and enabled"
    return [Finding("unavailable", f"it runs on {' or '.join(devices)}: {why}", find_device(plugin))]


def _grouped(plugin: Plugin, libraries: list[LibraryReport]) -> dict[str, Report]:
    capabilities = dict.fromkeys(str(report.library.capability) for report in libraries)
    return {
        capability: Report(plugin=plugin, libraries=tuple(r for r in libraries if r.library.capability == capability))
        for capability in capabilities
    }
