"""What the checks find out about a plugin."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from core_engine.contracts.descriptor import Descriptor
from core_engine.contracts.hooks import Kind
from core_engine.contracts.libraries import Library

Status = Literal["ok", "unavailable", "incompatible"]
Verdict = Literal["verified", "unverified", "mismatched"]

CORE_DISTRIBUTION = "core-engine"
DISABLE_VARIABLE = "CORE_ENGINE_DISABLE_PLUGINS"


@dataclass(frozen=True)
class Finding:
    level: Literal["unverified", "unavailable", "incompatible"]
    """What is unverified may well work, and stops nothing."""
    message: str
    remedy: str = ""


def problems_in(findings: Iterable[Finding]) -> list[Finding]:
    """What stops a plugin, with drift ahead of what this machine merely lacks."""
    problems = (finding for finding in dict.fromkeys(findings) if finding.level != "unverified")
    return sorted(problems, key=lambda finding: finding.level != "incompatible")


def status_of(findings: Iterable[Finding]) -> Status:
    levels = {finding.level for finding in findings}
    return "incompatible" if "incompatible" in levels else "unavailable" if "unavailable" in levels else "ok"


def explain(problems: Iterable[Finding]) -> list[str]:
    """A line for each problem. Those with one remedy stand together above it."""
    by_remedy: dict[str, list[str]] = {}
    for problem in problems:
        by_remedy.setdefault(problem.remedy, []).append(problem.message)
    return [line for fix, messages in by_remedy.items() for line in messages + ([f"fix: {fix}"] if fix else [])]


@dataclass(frozen=True, kw_only=True)
class Origin:
    """An entry point, and the distribution that it belongs to."""

    name: str
    target: str
    distribution: str
    version: str

    @property
    def built_in(self) -> bool:
        return self.distribution == CORE_DISTRIBUTION


@dataclass(frozen=True, kw_only=True)
class Plugin:
    kind: Kind
    descriptor: Descriptor
    origin: Origin

    @property
    def name(self) -> str:
        return self.descriptor.name

    def __str__(self) -> str:
        return f"{self.kind} backend {self.name!r} ({self.origin.distribution} {self.origin.version})"


@dataclass(frozen=True, kw_only=True)
class BrokenEntry:
    """An entry point that could not say what it offers."""

    origin: Origin
    problem: Finding

    def __str__(self) -> str:
        return f"plugin {self.origin.name!r} ({self.origin.distribution} {self.origin.version})"


@dataclass(frozen=True, kw_only=True)
class LibraryReport:
    library: Library
    version: str | None
    findings: tuple[Finding, ...] = ()
    calls: Mapping[str, Verdict] = field(default_factory=dict)
    """By target. Empty if the library is not there to compare with."""


@dataclass(frozen=True, kw_only=True)
class Report:
    plugin: Plugin
    own: tuple[Finding, ...] = ()
    """About the plugin itself, whatever its libraries."""
    libraries: tuple[LibraryReport, ...] = ()

    def findings(self, capability: str | None = None) -> list[Finding]:
        """All that bears on the plugin's ordinary use, and on one capability besides."""
        needed = [report for report in self.libraries if report.library.capability in (None, capability)]
        return [*self.own, *(finding for report in needed for finding in report.findings)]
