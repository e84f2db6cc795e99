"""The native sampler beside a full sort in float64."""

from itertools import product

import numpy as np
import pytest
import torch

from tests.cpu.backends import kernels, threads

LAST_UNIFORM = 1 - 2**-24
ROUNDING = 2e-6
"""The share of the whole weight by which float32 may move a cut or a draw."""


def sample(logits, settings=None):
    tokens, finite = torch.full((len(logits), 2), -1, dtype=torch.int32).T
    settings = None if settings is None else torch.tensor(settings, dtype=torch.float32)
    kernels().sample(logits=logits, settings=settings, tokens=tokens, finite=finite)
    return tokens.tolist(), finite.tolist()


def row_of(kind, size):
    normal, ids = torch.randn(size), torch.arange(size)
    return {
        "flat": normal / 2,
        "nearly equal": normal / 1000 + 7,
        "flat but for one": normal / 10 + 1.5 * (ids == 7),
        "peaked": normal * 4,
        "zipf": -1.1 * (1 + torch.randperm(size)).log(),
        "tied": (normal * 2).round(),
        "equal": normal * 0,
        "masked": normal.masked_fill((torch.rand(size) < 0.99) & (ids > 0), -torch.inf),
        # Estimates are made from every 64th token, so these mislead them, one each way.
        "higher where looked at": normal + 3 * (ids % 64 == 0),
        "lower where looked at": normal - 3 * (ids % 64 == 0),
    }[kind]


def kept_weights(row, order, temperature, min_p, top_k, top_p):
    weights = np.exp((row[order] - row.max()) / temperature)
    weights[(weights < min_p) | (np.arange(len(row)) >= top_k)] = 0
    weights[1:][weights.cumsum()[:-1] >= top_p * weights.sum()] = 0
    by_id = np.empty_like(weights)
    by_id[order] = weights
    return by_id / by_id.sum()


def draws(weights, token, uniform):
    before = weights[:token].sum()
    return weights[token] > 0 and before - ROUNDING <= uniform <= before + weights[token] + ROUNDING


KINDS = ["flat", "nearly equal", "peaked", "zipf", "tied", "equal", "masked"]
KINDS += ["higher where looked at", "lower where looked at", "flat but for one"]


def check_against_sorting(kind, size):
    logits = row_of(kind, size)
    row = logits.double().numpy()
    order = np.argsort(-row, kind="stable")
    for min_p, top_k, top_p in product((0, 0.3), (size, 20, 1500), (1, 0.31, 0.93)):
        uniforms = [0, LAST_UNIFORM, *torch.rand(4).tolist()]
        settings = [(0.75, min_p, top_k, top_p, uniform) for uniform in uniforms]
        tokens, _ = sample(logits.expand(len(settings), -1), settings)
        cuts = [kept_weights(row, order, 0.75, min_p, top_k, top_p + error) for error in (-ROUNDING, 0, ROUNDING)]
        for token, uniform in zip(tokens, uniforms, strict=True):
            assert any(draws(weights, token, uniform) for weights in cuts), (min_p, top_k, top_p, uniform)


@pytest.mark.parametrize("kind", KINDS)
def test_a_draw_is_the_one_that_sorting_gives(isa, kind):
    for size in 1, 256, 9001:
        check_against_sorting(kind, size)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_so_it_is_among_262144_tokens(kind):
    check_against_sorting(kind, 262_144)


@pytest.mark.parametrize("place", [0, 255, 256, 700, 1002])
def test_the_first_best_token_and_what_is_not_finite_are_found_anywhere(isa, place):
    logits = torch.randn(5, 1003) - 9
    logits[0, place:] = 0
    logits[1, place], logits[2, place], logits[3], logits[4, place] = torch.nan, torch.inf, -torch.inf, -torch.inf
    assert sample(logits) == ([place, 0, 0, 0, logits[4].argmax()], [1, 0, 0, 0, 1])
    assert sample(logits[1:4], [(1, 0, 40, 0.9, 0.5)] * 3) == ([0] * 3, [0] * 3)


def test_neither_the_batch_nor_the_threads_change_a_draw(isa):
    logits = torch.stack([row_of(kind, 30_000) for kind in KINDS * 2])
    settings = [(1, 0, (30_000, 50)[row % 2], 0.9, row / len(logits)) for row in range(len(logits))]
    with threads(5):
        together, _ = sample(logits, settings)
    assert together == [sample(row[None], [its])[0][0] for row, its in zip(logits, settings, strict=True)]


def test_wrong_shapes_are_refused():
    logits, two = torch.randn(2, 9), torch.zeros(2, dtype=torch.int32)
    with pytest.raises(ValueError, match=r"settings must be \[rows, 5\]"):
        kernels().sample(logits=logits, settings=torch.ones(2, 4), tokens=two, finite=two)
    with pytest.raises(ValueError, match=r"must be \[rows\]"):
        kernels().sample(logits=logits, settings=None, tokens=two[:1], finite=two)
    with pytest.raises(ValueError, match="vocabulary"):
        kernels().sample(logits=logits[:, :0], settings=None, tokens=two, finite=two)
