from dataclasses import replace

import pytest
from core_engine.plugin import Capture, Worker, features

from tests.testing.authoring import run_kit, template

BUGS = {
    "a fixed budget": ((" * self.spec.memory_utilization", ""), "still 1073741824 at 1e-5"),
    "a budget in floats": (("return int(", "return ("), "not a positive int"),
    "another device": (('return "cpu"', 'return "meta"'), "device() is 'meta'; the descriptor names ('cpu',)"),
    "an unknown dtype": (('return "float32"', 'return "fp32"'), "activation_dtype() is 'fp32'"),
}


class Deaf(Worker):
    """Its ranks never hear from each other."""

    def device(self):
        return "cpu"

    def cache_budget(self, *, worst_case):
        return 1

    def all_reduce(self, *, tensor):
        pass

    def all_gather(self, *, tensor):
        return [tensor, tensor]


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_named(bug):
    edit, cause = BUGS[bug]
    report = run_kit("worker", *template("worker", edit))
    assert not report.passed
    assert cause in str(report)


def test_a_missing_device_is_said_and_does_not_pass():
    report = run_kit("worker", *template("worker", ("return []", 'return ["no such card is plugged in"]')))
    assert not report.passed
    assert str(report) == "worker backend 'demo' was not checked: no such card is plugged in"


def test_capture_sizes_must_ascend():
    descriptor, worker = template("worker")
    worker.capture_plan = classmethod(lambda _: Capture(feature="x", sizes=(4, 2), decode_only=True, at_start_up=True))
    assert "Capture.sizes must ascend" in str(run_kit("worker", descriptor, worker))


def test_collectives_are_tried_between_two_processes(monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=":")
    descriptor = replace(template("worker")[0], features=frozenset({features.TENSOR_PARALLEL}))
    report = str(run_kit("worker", descriptor, Deaf, match="collectives"))
    assert "all_reduce of 1 values does not leave their sum" in report
    assert "is not every rank's tensor in rank order" in report
