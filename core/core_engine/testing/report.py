"""What a run of the kit found."""

from dataclasses import dataclass
from textwrap import indent
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Result:
    case: str
    status: Literal["passed", "failed", "skipped"]
    detail: str = ""
    """Why it failed or was skipped."""

    def __str__(self) -> str:
        return f"{self.status:<8}{self.case}" + (f": {self.detail}" if self.status == "skipped" else "")


@dataclass(frozen=True, kw_only=True)
class Report:
    subject: str
    results: tuple[Result, ...] = ()
    """In the order run, the smallest case first."""
    unavailable: str | None = None
    """Why this machine cannot run the plugin at all."""

    @property
    def passed(self) -> bool:
        """No case failed, and at least one ran."""
        statuses = {result.status for result in self.results}
        return "passed" in statuses and "failed" not in statuses

    def __str__(self) -> str:
        if self.unavailable is not None:
            return f"{self.subject} was not checked: {self.unavailable}"
        statuses = [result.status for result in self.results]
        counts = ", ".join(f"{statuses.count(status)} {status}" for status in ("passed", "failed", "skipped"))
        if self.passed:
            return f"{self.subject} conforms: {counts}"
        if "failed" in statuses:
            smallest = self.results[statuses.index("failed")]
            return (
                f"{self.subject} does not conform: {counts}\n"
                f"smallest failing case: {smallest.case}\n{indent(smallest.detail, '  ')}"
            )
        reasons = dict.fromkeys(result.detail for result in self.results) or ["no case was selected"]
        return "\n  ".join([f"{self.subject} was not checked: no case ran", *reasons])
