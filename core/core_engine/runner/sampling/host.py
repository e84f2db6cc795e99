"""Sampling on the CPU. Each row goes through numpy alone, so neither its batch nor the threads can change a bit."""

from collections.abc import Callable, Sequence
from math import isfinite, nextafter

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from core_engine.contracts.step import Candidate, Draw, DrawSettings, IntArray, Scores, TokenScore
from core_engine.runner.sampling import Drawn, Outcome
from core_engine.runner.sampling.edits import LIMIT, bounded, edits_of, unpack

Row = NDArray[np.float32]
Ids = NDArray[np.intp]

_BLOCK = 256
_COLUMNS = 512
_FEW_TO_SORT = 1024


class HostSampler:
    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> Drawn:
        rows = logits.float().numpy()
        outcomes, not_finite = [], []
        for index, draw in enumerate(draws):
            row = rows[index]
            likeliest = int(row.argmax())  # or the first NaN, so the check needs no pass of its own
            if isfinite(row[likeliest]):
                outcomes.append(_draw(row, likeliest, draw, _edited))
            else:
                outcomes.append(Outcome(0))
                not_finite.append(draw.row)
        return Drawn([outcome.token_id for outcome in outcomes], lambda: outcomes, not_finite)

    def score(self, logits: Tensor, targets: IntArray, num_logprobs: int) -> Callable[[], list[Scores]]:
        rows = zip(logits.float().numpy(), targets.tolist(), strict=True)
        scores = [_Distribution(row, num_logprobs).scores(target) for row, target in rows]
        return lambda: scores


class _Distribution:
    def __init__(self, logits: Row, num_logprobs: int) -> None:
        self._logits = logits
        self.logprobs = logits - logits.max()
        self.logprobs -= np.log(np.exp(self.logprobs).sum())
        best = _in_order(logits, num_logprobs).tolist()
        self._top = [TokenScore(token, float(self.logprobs[token]), rank) for rank, token in enumerate(best, 1)]

    def scores(self, token: int) -> Scores:
        logits, logit = self._logits, self._logits[token]
        ahead = np.count_nonzero(logits[:token] >= logit) + np.count_nonzero(logits[token:] > logit)
        return Scores(TokenScore(token, float(self.logprobs[token]), int(ahead) + 1), self._top)


def draw_processed(logits: Row, draws: Sequence[Draw], process: Callable[[Row], Row]) -> list[Outcome]:
    """Draws that differ only in their random number, with `process` between the edits and the choice."""
    start = _Distribution(logits, 0).logprobs if draws[0].settings.num_candidates else logits
    processed = process(_edited(start, draws[0]))
    return [_draw(logits, 0, draw, lambda row, draw: processed) for draw in draws]


def _draw(logits: Row, likeliest: int, draw: Draw, edited: Callable[[Row, Draw], Row]) -> Outcome:
    settings = draw.settings
    if settings.num_candidates:
        own = _Distribution(logits, settings.num_logprobs or 0)
        adjusted = edited(own.logprobs, draw)
        best = [token for token in _in_order(adjusted, settings.num_candidates).tolist() if adjusted[token] > -np.inf]
        candidates = [Candidate(float(adjusted[token]), own.scores(token)) for token in best]
        return Outcome(best[0] if best else 0, candidates=candidates)
    adjusted = edited(logits, draw)
    token = likeliest if adjusted is logits else int(adjusted.argmax())
    reports_processed = settings.processed_logprobs and settings.num_logprobs is not None
    if settings.temperature and isfinite(peak := float(adjusted[token])):
        tokens, weights = _filtered(adjusted, peak, settings)
        index = _pick(weights, draw.uniform)
        token = index if tokens is None else int(tokens[index])
        if reports_processed:
            adjusted = np.full_like(logits, -np.inf)
            with np.errstate(divide="ignore"):
                adjusted[slice(None) if tokens is None else tokens] = np.log(weights)
    if settings.num_logprobs is None:
        return Outcome(token)
    return Outcome(token, _Distribution(adjusted if reports_processed else logits, settings.num_logprobs).scores(token))


def _edited(row: Row, draw: Draw) -> Row:
    if edits := edits_of(draw):
        row = row.copy()
        values = row[edits.token_ids] + edits.bias
        with np.errstate(over="ignore"):
            values = np.where(values > 0, values / edits.repetition, values * edits.repetition)
        row[edits.token_ids] = values.clip(-LIMIT, LIMIT) - edits.penalty
    if draw.allowed is not None:
        row = np.where(unpack(draw.allowed, len(row)), row, np.float32(-np.inf))
    return row


def _filtered(logits: Row, peak: float, settings: DrawSettings) -> tuple[Ids | None, Row]:
    """The tokens that top-k leaves, or None for all, and their weights.

    Each filter keeps a prefix of the same order, so top-k may go first and spare the others most of the row.
    """
    tokens = _highest(logits, settings.top_k) if 0 < settings.top_k < len(logits) else None
    if tokens is not None:
        logits = logits[tokens]
    weights = logits - np.float32(peak)
    with np.errstate(over="ignore", under="ignore"):
        weights /= np.float32(bounded(settings.temperature))
        np.exp(weights, out=weights)
    if settings.min_p:
        weights *= weights >= settings.min_p
    if settings.top_p < 1:
        _keep_nucleus(logits, weights, settings.top_p)
    return tokens, weights


def _keep_nucleus(logits: Row, weights: Row, top_p: float) -> None:
    """Leave weight only on the fewest best tokens that hold `top_p` of it."""
    total = float(weights.sum())
    # Tokens lighter than this weigh less than 1 - top_p all together, so the cut lies among the others.
    band, needed = weights.compress(weights >= min(1.0, (1 - top_p) * total / len(weights))), top_p * total
    while len(band) > _FEW_TO_SORT:
        sample = np.sort(band[:: len(band) // 15])
        heavier = band > sample[len(sample) // 2]
        weight = float((band * heavier).sum())
        if not weight:
            break
        if weight >= needed:
            band = band.compress(heavier)
        else:
            band, needed = band.compress(~heavier), needed - weight
    heavy = np.sort(band)[::-1]
    last = min(int(heavy.cumsum(dtype=np.float64).searchsorted(needed)), len(heavy) - 1)
    lightest = heavy[last]
    ties = (weights == lightest).nonzero()[0]
    weights *= weights > lightest
    weights[ties[_highest(logits[ties], int(np.count_nonzero(heavy[: last + 1] == lightest)))]] = lightest


def _pick(weights: Row, uniform: float) -> int:
    """The index at which the running weight passes `uniform` of the whole: first the block, then within it."""
    block = 0
    if len(weights) > _BLOCK:
        block, uniform = _locate(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), uniform)
    return block * _BLOCK + _locate(weights[block * _BLOCK : (block + 1) * _BLOCK], uniform)[0]


def _locate(weights: Row, uniform: float) -> tuple[int, float]:
    """An index that has weight, and how far into that weight `uniform` falls."""
    running = weights.cumsum(dtype=np.float64)
    target = min(uniform * running[-1], nextafter(running[-1], 0))
    index = int(running.searchsorted(target, side="right"))
    before = running[index - 1] if index else 0.0
    return index, float((target - before) / (running[index] - before))


def _highest(row: Row, count: int) -> Ids:
    """The ids of the `count` best, ascending."""
    if count >= len(row):
        return np.arange(len(row))
    # Each column's maximum is a token's logit, so the `count` best are no lower than the `count` best of those.
    narrowed = 4 * count <= _COLUMNS <= len(row)
    sample = row[: len(row) - len(row) % _COLUMNS].reshape(-1, _COLUMNS).max(axis=0) if narrowed else row
    ids: Ids = (row >= np.partition(sample, -count)[-count]).nonzero()[0]
    if len(ids) <= count:
        return ids
    values = row[ids]
    cutoff = np.partition(values, -count)[-count]
    kept = values > cutoff
    kept[(values == cutoff).nonzero()[0][: count - np.count_nonzero(kept)]] = True
    return ids.compress(kept)


def _in_order(row: Row, count: int) -> Ids:
    """The ids of the `count` best, best first."""
    if count <= 1:
        return np.array([row.argmax()][:count], dtype=np.intp)
    ids = _highest(row, count)
    return ids[np.argsort(-row[ids], kind="stable")]
