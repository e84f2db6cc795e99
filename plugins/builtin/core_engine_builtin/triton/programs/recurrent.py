"""State layers. There is a program for each token, and that of a sequence's first token does the whole sequence.

`rows` holds each token's slot, position and snapshot, as `Kernels` describes them.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

from core_engine_builtin.triton.programs.pointwise import sigmoid

LOOK_AHEAD = tl.constexpr(128)


@triton.jit
def _run_from(first, rows, row_stride, field_stride, tokens):
    """The token's slot and position, and where its sequence ends. That is `first` unless it begins there."""
    slot, position = tl.load(rows + first * row_stride), tl.load(rows + first * row_stride + field_stride)
    before = rows + tl.maximum(first - 1, 0) * row_stride
    going = (tl.load(before) != slot) | (tl.load(before + field_stride) != position - 1)
    stop = first
    while going:
        ahead = stop + tl.arange(0, LOOK_AHEAD)
        follows = tl.load(rows + ahead * row_stride, ahead < tokens, -1) == slot
        follows &= tl.load(rows + ahead * row_stride + field_stride, ahead < tokens, -1) == position + ahead - first
        count = tl.min(tl.where(follows, LOOK_AHEAD, ahead - stop), 0)
        stop += count
        going = count == LOOK_AHEAD
    return slot.to(tl.int64), position, stop


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["rows"])
def convolve(
    x, x_stride, weight, bias, state, out, out_stride, rows, row_stride, field_stride, tokens,
    SIZE: tl.constexpr, CHANNELS: tl.constexpr, SILU: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0)
    slot, position, stop = _run_from(first, rows, row_stride, field_stride, tokens)
    channels = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)[None, :]
    SLOT: tl.constexpr = (SIZE - 1) * CHANNELS
    inputs, history = x + first.to(tl.int64) * x_stride + channels, state + slot * SLOT + channels
    for done in range(0, stop - first, TILE_M):
        steps = done + tl.arange(0, TILE_M)[:, None]
        real = (first + steps < stop) & (channels < CHANNELS)
        result = tl.full((TILE_M, TILE_N), 0.0, tl.float32)
        for tap in tl.static_range(SIZE):
            values = _seen(inputs, x_stride, history, steps + tap, real, position, SIZE, CHANNELS)
            result += values * tl.load(weight + tap * CHANNELS + channels, channels < CHANNELS, 0.0)
        if bias is not None:
            result += tl.load(bias + channels, channels < CHANNELS, 0.0)
        if SILU:
            result *= sigmoid(result)
        tl.store(out + (first + steps).to(tl.int64) * out_stride + channels, result, real)

        snapshots = tl.load(rows + (first + steps) * row_stride + 2 * field_stride, first + steps < stop, 0)
        for tap in tl.static_range(1, SIZE):
            values = _seen(inputs, x_stride, history, steps + tap, real, position, SIZE, CHANNELS)
            tl.debug_barrier()  # other threads may still be reading the row that is written next
            row = (tap - 1) * CHANNELS
            tl.store(state + snapshots.to(tl.int64) * SLOT + row + channels, values, real & (snapshots != 0))
            tl.store(history + row + 0 * steps, values, real & (first + steps == stop - 1))


@triton.jit
def _seen(inputs, x_stride, history, places, real, position, SIZE: tl.constexpr, CHANNELS: tl.constexpr):
    """Rows of the state followed by the inputs."""
    is_new = places >= SIZE - 1
    new = tl.load(inputs + (places - (SIZE - 1)).to(tl.int64) * x_stride, real & is_new, 0.0)
    old = tl.load(history + places * CHANNELS, real & (places < tl.where(position == 0, 0, SIZE - 1)), 0.0)
    return tl.where(is_new, new.to(tl.float32), old)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["rows"])
def scan(
    query, query_stride, query_head_stride, key, key_stride, key_head_stride, value, value_stride, value_head_stride,
    out, out_stride, out_head_stride, dt, dt_stride, dt_bias, lowest_dt, highest_dt, rates, beta, beta_stride, skip,
    state, rows, row_stride, field_stride, tokens,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, PADDED_KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, TILE_N: tl.constexpr,
):  # fmt: skip
    """Gated DeltaNet with `beta`, and Mamba 2 with `skip`. TILE_N columns of one head's state stay in registers."""
    first, head = tl.program_id(0), tl.program_id(1)
    slot, position, stop = _run_from(first, rows, row_stride, field_stride, tokens)
    if stop == first:
        return
    dims, columns = tl.arange(0, PADDED_KEY_DIM), tl.program_id(2) * TILE_N + tl.arange(0, TILE_N)
    real = (dims < KEY_DIM)[None, :] & (columns < VALUE_DIM)[:, None]
    SLOT: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    # A column lies in one piece, so that its sums stay within a warp.
    cells = state + (head * VALUE_DIM + columns[:, None]) * KEY_DIM + dims[None, :]
    matrix = tl.load(cells + slot * SLOT, real & (dims < tl.where(position == 0, 0, KEY_DIM))[None, :], 0.0)
    rate, shift = tl.load(rates + head), tl.load(dt_bias + head)

    for done in range(stop - first):
        token = (first + done).to(tl.int64)
        q = tl.load(query + token * query_stride + head // GROUP * query_head_stride + dims, dims < KEY_DIM, 0.0)
        k = tl.load(key + token * key_stride + head // GROUP * key_head_stride + dims, dims < KEY_DIM, 0.0)
        v = tl.load(value + token * value_stride + head * value_head_stride + columns, columns < VALUE_DIM, 0.0)
        q, k, v = q.to(tl.float32)[None, :], k.to(tl.float32)[None, :], v.to(tl.float32)
        step = _softplus(tl.load(dt + token * dt_stride + head).to(tl.float32) + shift)
        snapshot = tl.load(rows + token * row_stride + 2 * field_stride)
        if beta is None:
            step = tl.where(step < lowest_dt, lowest_dt, tl.where(step > highest_dt, highest_dt, step))
            matrix = matrix * tl.exp(-rate * step) + k * (step * v)[:, None]
            result = tl.sum(matrix * q, 1) + tl.load(skip + head) * v
        else:
            k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
            strength = sigmoid(tl.load(beta + token * beta_stride + head).to(tl.float32))
            matrix *= tl.exp(-rate * step)
            matrix += k * (strength * (v - tl.sum(matrix * k, 1)))[:, None]
            result = tl.sum(matrix * q, 1) * (tl.rsqrt(tl.sum(q * q) + 1e-6) * KEY_DIM**-0.5)
        tl.store(out + token * out_stride + head * out_head_stride + columns, result, columns < VALUE_DIM)
        if snapshot != 0:
            tl.store(cells + snapshot.to(tl.int64) * SLOT, matrix, real)
    tl.store(cells + slot * SLOT, matrix, real)


@triton.jit
def _softplus(x):
    """The series keeps the digits that log(1 + y) loses for a small y."""
    y = tl.exp(-tl.abs(x))
    return tl.where(x < 0, 0.0, x) + tl.where(y < 0.01, y * (1 - y * (0.5 - y / 3)), tl.log(1 + y))
