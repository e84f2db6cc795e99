"""Temperature, min-p, top-k and top-p on one row, in NumPy: for kernels that do not sample, and for the driver."""

from math import isfinite, nextafter

import numpy as np

from core_engine.contracts.step import Draw, DrawSettings
from core_engine.runner.sampling.edits import Ids, Row, bounded

_BLOCK = 256
_COLUMNS = 512
_FEW_TO_SORT = 1024


def choose(logits: Row, draw: Draw) -> int:
    """From edited logits. If their highest is not finite, the first token that has it."""
    best = int(logits.argmax())
    if not (draw.settings.temperature and isfinite(peak := float(logits[best]))):
        return best
    tokens, weights = _filtered(logits, peak, draw.settings)
    index = _pick(weights, draw.uniform)
    return index if tokens is None else int(tokens[index])


def drawn_from(logits: Row, settings: DrawSettings, drawn: int) -> Row:
    """The logits of the distribution that the filters leave."""
    if not (settings.temperature and isfinite(peak := float(logits.max()))):
        return logits
    tokens, weights = _filtered(logits, peak, settings)
    kept = np.full_like(logits, -np.inf)
    with np.errstate(divide="ignore"):
        kept[slice(None) if tokens is None else tokens] = np.log(weights)
    if kept[drawn] == -np.inf:  # kernels sum in another order, so at the cut they may have kept one more
        kept[drawn] = (float(logits[drawn]) - peak) / bounded(settings.temperature)
    return kept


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


def in_order(row: Row, count: int) -> Ids:
    """The ids of the `count` best, best first."""
    if count <= 1:
        return np.array([row.argmax()][:count], dtype=np.intp)
    ids = _highest(row, count)
    return ids[np.argsort(-row[ids], kind="stable")]
