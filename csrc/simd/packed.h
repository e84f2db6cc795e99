// Tiles of packed weights times int8 inputs, and the exact way: dequantizing a slab for the dense tile.
#pragma once

namespace engine {
namespace {

// Word w of a chunk's columns. Nibbles keep words w and w + WORDS / 2 in the low and the high halves of the same bytes.
template <Codes CODES>
INLINE Ints load_codes(const byte* codes, int word, int column) {
    if constexpr (CODES == BYTES) return load<Ints>(codes + word_offset(WORDS, word, column));
    const Ints both = load<Ints>(codes + word_offset(WORDS / 2, word % (WORDS / 2), column));
    return (word < WORDS / 2 ? both : both >> 4) & LOW_NIBBLES;
}

INLINE Floats load_scales(const PackedFormat& format, const byte* header, int column) {
    if (format.scale_type == F16) return from_float16(load<Halves>(header + 2 * column));
    if (format.scale_type == F32) return load<Floats>(header + 4 * column);
    return Floats(__builtin_convertvector(load<Halves>(header + 2 * column), Words) << 16);
}

INLINE Ints load_zeros(const PackedFormat& format, const byte* header, int column) {
    return widen_bytes(header + PANEL * size_of(format.scale_type) + column);
}

// Without VNNI, a chunk's products are summed in 16 bits. That holds weights of four bits, so wider ones take two
// passes.
struct ShortDot {
    static constexpr bool WHOLE_BYTES = false;
    static constexpr int ROWS = 2;
    static INLINE Ints start(Ints, Ints weights, Ints x) { return Ints(multiply_byte_pairs(weights, x)); }
    static INLINE Ints add(Ints sum, Ints weights, Ints x) {
        return pinned(Ints(Shorts(sum) + multiply_byte_pairs(weights, x)));
    }
    static INLINE Ints total(Ints sum, Ints offset, int pass) {
        return pass ? multiply_short_pairs(sum, 0x00100010 + Ints{})
                    : multiply_short_pairs(sum, 0x00010001 + Ints{}) + offset;
    }
};

// Codes as the bytes that a pass of a dot product multiplies.
template <class Dot, Codes CODES>
struct CodeReader {
    static constexpr int PASSES = Dot::WHOLE_BYTES || CODES == NIBBLES ? 1 : 2;
    int pass;
    Ints levels;

    INLINE CodeReader(const PackedFormat& format, int pass) : pass(pass), levels(part(load<Ints>(format.levels))) {}
    INLINE Ints part(Ints bytes) const { return PASSES == 2 ? bytes >> 4 * pass & LOW_NIBBLES : bytes; }
    INLINE Ints read(const byte* codes, int word, int column) const {
        const Ints four = load_codes<CODES>(codes, word, column);
        return CODES == BOOK_NIBBLES ? look_up(levels, four) : part(four);
    }
};

template <bool SHARED_ZERO>
INLINE Ints zero_offset(Ints zeros, const QuantizedChunk& x) {
    return SHARED_ZERO ? splat_word(&x.offset) : multiply_short_pairs(zeros, splat_word(&x.offset));
}

// One chunk of some columns, unpacked once and held in registers while the rows pass by.
template <class Dot, Codes CODES, bool SHARED_ZERO>
struct HeldChunk {
    using Reader = CodeReader<Dot, CODES>;
    Ints weights[WORDS][HELD_VECTORS], zeros[HELD_VECTORS];
    Floats scales[HELD_VECTORS];

    INLINE HeldChunk(const PackedFormat& format, const byte* codes, const byte* header, int first, int pass) {
        const Reader reader(format, pass);
        UNROLLED_FOR (int v = 0; v < HELD_VECTORS; v++) {
            const int column = first + v * LANES;
            scales[v] = load_scales(format, header, column);
            zeros[v] = SHARED_ZERO ? Ints{} : load_zeros(format, header, column);
            UNROLLED_FOR (int word = 0; word < WORDS; word++) weights[word][v] = reader.read(codes, word, column);
        }
    }

    INLINE Ints offset(const QuantizedChunk& x, int v) const { return zero_offset<SHARED_ZERO>(zeros[v], x); }

    template <int ROWS>
    INLINE void multiply(const QuantizedChunk* x, int pass, float* out) const {
        Ints sums[ROWS][HELD_VECTORS];
        UNROLLED_FOR (int word = 0; word < WORDS; word++) {
            UNROLLED_FOR (int r = 0; r < ROWS; r++) {
                const Ints input = splat_word(x[r].values + 4 * word);
                UNROLLED_FOR (int v = 0; v < HELD_VECTORS; v++)
                    sums[r][v] = word ? Dot::add(sums[r][v], weights[word][v], input)
                                      : Dot::start(offset(x[r], v), weights[word][v], input);
            }
        }
        UNROLLED_FOR (int r = 0; r < ROWS; r++) {
            const Floats input_scale = splat(x[r].scale);
            UNROLLED_FOR (int v = 0; v < HELD_VECTORS; v++) {
                float* to = out + r * PANEL + v * LANES;
                const Floats total = to_floats(Dot::total(sums[r][v], offset(x[r], v), pass));
                store(to, fma(total, scales[v] * input_scale, load<Floats>(to)));
            }
        }
    }
};

template <class Dot, Codes CODES, bool SHARED_ZERO>
void packed_tile(const PackedTile& shared_tile) {
    using Held = HeldChunk<Dot, CODES, SHARED_ZERO>;
    const PackedTile tile = shared_tile;  // copies, which the stores below cannot be taken to change
    const PackedFormat format = *tile.weights.format;
    for (int i = 0; !tile.resume && i < tile.rows * PANEL; i += LANES) store(tile.sums + i, pinned(Ints{}));
    for (int c = 0; c < tile.weights.chunks; c++) {
        for (int at = 0; at < tile.step; at += LINE) prefetch(tile.ahead + c * tile.step + at);
        const byte* codes = tile.weights.panel + tile.weights.places[c].codes;
        for (int at = 0; tile.rows <= MAX_TILE_ROWS && at < tile.step; at += LINE) prefetch_near(codes + at);
        const byte* header = tile.weights.panel + tile.weights.places[c].header;
        const QuantizedChunk* x = tile.x + c * tile.rows;
        ROLLED_FOR (int first = 0; first < PANEL; first += HELD_VECTORS * LANES) {
            UNROLLED_FOR (int pass = 0; pass < Held::Reader::PASSES; pass++) {
                const Held held(format, codes, header, first, pass);
                int r = 0;
                ROLLED_FOR (; r + Dot::ROWS <= tile.rows; r += Dot::ROWS)
                    held.template multiply<Dot::ROWS>(x + r, pass, tile.sums + r * PANEL + first);
                ROLLED_FOR (; r < tile.rows; r++) held.template multiply<1>(x + r, pass, tile.sums + r * PANEL + first);
            }
        }
    }
}

template <class Dot, Codes CODES>
void any_packed_tile(const PackedTile& tile) {
    if (tile.weights.format->shared_zero >= 0) return packed_tile<Dot, CODES, true>(tile);
    if constexpr (CODES != BOOK_NIBBLES) packed_tile<Dot, CODES, false>(tile);
}

template <class Dot>
void set_packed_kernels(Isa& isa) {
    isa.packed[NIBBLES] = any_packed_tile<Dot, NIBBLES>;
    isa.packed[BOOK_NIBBLES] = any_packed_tile<Dot, BOOK_NIBBLES>;
    isa.packed[BYTES] = any_packed_tile<Dot, BYTES>;
}

inline void quantize(const float* x, Index chunks, const PackedFormat& format, QuantizedChunk* out, Index stride) {
    const int zero = format.shared_zero < 0 ? 1 : format.shared_zero;
    for (Index c = 0; c < chunks; c++, x += CHUNK, out += stride) {
        Floats peaks{}, total{};
        UNROLLED_FOR (int i = 0; i < CHUNK; i += LANES) peaks = larger(magnitude(load<Floats>(x + i)), peaks);
        const float peak = reduce_max(peaks);
        const Floats inverse = splat(peak > 1e-30f ? 127 / peak : 0);
        UNROLLED_FOR (int i = 0; i < CHUNK; i += LANES) {
            const Floats shifted = fma(load<Floats>(x + i), inverse, splat(ROUNDER));
            store_low_bytes(out->values + i, Ints(shifted));
            total += shifted - ROUNDER;
        }
        const float sum = reduce_sum(total);
        const bool finite = sum == sum;  // an input that is not must spoil the result, as it would in floats
        out->scale = finite ? peak * (format.unit / 127) : sum;
        out->offset = finite ? -zero * int32_t(sum) : 0;
    }
}

inline void dequantize(const PackedSlab& slab, float* panel) {
    const PackedFormat& format = *slab.format;
    for (int c = 0; c < slab.chunks; c++, panel += CHUNK * PANEL) {
        const byte *codes = slab.panel + slab.places[c].codes, *header = slab.panel + slab.places[c].header;
        for (int column = 0; column < PANEL; column += LANES) {
            const Floats scales = load_scales(format, header, column);
            const Ints zeros =
                format.shared_zero < 0 ? load_zeros(format, header, column) : format.shared_zero + Ints{};
            for (int word = 0; word < WORDS; word++) {
                const Ints four = format.codes == BYTES ? load_codes<BYTES>(codes, word, column)
                                                        : load_codes<NIBBLES>(codes, word, column);
                UNROLLED_FOR (int i = 0; i < 4; i++) {
                    const Ints code = four >> 8 * i & 0xff;
                    store(panel + panel_index(F32, 4 * word + i, column),
                          (format.code_book ? gather(format.code_book, code) : to_floats(code - zeros)) * scales);
                }
            }
        }
    }
}

}  // namespace
}  // namespace engine
