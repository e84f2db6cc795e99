"""The whole kit takes the interpreter minutes. These cases reach each program, through the worker's graphs."""

import pytest
from core_engine.testing import check

from tests.builtin.triton.test_releases import EVERY_PROGRAM


@pytest.mark.parametrize("case", EVERY_PROGRAM)
def test_a_case_of_the_kit_passes_in_float16(case):
    kind, match = case.split(":")
    report = check(kind, "triton", device="cuda", dtype="float16", match=match)
    assert {result.status for result in report.results} == {"passed"}, str(report)
