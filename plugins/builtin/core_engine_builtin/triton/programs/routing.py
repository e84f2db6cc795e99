"""Routing tokens to experts, with every shape known on the host. Pair t * TOP_K + i is token t's i-th choice."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

from core_engine_builtin.triton.programs.pointwise import sigmoid


@triton.jit
def choose_experts(
    logits, logits_stride, bias, scales, chosen, chosen_stride, shares, shares_stride,
    GROUPS: tl.constexpr, PADDED_GROUPS: tl.constexpr, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr, TOP_K: tl.constexpr, PADDED_K: tl.constexpr,
    SOFTMAX: tl.constexpr, RENORMALIZE: tl.constexpr,
):  # fmt: skip
    """Experts lie in GROUPS rows of SIZE."""
    token = tl.program_id(0).to(tl.int64)
    groups, members = tl.arange(0, PADDED_GROUPS)[:, None], tl.arange(0, PADDED_SIZE)[None, :]
    experts, left = groups * SIZE + members, (groups < GROUPS) & (members < SIZE)
    values = tl.load(logits + token * logits_stride + experts, left, -float("inf")).to(tl.float32)
    if SOFTMAX:
        scores = tl.exp(values - tl.max(values))
        scores /= tl.sum(scores)
    else:
        scores = sigmoid(values)
    merits = scores if bias is None else scores + tl.load(bias + experts, left, 0.0)
    # A padded row may hold NaN, and must still choose distinct experts that exist.
    merits = tl.where(left, tl.where(merits == merits, merits, 0.0), -float("inf"))
    if TOP_GROUPS < GROUPS:
        merits = tl.where(_in_best_groups(merits, groups, members, SIZE, TOP_GROUPS), merits, -float("inf"))

    choices = tl.arange(0, PADDED_K)
    best_experts, best_scores = tl.full((PADDED_K,), 0, tl.int32), tl.full((PADDED_K,), 0.0, tl.float32)
    for choice in range(TOP_K):
        highest = tl.max(tl.where(left, merits, -float("inf")))
        best = tl.min(tl.where(left & (merits == highest), experts, GROUPS * SIZE))
        best_experts = tl.where(choices == choice, best, best_experts)
        best_scores = tl.where(choices == choice, tl.sum(tl.where(left & (experts == best), scores, 0.0)), best_scores)
        left &= experts != best
    if RENORMALIZE:
        best_scores /= tl.sum(best_scores, 0) + 1e-20
    if scales is not None:
        best_scores *= tl.load(scales + best_experts)
    tl.store(chosen + token * chosen_stride + choices, best_experts, choices < TOP_K)
    # The product passes on the NaN of an expert that was not chosen.
    tl.store(shares + token * shares_stride + choices, best_scores + 0.0 * tl.sum(scores), choices < TOP_K)


@triton.jit
def _in_best_groups(merits, groups, members, SIZE: tl.constexpr, TOP_GROUPS: tl.constexpr):
    sums = tl.max(merits, 1, keep_dims=True)
    if SIZE > 1:
        best = tl.min(tl.where(merits == sums, members, SIZE), 1, keep_dims=True)
        sums += tl.max(tl.where(members == best, -float("inf"), merits), 1, keep_dims=True)
    others, their_sums = tl.trans(groups), tl.trans(sums)
    ahead = (their_sums > sums) | ((their_sums == sums) & (others < groups))
    return tl.sum(ahead.to(tl.int32), 1, keep_dims=True) < TOP_GROUPS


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
