"""The runner names the rows that are not finite, on the host and on a device."""

from dataclasses import replace

import pytest
import torch
from core_engine.contracts.step import Draw, DrawSettings, Scoring
from core_engine.contracts.worker import DeviceSpec

from tests.model.harness import TOKENS, Driver, PlainWorker, edit_tensors
from tests.model.test_runner import PretendAccelerator
from tests.tiny import tiny_checkpoint

BAD = 310


@pytest.fixture(scope="module", params=[PlainWorker, PretendAccelerator])
def driver(request, tmp_path_factory):
    folder = tiny_checkpoint(tmp_path_factory.mktemp("llama"))
    edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][BAD].fill_(torch.nan))
    return Driver(folder, worker=request.param(spec=DeviceSpec(dtype="float32")))


@pytest.mark.parametrize("settings", [DrawSettings(), DrawSettings(temperature=1, top_k=5, top_p=0.5, num_logprobs=2)])
def test_a_bad_row_is_named_and_its_neighbours_draw_as_they_would(driver, settings):
    draws = [Draw(row=row, settings=settings, uniform=0.5) for row in range(3)]
    sound, spoilt = (
        driver.run(replace(driver.step((0, 0, [5]), (1, 0, [middle]), (2, 0, [7])), draws=draws)) for middle in (6, BAD)
    )
    assert (list(sound.not_finite), list(spoilt.not_finite)) == ([], [1])
    assert spoilt.token_ids[::2] == sound.token_ids[::2]


@pytest.mark.parametrize("length", [3, 20])
@pytest.mark.parametrize("scored", [False, True])
def test_a_chunk_that_draws_nothing_is_checked_too(driver, length, scored):
    step = driver.step((0, 0, TOKENS[:4]), (1, 0, [*TOKENS[:length], BAD]))
    scorings = [Scoring(first_row=4, targets=step.token_ids[4:], num_logprobs=1)] * scored
    rows = driver.run(replace(step, draws=step.draws[:1], scorings=scorings)).not_finite
    assert min(rows) >= 4 and max(rows) == 4 + length


def test_each_step_in_flight_has_its_own_bad_rows(driver):
    driver.runner.launch(step=driver.step((0, 0, [BAD]), (1, 0, [5])))
    driver.runner.launch(step=driver.step((1, 1, [-2]), (0, 1, [-1])))
    driver.runner.launch(step=driver.step((1, 2, [-1])))
    assert [list(driver.runner.finish().not_finite) for _ in range(3)] == [[0], [1], []]
