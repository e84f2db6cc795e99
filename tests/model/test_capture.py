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

DECODE = Capture(feature="replay", sizes=(1, 2, 4, 16), decode_only=True, at_start_up=True)
ANY_STEP = replace(DECODE, decode_only=False, at_start_up=False)
OPERATIONS = ("embed", "linear", "rms_norm", "add_rms_norm", "rotary", "gated_activation", "gated_linear", "experts")


class Replaying(PlainWorker):
    def __init__(self, plan):
        super().__init__(spec=DeviceSpec(dtype="float32"))
        self.capture_plan = lambda: plan
        self.tape, self.batches, self.recorded_sizes, self.replays = None, [], [], 0

    def capture(self, *, run):
        tape = self.tape = []
        run()
        self.tape = None
        self.recorded_sizes.append(len(self.batches[-1].slots))

        def replay():
            self.replays += 1
            for call in tape:
                call()

        return replay

    def backends(self, operations=OPERATIONS):
        def recorded(method):
            def call(backend, **arguments):
                bound = partial(method, backend, **arguments)
                return bound() if self.tape is None else self.tape.append(bound)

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
