"""x @ matrix.T for dense and packed `Matrices`. A program computes TILE_N outputs, TILE_K columns at a time.

Gated matrices come in two PARTS, and the result is activation(x @ gate.T) * (x @ up.T). With experts, the result's
rows are the pairs of `programs.routing`, and PAIRS_PER_ROW consecutive ones read one row of x.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

from core_engine_builtin.triton.programs.pointwise import combine
from core_engine_builtin.triton.programs.unpacking import SHRINK, column_inputs, load_tile, multiply_levels, unpack


@triton.jit
def multiply_row(
    x, x_stride, out, out_stride, chosen, stored, FORM: tl.constexpr,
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
        rows = (matrix * FORM.outputs + tl.minimum(outputs, FORM.outputs - 1)).to(tl.int64)
        if FORM.bits == 0:
            product = _dense_row(x, stored.data, rows, FORM.inputs, TILE_K)
        else:
            product = _packed_row(x, stored, matrix, rows, FORM, TILE_K)
        if stored.biases is not None:
            product += tl.load(stored.biases + rows).to(tl.float32)
        result = combine(result, product, part, ACTIVATION)
    tl.store(out + pair * out_stride + outputs, result, outputs < FORM.outputs)


@triton.jit
def _dense_row(x, data, rows, INPUTS: tl.constexpr, TILE_K: tl.constexpr):
    sums = tl.full((rows.shape[0], TILE_K), 0.0, tl.float32)
    for first in range(0, INPUTS, TILE_K):
        inputs = first + tl.arange(0, TILE_K)[None, :]
        weights = tl.load(data + rows[:, None] * INPUTS + inputs, inputs < INPUTS, 0.0)
        sums += weights.to(tl.float32) * tl.load(x + inputs, inputs < INPUTS, 0.0).to(tl.float32)
    return tl.sum(sums, 1)


@triton.jit
def _packed_row(x, stored, matrix, rows, FORM: tl.constexpr, TILE_K: tl.constexpr):
    """The zero, the scale and the offset are applied once a word, not once a weight."""
    sums = tl.full((rows.shape[0], TILE_K * FORM.bits // 32), 0.0, tl.float32)
    for first in range(0, FORM.columns, TILE_K):
        words, high, zero, scale, offset, columns = load_tile(stored, matrix, rows, first, FORM, TILE_K)
        products, x_sums = tl.full(words.shape, 0.0, tl.float32), tl.full(columns.shape, 0.0, tl.float32)
        for place in tl.static_range(32 // FORM.bits):
            inputs = column_inputs(stored, matrix, columns + place * (FORM.span * FORM.bits // 32), FORM)
            values = tl.load(x + inputs, inputs < FORM.inputs, 0.0).to(tl.float32)
            products += multiply_levels(words, high, stored.code_book, values, place, FORM)
            x_sums += values
        sums += (products * (1 / SHRINK) - zero * x_sums) * scale
        if stored.offsets is not None:
            sums += offset * x_sums
    return tl.sum(sums, 1)


@triton.jit(do_not_specialize=["tokens"])
def multiply_tiles(
    x, x_stride, partials, partials_stride, lists, tokens, stored, FORM: tl.constexpr,
    PARTS: tl.constexpr, PAIRS_PER_ROW: tl.constexpr, SPLITS: tl.constexpr,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    """Fills partials[pair, part, split, output] for `finish`, each split with its share of the columns.

    Programs along the first axis take turns at the pairs, whose number for an expert only the device knows.
    """
    outputs = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    matrix, split = tl.program_id(2) // SPLITS, tl.program_id(2) % SPLITS
    rows = (matrix * FORM.outputs + tl.minimum(outputs, FORM.outputs - 1)).to(tl.int64)
    SHARE: tl.constexpr = ((FORM.columns - 1) // (SPLITS * TILE_K) + 1) * TILE_K
    count = tokens
    if lists is not None:
        lists += matrix // PARTS * (tokens + 1)
        count = tl.load(lists)
    for first_pair in range(tl.program_id(0) * TILE_M, count, tl.num_programs(0) * TILE_M):
        pairs = first_pair + tl.arange(0, TILE_M)
        real = pairs < count
        if lists is not None:
            pairs = tl.load(lists + 1 + pairs, real, 0)
        x_rows = x + (pairs // PAIRS_PER_ROW).to(tl.int64)[:, None] * x_stride
        product = tl.full((TILE_N, TILE_M), 0.0, tl.float32)
        for done in range(0, SHARE, TILE_K):
            first = split * SHARE + done
            if FORM.bits == 0:
                inputs = first + tl.arange(0, TILE_K)[None, :]
                weights = tl.load(stored.data + rows[:, None] * FORM.inputs + inputs, inputs < FORM.inputs, 0.0)
                product = _accumulate(product, weights, x_rows, real, inputs, FORM.inputs)
            else:
                words, high, zero, scale, offset, columns = load_tile(stored, matrix, rows, first, FORM, TILE_K)
                for place in tl.static_range(32 // FORM.bits):
                    weights = unpack(words, high, zero, scale, offset, stored, place, FORM)
                    inputs = column_inputs(stored, matrix, columns + place * (FORM.span * FORM.bits // 32), FORM)
                    product = _accumulate(product, weights, x_rows, real, inputs, FORM.inputs)
        if stored.biases is not None:
            product += tl.where(split == 0, tl.load(stored.biases + rows).to(tl.float32), 0.0)[:, None]
        slabs = (
            partials + pairs.to(tl.int64)[None, :] * partials_stride + (matrix % PARTS * SPLITS + split) * FORM.outputs
        )
        tl.store(slabs + outputs[:, None], product, real[None, :] & (outputs < FORM.outputs)[:, None])


@triton.jit
def _accumulate(product, weights, x_rows, real, inputs, INPUTS: tl.constexpr):
    """The weights go on the left, where tensor cores take them straight from the registers that unpacked them."""
    values = tl.load(x_rows + inputs, real[:, None] & (inputs < INPUTS), 0.0)
    return tl.dot(weights.to(values.dtype), tl.trans(values), product, input_precision="ieee")


@triton.jit(do_not_specialize=["count"])
def finish(
    partials, out, out_stride, count,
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
        result = combine(result, product, part, ACTIVATION)
    tl.store(out + pairs * out_stride + outputs, result, real)
