"""What a package's uses of libraries, and its distribution's requirements, mean for running it."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from core_engine.contracts.libraries import Library
from core_engine.registry.drift.distributions import Environment
from core_engine.registry.drift.requirements import Demand
from core_engine.registry.drift.uses import VERDICTS, Use
from core_engine.registry.ranges import Ranges
from core_engine.registry.report import Finding, LibraryReport
from core_engine.registry.source.archive import Archive
from core_engine.registry.source.files import top_of

IGNORE_VARIABLE = "CORE_ENGINE_IGNORE_DRIFT"
"""Set to 1, it makes a warning of a use that does not fit: the user may know that its line never runs."""


def with_uses(report: LibraryReport, uses: Iterable[Use], remedy: Callable[[], str]) -> LibraryReport:
    """Adds the uses that reach its library. A declared call has been judged already, and is not told twice."""
    calls, findings = dict(report.calls), []
    for use in sorted(uses, key=lambda use: VERDICTS.index(use.verdict)):
        verdict = "verified" if use.verdict == "changed" else use.verdict
        declared = report.calls.get(use.target)
        if use.library != top_of(report.library.module) or declared == "mismatched":
            continue
        is_new_doubt = (
            use.kind == "call" and verdict == "unverified" and calls.get(use.target) != verdict and not declared
        )
        if use.kind == "call" and (declared is None or verdict == "mismatched"):
            calls[use.target] = verdict
        if is_fault(use) or is_new_doubt:
            findings.append(finding_of(use, report.release, remedy))
    return replace(report.adding(*findings), calls=calls)


def is_fault(use: Use) -> bool:
    return use.verdict in ("changed", "mismatched") and use.kind != "declaration"


def finding_of(use: Use, release: str, remedy: Callable[[], str]) -> Finding:
    message = f"{release}: {use.message} ({use.place})"
    if use.verdict == "mismatched":
        return Finding("warning" if os.environ.get(IGNORE_VARIABLE) == "1" else "incompatible", message, remedy())
    return Finding("warning" if use.verdict == "changed" else "unverified", message)


def library_report(module: str, uses: Sequence[Use], environment: Environment, ranges: Ranges) -> LibraryReport:
    """Of a library that no descriptor declares."""
    distribution = environment.provider(module) or module
    version, library = environment.version(distribution), Library(distribution=distribution, module=module)
    report = LibraryReport(library=library, distribution=distribution, version=version, present=True)
    return with_uses(report, uses, partial(ranges.install, library, instead_of=version))


def uses_against(package: str, installed: Sequence[Use], archive: Archive) -> list[Use]:
    """Those that would reach the archive's release. Only the modules that use its library now are read again."""
    from core_engine.registry.drift.examination import Subject, examine  # start-up does not need it

    libraries = set(map(top_of, archive.packages))
    modules = sorted({use.module for use in installed if use.library in libraries})
    if not modules:
        return []
    subject = Subject(distribution=package, version="", packages=[package])
    return [use for use in examine(subject, Environment(), [archive], modules) if use.library in libraries]


def unmet_demands(demands: Iterable[Demand], environment: Environment, ranges: Ranges) -> Iterator[Finding]:
    for demand in demands:
        if not demand.admits(version := environment.version(demand.name)):
            remedy = ranges.install(Library(distribution=demand.name, module=""))
            yield Finding("incompatible" if version else "unavailable", demand.unmet_by(version), remedy)
