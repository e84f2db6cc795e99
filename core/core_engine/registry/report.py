"""What the checks find out about a plugin."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from core_engine.contracts.descriptor import Descriptor
from core_engine.contracts.hooks import Kind
from core_engine.contracts.libraries import Library

Status = Literal["ok", "unavailable", "incompatible"]
Verdict = Literal["verified", "unverified", "mismatched"]

CORE_DISTRIBUTION = "core-engine"
DISABLE_VARIABLE = "CORE_ENGINE_DISABLE_PLUGINS"


@dataclass(frozen=True)
class Finding:
    level: Literal["unverified", "warning", "unavailable", "incompatible"]
    """What is unverified may well work, and a warning is of something that runs. Neither stops anything."""
    message: str
    remedy: str = ""
    edit: str = ""
    """What the plugin's author can change instead."""


def problems_in(findings: Iterable[Finding]) -> list[Finding]:
    """What stops a plugin, with drift ahead of what this machine merely lacks."""
    problems = (finding for finding in dict.fromkeys(findings) if finding.level in ("unavailable", "incompatible"))
    return sorted(problems, key=lambda finding: finding.level != "incompatible")


def warnings_in(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in dict.fromkeys(findings) if finding.level == "warning"]


def status_of(findings: Iterable[Finding]) -> Status:
    levels = {finding.level for finding in findings}
    return "incompatible" if "incompatible" in levels else "unavailable" if "unavailable" in levels else "ok"


def explain(problems: Iterable[Finding]) -> list[str]:
    """A line for each problem. Those with one remedy stand together above it, and those with none come last."""
    by_remedy: dict[str, list[Finding]] = {}
    for problem in sorted(problems, key=lambda problem: not problem.remedy):
        by_remedy.setdefault(problem.remedy, []).append(problem)
    lines = []
    for remedy, group in by_remedy.items():
        edits = dict.fromkeys(f"fix: {problem.edit}" for problem in group if problem.edit)
        lines += [*(problem.message for problem in group), *edits]
        if remedy:
            lines.append(f"or:  {remedy}" if edits else f"fix: {remedy}")
    return lines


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
    slips: tuple[str, ...] = ()
    """What its entry point has named that the core does not know."""

    @property
    def name(self) -> str:
        return self.descriptor.name

    @property
    def module(self) -> str:
        return self.descriptor.implementation.partition(":")[0]

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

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
    distribution: str
    """The name that it was found under, which may be a former one."""
    version: str | None
    present: bool = False
    """Whether it can be imported here, as far as is known."""
    findings: tuple[Finding, ...] = ()
    calls: Mapping[str, Verdict] = field(default_factory=dict)
    """By target. Empty if the library is not there to compare with."""

    @property
    def release(self) -> str:
        return f"{self.distribution} {self.version}" if self.version else self.distribution

    def adding(self, *findings: Finding) -> Self:
        return replace(self, findings=self.findings + findings)

    def stands_in_for(self, other: Self) -> bool:
        label = self.library.one_of
        return label is not None and label == other.library.one_of and status_of(self.findings) == "ok"


@dataclass(frozen=True, kw_only=True)
class Report:
    plugin: Plugin
    own: tuple[Finding, ...] = ()
    """About the plugin itself, whatever its libraries."""
    libraries: tuple[LibraryReport, ...] = ()

    @property
    def needed(self) -> list[LibraryReport]:
        """Of libraries that stand in for each other: one that fits, or else the preferred and the installed ones."""
        groups: dict[object, list[LibraryReport]] = {}
        for report in self.libraries:
            groups.setdefault(report.library.one_of or report.library, []).append(report)
        needed = []
        for preferred, *others in groups.values():
            fitting = [report for report in (preferred, *others) if status_of(report.findings) == "ok"]
            needed += fitting[:1] or [preferred, *(report for report in others if report.present)]
        return needed

    @property
    def findings(self) -> list[Finding]:
        return [*self.own, *(finding for library in self.needed for finding in library.findings)]

    def adding(self, *findings: Finding) -> Self:
        return replace(self, own=self.own + findings)
