"""x @ matrix.T for dense and packed `Matrices`. A program computes TILE_N outputs, TILE_K columns at a time.

With an ACTIVATION, matrices come in two PARTS and the result is activation(x @ gate.T) * (x @ up.T). With experts,
the result's rows are the pairs of `programs.routing`, and PAIRS_PER_ROW consecutive ones read one row of x.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

from core_engine_builtin.triton.programs.pointwise import activate
from core_engine_builtin.triton.programs.unpacking import column_inputs, load_levels, load_tile


@triton.jit
def multiply_row(
    x, x_stride, out, out_stride, bias, chosen, data, scales, zeros, code_book, order,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, COLUMNS: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr,
    PARTS: tl.constexpr, PAIRS_PER_ROW: tl.constexpr, ACTIVATION: tl.constexpr,
    TILE_N: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    """For one token memory is the limit. Without tensor cores, tiles can be thin enough to keep the whole card busy."""
    outputs, pair = tl.program_id(0) * TILE_N + tl.arange(0, TILE_N), tl.program_id(1)
    x += pair // PAIRS_PER_ROW * x_stride
    expert = 0 if chosen is None else tl.load(chosen + pair)
    result = tl.full((TILE_N,), 0.0, tl.float32)
    for part in tl.static_range(PARTS):
        matrix = expert * PARTS + part
        rows = (matrix * OUTPUTS + tl.minimum(outputs, OUTPUTS - 1)).to(tl.int64)
        if BITS == 0:
            product = _dense_row(x, data, rows, INPUTS, TILE_K)
        else:
            product = _packed_row(
                x, data, scales, zeros, code_book, order, matrix, rows, INPUTS, COLUMNS, BITS, SPAN, TILE_K
            )
        result = product if part == 0 else activate(result, ACTIVATION) * product
    if bias is not None:
        result += tl.load(bias + outputs, outputs < OUTPUTS).to(tl.float32)
    tl.store(out + pair * out_stride + outputs, result, outputs < OUTPUTS)


@triton.jit
def _dense_row(x, data, rows, INPUTS: tl.constexpr, TILE_K: tl.constexpr):
    sums = tl.full((rows.shape[0], TILE_K), 0.0, tl.float32)
    for first in range(0, INPUTS, TILE_K):
        inputs = first + tl.arange(0, TILE_K)[None, :]
        weights = tl.load(data + rows[:, None] * INPUTS + inputs, inputs < INPUTS, 0.0)
        sums += weights.to(tl.float32) * tl.load(x + inputs, inputs < INPUTS, 0.0).to(tl.float32)
    return tl.sum(sums, 1)


@triton.jit
def _packed_row(
    x, data, scales, zeros, code_book, order, matrix, rows,
    INPUTS: tl.constexpr, COLUMNS: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    """The zero and the scale are applied once a word, not once a weight."""
    sums = tl.full((rows.shape[0], TILE_K * BITS // 32), 0.0, tl.float32)
    for first in range(0, COLUMNS, TILE_K):
        words, zero, scale, columns = load_tile(data, scales, zeros, rows, first, COLUMNS, BITS, SPAN, TILE_K)
        products, x_sums = tl.full(words.shape, 0.0, tl.float32), tl.full(columns.shape, 0.0, tl.float32)
        for place in tl.static_range(32 // BITS):
            inputs = column_inputs(order, matrix, columns + place * (SPAN * BITS // 32), INPUTS, COLUMNS)
            values = tl.load(x + inputs, inputs < INPUTS, 0.0).to(tl.float32)
            products += load_levels(words, code_book, place, BITS) * values
            x_sums += values
        if zeros is not None:
            products -= zero * x_sums
        sums += products * scale
    return tl.sum(sums, 1)


@triton.jit(do_not_specialize=["tokens"])
def multiply_tiles(
    x, x_stride, partials, lists, tokens, data, scales, zeros, code_book, order,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, COLUMNS: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr,
    PARTS: tl.constexpr, PAIRS_PER_ROW: tl.constexpr, SPLITS: tl.constexpr,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    """Fills partials[pair, part, split, output] for `finish`, each split with its share of the columns.

    Programs along the second axis take turns at the pairs, whose number for an expert only the device knows.
    """
    outputs = tl.program_id(0) * TILE_N + tl.arange(0, TILE_N)
    matrix, split = tl.program_id(2) // SPLITS, tl.program_id(2) % SPLITS
    rows = (matrix * OUTPUTS + tl.minimum(outputs, OUTPUTS - 1)).to(tl.int64)
    SHARE: tl.constexpr = ((COLUMNS - 1) // (SPLITS * TILE_K) + 1) * TILE_K
    count = tokens
    if lists is not None:
        lists += matrix // PARTS * (tokens + 1)
        count = tl.load(lists)
    for first_pair in range(tl.program_id(1) * TILE_M, count, tl.num_programs(1) * TILE_M):
        pairs = first_pair + tl.arange(0, TILE_M)
        real = pairs < count
        if lists is not None:
            pairs = tl.load(lists + 1 + pairs, real, 0)
        x_rows = x + (pairs // PAIRS_PER_ROW).to(tl.int64)[:, None] * x_stride
        product = tl.full((TILE_N, TILE_M), 0.0, tl.float32)
        for offset in range(0, SHARE, TILE_K):
            first = split * SHARE + offset
            if BITS == 0:
                inputs = first + tl.arange(0, TILE_K)[None, :]
                weights = tl.load(data + rows[:, None] * INPUTS + inputs, inputs < INPUTS, 0.0)
                product = _accumulate(product, weights, x_rows, real, inputs, INPUTS)
            else:
                words, zero, scale, columns = load_tile(data, scales, zeros, rows, first, COLUMNS, BITS, SPAN, TILE_K)
                for place in tl.static_range(32 // BITS):
                    weights = (load_levels(words, code_book, place, BITS) - zero) * scale
                    inputs = column_inputs(order, matrix, columns + place * (SPAN * BITS // 32), INPUTS, COLUMNS)
                    product = _accumulate(product, weights, x_rows, real, inputs, INPUTS)
        slabs = (pairs.to(tl.int64)[None, :] * PARTS + matrix % PARTS) * SPLITS + split
        tl.store(partials + slabs * OUTPUTS + outputs[:, None], product, real[None, :] & (outputs < OUTPUTS)[:, None])


@triton.jit
def _accumulate(product, weights, x_rows, real, inputs, INPUTS: tl.constexpr):
    """The weights go on the left, where tensor cores take them straight from the registers that unpacked them."""
    values = tl.load(x_rows + inputs, real[:, None] & (inputs < INPUTS), 0.0)
    return tl.dot(weights.to(values.dtype), tl.trans(values), product, input_precision="ieee")


@triton.jit(do_not_specialize=["count"])
def finish(
    partials, bias, out, out_stride, count,
    OUTPUTS: tl.constexpr, PARTS: tl.constexpr, SPLITS: tl.constexpr, ACTIVATION: tl.constexpr,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr,
):  # fmt: skip
    pairs = (tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)).to(tl.int64)[:, None]
    outputs = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)[None, :]
    real = (pairs < count) & (outputs < OUTPUTS)
    result = tl.full((TILE_M, TILE_N), 0.0, tl.float32)
    for part in tl.static_range(PARTS):
        product = tl.full((TILE_M, TILE_N), 0.0, tl.float32)
        for split in tl.static_range(SPLITS):
            slabs = (pairs * PARTS + part) * SPLITS + split
            product += tl.load(partials + slabs * OUTPUTS + outputs, real).to(tl.float32)
        result = product if part == 0 else activate(result, ACTIVATION) * product
    if bias is not None:
        result += tl.load(bias + outputs, outputs < OUTPUTS).to(tl.float32)
    tl.store(out + pairs * out_stride + outputs, result, real)
