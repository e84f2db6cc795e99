"""Reading the packed layout of `Matrices`. A row is one output of one matrix, counted through all the matrices.

`stored` holds their tensors, and FORM their sizes and format. A place is a code's position in its word.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
SHRINK = tl.constexpr(2.0**-64)
"""`multiply_levels` keeps all its bits for values from 2**-62 to 2**42."""


@triton.jit
def column_inputs(stored, matrix, columns, FORM: tl.constexpr):
    """Which input each column multiplies. The number of inputs, or more, means none."""
    if stored.order is not None:
        columns = tl.load(stored.order + matrix * FORM.columns + columns, columns < FORM.columns, FORM.inputs)
    return columns


@triton.jit
def load_tile(stored, matrix, rows, first, FORM: tl.constexpr, TILE_K: tl.constexpr):
    """The words of TILE_K columns from `first` on, and each word's high bits, zero, scale, offset and lowest column.

    A weight is (level - zero) * scale + offset. What the format lacks is 0.
    """
    WORDS: tl.constexpr = FORM.span * FORM.bits // 32
    SPANS: tl.constexpr = FORM.columns // FORM.span
    lanes = first // FORM.span * WORDS + tl.arange(0, TILE_K * FORM.bits // 32)[None, :]
    places = rows[:, None] * (SPANS * WORDS) + lanes
    words = tl.load(stored.data + places, lanes < SPANS * WORDS, 0)
    high = 0
    if stored.high is not None:
        high = tl.load(stored.high + places, lanes < SPANS * WORDS, 0).to(tl.int32)

    spans = first // FORM.span + tl.arange(0, TILE_K // FORM.span)[None, :]
    places, real = rows[:, None] * SPANS + spans, spans < SPANS
    supers = 0
    if stored.supers is not None:
        supers = rows[:, None] * FORM.supers + tl.load(stored.supers + matrix * SPANS + spans, real, 0)
    scale = _each_word(_load_scales(stored.scales + places, stored.super_scales, supers, real, FORM), WORDS)
    zero, offset = FORM.zero + 0.0, 0.0
    if stored.zeros is not None:
        zero = _each_word(tl.load(stored.zeros + places, real, 0).to(tl.float32), WORDS)
    if stored.offsets is not None:
        offset = _each_word(_load_scales(stored.offsets + places, stored.super_offsets, supers, real, FORM), WORDS)
    return words, high, zero, scale, offset, lanes // WORDS * FORM.span + lanes % WORDS


@triton.jit
def _load_scales(first_level, second_level, supers, real, FORM: tl.constexpr):
    values = tl.load(first_level, real, 0)
    if FORM.scale_exponent_bits == 8:
        scales = tl.maximum(values.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif FORM.scale_exponent_bits:
        scales = _small_floats(values.to(tl.int32), 0, 8, FORM.scale_exponent_bits)
    else:
        scales = values.to(tl.float32)
    if second_level is not None:
        scales *= tl.load(second_level + supers).to(tl.float32)
    return scales


@triton.jit
def _each_word(of_spans, WORDS: tl.constexpr):
    spread = tl.broadcast_to(of_spans[:, :, None], (of_spans.shape[0], of_spans.shape[1], WORDS))
    return tl.reshape(spread, (of_spans.shape[0], of_spans.shape[1] * WORDS))


@triton.jit
def _small_floats(words, PLACE: tl.constexpr, BITS: tl.constexpr, EXPONENT_BITS: tl.constexpr):
    """With its exponent at the low end of float32's, a code differs from its value only by the bias."""
    moved = (words << (32 - BITS * (PLACE + 1))) >> (8 - EXPONENT_BITS)
    MASK: tl.constexpr = -(1 << 31) + (((1 << (BITS - 1)) - 1) << (24 + EXPONENT_BITS - BITS))
    return (moved & MASK).to(tl.float32, bitcast=True) * 2.0 ** (128 - (1 << (EXPONENT_BITS - 1)))


@triton.jit
def _codes(words, high, PLACE: tl.constexpr, FORM: tl.constexpr):
    codes = (words >> (PLACE * FORM.bits)) & ((1 << FORM.bits) - 1)
    if FORM.high_bits:
        codes |= ((high >> (PLACE * FORM.high_bits)) & ((1 << FORM.high_bits) - 1)) << FORM.bits
    return codes


@triton.jit
def multiply_levels(words, high, code_book, values, PLACE: tl.constexpr, FORM: tl.constexpr):
    """One place's levels times `values`, times SHRINK.

    An integer's bits, read as a float, are a subnormal number in proportion to it, so a code needs only its mask.
    """
    LOWER: tl.constexpr = 0 if FORM.high_bits else PLACE * FORM.bits % 16
    if FORM.exponent_bits or code_book is not None:
        products = _float_levels(words, high, code_book, PLACE, FORM) * (values * SHRINK)
    else:
        if FORM.high_bits:
            codes = _codes(words, high, PLACE, FORM)
        else:
            codes = (words >> (PLACE * FORM.bits - LOWER)) & (((1 << FORM.bits) - 1) << LOWER)
        products = codes.to(tl.float32, bitcast=True) * (values * (SHRINK * 2.0 ** (149 - LOWER)))
    return products


@triton.jit
def unpack(words, high, zero, scale, offset, stored, PLACE: tl.constexpr, FORM: tl.constexpr):
    """One place's weights, as float32."""
    if FORM.exponent_bits or stored.code_book is not None:
        weights = _float_levels(words, high, stored.code_book, PLACE, FORM) * scale
    else:
        # In the mantissa of 2**23 a code counts in ones, which is quicker than converting it.
        lifted = (_codes(words, high, PLACE, FORM) | 0x4B000000).to(tl.float32, bitcast=True)
        weights = (lifted - (zero + 2.0**23)) * scale
    return weights if stored.offsets is None else weights + offset


@triton.jit
def _float_levels(words, high, code_book, PLACE: tl.constexpr, FORM: tl.constexpr):
    if code_book is None:
        levels = _small_floats(words, PLACE, FORM.bits, FORM.exponent_bits)
    else:
        levels = _look_up(code_book + _codes(words, high, PLACE, FORM))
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


@triton.jit(do_not_specialize=["first_row", "count"], do_not_specialize_on_alignment=["wanted"])
def unpack_rows(
    out, out_stride, wanted, first_row, count, stored, FORM: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr
):
    """`count` rows of one matrix: those in `wanted`, or without it those from `first_row` on."""
    targets = tl.program_id(0) * TILE_N + tl.arange(0, TILE_N)
    rows = tl.minimum(targets, count - 1)
    rows = (first_row + rows if wanted is None else tl.load(wanted + rows)).to(tl.int64)
    matrix = first_row // FORM.outputs
    words, high, zero, scale, offset, columns = load_tile(stored, matrix, rows, tl.program_id(1) * TILE_K, FORM, TILE_K)
    for place in tl.static_range(32 // FORM.bits):
        weights = unpack(words, high, zero, scale, offset, stored, place, FORM)
        inputs = column_inputs(stored, matrix, columns + place * (FORM.span * FORM.bits // 32), FORM)
        real = (targets < count)[:, None] & (inputs < FORM.inputs)
        tl.store(out + targets.to(tl.int64)[:, None] * out_stride + inputs, weights, real)
