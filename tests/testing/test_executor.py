from dataclasses import replace

import pytest
from core_engine.plugin import features
from core_engine.testing import executor

from tests.testing.authoring import run_kit, template

WRAP = 'raise EngineError(f"the worker failed:\\n{traceback.format_exc()}") from error'

BUGS = {
    "newest first": (("_in_flight.popleft()", "_in_flight.pop()"), "steps", "came back as [1, 2, 3, 4, 5, 0]"),
    "wrong rank": (("rank=0", "rank=1"), "start", "answered for the ranks [1]"),
    "runner left open": (("submit(runner.close)", "submit(int)"), "start", "left rank 0's runner open"),
    "closes only once": (("runner, self._runner = self._runner, None", "runner = self._runner"), "start", "shutdown"),
    "wraps everything": (("except EngineError:", "except KeyError:"), "as it is", "a ConfigError came back as"),
    "wraps nothing": ((WRAP, "raise"), "crash", "must become an EngineError"),
    "no traceback": (("traceback.format_exc()", "error"), "crash", "lacks the worker's traceback"),
    "swallows errors": ((WRAP, "return None"), "crash in finish", "was lost"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_named(bug):
    edit, case, cause = BUGS[bug]
    report = run_kit("executor", *template("executor", edit), match=case)
    assert not report.passed
    assert cause in str(report)


def test_ranks_are_checked_only_where_claimed():
    descriptor, one_rank = template("executor")
    case = "start, broadcast and close [two ranks]"
    assert run_kit("executor", descriptor, one_rank, match=case).results[0].status == "skipped"
    boastful = replace(descriptor, features=frozenset({features.TENSOR_PARALLEL}))
    assert "answered for the ranks [0]" in str(run_kit("executor", boastful, one_rank, match=case))


def test_an_executor_that_never_returns_fails_its_case_without_stopping_the_kit(monkeypatch):
    monkeypatch.setattr(executor, "CASE_SECONDS", 0.2)
    stuck = template("executor", ("return [result_of(", "wait([Future()], 2)\n        return [result_of("))
    assert "did not return within" in str(run_kit("executor", *stuck, match="start, broadcast and close [one rank]"))
