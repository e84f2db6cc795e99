from dataclasses import replace

import pytest
import torch
from core_engine.plugin import AttentionSpec, features
from core_engine.registry import discover
from core_engine.testing import assert_conforms
from core_engine.trials.attention.layout import Chunk, make_batch
from core_engine_builtin.reference.attention import ReferenceAttention

from tests.testing.authoring import first_failure, run_kit, template

CAUSAL = "visible = positions <= query_positions"
WINDOW = "visible &= positions > query_positions - spec.sliding_window"
WRITE = "by_slot[self._slots] = torch.stack([key, value], dim=1).to(cache.dtype)"
LOOP = "for sequence in self._sequences:\n"
WRITE_OWN_ROWS = "            by_slot[self._slots[sequence.rows]] = torch.stack([key, value], 1)[sequence.rows]\n"

BUGS = {
    "sees the next token": (
        [(CAUSAL, CAUSAL + " + 1")],
        "one prompt",
        "mask is off by one: a query sees the token after",
    ),
    "hides its own token": (
        [(CAUSAL, CAUSAL + " - 1")],
        "one prompt",
        "mask is off by one: a query does not see its own token",
    ),
    "no mask": ([(CAUSAL, CAUSAL + " + 9999")], "one prompt", "there is no causal mask"),
    "mask from the top left": (
        [("positions[start - stop :, None]", "positions[: stop - start, None]")],
        "a prompt in chunks",
        "the mask starts at position 0",
    ),
    "window ignored": ([(WINDOW, "pass")], "a window shorter than the prompt", "the sliding window is ignored"),
    "window too wide": ([(WINDOW, WINDOW + " - 1")], "a window shorter", "off by one: it shows a token too many"),
    "window too narrow": ([(WINDOW, WINDOW + " + 1")], "a window shorter", "off by one: it shows a token too few"),
    "no scale": (
        [(" * spec.scale", "")],
        "one prompt",
        "wrong scale: scores are multiplied by 1, not spec.scale = 0.125",
    ),
    "scale slightly off": ([("* spec.scale", "* spec.scale * 1.04")], "one prompt", "multiplied by 0.13, not"),
    "default scale": (
        [("* spec.scale", "* spec.head_dim**-0.5")],
        "a scale other than",
        "by 0.125, not spec.scale = 0.2",
    ),
    "soft cap ignored": ([("spec.soft_cap is not None", "False")], "a soft cap", "the soft cap is ignored"),
    "heads interleaved": (
        [
            (
                "torch.unflatten(query, 1, (spec.num_kv_heads, -1))",
                "query.unflatten(1, (-1, spec.num_kv_heads)).transpose(1, 2)",
            ),
            ("->qhgd", "->qghd"),
        ],
        "a window with a soft cap",
        "h % kv_heads",
    ),
    "reads whole blocks": (
        [
            (
                "positions = torch.arange(int(batch.sequence_lengths[index]))",
                "n = int(batch.sequence_lengths[index]); positions = torch.arange(n + -n % spec.block_size)",
            ),
            ("positions[start - stop :, None]", "positions[n + start - stop : n, None]"),
            ("seen = visible.any(dim=0)", "seen = blocks != 0"),
        ],
        "one prompt",
        "it reads unused slots",
    ),
    "reads the null block": (
        [("seen = visible.any(dim=0)", "seen = positions >= 0")],
        "a window that releases blocks",
        "it reads unused slots",
    ),
    "ignores the table": (
        [
            (
                "torch.tensor(batch.block_tables[index])[positions // spec.block_size]",
                "int(batch.block_tables[index, 0]) + positions // spec.block_size",
            ),
            ("by_slot[sequence.slots]", "by_slot[sequence.slots % len(by_slot)]"),
        ],
        "a prompt in chunks",
        "follow block_tables",
    ),
    "ignores strides": (
        [(WRITE, "key = key.as_strided(key.shape, torch.empty(key.shape).stride()); " + WRITE)],
        "one prompt",
        "taken to be contiguous",
    ),
    "adds to out": (
        [("out[sequence.rows] =", "out[sequence.rows] +=")],
        "one prompt",
        "added to instead of overwritten",
    ),
    "writes past out": (
        [(WRITE, WRITE + "; out.as_strided([1], [1], out.storage_offset() + len(out) * out.stride(0)).zero_()")],
        "one prompt",
        "it wrote outside the tensors",
    ),
    "writes as it goes": (
        [(WRITE, "pass"), (LOOP, LOOP + WRITE_OWN_ROWS)],
        "blocks that one sequence writes and another reads in the same step",
        "of sequence 'b'",
    ),
    "copies nothing": ([("cache[targets.tolist()] = cache[sources.tolist()]", "pass")], "copied blocks", "copy_blocks"),
    "uses up its plan": (
        [(LOOP, "sequences, self._sequences = self._sequences, []\n        for sequence in sequences:\n")],
        "two layers after one plan",
        "`out` is not written",
    ),
    "shares its plan with other instances": (
        [("self._slots = ", "type(self)._slots = ")],
        "one cache under two windows",
        "sliding_window=None",
    ),
}


def test_reference_conforms():
    assert_conforms("attention", "reference", dtype="bfloat16")


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_fails_its_smallest_case_and_is_named(bug):
    edits, case, cause = BUGS[bug]
    failure = first_failure("attention", *edits)
    assert failure.case.startswith(case)
    assert cause in failure.detail


@pytest.mark.parametrize("bug", ["sees the next token", "window ignored", "no scale"])
def test_the_tolerance_of_bfloat16_does_not_hide_a_bug(bug):
    edits, case, _ = BUGS[bug]
    descriptor, backend = template("attention", *edits)
    assert "likely cause" in str(run_kit("attention", descriptor, backend, dtype="bfloat16", match=case))


WRONG_SINKS = {
    "ignored": (lambda sinks, spec: None, "sinks [", "the sinks are ignored"),
    "scaled": (lambda sinks, spec: sinks * spec.scale, "sinks [", "the sinks are scaled"),
    "in base two": (lambda sinks, spec: sinks * 0.693147, "sinks [", "taken for powers of two"),
    "capped": (
        lambda sinks, spec: spec.soft_cap * (sinks / spec.soft_cap).tanh() if spec.soft_cap else sinks,
        "sinks with a window and a soft cap",
        "the sinks are capped",
    ),
    "by KV head": (
        lambda sinks, spec: sinks[: spec.num_kv_heads].repeat_interleave(spec.num_heads // spec.num_kv_heads),
        "sinks of heads that share KV heads",
        "out[token, head, element]",
    ),
    "counted in each of two splits": (
        lambda sinks, spec: sinks + 0.693147 * (spec.max_sequence_length > 512),
        "sinks in a long sequence",
        "out[token, head, element]",
    ),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("bug", WRONG_SINKS)
def test_wrong_sinks_fail_their_smallest_case(bug, dtype):
    change, case, detail = WRONG_SINKS[bug]

    class Wrong(ReferenceAttention):
        def run(self, *, sinks, **arguments):
            super().run(sinks=change(sinks, self.spec), **arguments)

    report = run_kit("attention", discover().descriptor("attention", "reference"), Wrong, dtype=dtype, match="sinks")
    failure = next(result for result in report.results if result.status == "failed")
    assert failure.case.startswith(case)
    assert detail in failure.detail


def test_a_backend_that_stays_causal_inside_a_span_is_told_so():
    class Causal(ReferenceAttention):
        def plan(self, *, batch):
            super().plan(batch=replace(batch, last_visible=None))

    report = run_kit("attention", discover().descriptor("attention", "reference"), Causal, match="span")
    assert {result.status for result in report.results} - {"skipped"} == {"failed"}
    assert "last_visible is ignored" in str(report)


@pytest.mark.parametrize("window", [None, 3])
def test_spans_have_the_mask_that_transformers_gives_gemmas_images(window):
    from transformers import masking_utils as masks

    blocks = torch.tensor([[-1, -1, 0, 0, 0, 0, 0, -1, 1, 1, -1]])
    size = blocks.shape[1]
    mask = masks.or_masks(masks.causal_mask_function, masks.blockwise_overlay(blocks))
    mask = masks.and_masks(mask, masks.sliding_window_overlay(window or size))
    expected = mask(0, 0, torch.arange(size)[:, None], torch.arange(size)[None])

    sizes = dict.fromkeys(["head_dim", "block_size", "max_sequences", "max_tokens", "max_sequence_length"], size)
    kinds = {"device": "cpu", "dtype": "float32", "activation_dtype": "float32", "num_heads": 1, "num_kv_heads": 1}
    backend = ReferenceAttention(
        spec=AttentionSpec(**sizes, **kinds, scale=1, sliding_window=window, bidirectional=True)
    )
    backend.plan(batch=make_batch([Chunk("", 0, size, [range(2, 7), range(8, 10)])], [[1]], backend.spec))
    zeros, out, cache = torch.zeros(size, 1, size), torch.empty(size, 1, size), backend.allocate_cache(num_blocks=2)
    backend.run(query=zeros, key=zeros, value=torch.eye(size)[:, None], cache=cache, out=out)
    assert torch.equal(out[:, 0] > 0, expected)


def test_a_backend_without_sinks_is_never_given_them():
    report = run_kit("attention", *template("attention"), match="sinks")
    assert {(result.status, result.detail) for result in report.results} == {("skipped", "sinks is not claimed")}


def test_rounding_to_the_caches_dtype_is_no_bug():
    rounded = ("return torch.einsum(", "weights = weights.bfloat16().float()\n        return torch.einsum(")
    report = run_kit("attention", *template("attention", rounded), dtype="bfloat16", activation_dtype="bfloat16")
    assert report.passed, str(report)


def test_features_that_are_not_claimed_are_skipped_and_shown():
    descriptor, backend = template("attention", (WINDOW, "pass"))
    report = run_kit("attention", replace(descriptor, features=frozenset({features.SOFT_CAP})), backend)
    assert report.passed
    assert "skipped a window of one [float32]: sliding_window is not claimed" in map(str, report.results)


def test_a_backend_that_refuses_everything_does_not_pass():
    descriptor, backend = template("attention")
    backend.unsupported = classmethod(lambda cls, *, spec: ["it needs 13 heads"])
    report = run_kit("attention", descriptor, backend)
    assert not report.passed
    assert "no case ran\n  it needs 13 heads" in str(report)


def test_a_backend_with_large_blocks_is_checked_at_its_own_size():
    descriptor, backend = template("attention")
    backend.default_block_size = classmethod(lambda cls: 256)
    backend.unsupported = classmethod(lambda cls, *, spec: ["small blocks"] if spec.block_size % 256 else [])
    statuses = {
        result.case: result.status for result in run_kit("attention", descriptor, backend, match="block").results
    }
    assert statuses["copied blocks [float32]"] == "passed"
    assert statuses["blocks of 4 [float32]"] == "skipped"
    assert "failed" not in statuses.values()


def test_a_plan_that_makes_new_tensors_cannot_claim_capture():
    descriptor, backend = template("attention")
    report = run_kit(
        "attention", replace(descriptor, features=frozenset({features.CUDA_GRAPH})), backend, match="padded"
    )
    assert "`plan` must update its tensors in place" in str(report)


def test_a_plan_that_works_in_place_can():
    descriptor, backend = template("attention")

    class InPlace(backend):
        def __init__(self, *, spec):
            super().__init__(spec=spec)
            self._slots, self._sequences = torch.empty(0, dtype=torch.int32), []

        def plan(self, *, batch):
            self._slots.set_(torch.tensor(batch.slots))
            self._sequences[:] = [self._plan_sequence(batch, i) for i in range(len(batch.sequence_lengths))]

    claims = replace(descriptor, features=descriptor.features | {features.CUDA_GRAPH})
    assert [result.status for result in run_kit("attention", claims, InPlace, match="padded").results] == ["passed"] * 2
