"""Reading the packed layout of `Matrices`. A row is one output of one matrix, counted through all the matrices."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def column_inputs(order, matrix, columns, INPUTS: tl.constexpr, COLUMNS: tl.constexpr):
    """Which input each column multiplies. INPUTS or more means none."""
    return columns if order is None else tl.load(order + matrix * COLUMNS + columns, columns < COLUMNS, INPUTS)


@triton.jit
def load_levels(words, code_book, PLACE: tl.constexpr, BITS: tl.constexpr):
    """The code book's entry for one code of each word, or without a code book 2**BITS + code, as float32."""
    MASK: tl.constexpr = (1 << BITS) - 1
    if code_book is not None:
        levels = _look_up(code_book + ((words >> (PLACE * BITS)) & MASK))
    else:
        # Moving the code to the top of a mantissa is quicker than converting it. An instruction holds one constant,
        # so hiding the exponent from the compiler (the second term is 0) makes a single one of the `&` and the `|`.
        SHIFT: tl.constexpr = 23 - BITS - PLACE * BITS
        exponent = ((127 + BITS) << 23) | (tl.program_id(0) >> 30)
        moved = words << SHIFT if SHIFT >= 0 else words >> -SHIFT
        levels = ((moved & (MASK << (23 - BITS))) | exponent).to(tl.float32, bitcast=True)
    return levels


@triton.jit
def _look_up(entries):
    """A load. Written as one, it gets a layout of its own, and every weight crosses shared memory to reach it."""
    if INTERPRETED:
        values = tl.load(entries)
    else:
        values = tl.inline_asm_elementwise(
            "ld.global.nc.f32 $0, [$1];", "=f,l", [entries.to(tl.int64)], tl.float32, is_pure=True, pack=1
        )
    return values


@triton.jit
def load_tile(
    data, scales, zeros, rows, first,
    COLUMNS: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    """The words of TILE_K columns from `first` on, and each word's zero, scale and lowest column.

    A weight is (level - zero) * scale.
    """
    WORDS: tl.constexpr = SPAN * BITS // 32
    SPANS: tl.constexpr = COLUMNS // SPAN
    lanes = first // SPAN * WORDS + tl.arange(0, TILE_K * BITS // 32)[None, :]
    words = tl.load(data + rows[:, None] * (SPANS * WORDS) + lanes, lanes < SPANS * WORDS, 0)
    spans = first // SPAN + tl.arange(0, TILE_K // SPAN)[None, :]
    scale = tl.load(scales + rows[:, None] * SPANS + spans, spans < SPANS, 0.0).to(tl.float32)
    if zeros is None:
        zero = tl.full(scale.shape, 0.0, tl.float32)
    else:
        zero = tl.load(zeros + rows[:, None] * SPANS + spans, spans < SPANS, 0).to(tl.float32) + (1 << BITS)
    zero = tl.reshape(tl.broadcast_to(zero[:, :, None], (rows.shape[0], TILE_K // SPAN, WORDS)), words.shape)
    scale = tl.reshape(tl.broadcast_to(scale[:, :, None], (rows.shape[0], TILE_K // SPAN, WORDS)), words.shape)
    return words, zero, scale, lanes // WORDS * SPAN + lanes % WORDS


@triton.jit
def dequantize(
    dense, data, scales, zeros, code_book, order,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, COLUMNS: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr,
    TILE_N: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    outputs, matrix = tl.program_id(0) * TILE_N + tl.arange(0, TILE_N), tl.program_id(2)
    rows = (matrix * OUTPUTS + tl.minimum(outputs, OUTPUTS - 1)).to(tl.int64)
    first = tl.program_id(1) * TILE_K
    words, zero, scale, columns = load_tile(data, scales, zeros, rows, first, COLUMNS, BITS, SPAN, TILE_K)
    for place in tl.static_range(32 // BITS):
        weights = (load_levels(words, code_book, place, BITS) - zero) * scale
        inputs = column_inputs(order, matrix, columns + place * (SPAN * BITS // 32), INPUTS, COLUMNS)
        tl.store(dense + rows[:, None] * INPUTS + inputs, weights, (outputs < OUTPUTS)[:, None] & (inputs < INPUTS))
