"""A stand-in worker replays the backends' calls and nothing between them, as a real recording does."""

from dataclasses import replace
from functools import partial

import pytest
from core_engine.plugin import NULL_BLOCK, Capture, DeviceSpec, Kernels
from core_engine_builtin.reference.attention import ReferenceAttention
from core_engine_builtin.reference.kernels import ReferenceKernels

from tests.model.formats import Fields, OwnLayer, quantized_pair
from tests.model.harness import BLOCK_SIZE, NUM_BLOCKS, TOKENS, Driver, PlainWorker, assert_close, expected_logprobs
from tests.tiny import tiny_checkpoint
from tests.zoo.checkpoints import build

DECODE = Capture(feature="replay", sizes=(1, 2, 4, 16), decode_only=True, at_start_up=True)
ANY_STEP = replace(DECODE, decode_only=False, at_start_up=False)
OPERATIONS = ("embed", "linear", "rms_norm", "add_rms_norm", "rotary", "gated_activation", "gated_linear", "experts")
ADDED = ("scale_add", "gate", "route", "mixture", "convolve", "gated_delta_rule", "selective_scan")
"""Those that kernels of contract 1.0 inherit."""


class Replaying(PlainWorker):
    def __init__(self, plan):
        super().__init__(spec=DeviceSpec(dtype="float32"))
        self.capture_plan = lambda: plan
        self.recording, self.batches, self.recorded_sizes, self.replays = None, [], [], 0

    def capture(self, *, run):
        calls = self.recording = []
        run()
        self.recording = None
        self.recorded_sizes.append(len(self.batches[-1].slots))

        def replay():
            self.replays += 1
            for call in calls:
                call()

        return replay

    def backends(self, operations=OPERATIONS):
        def recorded(method):
            def call(backend, **arguments):
                bound = partial(method, backend, **arguments)
                return bound() if self.recording is None else self.recording.append(bound)

            return call

        def plan(backend, *, batch):
            self.batches.append(batch)
            ReferenceAttention.plan(backend, batch=batch)

        methods = {name: recorded(getattr(ReferenceKernels, name)) for name in operations}
        return {
            "worker": self,
            "kernels": type("Recorded", (ReferenceKernels,), methods),
            "attention": type(
                "Recorded", (ReferenceAttention,), {"run": recorded(ReferenceAttention.run), "plan": plan}
            ),
        }


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("plan", [DECODE, ANY_STEP], ids=["decode", "any step"])
@pytest.mark.parametrize(
    ("model_type", "settings"), [("llama", {"mlp_bias": True}), ("qwen3", {}), ("mixtral", {"sliding_window": 5})]
)
def test_replayed_steps_match_transformers(tmp_path, plan, model_type, settings):
    dense, worker = tiny_checkpoint(tmp_path / "dense", model_type, **settings), Replaying(plan)
    driver = Driver(quantized_pair(dense, scattered=True), method=Fields, max_sequences=12, **worker.backends())
    at_start_up = worker.replays
    assert_close(driver.logprobs(), expected_logprobs(dense))
    assert worker.replays - at_start_up == (2 if plan.decode_only else 4)


def test_padded_rows_write_only_into_the_null_block(llama):
    worker = Replaying(DECODE)
    driver, eager = Driver(llama, **worker.backends()), Driver(llama)
    assert all((batch.slots // BLOCK_SIZE == NULL_BLOCK).all() for batch in worker.batches if batch.captured)
    steps = [driver.step(*((i, 0, TOKENS[i : i + 4]) for i in range(6)))]
    steps += [driver.step(*((i, 4 + n, [TOKENS[n + i]]) for i in range(size))) for n, size in enumerate([6, 5, 3, 3])]
    for step in steps:
        assert driver.run(step).token_ids == eager.run(step).token_ids
        blocks, live = worker.batches[-1].slots // BLOCK_SIZE, len(step.token_ids)
        assert (blocks[:live] != NULL_BLOCK).all() and (blocks[live:] == NULL_BLOCK).all()
    assert [(len(b.slots), b.captured) for b in worker.batches[-5:]] == [
        (24, False),
        *[(8, True)] * 2,
        *[(4, True)] * 2,
    ]


def test_padding_never_exceeds_the_most_sequences(llama):
    worker = Replaying(ANY_STEP)
    driver = Driver(llama, max_sequences=2, **worker.backends())
    assert_close(driver.logprobs(), expected_logprobs(llama))
    assert max(len(batch.sequence_lengths) for batch in worker.batches) == 2


def test_the_worst_case_records_the_start_up_sizes_and_serving_records_them_anew(llama):
    worker = Replaying(DECODE)
    driver = Driver(llama, **worker.backends())
    worker.recorded_sizes.clear()
    assert driver.runner.cache_budget() == 1 << 20
    assert max(len(batch.slots) for batch in worker.batches) == driver.setup.max_tokens
    assert max(batch.sequence_lengths.max() for batch in worker.batches) == driver.setup.max_model_len
    driver.runner.allocate(num_blocks=[NUM_BLOCKS])
    assert worker.recorded_sizes == [8, 4, 2, 1] * 2
    assert_close(driver.logprobs(), expected_logprobs(llama))


@pytest.mark.parametrize("cause", ["enforce_eager", "transformers' modules", "default experts", "custom linear"])
def test_what_cannot_be_recorded_runs_eagerly(tmp_path, cause):
    model_type = {"transformers' modules": "gpt2", "default experts": "mixtral"}.get(cause, "llama")
    dense, worker = tiny_checkpoint(tmp_path / "dense", model_type), Replaying(ANY_STEP)
    backends = worker.backends([name for name in OPERATIONS if name != "experts"])
    assert backends["kernels"].experts is Kernels.experts
    method = OwnLayer if cause == "custom linear" else Fields
    driver = Driver(quantized_pair(dense), method=method, enforce_eager=cause == "enforce_eager", **backends)
    assert_close(driver.logprobs(), expected_logprobs(dense))
    assert not worker.recorded_sizes


@pytest.mark.parametrize(
    ("case", "inherited"),
    [
        ("granite", "scale_add"),
        ("lfm2", "gate"),
        ("lfm2", "convolve"),
        ("gpt_oss", "route"),
        ("gpt_oss", "mixture"),
        ("qwen3_5_text", "gated_delta_rule"),
        ("nemotron_h", "selective_scan"),
    ],
)
def test_one_inherited_pytorch_body_keeps_a_model_from_being_recorded(tmp_path, case, inherited):
    build(case, tmp_path)
    worker = Replaying(DECODE)
    backends = worker.backends([name for name in (*OPERATIONS, *ADDED) if name != inherited])
    assert_close(Driver(tmp_path, **backends).logprobs(), expected_logprobs(tmp_path))
    assert not worker.recorded_sizes


@pytest.mark.parametrize("case", ["qwen3_5_moe_text", "granitemoehybrid", "gpt_oss"])
def test_kernels_that_write_every_operation_are_replayed_with_padding_and_match_transformers(tmp_path, case):
    build(case, tmp_path)
    worker = Replaying(replace(ANY_STEP, sizes=(4, 16)))
    driver = Driver(tmp_path, max_sequences=12, **worker.backends((*OPERATIONS, *ADDED)))
    at_start_up = worker.replays
    assert_close(driver.logprobs(), expected_logprobs(tmp_path))
    assert worker.replays - at_start_up == 4
