from dataclasses import replace

import pytest
from core_engine.plugin import Capture
from core_engine.registry import discover
from core_engine.testing import assert_conforms
from core_engine.testing.cases import run_cases
from core_engine.testing.kernels import cases_on
from core_engine.testing.subject import Subject

from tests.testing.authoring import first_failure, run_kit, template

LINEAR = "functional.linear(x, weight.matrix, weight.bias)"
NORM = "out.copy_(functional.rms_norm(x.float(), weight.shape, weight.float(), eps))"
UNPACK = "weight.dequantize()"
REPLACE = ("import dataclass", "import dataclass, replace")

BUGS = {
    "no bias": ([(LINEAR, "x @ weight.matrix.T")], "linear with a bias", "the bias is ignored"),
    "wrong scale": ([(LINEAR, LINEAR + " * 1.01")], "linear [", "wrong scale: the result is 1.01 times"),
    "ignores strides": (
        [(LINEAR, LINEAR.replace("(x,", "(x.as_strided(x.shape, (x.shape[1], 1)),"))],
        "linear [",
        "follow their strides",
    ),
    "adds to out": ([(f"out.copy_({LINEAR})", f"out += {LINEAR}")], "linear [", "added to instead of overwritten"),
    "spoils x": ([(f"out.copy_({LINEAR})", f"out.copy_({LINEAR}); x.zero_()")], "linear [", "other than `out`"),
    "no eps": ([("weight.float(), eps)", "weight.float(), 0.0)")], "rms_norm", "eps is ignored"),
    "no norm weight": ([("weight.float(), eps)", "None, eps)")], "rms_norm [", "weight is ignored"),
    "cannot work in place": ([(NORM, "out.zero_(); " + NORM)], "rms_norm in place", "afterwards `x` has 0"),
    "rotates backwards": ([("for heads in", "sin = -sin\n        for heads in")], "rotary", "goes the wrong way"),
    "no positions": ([("cos_sin[positions]", "cos_sin[: len(query)]")], "rotary", "`positions` is ignored"),
    "one gelu for both": ([('else "none"', 'else "tanh"')], "gated_activation gelu [", "computed as gelu_tanh"),
    "no act-order": (
        [REPLACE, (UNPACK, "replace(weight, groups=weight.groups.sort()[0]).dequantize()")],
        "linear packed, act-order",
        "`groups` is ignored",
    ),
    "zero points off by one": (
        [REPLACE, (UNPACK, "replace(weight, zeros=weight.zeros + 1).dequantize()")],
        "linear packed, 4 bits",
        "zero points are off by one",
    ),
}


def test_reference_conforms():
    assert_conforms("kernels", "reference", dtype="float16")


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_fails_its_smallest_case_and_is_named(bug):
    edits, case, cause = BUGS[bug]
    failure = first_failure("kernels", *edits)
    assert failure.case.startswith(case)
    assert cause in failure.detail


def test_a_fused_operation_is_held_to_the_unfused_one():
    descriptor, kernels = template("kernels")

    class AlwaysRenormalizes(kernels):
        def experts(self, *, routing, **arguments):
            super().experts(routing=replace(routing, renormalize=True), **arguments)

    assert "`renormalize` is not followed" in str(run_kit("kernels", descriptor, AlwaysRenormalizes, match="experts"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_activations_are_no_bug(dtype):
    report = run_kit("kernels", *template("kernels"), dtype=dtype, activation_dtype=dtype)
    assert report.passed, str(report)


@pytest.mark.parametrize(("dtype", "allowed"), [("float16", True), ("float32", False)])
def test_packed_kernels_may_round_inputs_to_int8_except_in_float32(dtype, allowed):
    rounding = "step = x.abs().amax(1, keepdim=True) / 127; x = (x / step).round() * step\n        "
    subject = template("kernels", (f"out.copy_({LINEAR})", f"{rounding}out.copy_({LINEAR})"))
    assert run_kit("kernels", *subject, dtype=dtype, match="linear packed").passed == allowed


def test_packed_weights_are_skipped_unless_claimed():
    descriptor, kernels = template("kernels", (UNPACK, "1 / 0"))
    report = run_kit("kernels", replace(descriptor, features=frozenset()), kernels)
    assert report.passed
    assert str(report.results[-1]) == "skipped packed weights [float32]: packed_weights is not claimed"


def test_an_operation_that_the_worker_cannot_record_is_found():
    descriptor, kernels = template("kernels")

    class RecordsNothing(template("worker")[1]):
        @classmethod
        def capture_plan(cls):
            return Capture(feature="tape", sizes=(1,), decode_only=False, at_start_up=False)

        def capture(self, *, run):
            run()
            return lambda: None

    subject = Subject(registry=discover(), descriptor=replace(descriptor, features={"tape"}), implementation=kernels)
    with subject.open(RecordsNothing, "float32") as device:
        assert "right when called and wrong when replayed" in next(run_cases(cases_on(subject, device))).detail
