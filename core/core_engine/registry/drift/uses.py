"""What the survey finds."""

from dataclasses import dataclass
from typing import Literal

Verdict = Literal["verified", "unverified", "changed", "mismatched"]
"""From best to worst. What has `changed` still runs, and may do something else than when it was tested."""
UseKind = Literal["import", "attribute", "call", "override", "declaration"]

VERDICTS: tuple[Verdict, ...] = ("verified", "unverified", "changed", "mismatched")


@dataclass(frozen=True, kw_only=True)
class Use:
    kind: UseKind
    module: str
    file: str
    line: int
    code: str = ""
    """The source of one that is not verified."""
    library: str
    """The top-level module that it reaches, which may be the package's own."""
    target: str
    """As "module:qualified.name"."""
    verdict: Verdict
    message: str = ""
    takes: str = ""
    """The signature that a call does not fit."""
    tested_against: str = ""
    """For one that is not verified: its library's release in the package's record, such as "torch 2.13.0"."""

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"
