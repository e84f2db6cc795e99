// Tiles of packed weights times int8 inputs.
#pragma once

#include "simd/packed_reader.h"

namespace engine {
namespace {

// Without VNNI, products are summed in 16 bits. That holds levels of four bits. It holds five or six if the sum WRAPS:
// it starts from the zero point's share, and so ends in range.
struct ShortDot {
    static constexpr bool WHOLE_BYTES = false;
    static constexpr int ROWS = 2;
    template <bool WRAPS>
    static INLINE Ints start(Ints offset, Ints weights, Ints x) {
        return WRAPS ? add(offset, weights, x) : Ints(multiply_byte_pairs(weights, x));
    }
    static INLINE Ints add(Ints sum, Ints weights, Ints x) {
        return pinned(Ints(WrappingShorts(sum) + WrappingShorts(multiply_byte_pairs(weights, x))));
    }
    template <bool WRAPS>
    static INLINE Ints total(Ints sum, Ints offset, int) {
        return multiply_short_pairs(sum, 0x00010001 + Ints{}) + (WRAPS ? Ints{} : offset);
    }
};

// Levels of eight bits would overflow ShortDot, so they are multiplied as 16-bit integers: a word's even bytes in one
// pass and its odd bytes in another. The inputs get 16 bits for nothing.
struct WideDot {
    template <bool>
    static INLINE Ints start(Ints, Ints weights, Ints x) {
        return multiply_short_pairs(weights, x);
    }
    static INLINE Ints add(Ints sum, Ints weights, Ints x) { return pinned(sum + multiply_short_pairs(weights, x)); }
    template <bool>
    static INLINE Ints total(Ints sum, Ints offset, int pass) {
        return pass ? sum : sum + offset;
    }
};

template <int PARTS, int PASSES>
struct QuantizedChunk {
    struct Part {
        int32_t offset;  // -sum(values), times the zero point if all columns share it; two shorts if the sum wraps
        float sum;       // of the rounded inputs
    };

    int8_t values[WORDS][PASSES][4];  // four bytes or two shorts
    float scale;
    Part parts[PARTS];
};

// The arithmetic of one format. Every tile is built from it, and so gives the same bits.
template <class ByteDot, Coding CODING, Shift SHIFT>
struct Scheme {
    static constexpr int BITS = CODING.bits, PARTS = CODING.parts, PART_WORDS = WORDS / PARTS, ROWS = ByteDot::ROWS;
    static constexpr bool WIDE = !ByteDot::WHOLE_BYTES && CODING.level_bits == 8;
    static constexpr int PASSES = WIDE ? 2 : 1, CENTER = CODING.center();
    static constexpr bool OFFSET = SHIFT == OFFSETS, WRAPS = !ByteDot::WHOLE_BYTES && CENTER;
    static constexpr float LARGEST_INPUT = WIDE ? INT16_MAX : INT8_MAX;
    static constexpr Headers USUAL_HEADERS = usual_headers(CODING, SHIFT);
    using Dot = std::conditional_t<WIDE, WideDot, ByteDot>;
    using Inputs = QuantizedChunk<PARTS, PASSES>;

    static INLINE Ints inputs(const Inputs& x, int word, int pass) { return splat_word(x.values[word][pass]); }
    static INLINE Ints table(const PackedFormat& format) { return load<Ints>(format.levels); }

    // What a pass multiplies.
    static INLINE Ints levels(const byte* codes, int word, int column, Ints table, int pass) {
        const Ints four = load_codes<BITS>(codes, word, column),
                   bytes = CODING.looks_up() ? look_up(table, four) : four;
        return !WIDE ? bytes : pass ? Ints(WrappingShorts(bytes) >> 8) : bytes & 0x00ff00ff;
    }

    static INLINE Ints zeros(const auto& reader, GroupPlace place, int v) {
        return SHIFT == ZEROS ? reader.zeros(place, v) : Ints{};
    }

    static INLINE Ints offset(Ints zeros, const Inputs& x, int part) {
        if (OFFSET && !CENTER) return Ints{};
        const Ints shared = splat_word(&x.parts[part].offset);
        return SHIFT != ZEROS ? shared : WIDE ? zeros * shared : multiply_short_pairs(zeros, shared);
    }

    static INLINE Ints add(Ints sum, bool first, Ints offset, Ints levels, Ints x) {
        return first ? Dot::template start<WRAPS>(offset, levels, x) : Dot::add(sum, levels, x);
    }

    static INLINE Floats finish(Floats out, Ints sum, Ints zeros, const Factors& factors, int v, const Inputs& x,
                                int part, int pass) {
        const Floats total = to_floats(Dot::template total<WRAPS>(sum, offset(zeros, x, part), pass));
        out = fma(total, factors.scales[v] * splat(x.scale), out);
        return OFFSET && pass == 0 ? fma(factors.offsets[v], splat(x.parts[part].sum), out) : out;
    }

    static void quantize(const float* x, Index chunks, const PackedFormat& format, byte* to, Index stride) {
        const int zero = SHIFT == ZEROS ? 1 : OFFSET ? CENTER : format.shared_zero;
        Floats second_pairs;
        UNROLLED_FOR (int i = 0; i < LANES; i++) second_pairs[i] = i / 2 % 2;
        for (Inputs* out = reinterpret_cast<Inputs*>(to); chunks > 0; chunks--, x += CHUNK, out += stride) {
            Floats peaks{}, totals[PARTS]{};
            UNROLLED_FOR (int i = 0; i < CHUNK; i += LANES) peaks = larger(magnitude(load<Floats>(x + i)), peaks);
            const float peak = reduce_max(peaks);
            const Floats inverse = splat(peak > 1e-30f ? LARGEST_INPUT / peak : 0);
            UNROLLED_FOR (int i = 0; i < CHUNK; i += LANES) {
                const Floats shifted = fma(load<Floats>(x + i), inverse, splat(ROUNDER));
                if constexpr (WIDE) {
                    Words by_pass;
                    UNROLLED_FOR (int at = 0; at < LANES; at++)
                        by_pass[at] = Words(shifted)[at / 4 * 4 + at % 2 * 2 + at / 2 % 2];
                    store(&out->values[i / 4], __builtin_convertvector(by_pass, Halves));
                } else {
                    store_low_bytes(reinterpret_cast<int8_t*>(&out->values) + i, Ints(shifted));
                }
                totals[i * PARTS / CHUNK] += shifted - ROUNDER;
            }
            out->scale = peak * (format.unit / LARGEST_INPUT);
            UNROLLED_FOR (int part = 0; part < PARTS; part++) {
                const float sum = reduce_sum(totals[part]);
                if (sum != sum) {  // an input that is not finite must spoil the result, as it would in floats
                    out->scale = sum;
                    out->parts[part] = {};
                    continue;
                }
                const int32_t high = WRAPS ? -zero * int32_t(reduce_sum(totals[part] * second_pairs)) : 0;
                const int32_t low = -zero * int32_t(sum) - high;
                out->parts[part] = {WRAPS ? high << 16 | (low & 0xffff) : low, sum * peak * (1 / LARGEST_INPUT)};
            }
        }
    }
};

// One chunk of some columns, unpacked once and held in registers while the rows pass by.
template <class S>
struct HeldChunk {
    Ints weights[WORDS][HELD_VECTORS], zeros[HELD_VECTORS];
    Factors factors[S::PARTS];  // the first HELD_VECTORS of each

    INLINE void unpack(const PackedFormat& format, const byte* codes, int first, int pass) {
        const Ints table = S::table(format);
        UNROLLED_FOR (int v = 0; v < HELD_VECTORS; v++)
            UNROLLED_FOR (int word = 0; word < WORDS; word++)
                weights[word][v] = S::levels(codes, word, (first + v) * LANES, table, pass);
    }

    template <int ROWS>
    INLINE void multiply(const S::Inputs* x, int pass, float* out) const {
        UNROLLED_FOR (int part = 0; part < S::PARTS; part++) {
            Ints sums[ROWS][HELD_VECTORS]{};
            UNROLLED_FOR (int step = 0; step < S::PART_WORDS; step++) {
                const int word = part * S::PART_WORDS + step;
                UNROLLED_FOR (int r = 0; r < ROWS; r++) {
                    const Ints input = S::inputs(x[r], word, pass);
                    UNROLLED_FOR (int v = 0; v < HELD_VECTORS; v++)
                        sums[r][v] =
                            S::add(sums[r][v], step == 0, S::offset(zeros[v], x[r], part), weights[word][v], input);
                }
            }
            UNROLLED_FOR (int r = 0; r < ROWS; r++) {
                Floats totals[HELD_VECTORS];
                UNROLLED_FOR (int v = 0; v < HELD_VECTORS; v++)
                    totals[v] = S::finish(load<Floats>(out + r * PANEL + v * LANES), sums[r][v], zeros[v],
                                          factors[part], v, x[r], part, pass);
                UNROLLED_FOR (int v = 0; v < HELD_VECTORS; v++) store(out + r * PANEL + v * LANES, totals[v]);
            }
        }
    }
};

template <class S, class Held = HeldChunk<S>>
void packed_tile(const PackedTile& shared_tile) {
    const PackedTile tile = shared_tile;  // copies, which the stores below cannot be taken to change
    const PackedFormat format = *tile.weights.format;
    FactorReader reader(format, tile.weights.panel);
    for (int i = 0; !tile.resume && i < tile.rows * PANEL; i += LANES) store(tile.sums + i, pinned(Ints{}));
    for (int c = 0; c < tile.weights.chunks; c++) {
        for (int at = 0; at < tile.step; at += LINE) prefetch(tile.ahead + c * tile.step + at);
        const ChunkPlace place = tile.weights.places[c];
        const byte* codes = tile.weights.panel + place.codes;
        for (int at = 0; tile.rows <= MAX_TILE_ROWS && at < tile.step; at += LINE) prefetch_near(codes + at);
        const auto* x = reinterpret_cast<const S::Inputs*>(tile.x) + c * tile.rows;
        Factors factors[S::PARTS];
        ROLLED_FOR (int part = 0; part < S::PARTS; part++)
            read_factors<S::OFFSET>(reader, place.parts[part], S::CENTER, factors[part]);
        ROLLED_FOR (int first = 0; first < PANEL_VECTORS; first += HELD_VECTORS) {
            Held held;
            UNROLLED_FOR (int v = 0; v < HELD_VECTORS; v++) {
                held.zeros[v] = S::zeros(reader, place.parts[0], first + v);
                UNROLLED_FOR (int part = 0; part < S::PARTS; part++) {
                    held.factors[part].scales[v] = factors[part].scales[first + v];
                    held.factors[part].offsets[v] = factors[part].offsets[first + v];
                }
            }
            float* sums = tile.sums + first * LANES;
            UNROLLED_FOR (int pass = 0; pass < S::PASSES; pass++) {
                held.unpack(format, codes, first, pass);
                int r = 0;
                ROLLED_FOR (; r + S::ROWS <= tile.rows; r += S::ROWS)
                    held.template multiply<S::ROWS>(x + r, pass, sums + r * PANEL);
                ROLLED_FOR (; r < tile.rows; r++) held.template multiply<1>(x + r, pass, sums + r * PANEL);
            }
        }
    }
}

// Calls body.operator()<S>() with the format's scheme.
template <class Dot, size_t I = 0, class Body>
void with_scheme(const PackedFormat& format, Body body) {
    if constexpr (I < std::size(CODINGS)) {
        constexpr Coding CODING = CODINGS[I];
        if (format.coding != CODING) return with_scheme<Dot, I + 1>(format, body);
        if (format.shift == SHARED_ZERO) return body.template operator()<Scheme<Dot, CODING, SHARED_ZERO>>();
        if constexpr (CODING.takes_zeros())
            if (format.shift == ZEROS) return body.template operator()<Scheme<Dot, CODING, ZEROS>>();
        body.template operator()<Scheme<Dot, CODING, OFFSETS>>();
    }
}

template <class Dot>
PackedKernel packed_kernel(const PackedFormat& format) {
    PackedKernel kernel{};
    with_scheme<Dot>(format, [&]<class S> { kernel = {sizeof(typename S::Inputs), S::quantize, packed_tile<S>}; });
    return kernel;
}

}  // namespace
}  // namespace engine
