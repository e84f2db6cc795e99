"""Paged attention over a cache of [blocks, 2, kv_heads, block_size, head_dim].

The queries of one sequence that share a KV head form rows, token by token: row r is token r // GROUP and head
r % GROUP of the group. A tile is ROWS of them. Its record in the plan holds the offset of its block table in the plan,
the sequence's first token in the batch, its number of queries, its length, and the tile's first row.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

TILE_FIELDS = tl.constexpr(5)
LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e30)
"""Stands for the maximum of no scores. With -inf, a row that has seen no key yet would compute inf - inf."""


@triton.jit
def store_keys_and_values(
    key, key_token_stride, key_head_stride, value, value_token_stride, value_head_stride, cache, slots,
    KV_HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    heads, dims = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_DIM)[None, :]
    real = (heads < KV_HEADS) & (dims < DIM)
    slot = tl.load(slots + token).to(tl.int64)
    keys = tl.load(key + token * key_token_stride + heads * key_head_stride + dims, real)
    values = tl.load(value + token * value_token_stride + heads * value_head_stride + dims, real)
    target = cache + ((slot // BLOCK_SIZE * 2 * KV_HEADS + heads) * BLOCK_SIZE + slot % BLOCK_SIZE) * DIM + dims
    tl.store(target, keys, real)
    tl.store(target + KV_HEADS * BLOCK_SIZE * DIM, values, real)


@triton.jit(do_not_specialize=["tiles_offset"])
def attend(
    query, query_token_stride, query_head_stride, cache, out, out_token_stride, out_head_stride,
    partials, log_sums, plan, tiles_offset, sinks, last_visible,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, SCALE: tl.constexpr, WINDOW: tl.constexpr, SOFT_CAP: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    """One tile and KV head, with a running softmax. With SPLIT it covers a share of the keys, for `merge_splits`.

    A head is taken as MAIN elements and a TAIL, so that one of 576 is not padded to 1,024.
    """
    tile, kv_head = tl.program_id(0), tl.program_id(1)
    record = plan + tiles_offset + tile * TILE_FIELDS
    table, first_token, queries = plan + tl.load(record), tl.load(record + 1), tl.load(record + 2)
    length, first_row = tl.load(record + 3), tl.load(record + 4)

    rows, dims = first_row + tl.arange(0, ROWS), tl.arange(0, MAIN)[None, :]
    tokens, heads = (first_token + rows // GROUP).to(tl.int64)[:, None], (kv_head * GROUP + rows % GROUP)[:, None]
    real = (rows < queries * GROUP)[:, None]
    query += tokens * query_token_stride + heads * query_head_stride
    q = tl.load(query + dims, real & (dims < DIM), 0.0)
    if TAIL:
        tail = MAIN + tl.arange(0, TAIL)[None, :]
        q_tail = tl.load(query + tail, real & (tail < DIM), 0.0)
        weighted_tail = tl.full((ROWS, TAIL), 0.0, tl.float32)
    positions = (length - queries + rows // GROUP)[:, None]

    # No slot outside [start, stop) is read: it may hold NaN, which a weight of zero would not remove.
    start = 0
    if WINDOW is not None:
        start = tl.maximum(length - queries + first_row // GROUP - WINDOW + 1, 0)
    stop = tl.minimum(length - queries + (first_row + ROWS - 1) // GROUP + 1, length)
    last = positions
    if last_visible is not None:
        last = tl.load(last_visible + tokens, real, 0)
        stop = tl.max(last) + 1
    if SPLIT:
        share = ((stop - start - 1) // (tl.num_programs(2) * KEYS) + 1) * KEYS
        start += tl.program_id(2) * share
        stop = tl.minimum(start + share, stop)

    highest = tl.full((ROWS,), LOWEST, tl.float32)
    total = tl.full((ROWS,), 0.0, tl.float32)
    if sinks is not None:  # the first share of the keys counts it
        sink = tl.load(sinks + kv_head * GROUP + rows % GROUP) * LOG2_E
        highest = tl.where((tl.program_id(2) == 0) & ~(sink < LOWEST), sink, highest)
        total += 1.0
    weighted = tl.full((ROWS, MAIN), 0.0, tl.float32)
    for first_key in range(start, stop, KEYS):
        keys = first_key + tl.arange(0, KEYS)
        blocks = tl.load(table + keys // BLOCK_SIZE, keys < stop, 0).to(tl.int64)
        source = cache + (((blocks * 2 * KV_HEADS + kv_head) * BLOCK_SIZE + keys % BLOCK_SIZE) * DIM)[:, None]
        values, stored = source + KV_HEADS * BLOCK_SIZE * DIM, (keys < stop)[:, None]
        k = tl.load(source + dims, stored & (dims < DIM), 0.0).to(q.dtype)
        v = tl.load(values + dims, stored & (dims < DIM), 0.0).to(q.dtype)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if TAIL:
            k_tail = tl.load(source + tail, stored & (tail < DIM), 0.0).to(q.dtype)
            scores = tl.dot(q_tail, tl.trans(k_tail), scores, input_precision="ieee")
        if SOFT_CAP is None:
            scores *= SCALE * LOG2_E
        else:
            scores = (1 - 2 / (tl.exp(scores * (2 * SCALE / SOFT_CAP)) + 1)) * (SOFT_CAP * LOG2_E)
        visible = keys[None, :] <= last
        if WINDOW is not None:
            visible &= keys[None, :] > positions - WINDOW
        scores = tl.where(visible, scores, -float("inf"))

        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_highest[:, None]), tl.exp2(highest - new_highest)
        total = total * fade + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(q.dtype), v, weighted * fade[:, None], input_precision="ieee")
        if TAIL:
            v_tail = tl.load(values + tail, stored & (tail < DIM), 0.0).to(q.dtype)
            weighted_tail = tl.dot(weights.to(q.dtype), v_tail, weighted_tail * fade[:, None], input_precision="ieee")
        highest = new_highest

    total = tl.maximum(total, 1.0)  # already so, unless the row saw no key
    if SPLIT:
        parts = ((tile * KV_HEADS + kv_head) * ROWS + tl.arange(0, ROWS)) * tl.num_programs(2) + tl.program_id(2)
        tl.store(log_sums + parts, highest + tl.log2(total))
        target = partials + parts[:, None] * DIM
    else:
        target = out + tokens * out_token_stride + heads * out_head_stride
    tl.store(target + dims, weighted / total[:, None], real & (dims < DIM))
    if TAIL:
        tl.store(target + tail, weighted_tail / total[:, None], real & (tail < DIM))


@triton.jit(do_not_specialize=["tiles_offset", "num_splits"])
def merge_splits(
    out, out_token_stride, out_head_stride, partials, log_sums, plan, tiles_offset, num_splits,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr, MAX_SPLITS: tl.constexpr,
):  # fmt: skip
    """One row of a sequence that has a single query."""
    tile, kv_head = tl.program_id(0), tl.program_id(1)
    record = plan + tiles_offset + tile * TILE_FIELDS
    token, row = tl.load(record + 1).to(tl.int64), tl.load(record + 4) + tl.program_id(2)

    splits, dims = tl.arange(0, MAX_SPLITS), tl.arange(0, PADDED_DIM)
    parts = ((tile * KV_HEADS + kv_head) * ROWS + tl.program_id(2)) * num_splits + splits
    logs = tl.load(log_sums + parts, splits < num_splits, -float("inf"))
    written = (splits < num_splits)[:, None] & (dims < DIM)[None, :]
    results = tl.load(partials + parts[:, None] * DIM + dims[None, :], written, 0.0)
    weights = tl.exp2(logs - tl.max(logs, 0))
    result = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    target = out + token * out_token_stride + (kv_head * GROUP + row) * out_head_stride + dims
    tl.store(target, result, dims < tl.where(row < GROUP, DIM, 0))
