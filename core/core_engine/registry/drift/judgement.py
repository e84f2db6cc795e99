"""A verdict on one thing that a use may reach."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from core_engine.registry.drift.fit import Fit
from core_engine.registry.drift.record import Tested
from core_engine.registry.drift.uses import VERDICTS, Verdict
from core_engine.registry.source.names import Definition

GUARDED = "behind a test or a `try`"


@dataclass(frozen=True)
class Judgement:
    module: str
    """The one whose source decides."""
    target: str
    verdict: Verdict
    message: str = ""
    takes: str = ""
    tested: Tested | None = None

    @staticmethod
    def of(callee: Definition, fit: Fit) -> Judgement:
        verdict: Verdict = "mismatched" if fit.faults else "unverified" if fit.doubts else "verified"
        message = f"{callee.name}() {'; '.join(fit.faults or fit.doubts)}" if verdict != "verified" else ""
        takes = f"{callee.name}{fit.parameters}" if fit.faults and fit.parameters else ""
        return Judgement(callee.module.name, callee.path, verdict, message, takes)


def agreed(judgements: Sequence[Judgement | None]) -> Judgement | None:
    """Of alternatives, None among them for one that is unknown. A verdict stands only if it holds for them all."""
    known = [judgement for judgement in judgements if judgement]
    if not known:
        return None
    worst = max(known, key=lambda judgement: VERDICTS.index(judgement.verdict))
    if len(known) == len(judgements) and all(judgement.verdict == worst.verdict for judgement in known):
        return worst if len(known) == 1 else replace(worst, tested=None)
    message = f"{worst.message}, if that is what is used" if worst.message else "it may also be something else"
    return replace(worst, verdict="unverified", message=message, takes="", tested=None)
