"""What a draw's bias, penalties and masks do to a row of logits, and the settings that are left for the kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from core_engine.contracts.step import Draw, IntArray

LIMIT = 1e30
"""Settings and edited logits stay between 1 / LIMIT and LIMIT in size, so that float32 arithmetic makes no NaN."""

_BELOW_ONE = 1 - 2.0**-24
_MINUS_INFINITY = 0xFF800000

Row = NDArray[np.float32]
Ids = NDArray[np.intp]


class Edits(NamedTuple):
    """At each id: add the bias, shrink the result by the repetition penalty, and take off the penalty."""

    token_ids: NDArray[np.int64]
    bias: NDArray[np.float32]
    repetition: NDArray[np.float32]
    penalty: NDArray[np.float32]
    """Infinite for a banned token."""


def bounded(value: float) -> float:
    return min(max(value, 1 / LIMIT), LIMIT)


def settings_of(draws: Sequence[Draw], vocab_size: int) -> NDArray[np.float32] | None:
    """As `Kernels.sample` takes them."""
    if not any(draw.settings.temperature for draw in draws):
        return None
    rows = []
    for draw in draws:
        its = draw.settings
        temperature = bounded(its.temperature) if its.temperature and not its.num_candidates else 0
        top_k = min(its.top_k or vocab_size, vocab_size)
        rows.append((temperature, its.min_p, top_k, its.top_p, min(draw.uniform, _BELOW_ONE)))
    return np.array(rows, dtype=np.float32)


def has_edits(draw: Draw) -> bool:
    return bool(draw.history is not None or draw.settings.logit_bias or draw.banned or draw.allowed is not None)


def edit(row: Row, draw: Draw) -> list[tuple[Ids | slice, Row]]:
    """In place, on the host. Returns the places that changed, in order, with what they held.

    A row that is not finite stays so. Assigning to an id twice is harmless, so a history needs no sorting.
    """
    settings, changes = draw.settings, list[tuple[Ids | slice, Row]]()

    def take(ids: Ids) -> Row:
        changes.append((ids, held := row.take(ids)))
        return held

    with np.errstate(over="ignore", invalid="ignore"):
        if settings.logit_bias:
            ids = np.array(list(settings.logit_bias))
            row[ids] = take(ids) + np.clip(list(settings.logit_bias.values()), -LIMIT, LIMIT).astype(np.float32)
        if draw.history is not None and settings.repetition_penalty != 1:
            values, repetition = take(ids := draw.history.astype(np.intp)), bounded(settings.repetition_penalty)
            shrunk = np.where(values > 0, values / repetition, values * repetition)
            row[ids] = np.where(np.isfinite(values), np.minimum(np.maximum(shrunk, -LIMIT), LIMIT), values)
        if draw.history is not None and (settings.presence_penalty or settings.frequency_penalty):
            ids = draw.history[draw.prompt_length :].astype(np.intp)
            counts: Ids | int = 0
            if settings.frequency_penalty:
                ids, counts = np.unique(ids, return_counts=True)
            penalty = np.asarray(counts * settings.frequency_penalty + settings.presence_penalty, np.float32)
            row[ids] = take(ids) - penalty
        if banned := _banned(draw):
            ids = np.array(banned)
            row[ids] = take(ids) - np.inf
        if draw.allowed is not None:
            changes.append((slice(None), row.copy()))
            # 0 or minus infinity, by their bits: `np.where` would take a branch for each token.
            row += np.multiply(~unpack(draw.allowed, len(row)), _MINUS_INFINITY, dtype=np.uint32).view(np.float32)
    return changes


def edits_of(draw: Draw) -> Edits | None:
    """The same as data, with each id once, for a device to apply to a whole batch."""
    settings = draw.settings
    history = draw.history if settings.penalized else None
    if history is None and not settings.logit_bias and not draw.banned:
        return None
    seen = np.empty(0, dtype=np.int32) if history is None else history
    biased = np.array(list(settings.logit_bias), dtype=np.int64)
    banned = np.array(_banned(draw), dtype=np.int64)
    token_ids, places = np.unique(np.concatenate([seen, biased, banned]), return_inverse=True)
    seen_at, biased_at, banned_at = np.split(places, [len(seen), len(seen) + len(biased)])

    bias, repetition = np.zeros(len(token_ids), dtype=np.float32), np.ones(len(token_ids), dtype=np.float32)
    bias[biased_at] = np.clip(list(settings.logit_bias.values()), -LIMIT, LIMIT)
    repetition[seen_at] = bounded(settings.repetition_penalty)
    counts = np.bincount(seen_at[draw.prompt_length :], minlength=len(token_ids))
    penalty = (counts * settings.frequency_penalty + (counts > 0) * settings.presence_penalty).clip(-LIMIT, LIMIT)
    penalty[banned_at] = np.inf
    return Edits(token_ids, bias, repetition, penalty.astype(np.float32))


def unpack(mask: IntArray, vocab_size: int) -> NDArray[np.bool_]:
    """A grammar's mask, one entry a token. Ids past its end are not allowed."""
    return np.unpackbits(np.ascontiguousarray(mask).view(np.uint8), count=vocab_size, bitorder="little").view(np.bool_)


def _banned(draw: Draw) -> tuple[int, ...]:
    """A ban gives way to a grammar that allows nothing else."""
    if draw.allowed is None or not draw.banned:
        return draw.banned
    others = unpack(draw.allowed, max(32 * len(draw.allowed), max(draw.banned) + 1))
    others[list(draw.banned)] = False
    return draw.banned if others.any() else ()
