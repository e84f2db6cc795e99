// Tiles of packed weights times int8 inputs, and the exact way: dequantizing a slab for the dense tile.
#pragma once

namespace engine {
namespace {

constexpr int WORDS = CHUNK / 4;  // a word holds four inputs of one column
constexpr int32_t LOW_NIBBLES = 0x0f0f0f0f;

// Word w of a chunk's columns. Nibbles keep words w and w + WORDS / 2 in the low and the high halves of the same bytes.
template <Codes CODES>
INLINE Ints load_codes(const byte* codes, int low_word, bool high, int column) {
    if constexpr (CODES == BYTES) return load<Ints>(codes + 4 * ((low_word + high * WORDS / 2) * PANEL + column));
    const Ints both = load<Ints>(codes + 4 * (low_word * PANEL + column));
    return (high ? both >> 4 : both) & LOW_NIBBLES;
}

INLINE Floats load_scales(const PackedFormat& format, const byte* header, int column) {
    if (format.scale_type == F16) return from_float16(load<Halves>(header + 2 * column));
    if (format.scale_type == F32) return load<Floats>(header + 4 * column);
    return Floats(__builtin_convertvector(load<Halves>(header + 2 * column), Words) << 16);
}

INLINE Ints load_zeros(const PackedFormat& format, const byte* header, int column) {
    return widen_bytes(header + PANEL * size_of(format.scale_type) + column);
}

// Without VNNI, a chunk's products are summed in 16 bits. That holds weights of four bits, so wider ones take two passes.
struct ShortDot {
    static constexpr bool WHOLE_BYTES = false;
    static INLINE Ints start(Ints) { return Ints{}; }
    static INLINE Ints add(Ints sum, Ints weights, Ints x) {
        return pinned(Ints(Shorts(sum) + multiply_byte_pairs(weights, x)));
    }
    static INLINE Ints total(Ints sum, Ints offset, int pass) {
        return pass ? multiply_short_pairs(sum, 0x00100010 + Ints{})
                    : multiply_short_pairs(sum, 0x00010001 + Ints{}) + offset;
    }
};

template <class Dot, Codes CODES, bool SHARED_ZERO, int ROWS, int VECTORS>
INLINE void packed_chunk(const PackedFormat& format, const byte* codes, const byte* header, const QuantizedChunk* x,
                         int first, float* out) {
    constexpr int PASSES = Dot::WHOLE_BYTES || CODES == NIBBLES ? 1 : 2;
    Ints zeros[VECTORS] = {};
    if constexpr (!SHARED_ZERO) {
        UNROLLED for (int v = 0; v < VECTORS; v++) zeros[v] = load_zeros(format, header, first + v * LANES);
    }
    const auto offset = [&](int r, int v) __attribute__((always_inline)) {
        return SHARED_ZERO ? splat_word(&x[r].offset) : multiply_short_pairs(zeros[v], splat_word(&x[r].offset));
    };

    UNROLLED for (int pass = 0; pass < PASSES; pass++) {
        Ints sums[ROWS][VECTORS];
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = Dot::start(offset(r, v));
        ROLLED for (int word = 0; word < WORDS / 2; word++) {
            UNROLLED for (int high = 0; high < 2; high++) {
                Ints weights[VECTORS];
                UNROLLED for (int v = 0; v < VECTORS; v++) {
                    weights[v] = load_codes<CODES>(codes, word, high, first + v * LANES);
                    if constexpr (CODES == BOOK_NIBBLES) weights[v] = look_up(format.levels, weights[v]);
                    if constexpr (PASSES == 2) weights[v] = weights[v] >> 4 * pass & LOW_NIBBLES;
                }
                UNROLLED for (int r = 0; r < ROWS; r++) {
                    const Ints input = splat_word(x[r].values + 4 * (word + high * WORDS / 2));
                    UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = Dot::add(sums[r][v], weights[v], input);
                }
            }
        }
        Floats scales[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) scales[v] = load_scales(format, header, first + v * LANES);
        UNROLLED for (int r = 0; r < ROWS; r++) {
            const Floats input_scale = splat(x[r].scale);
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                float* to = out + r * PANEL + first + v * LANES;
                const Floats total = to_floats(Dot::total(sums[r][v], offset(r, v), pass));
                store(to, fma(total, scales[v] * input_scale, load<Floats>(to)));
            }
        }
    }
}

template <class Dot, Codes CODES, bool SHARED_ZERO, int ROWS>
__attribute__((noinline)) void packed_rows(const PackedTile& shared_tile) {
    constexpr int VECTORS = tile_vectors(ROWS, 2 * PACKED_ROWS);
    const PackedTile tile = shared_tile;  // copies, which the stores below cannot be taken to change
    const PackedFormat format = *tile.weights.format;
    if (!tile.resume) {
        UNROLLED for (int i = 0; i < ROWS * PANEL; i += LANES) store(tile.sums + i, pinned(Ints{}));
    }
    for (int c = 0; c < tile.weights.chunks; c++) {
        for (int at = 0; at < tile.step; at += LINE) prefetch(tile.ahead + c * tile.step + at);
        const ChunkPlace place = tile.weights.places[c];
        const byte *codes = tile.weights.panel + place.codes, *header = tile.weights.panel + place.header;
        ROLLED for (int first = 0; first < PANEL; first += VECTORS * LANES)
            packed_chunk<Dot, CODES, SHARED_ZERO, ROWS, VECTORS>(format, codes, header, tile.x + c * ROWS, first, tile.sums);
    }
}

template <class Dot, Codes CODES>
PackedKernel packed_kernel() {
    return {PACKED_ROWS, [](const PackedTile& tile) {
                with_rows<PACKED_ROWS>(tile.rows, [&]<int ROWS> {
                    if (CODES == BOOK_NIBBLES || tile.weights.format->shared_zero >= 0)
                        packed_rows<Dot, CODES, true, ROWS>(tile);
                    else
                        packed_rows<Dot, CODES, CODES == BOOK_NIBBLES, ROWS>(tile);
                });
            }};
}

template <class Dot>
void set_packed_kernels(Isa& isa) {
    isa.packed[NIBBLES] = packed_kernel<Dot, NIBBLES>();
    isa.packed[BOOK_NIBBLES] = packed_kernel<Dot, BOOK_NIBBLES>();
    isa.packed[BYTES] = packed_kernel<Dot, BYTES>();
}

inline void quantize(const float* x, Index chunks, const PackedFormat& format, QuantizedChunk* out, Index stride) {
    constexpr float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    const int zero = format.shared_zero < 0 ? 1 : format.shared_zero;
    for (Index c = 0; c < chunks; c++, x += CHUNK, out += stride) {
        Floats peaks{}, total{};
        UNROLLED for (int i = 0; i < CHUNK; i += LANES) peaks = larger(magnitude(load<Floats>(x + i)), peaks);
        const float peak = reduce_max(peaks);
        const Floats inverse = splat(peak > 1e-30f ? 127 / peak : 0);
        UNROLLED for (int i = 0; i < CHUNK; i += LANES) {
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

inline void dequantize(const PackedSlab& slab, float* strips) {
    const PackedFormat& format = *slab.format;
    for (int c = 0; c < slab.chunks; c++, strips += CHUNK * PANEL) {
        const byte *codes = slab.panel + slab.places[c].codes, *header = slab.panel + slab.places[c].header;
        for (int column = 0; column < PANEL; column += LANES) {
            const Floats scales = load_scales(format, header, column);
            const Ints zeros = format.shared_zero < 0 ? load_zeros(format, header, column) : format.shared_zero + Ints{};
            for (int word = 0; word < WORDS; word++) {
                const int low_word = word % (WORDS / 2), high = word / (WORDS / 2);
                const Ints four = format.codes == BYTES ? load_codes<BYTES>(codes, low_word, high, column)
                                                        : load_codes<NIBBLES>(codes, low_word, high, column);
                float* to = strips + (2 * high + column / STRIP) * STRIP * STRIP + 4 * low_word * STRIP + column % STRIP;
                UNROLLED for (int i = 0; i < 4; i++) {
                    const Ints code = four >> 8 * i & 0xff;
                    store(to + i * STRIP, (format.code_book ? gather(format.code_book, code) : to_floats(code - zeros)) * scales);
                }
            }
        }
    }
}

}  // namespace
}  // namespace engine
