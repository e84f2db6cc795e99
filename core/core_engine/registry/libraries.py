"""A library against what a plugin declares of it: its version, the programs it runs, and every call."""

import os
import pkgutil
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module, metadata

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from core_engine.contracts.libraries import Broken, Library, LibraryCall
from core_engine.registry.blame import broken_library
from core_engine.registry.drift.uses import Use
from core_engine.registry.parameters import Parameters
from core_engine.registry.plugin_code import PluginCode
from core_engine.registry.ranges import Ranges
from core_engine.registry.remedies import install_program, is_installed, unmet_for_building
from core_engine.registry.report import Finding, LibraryReport, Verdict
from core_engine.registry.source.files import installed_path, top_of
from core_engine.registry.source.names import Gap, Sources
from core_engine.registry.source.signatures import parameters_of
from core_engine.registry.usage import with_uses


@dataclass(frozen=True)
class Comparison:
    """One declared call against one release."""

    target: str
    mismatches: list[str]
    doubts: list[str]

    @property
    def verdict(self) -> Verdict:
        return "mismatched" if self.mismatches else "unverified" if self.doubts else "verified"


def read_library(
    library: Library, calls: Sequence[LibraryCall], uses: Sequence[Use], sources: Sources, ranges: Ranges
) -> LibraryReport:
    """The library as it is installed. None of its code runs."""
    installed = _installed_versions(library)
    path = installed_path(library.module)
    # A bare folder of that name, such as a checkout beside the user's script, is importable and is not the library.
    if path is None or (not installed and path.is_dir() and not any(path.glob("__init__.*"))):
        if not installed:
            message = f"{library.distribution} is not installed"
            if unmet := unmet_for_building(library):
                message += f", and no release of it builds here: that takes {' and '.join(unmet)}"
            absent = Finding("unavailable", message, ranges.install(library))
            return LibraryReport(library=library, distribution=library.distribution, version=None, findings=(absent,))
        message = f"{' and '.join(installed)} is installed, but its module {library.module} is gone"
        gone = Finding("incompatible", message, ranges.install(library, afresh=True))
        return LibraryReport(library=library, distribution=library.distribution, version=None, findings=(gone,))

    name, version = next(iter(installed.items()), (library.distribution, None))
    former = [other for other in installed if other != library.distribution]
    remedy = partial(ranges.install, library, instead_of=installed.get(library.distribution), uninstall=former)
    report = compare_release(library, calls, uses, sources, name=name, version=version, remedy=remedy)
    findings = list(report.findings)
    if len(installed) > 1:
        message = f"{' and '.join(installed)} are both installed, and overwrite each other's files"
        findings.append(Finding("incompatible", message, ranges.install(library, uninstall=former, afresh=True)))
    search_path = os.pathsep.join([*os.get_exec_path(), *map(os.path.expandvars, library.program_folders)])
    for program in library.programs:
        if shutil.which(program, path=search_path) is None:
            message = f"{library.distribution} runs {program}, which is not on PATH"
            findings.append(Finding("unavailable", message, install_program(program)))
    return replace(report, findings=tuple(findings), present=True)


def compare_release(
    library: Library,
    calls: Sequence[LibraryCall],
    uses: Sequence[Use],
    sources: Sources,
    *,
    name: str,
    version: str | None,
    remedy: Callable[[], str],
) -> LibraryReport:
    """One release, installed or not. Its calls are compared whatever its version number says."""
    release = f"{name} {version}" if version else name
    findings = _version_findings(library, version, release, remedy)
    verdicts: dict[str, Verdict] = {}
    # The worst comes last, and so stands for a target that is declared twice.
    for comparison in sorted(compare_calls(calls, sources), key=lambda one: (bool(one.mismatches), bool(one.doubts))):
        findings += [Finding("incompatible", f"{release}: {mismatch}", remedy()) for mismatch in comparison.mismatches]
        findings += [Finding("unverified", f"{release}: {doubt}") for doubt in comparison.doubts]
        verdicts[comparison.target] = comparison.verdict
    report = LibraryReport(
        library=library, distribution=name, version=version, findings=tuple(findings), calls=verdicts
    )
    return with_uses(report, uses, remedy)


def compare_calls(calls: Sequence[LibraryCall], sources: Sources) -> list[Comparison]:
    comparisons = []
    for call in calls:
        found = sources.find(call.target)
        parameters = parameters_of(sources, found)
        if found is Gap.MISSING:
            mismatches, doubts = ["does not exist"], []
        elif parameters is None:
            mismatches, doubts = [], ["cannot be read from source"]
        else:
            mismatches, doubts = parameters.mismatches(call.positional, call.keywords), parameters.doubts(call.keywords)
        comparisons.append(Comparison(call.target, _about(call, mismatches), _about(call, doubts)))
    return comparisons


def import_library(report: LibraryReport, calls: Sequence[LibraryCall], ranges: Ranges) -> LibraryReport:
    """Import the library and all that is called in it, so that nothing is left to fail at its first use."""
    library, release = report.library, report.release
    former = [report.distribution] if report.distribution != library.distribution else []
    with PluginCode() as attempt:
        import_module(library.module)
        signatures = [Parameters.of(pkgutil.resolve_name(call.target)) for call in calls]
    if attempt.error is not None:
        message = f"{release} fails at import: {attempt.description}"
        if attempt.lack:
            return replace(report.adding(Finding("unavailable", message, attempt.lack)), present=False)
        if culprit := broken_library(attempt.error, top_of(library.module)):
            return report.adding(replace(culprit, message=f"{release} cannot be imported, as {culprit.message}"))
        missing = attempt.error.name if isinstance(attempt.error, ModuleNotFoundError) else None
        lacks_dependency = missing is not None and not f"{missing}.".startswith(f"{library.module}.")
        remedy = ranges.install(library, uninstall=former, afresh=not (former or lacks_dependency))
        return report.adding(Finding("incompatible", message, remedy))
    for call, parameters in zip(calls, signatures, strict=True):
        for mismatch in _about(call, parameters.mismatches(call.positional, call.keywords) if parameters else []):
            remedy = ranges.install(library, instead_of=None if former else report.version, uninstall=former)
            report = report.adding(Finding("incompatible", f"{release}: {mismatch}", remedy))
            report = replace(report, calls={**report.calls, call.target: "mismatched"})
    return report


def _version_findings(library: Library, version: str | None, release: str, remedy: Callable[[], str]) -> list[Finding]:
    try:
        number = Version(version or "")
    except InvalidVersion:
        return [Finding("unverified", f"{release} has no version number to compare with the supported range")]
    findings = []
    if not SpecifierSet(library.versions).contains(number, prereleases=True):
        findings.append(
            Finding("incompatible", f"{release} is outside the supported range {library.versions}", remedy())
        )
    for broken in library.broken:
        if SpecifierSet(broken.versions).contains(number, prereleases=True) and _applies(broken):
            message = f"{release} is known to be broken{f' beside {broken.beside}' if broken.beside else ''}"
            findings.append(Finding("incompatible", f"{message}: {broken.reason}", broken.remedy or remedy()))
    return findings


def _applies(broken: Broken) -> bool:
    return broken.beside is None or is_installed(broken.beside)


def _installed_versions(library: Library) -> dict[str, str]:
    names = (library.distribution, *library.former_names)
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in names}
    return {name: distribution.version for name, distribution in found.items() if distribution is not None}


def _about(call: LibraryCall, phrases: list[str]) -> list[str]:
    return [f"{call.target.partition(':')[2]}() {phrase}" for phrase in phrases]
