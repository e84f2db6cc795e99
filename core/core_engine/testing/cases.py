"""A case, the ways in which it ends early, and the running of many."""

import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from core_engine.contracts.errors import PluginError
from core_engine.testing.report import Result
from core_engine.trials.failures import Failed


@dataclass(frozen=True)
class Case:
    name: str
    run: Callable[[], None]


class Unavailable(Exception):
    """This machine lacks the plugin's device."""


class Skipped(Exception):
    """The plugin says that it cannot serve this case."""


def skip_for(reasons: Sequence[str]) -> None:
    if reasons:
        raise Skipped("; ".join(reasons))


def run_cases(cases: Iterable[Case]) -> Iterator[Result]:
    """Only the first failure is diagnosed: it is the smallest, and the others mostly follow from it."""
    diagnose = True
    try:
        for case in cases:
            result = _run(case, diagnose=diagnose)
            diagnose &= result.status != "failed"
            yield result
    except (Unavailable, PluginError):
        raise
    except Exception as error:  # Listing the cases asks the plugin too: for its samples, or its block size.
        yield Result(case="listing the cases", status="failed", detail=_explain(error, diagnose=False))


def _run(case: Case, *, diagnose: bool) -> Result:
    try:
        case.run()
    except Skipped as reason:
        return Result(case=case.name, status="skipped", detail=str(reason))
    except Exception as error:
        return Result(case=case.name, status="failed", detail=_explain(error, diagnose=diagnose))
    return Result(case=case.name, status="passed")


def _explain(error: Exception, *, diagnose: bool) -> str:
    if not isinstance(error, Failed):
        return "".join(traceback.format_exception(error, limit=-4)).rstrip()
    try:
        cause = error.diagnose() if diagnose else None
    except Exception as crash:
        return f"{error}\nrunning it again to find the cause raised {crash!r}"
    return f"{error}\nlikely cause: {cause}" if cause else str(error)
