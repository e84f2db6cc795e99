"""What a draw's bias, penalties and masks do to a row of logits, worked out on the host for either sampler."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from core_engine.contracts.step import Draw, IntArray

LIMIT = 1e30
"""Settings and edited logits stay between 1 / LIMIT and LIMIT in size, so that float32 arithmetic makes no NaN."""


class Edits(NamedTuple):
    """At each id: add the bias, shrink the result by the repetition penalty, and take off the penalty."""

    token_ids: NDArray[np.int64]
    bias: NDArray[np.float32]
    repetition: NDArray[np.float32]
    penalty: NDArray[np.float32]
    """Infinite for a banned token."""


def bounded(value: float) -> float:
    return min(max(value, 1 / LIMIT), LIMIT)


def edits_of(draw: Draw) -> Edits | None:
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
