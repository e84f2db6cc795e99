"""The samplers, on the CPU, against transformers' logits processors."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from core_engine.contracts.step import Draw, DrawSettings
from core_engine.plugin import KernelSpec
from core_engine.runner.finite import FiniteCheck
from core_engine.runner.sampling.device import DeviceSampler
from core_engine.runner.sampling.host import HostSampler
from core_engine.runner.transfers import Transfers
from core_engine_builtin.cpu.kernels import CpuKernels
from core_engine_builtin.reference.kernels import ReferenceKernels

VOCAB_SIZE = 1003
LAST_UNIFORM = 1 - 2**-53


def device_sampler(transfers):
    spec = KernelSpec(device=str(transfers.device), dtype="float32", activation_dtype="float32", max_tokens=1)
    return DeviceSampler(ReferenceKernels(spec=spec), transfers, FiniteCheck(transfers))


def host_sampler(kind):
    spec = KernelSpec(device="cpu", dtype="float32", activation_dtype="float32", max_tokens=1)
    return HostSampler(CpuKernels(spec=spec) if kind == "native" else None)


@pytest.fixture(params=["numpy", "native"])
def host(request):
    return host_sampler(request.param)


@pytest.fixture(params=["numpy", "native", "device"])
def sampler(request):
    return device_sampler(Transfers("cpu")) if request.param == "device" else host_sampler(request.param)


def random_logits(rows, seed=0):
    return 3 * torch.randn(rows, VOCAB_SIZE, generator=torch.Generator().manual_seed(seed))


def mask(tokens):
    bits = np.zeros(1024, dtype=np.uint8)
    bits[list(tokens)] = 1
    return np.packbits(bits, bitorder="little").view(np.int32)


def draw_once(sampler, logits, settings, **draw):
    return sampler.draw(torch.as_tensor(logits)[None], [Draw(row=0, settings=settings, **draw)]).read()[0]


def draw_evenly(sampler, logits, settings, count, **draw):
    draws = [Draw(row=0, settings=settings, uniform=(i + 0.5) / count, **draw) for i in range(count)]
    return [outcome.token_id for outcome in sampler.draw(logits.expand(count, -1), draws).read()]


def mixed_draws(count):
    random = np.random.default_rng(0)
    draws = []
    for row in range(count):
        settings = DrawSettings(
            temperature=float(random.choice([0, 0.7, 1.5])),
            top_k=int(random.choice([0, 5, 400, 5000])),
            top_p=float(random.choice([1, 0.3, 0.95])),
            min_p=float(random.choice([0, 0.02])),
            repetition_penalty=float(random.choice([1, 1.4])),
            frequency_penalty=float(random.choice([0, 0.5])),
            logit_bias={3: 6.0} if row % 3 else {},
            num_logprobs=[None, 0, 1, 7][row % 4],
            num_candidates=int(random.choice([0, 0, 0, 2, 6])),
        )
        allowed = None if row % 5 else mask(random.integers(0, VOCAB_SIZE, 200))
        history = random.integers(0, VOCAB_SIZE, 300, dtype=np.int32)
        others = {"history": history, "prompt_length": 100, "banned": (4, 9)[: row % 3], "allowed": allowed}
        draws.append(Draw(row=row, settings=settings, uniform=random.random(), **others))
    return draws


@pytest.mark.parametrize(
    "filters", [{}, {"top_k": 9}, {"top_p": 0.8}, {"min_p": 0.05}, {"top_k": 30, "top_p": 0.9, "min_p": 0.01}]
)
def test_even_uniforms_draw_each_token_in_proportion_to_its_filtered_probability(sampler, filters):
    logits, count = random_logits(1), 500
    scores = transformers.TemperatureLogitsWarper(1.3)(None, logits)
    warpers = {"min_p": "MinPLogitsWarper", "top_k": "TopKLogitsWarper", "top_p": "TopPLogitsWarper"}
    for name in [name for name in warpers if name in filters]:
        scores = getattr(transformers, warpers[name])(filters[name])(None, scores)
    drawn = np.bincount(draw_evenly(sampler, logits, DrawSettings(temperature=1.3, **filters), count), None, VOCAB_SIZE)
    expected = scores.softmax(1)[0].numpy() * count
    assert np.abs(drawn - expected).max() <= 1.001
    assert not drawn[expected == 0].any()


@pytest.mark.parametrize("spread", [0, 0.5, 3])
@pytest.mark.parametrize("filters", [{"top_p": 0.3}, {"top_p": 0.9}, {"top_k": 100}, {"top_k": 3000}])
def test_filters_cut_a_large_vocabulary_where_sorting_it_would(sampler, filters, spread):
    """Logits fall as ids rise, so the last uniform draws the last token that is kept."""
    logits = spread * torch.randn(20_011, generator=torch.Generator().manual_seed(0)).sort(descending=True).values
    kept = filters.get("top_k") or int((logits.double().softmax(0).cumsum(0) < filters["top_p"]).sum()) + 1
    outcome = draw_once(sampler, logits, DrawSettings(temperature=1, **filters), uniform=LAST_UNIFORM)
    assert outcome.token_id == kept - 1


def test_beam_candidates_are_the_best_logprobs_after_bias_penalties_and_masks(sampler):
    logits = random_logits(1)
    first, second, third, fourth = logits[0].topk(4).indices.tolist()
    history = np.array([first, second, second, 7], dtype=np.int32)
    settings = DrawSettings(
        repetition_penalty=1.5, frequency_penalty=0.25, presence_penalty=0.1, logit_bias={7: 9.0}, num_candidates=2000
    )
    own = logits.log_softmax(1)
    expected = own.clone()
    expected[0, 7] += 9
    expected = transformers.RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor(history)[None].long(), expected)[0]
    expected[[second, 7]] -= torch.tensor([0.6, 0.35])
    expected[[third, fourth]] = -torch.inf

    allowed = mask(set(range(VOCAB_SIZE)) - {fourth})
    outcome = draw_once(
        sampler, logits[0], settings, history=history, prompt_length=1, banned=(third,), allowed=allowed
    )
    values, tokens = expected.topk(VOCAB_SIZE - 2)
    assert [candidate.scores.token.token_id for candidate in outcome.candidates] == tokens.tolist()
    assert [candidate.adjusted for candidate in outcome.candidates] == pytest.approx(values.tolist(), abs=1e-4)
    assert [c.scores.token.logprob for c in outcome.candidates] == pytest.approx(own[0, tokens].tolist(), abs=1e-4)


def test_logprobs_are_the_models_own_whatever_the_settings(sampler):
    logits = random_logits(1)[0]
    scores = draw_once(sampler, logits, DrawSettings(temperature=0.2, logit_bias={5: 99}, num_logprobs=3)).scores
    own = logits.log_softmax(0)
    assert scores.token == (5, pytest.approx(own[5].item(), abs=1e-5), int((own > own[5]).sum()) + 1)
    assert [(top.token_id, top.rank) for top in scores.top] == list(
        zip(own.topk(3)[1].tolist(), (1, 2, 3), strict=True)
    )


def test_a_greedy_token_equals_the_top_one_exactly_drawn_or_scored(sampler):
    logits = random_logits(8)
    outcomes = sampler.draw(logits, [Draw(row=0, settings=DrawSettings(num_logprobs=2))] * 8).read()
    assert all(outcome.scores.token == outcome.scores.top[0] for outcome in outcomes)
    assert sampler.score(logits, logits.argmax(1).int().numpy(), 2)() == [outcome.scores for outcome in outcomes]


def test_ties_go_to_the_lowest_id(sampler):
    logits = torch.full((VOCAB_SIZE,), -50.0)
    logits[[900, 17, 300, 640]] = torch.tensor([0.0, -0.0, 0.0, 0.0])
    outcome = draw_once(sampler, logits, DrawSettings(num_logprobs=6))
    assert [top.token_id for top in outcome.scores.top] == [outcome.token_id, 300, 640, 900, 0, 1]
    assert sampler.score(logits[None], np.array([640], dtype=np.int32), 0)()[0].token.rank == 3
    assert set(draw_evenly(sampler, logits, DrawSettings(temperature=1, top_k=3), 12)) == {17, 300, 640}
    assert set(draw_evenly(sampler, logits, DrawSettings(temperature=1, top_p=0.4), 12)) == {17, 300}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("uniform", [0.0, LAST_UNIFORM])
@pytest.mark.parametrize(
    "extreme",
    [
        {"temperature": 1e-320},
        {"temperature": 1e-38, "top_p": 0.5},
        {"temperature": 1e300, "top_k": 1},
        {"temperature": 1e300, "top_p": 1e-300},
        {"temperature": 1.0, "min_p": 1.0},
    ],
)
def test_extreme_settings_leave_the_best_token(sampler, extreme, uniform):
    logits = random_logits(1)[0]
    assert draw_once(sampler, logits, DrawSettings(**extreme), uniform=uniform).token_id == logits.argmax()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("uniform", [0.0, 0.5, LAST_UNIFORM])
@pytest.mark.parametrize("filters", [{}, {"top_k": 50}, {"top_p": LAST_UNIFORM}, {"repetition_penalty": 1e300}])
def test_a_masked_token_is_never_drawn(sampler, filters, uniform):
    settings, history = DrawSettings(temperature=1e300, **filters), np.arange(VOCAB_SIZE, dtype=np.int32)
    draw = {"uniform": uniform, "history": history, "allowed": mask([31, 500, 501]), "banned": (501,)}
    assert draw_once(sampler, random_logits(1)[0], settings, **draw).token_id in (31, 500)


def test_a_ban_gives_way_to_a_grammar_that_allows_nothing_else(sampler):
    assert draw_once(sampler, random_logits(1)[0], DrawSettings(), allowed=mask([40]), banned=(40,)).token_id == 40


@pytest.mark.filterwarnings("error")
def test_a_row_with_nothing_allowed_draws_token_zero_and_has_no_candidates(sampler):
    logits, settings = random_logits(1)[0], DrawSettings(temperature=1, top_k=4, top_p=0.5, num_logprobs=1)
    outcome = draw_once(sampler, logits, settings, uniform=0.7, allowed=mask([]))
    assert outcome.token_id == 0 and np.isfinite(outcome.scores.token.logprob)
    assert draw_once(sampler, logits, replace(settings, num_candidates=3), allowed=mask([])).candidates == []


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize(
    "edits",
    [
        {"banned": (7,)},
        {"allowed": mask([3])},
        {"history": np.array([7], np.int32), "settings": DrawSettings(repetition_penalty=2, presence_penalty=1)},
        {"settings": DrawSettings(temperature=1, logit_bias={7: -1e300})},
    ],
)
def test_no_edit_hides_a_row_that_is_not_finite(host, bad, edits):
    logits = random_logits(2)
    logits[1, slice(None) if bad < 0 else 7] = bad
    draws = [Draw(row=row, **{"settings": DrawSettings()} | edits) for row in (4, 9)]
    assert host.draw(logits, draws).not_finite == [9]


def test_on_the_host_neither_the_batch_nor_the_threads_change_a_bit(host):
    logits, draws, threads = random_logits(32), mixed_draws(32), torch.get_num_threads()
    try:
        torch.set_num_threads(2)
        together = host.draw(logits, draws).read()
        torch.set_num_threads(1)
        alone = [host.draw(row.clone()[None], [d]).read()[0] for row, d in zip(logits, draws, strict=True)]
    finally:
        torch.set_num_threads(threads)
    assert together == alone


def test_the_two_samplers_agree_on_a_mixed_batch_and_leave_the_logits_alone(host):
    logits, draws = random_logits(200).bfloat16().float(), mixed_draws(200)  # rounding makes ties
    untouched = logits.clone()

    def essence(outcome):
        scores = [outcome.scores] if outcome.scores else [candidate.scores for candidate in outcome.candidates or ()]
        return outcome.token_id, [(token.token_id, token.rank) for one in scores for token in (one.token, *one.top)]

    ours, theirs = (sampler.draw(logits, draws).read() for sampler in (host, device_sampler(Transfers("cpu"))))
    assert list(map(essence, ours)) == list(map(essence, theirs))
    assert logits.equal(untouched)


def test_the_device_sampler_never_reads_a_value_from_the_device():
    """Tensors on torch's meta device have no values, so any operation that would wait for one raises."""
    transfers = Transfers("meta")
    transfers.download = lambda tensor: tensor
    drawn = device_sampler(transfers).draw(torch.empty(40, VOCAB_SIZE, device="meta"), mixed_draws(40))
    assert drawn.token_ids.shape == (40,)


def test_the_samplers_agree_on_processed_logprobs(host):
    draws = [replace(draw, settings=replace(draw.settings, processed_logprobs=True)) for draw in mixed_draws(60)]
    logits = random_logits(len(draws))
    both = (one.draw(logits, draws).read() for one in (host, device_sampler(Transfers("cpu"))))
    pairs = [(ours.scores, theirs.scores) for ours, theirs in zip(*both, strict=True) if ours.scores]
    assert any(score.logprob == -np.inf for ours, _ in pairs for score in ours.top)
    for ours, theirs in pairs:
        found, expected = ([score.logprob for score in (one[0], *one.top)] for one in (ours, theirs))
        assert found == pytest.approx(expected, abs=1e-4)
