import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from core_engine import ConfigError
from core_engine.contracts.step import BlockCopy, Draw, DrawSettings, Scoring
from core_engine.plugin import DeviceSpec
from core_engine.runner import runner
from core_engine_builtin.reference.attention import ReferenceAttention
from core_engine_builtin.reference.kernels import ReferenceKernels

from tests.model.harness import TOKENS, Driver, PlainWorker, assert_close, expected_logprobs
from tests.tiny import VOCAB_SIZE, tiny_checkpoint


class PretendAccelerator(PlainWorker):
    """The CPU under another name, which makes the runner stage and sample as it does on a GPU."""

    def device(self):
        return "cpu:0"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture(params=[PlainWorker, PretendAccelerator])
def worker(request):
    return request.param(spec=DeviceSpec(dtype="float32"))


def test_a_step_can_use_tokens_that_the_step_in_flight_will_draw(llama, worker, monkeypatch):
    monkeypatch.setattr(runner, "LOGIT_ROWS", 2)
    driver = Driver(llama, worker=worker)
    prompts = driver.step(*((i, 0, TOKENS[i : i + 5]) for i in range(3)))
    first = driver.run(prompts)
    second = driver.run(driver.step((2, 5, [first.token_ids[2], 9]), (0, 5, [first.token_ids[0]])))

    driver.runner.launch(step=prompts)
    driver.runner.launch(step=driver.step((2, 5, [-3, 9]), (0, 5, [-1])))
    assert [driver.runner.finish(), driver.runner.finish()] == [first, second]


def test_a_copied_block_stands_for_its_source_in_every_layer(llama):
    driver = Driver(llama)
    driver.run(driver.step((0, 0, TOKENS[:6])))
    original, fork = driver.step((0, 6, [5])), driver.step((1, 6, [5]))
    copies = tuple(zip(*(step.block_tables[0][0, :2].tolist() for step in (original, fork)), strict=True))
    assert driver.run(replace(fork, block_copies=[BlockCopy(0, *pair) for pair in copies])) == driver.run(original)


def test_logits_exist_only_for_rows_that_need_them_and_a_few_at_a_time(llama, worker, monkeypatch):
    rows = []

    class Watching(ReferenceKernels):
        def linear(self, *, x, weight, out):
            rows.extend([len(x)] if out.shape[1] == VOCAB_SIZE else [])
            super().linear(x=x, weight=weight, out=out)

    monkeypatch.setattr(runner, "LOGIT_ROWS", 8)
    driver, expected = Driver(llama, kernels=Watching, worker=worker), expected_logprobs(llama)
    assert max(rows, default=0) <= 8  # of the steps that warm an accelerator up
    rows.clear()
    step = driver.step((0, 0, TOKENS))
    assert driver.run(replace(step, draws=())).token_ids == [] == rows

    targets = np.array(TOKENS[3:], dtype=np.int32)
    draws = [Draw(row=row, settings=DrawSettings()) for row in [22] * 8 + [4, 1]]
    result = driver.run(replace(step, draws=draws, scorings=[Scoring(first_row=2, targets=targets, num_logprobs=0)]))
    assert rows == [8, 2, 8, 8, 4]
    assert result.token_ids == expected[[draw.row for draw in draws]].argmax(1).tolist()
    assert_close(
        torch.tensor([scores.token.logprob for scores in result.scored[0]]), expected[range(2, 22), TOKENS[3:]]
    )


@pytest.mark.parametrize("limits", [{}, {"max_tokens": 1, "max_sequences": 1}, {"max_tokens": 200, "max_sequences": 2}])
def test_the_worst_case_runs_under_any_limits(llama, worker, limits):
    assert Driver(llama, worker=worker, **limits).runner.cache_budget() == 1 << 20


def test_groups_share_caches(tmp_path):
    driver = Driver(tiny_checkpoint(tmp_path, "gemma2", num_hidden_layers=4, sliding_window=6))
    one_layer = ReferenceAttention(spec=driver.setup.attention_specs("cpu")[0]).bytes_per_block()
    assert driver.runner.bytes_per_block() == (2 * one_layer,)


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_a_tied_matrix_is_held_once_and_closing_frees_everything(tmp_path, model_type):
    held = []

    class Watching(ReferenceKernels):
        def prepare_linear(self, *, weight, bias):
            held.append(weakref.ref(weight))
            return super().prepare_linear(weight=weight, bias=bias)

        def prepare_embedding(self, *, weight):
            held.append(weakref.ref(weight))
            return weight

    driver = Driver(tiny_checkpoint(tmp_path, model_type, tie_word_embeddings=True), kernels=Watching)
    assert len({ref().data_ptr() for ref in held if len(ref()) == VOCAB_SIZE}) == 1
    driver.runner.close()
    gc.collect()
    assert not any(ref() is not None for ref in held)


def test_weights_that_do_not_fit_are_refused_with_the_remedies(llama):
    class Full(ReferenceKernels):
        def prepare_linear(self, *, weight, bias):
            raise torch.OutOfMemoryError

    with pytest.raises(ConfigError, match=r"do not fit.*quantized"):
        Driver(llama, kernels=Full)
