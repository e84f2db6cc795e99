from dataclasses import replace
from functools import partial

import pytest
import torch
from core_engine.plugin import Capture, Kernels, Projection
from core_engine.registry import discover
from core_engine.testing import assert_conforms
from core_engine.testing.cases import run_cases
from core_engine.testing.kernels import cases, cases_on
from core_engine.testing.subject import Subject
from core_engine_builtin.cpu.kernels import CpuKernels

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


def changed(**changes):
    """The PyTorch body, after each function has changed the argument of its name."""
    return lambda body, given: body(**given | {name: change(given[name]) for name, change in changes.items()})


def clears_by_multiplying(body, given):
    slots, positions, _ = given["rows"].T
    for row in range(len(slots)):
        part = {name: given[name][row : row + 1] for name in ("x", "out", "rows")}
        if positions[row] == 0:
            given["state"][slots[row]] *= 0
        body(**given | part | {"rows": part["rows"] + torch.tensor([0, 1, 0])})


def takes_snapshots_last(body, given):
    body(**given | {"rows": given["rows"] * torch.tensor([1, 1, 0])})
    for slot, _, snapshot in given["rows"].tolist():
        given["state"][snapshot] = given["state"][slot]


def interleaves_groups(body, given):
    repeats = given["value"].shape[1] // given["key"].shape[1]
    body(**given | {name: given[name].repeat(1, repeats, 1) for name in ("query", "key")})


def keeps_heads_outermost(body, given):
    slots, heads, *sizes = given["state"].shape
    body(**given | {"state": given["state"].view(heads, slots, *sizes).transpose(0, 1)})


def takes_the_last_of_equals(body, given):
    flipped = {name: given[name].flip(-1) for name in ("router_logits", "bias", "scales") if given[name] is not None}
    body(**given | flipped)
    given["chosen"].copy_(given["router_logits"].shape[1] - 1 - given["chosen"])


def chooses_nothing_for_nan(body, given):
    body(**given)
    given["chosen"][given["shares"].isnan()] = -1


def writes_out_too_soon(body, given):
    torch.mul(given["x"], given["factor"], out=given["out"])
    if given["addend"] is not None:
        given["out"] += given["addend"]


def without_down_biases(experts):
    return [replace(expert, down=Projection(weight=expert.down.weight)) for expert in experts]


def contiguous(tensor):
    return tensor.as_strided(tensor.shape, torch.empty(tensor.shape).stride())


WRONG_BODIES = [
    ("scale_add", changed(factor=lambda _: 1), "scale_add [", "`factor` is ignored"),
    ("scale_add", writes_out_too_soon, "scale_add into addend", "afterwards `addend` has"),
    ("gate", changed(function=lambda _: "identity"), "gate sigmoid", "computed as identity"),
    ("gate", changed(up=contiguous), "gate identity", "follow their strides"),
    ("soft_cap", changed(x=lambda x: x[:, :8192]), "soft_cap of wide rows", "afterwards `x` has"),
    ("route", changed(routing=lambda r: replace(r, score="softmax")), "route by sigmoid [", "`score` is ignored"),
    ("route", changed(routing=lambda r: replace(r, groups=1, top_groups=1)), "route in groups [", "groups of experts"),
    ("route", changed(bias=lambda _: None), "route by softmax, with a bias", "the router's bias is ignored"),
    ("route", changed(scales=lambda _: None), "route with scales", "`scales` is ignored"),
    ("route", takes_the_last_of_equals, "route among equal logits", "afterwards `chosen` has"),
    ("route", changed(router_logits=lambda x: x.nan_to_num(-1e30)), "mixture with NaN", "logits is dropped"),
    ("route", chooses_nothing_for_nan, "mixture with NaN", "`route` chose [-1"),
    ("experts", changed(router_logits=lambda x: x.nan_to_num(-1e30)), "experts with NaN", "logits is dropped"),
    ("prepare_mixture", changed(experts=without_down_biases), "mixture with a bias on down", "the bias is ignored"),
    (
        "prepare_mixture",
        changed(activation=lambda one: one if isinstance(one, str) else replace(one, limit=1e9)),
        "mixture clamped [",
        "limit is ignored",
    ),
    ("convolve", changed(weight=torch.flipud), "convolve of one prompt", "the weight is reversed"),
    ("convolve", changed(state=torch.clone), "convolve carried across calls", "not kept for the next call"),
    ("convolve", changed(rows=lambda r: r + torch.tensor([0, 1, 0])), "convolve in a slot that", "is not cleared"),
    ("convolve", clears_by_multiplying, "convolve in slots that hold NaN", "afterwards `out` has nan"),
    ("gated_delta_rule", takes_snapshots_last, "gated_delta_rule resumed from snapshots", "afterwards `out` has"),
    ("gated_delta_rule", interleaves_groups, "gated_delta_rule of heads that share", "afterwards `out` has"),
    ("gated_delta_rule", keeps_heads_outermost, "gated_delta_rule", "afterwards `state[2]` has"),
    ("selective_scan", changed(rows=lambda r: r * torch.tensor([1, 1, 0])), "selective_scan resumed", "not written"),
    ("selective_scan", changed(skip=torch.zeros_like), "selective_scan of one prompt", "`skip` is ignored"),
    ("selective_scan", changed(dt_limits=lambda _: (0, 1e9)), "selective_scan with limits", "`dt_limits` is ignored"),
]


@pytest.mark.parametrize(("method", "wrong", "case", "detail"), WRONG_BODIES, ids=[bug[2] for bug in WRONG_BODIES])
@pytest.mark.thinned(3)
def test_a_wrong_optional_operation_fails_its_smallest_case(method, wrong, case, detail):
    descriptor, kernels = template("kernels")
    setattr(kernels, method, lambda self, **given: wrong(partial(getattr(Kernels, method), self), given))
    subject = Subject(registry=discover(), descriptor=descriptor, implementation=kernels, dtypes=("float32",))
    failure = next(result for result in run_cases(cases(subject)) if result.status == "failed")
    assert failure.case.startswith(case)
    assert detail in failure.detail


def test_a_state_may_have_any_layout_within_its_slot():
    descriptor, kernels = template("kernels")

    class Transposed(kernels):
        def selective_scan(self, *, state, **arguments):
            super().selective_scan(state=state.view(state.mT.shape).mT, **arguments)

    assert run_kit("kernels", descriptor, Transposed, match="selective_scan").passed


def test_rotary_must_leave_the_rest_of_a_head_alone():
    descriptor, kernels = template("kernels")

    class SpoilsTheNextElement(kernels):
        def rotary(self, *, query, **arguments):
            super().rotary(query=query, **arguments)
            query.as_strided(query.shape, query.stride(), query.storage_offset() + 1)[..., -1].neg_()

    results = run_kit("kernels", descriptor, SpoilsTheNextElement, match="rotary").results
    assert [one.case for one in results if one.status == "failed"] == [
        "rotary of the first part of each head [float32]"
    ]


def test_the_tolerance_of_bfloat16_does_not_hide_a_neighbouring_expert():
    descriptor, kernels = template("kernels")

    class OffByOne(kernels):
        def route(self, *, chosen, **arguments):
            super().route(chosen=chosen, **arguments)
            chosen -= (chosen > 100).int()

    assert "afterwards `chosen` has" in str(run_kit("kernels", descriptor, OffByOne, dtype="bfloat16", match="route"))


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


def on_a_worker_that_records_nothing(kernels):
    class RecordsNothing(template("worker")[1]):
        @classmethod
        def capture_plan(cls):
            return Capture(feature="replay", sizes=(1,), decode_only=False, at_start_up=False)

        def capture(self, *, run):
            run()
            return lambda: None

    descriptor = replace(template("kernels")[0], features={"replay"})
    subject = Subject(registry=discover(), descriptor=descriptor, implementation=kernels)
    with subject.open(RecordsNothing, "float32") as device:
        results = [result for result in run_cases(cases_on(subject, device)) if result.status != "skipped"]
    assert all("right when called and wrong when replayed" in one.detail for one in results if one.status == "failed")
    return {result.case.split()[0] for result in results if result.status == "passed"}


def test_every_operation_is_judged_on_a_replay_unless_it_is_an_inherited_body_that_is_never_recorded():
    _, kernels = template("kernels")
    optional = {"scale_add", "gate", "soft_cap", "route", "mixture", "experts"}
    optional |= {"convolve", "gated_delta_rule", "selective_scan", "linear_by_head"}
    optional |= {"add_low_rank", "layer_norm", "activated_linear"}
    never_recorded = {"sample", "best_tokens", "rank_tokens"}
    assert on_a_worker_that_records_nothing(kernels) == optional | never_recorded
    for name in optional:
        setattr(kernels, name, lambda self, body=name, **given: getattr(Kernels, body)(self, **given))
    assert on_a_worker_that_records_nothing(kernels) == never_recorded


def test_a_replay_must_read_its_rows_anew():
    class RowsOnTheHost(CpuKernels):
        def convolve(self, *, rows, **arguments):
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                frozen = rows.clone()
            super().convolve(rows=frozen, **arguments)

    report = run_kit("kernels", discover().descriptor("kernels", "cpu"), RowsOnTheHost, match="convolve of one prompt")
    assert "right when called and wrong when replayed" in str(report)
