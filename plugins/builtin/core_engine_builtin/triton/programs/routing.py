"""Routing tokens to experts, with every shape known on the host. Pair t * TOP_K + i is token t's i-th choice."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl


@triton.jit
def choose_experts(
    logits, logits_stride, chosen, shares,
    EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, TOP_K: tl.constexpr, PADDED_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    experts, choices = tl.arange(0, PADDED_EXPERTS), tl.arange(0, PADDED_K)
    scores = tl.load(logits + token.to(tl.int64) * logits_stride + experts, experts < EXPERTS, -float("inf"))
    scores = scores.to(tl.float32)
    odds = tl.exp(scores - tl.max(scores, 0))
    # A padded row may hold NaN, and must still choose distinct experts that exist.
    left = tl.where(experts < EXPERTS, tl.where(odds == odds, odds, 0.0), -1.0)
    best_odds = tl.full((PADDED_K,), 0.0, tl.float32)
    for choice in range(TOP_K):
        highest = tl.max(left, 0)
        best = tl.min(tl.where(left == highest, experts, EXPERTS), 0)
        tl.store(chosen + token * TOP_K + choice, best)
        best_odds = tl.where(choices == choice, highest, best_odds)
        left = tl.where(experts == best, -1.0, left)
    total = tl.sum(best_odds, 0) if RENORMALIZE else tl.sum(odds, 0)
    # The product passes on the NaN of an expert that was not chosen.
    tl.store(shares + token * TOP_K + choices, best_odds / (total + 0.0 * tl.sum(odds, 0)), choices < TOP_K)


@triton.jit(do_not_specialize=["tokens"])
def list_pairs(chosen, lists, tokens, TOP_K: tl.constexpr, PAIRS: tl.constexpr):
    """Each expert's row of `lists`, which is tokens + 1 long, gets the number of its pairs and then the pairs."""
    expert = tl.program_id(0)
    row = lists + expert * (tokens + 1)
    count = 0
    for first in range(0, tokens * TOP_K, PAIRS):
        pairs = first + tl.arange(0, PAIRS)
        mine = tl.load(chosen + pairs, pairs < tokens * TOP_K, -1) == expert
        tl.store(row + count + tl.cumsum(mine.to(tl.int32), 0), pairs, mine)
        count += tl.sum(mine.to(tl.int32), 0)
    tl.store(row, count)


@triton.jit
def sum_pairs(results, shares, out, out_stride, WIDTH: tl.constexpr, TOP_K: tl.constexpr, COLUMNS: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.full((COLUMNS,), 0.0, tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        total += tl.load(results + pair * WIDTH + columns, columns < WIDTH).to(tl.float32) * tl.load(shares + pair)
    tl.store(out + token * out_stride + columns, total, columns < WIDTH)
