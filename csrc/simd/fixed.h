// bfloat16 weights times inputs in 16-bit integers, of which some processors multiply more in a cycle than of floats.
// They define `add_short_pairs`, which adds two products to each of a vector's sums.
#pragma once

#include "simd/fixed_format.h"
#include "simd/stream.h"

namespace engine {
namespace {

constexpr int QUADS = CHUNK / 4, FIXED_ROWS = REGISTERS / 2 / PANEL_VECTORS;  // half of the registers hold sums

// A column's unit is the power of two that puts its largest weight's eight bits at the top of FixedWeights::BITS.
inline void fix_weights(const uint16_t* plain, FixedWeights& out) {
    const auto both = [&](int pair, int v) { return load<Ints>(plain + panel_index(BF16, 2 * pair, v * LANES)); };
    const auto higher = [](Ints a, Ints b) { return a > b ? a : b; };
    for (int v = 0; v < PANEL_VECTORS; v++) {
        Ints top = FixedWeights::BITS + Ints{};  // so that the unit is a normal number
        for (int pair = 0; pair < 2 * QUADS; pair++)
            top = higher(top, higher(both(pair, v) >> 7 & 0xff, both(pair, v) >> 23 & 0xff));
        const Ints unit = top - (FixedWeights::BITS - 1);
        const Floats inverse = Floats((254 - unit) << 23);
        // A weight that is not finite makes the unit infinite, and so spoils its output as it would in floats.
        store_low_bytes(reinterpret_cast<int8_t*>(out.exponents) + v * LANES, top == 0xff ? top : unit);

        for (int quad = 0; quad < QUADS; quad++) {
            Words magnitudes{}, codes{};
            UNROLLED_FOR (int input = 0; input < 4; input++) {
                const Words pair = Words(both(2 * quad + input / 2, v));
                const Words bits = input % 2 ? pair & 0xffff0000 : pair << 16;
                const Ints shift = higher(Ints(bits >> 23 & 0xff) - top + FixedWeights::MAX_SHIFT, Ints{});
                const int place = 8 * FixedWeights::place(input);
                const Words whole = Words(fma(magnitude(Floats(bits)), inverse, splat(ROUNDER)));
                magnitudes |= (whole >> shift & 0xff) << place;
                codes |= (Words(shift) | bits >> 31 << 3) << place;
            }
            store(out.quads[quad].magnitudes + v * VECTOR_BYTES, magnitudes);
            uint8_t* shared = out.quads[quad].codes + FixedWeights::code_offset(v * LANES);
            const int shift = FixedWeights::code_shift(v * LANES);
            store(shared, shift ? load<Words>(shared) | codes << shift : codes);
        }
    }
}

inline void fix_inputs(const float* x, Index width, FixedInputs* out, Index stride) {
    // The magnitudes add up to at most this, so that a chunk's products with any weights fit 32 bits.
    constexpr float MOST_IN_ALL = 1 << (31 - FixedWeights::BITS), MOST = INT16_MAX;
    for (; width > 0; width -= CHUNK, x += CHUNK, out += stride) {
        Floats values[CHUNK / LANES], peaks{}, total{};
        UNROLLED_FOR (int i = 0; i < CHUNK / LANES; i++) {
            values[i] = load_some(x + i * LANES, width - i * LANES);
            peaks = larger(magnitude(values[i]), peaks);
            total = fma(magnitude(values[i]), splat(1 / MOST_IN_ALL), total);
        }
        // std::max keeps its first argument's NaN: an input that is not finite must spoil the result.
        const float unit = std::max(std::max(reduce_sum(total), reduce_max(peaks) * (1 / MOST)), 0x1p-120f);
        const Floats inverse = splat(1 / unit);
        UNROLLED_FOR (int i = 0; i < CHUNK / LANES; i++)
            store(out->values + i * LANES,
                  __builtin_convertvector(Words(fma(values[i], inverse, splat(ROUNDER))), Halves));
        out->unit = unit;
    }
}

// A chunk's weights as whole integers, two inputs to a word.
struct RestoredWeights {
    Ints pairs[2 * QUADS][PANEL_VECTORS];
};

INLINE void restore(const FixedWeights::Quad& quad, int v, Ints& first, Ints& second) {
    static constexpr int8_t FACTORS[16] = {1, 2, 4, 8, 16, 32, 64, 0, -1, -2, -4, -8, -16, -32, -64, 0};
    const Ints codes =
        load<Ints>(quad.codes + FixedWeights::code_offset(v * LANES)) >> FixedWeights::code_shift(v * LANES) &
        LOW_NIBBLES;
    const Ints factors = look_up(repeat_16_bytes(reinterpret_cast<const uint8_t*>(FACTORS)), codes);
    const Ints magnitudes = load<Ints>(quad.magnitudes + v * VECTOR_BYTES), even = factors & 0x00ff00ff;
    first = Ints(multiply_byte_pairs(magnitudes, even));
    second = Ints(multiply_byte_pairs(magnitudes, factors ^ even));
}

// One chunk's sums for some rows.
template <int ROWS>
struct FixedSums {
    const FixedInputs* x;
    Ints values[ROWS][PANEL_VECTORS];

    INLINE void add(int pair, int v, Ints weights, bool first) {
        UNROLLED_FOR (int r = 0; r < ROWS; r++) {
            const Ints inputs = splat_word(x[r].values + 2 * pair);
            values[r][v] =
                first ? pinned(multiply_short_pairs(weights, inputs)) : add_short_pairs(values[r][v], weights, inputs);
        }
    }

    INLINE void add_to(float* out, const Floats* units) const {
        UNROLLED_FOR (int r = 0; r < ROWS; r++)
            UNROLLED_FOR (int v = 0; v < PANEL_VECTORS; v++) {
                float* to = out + r * PANEL + v * LANES;
                store(to, fma(to_floats(values[r][v]) * units[v], splat(x[r].unit), load<Floats>(to)));
            }
    }
};

// A chunk's first rows restore its weights in registers, and keep them if there are more rows.
template <int ROWS, bool KEEPS>
INLINE void first_rows(const FixedWeights& weights, RestoredWeights& kept, const Floats* units, const FixedInputs* x,
                       float* out, const byte* end) {
    FixedSums<ROWS> sums{x, {}};
    const StreamAhead<sizeof weights> ahead(reinterpret_cast<const byte*>(&weights), end);
    UNROLLED_FOR (int quad = 0; quad < QUADS; quad++) {
        ahead.fetch(quad, QUADS);
        UNROLLED_FOR (int v = 0; v < PANEL_VECTORS; v++) {
            Ints pairs[2];
            restore(weights.quads[quad], v, pairs[0], pairs[1]);
            UNROLLED_FOR (int i = 0; i < 2; i++) {
                if constexpr (KEEPS) kept.pairs[2 * quad + i][v] = pairs[i];
                sums.add(2 * quad + i, v, pairs[i], false);
            }
        }
    }
    sums.add_to(out, units);
}

template <int ROWS>
INLINE void more_rows(const RestoredWeights& kept, const Floats* units, const FixedInputs* x, float* out,
                      const byte* ahead, int advance) {
    FixedSums<ROWS> sums;
    sums.x = x;
    asm volatile("" ::: "memory");  // or the compiler hoists the weights' loads, only to spill them
    UNROLLED_FOR (int pair = 0; pair < 2 * QUADS; pair++) {
        if (pair % 2) prefetch(ahead + pair / 2 * advance);
        UNROLLED_FOR (int v = 0; v < PANEL_VECTORS; v++) sums.add(pair, v, pinned(kept.pairs[pair][v]), pair == 0);
    }
    sums.add_to(out, units);
}

inline void fixed_tile(const FixedTile& shared_tile) {
    constexpr int ROWS = FIXED_ROWS, PIECE_ROWS = 6;
    const FixedTile tile = shared_tile;  // copies, which the stores below cannot be taken to change
    Pieces later = *tile.later;
    const int share = ceil_div(tile.step, std::max((tile.rows - 1) / ROWS, 1)), advance = ceil_div(share, QUADS);
    RestoredWeights kept;
    Floats units[PANEL_VECTORS];
    for (int i = 0; !tile.resume && i < tile.rows * PANEL; i += LANES) store(tile.sums + i, pinned(Ints{}));
    for (int c = 0; c < tile.chunks; c++) {
        const FixedWeights& weights = tile.weights[c];
        const FixedInputs* x = tile.x + c * tile.rows;
        const byte* ahead = tile.ahead + c * tile.step;
        UNROLLED_FOR (int v = 0; v < PANEL_VECTORS; v++)
            units[v] = Floats(widen_bytes(reinterpret_cast<const byte*>(weights.exponents) + v * LANES) << 23);
        if (tile.rows <= ROWS) {
            with_rows<ROWS>(tile.rows,
                            [&]<int FEW> { first_rows<FEW, false>(weights, kept, units, x, tile.sums, tile.end); });
            continue;
        }
        first_rows<ROWS, true>(weights, kept, units, x, tile.sums, tile.end);
        int r = ROWS;
        ROLLED_FOR (; r + ROWS <= tile.rows; r += ROWS) {
            if (later.count > 0 && (r - ROWS) % PIECE_ROWS < ROWS) {
                const byte* piece = later.base + *later.numbers++ * Pieces::BYTES;
                UNROLLED_FOR (int at = 0; at < Pieces::BYTES; at += LINE) prefetch(piece + at);
                later.count--;
            }
            more_rows<ROWS>(kept, units, x + r, tile.sums + r * PANEL, ahead, advance);
            ahead += share;
        }
        with_rows<ROWS - 1>(tile.rows - r, [&]<int REST> {
            more_rows<REST>(kept, units, x + r, tile.sums + r * PANEL, ahead, advance);
        });
    }
    *tile.later = later;
}

inline Isa with_fixed_tile(Isa isa) {
    isa.fixed = {fix_weights, fix_inputs, fixed_tile};
    return isa;
}

}  // namespace
}  // namespace engine
