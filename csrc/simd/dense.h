// Dense tiles: some rows times a panel of a weight, or times pages of the cache.
#pragma once

#include "simd/softmax.h"

namespace engine {
namespace {

constexpr int PAIRS = STRIP / 2, ONE_PASS_ROWS = std::min(DENSE_ROWS, (REGISTERS - 2) / (PANEL / LANES) - 1);

inline Floats to_float32(Floats value) { return value; }

inline Halves to_bfloat16(Floats value) {
    const Words bits = Words(value), nearest_even = bits + 0x7fff + (bits >> 16 & 1);
    return __builtin_convertvector((value == value ? nearest_even : bits | 0x400000) >> 16, Halves);
}

// `convert` turns a vector of floats into the target's.
template <auto convert>
void narrow(const Patch& shared_patch, Index runs, byte* out, Index stride) {
    constexpr Index BYTES = sizeof(convert(Floats{})), RUN_BYTES = STRIP / LANES * BYTES;
    const Patch patch = shared_patch;
    const auto narrow_run = [&](Index run, Index left) {
        for (Index row = 0; row < patch.rows; row++) {
            const float* from = patch.data + row * patch.stride + run * STRIP;
            byte* to = out + run * stride + row * RUN_BYTES;
            UNROLLED_FOR (int v = 0; v < STRIP / LANES; v++)
                store(to + v * BYTES, convert(load_some(from + v * LANES, left - v * LANES)));
        }
    };
    Index run = 0;
    for (; run < patch.width / STRIP; run++) narrow_run(run, STRIP);
    for (; run < runs; run++) narrow_run(run, patch.width - run * STRIP);
}

// A format reads a strip two inputs at a time, in STEPS multiply-adds.
template <Type TYPE>
struct Widened {
    static constexpr Type WEIGHT = TYPE, INPUT = F32;
    static constexpr int STEPS = 2;
    static constexpr auto to_input = to_float32;

    static INLINE void to_inputs(const Patch& weights, byte* out) {
        narrow<to_float32>(weights, weights.width / STRIP, out, weights.rows * STRIP * sizeof(float));
    }

    static INLINE Floats of_bfloat16(Words both, int step) { return Floats(step ? both & 0xffff0000 : both << 16); }

    static INLINE Floats weights(const byte* pair, int step, int column) {
        if constexpr (TYPE == BF16) {
            // A pair is read again for its second step, as no register is free to keep it.
            asm volatile("" ::: "memory");
            return of_bfloat16(load<Words>(pair + 4 * column), step);
        }
        const byte* from = pair + (step * STRIP + column) * size_of(TYPE);
        if constexpr (TYPE == INT8) return to_floats(widen_signed_bytes(from));
        if constexpr (TYPE == FP8) return from_e4m3(widen_signed_bytes(from));
        return TYPE == F16 ? from_float16(load<Halves>(from)) : load<Floats>(from);
    }

    static INLINE Floats add(Floats sum, Floats weights, const byte* x, int row) {
        return accumulate_splat(sum, weights, x, row);
    }
};

// The sums of some of a tile's columns, in registers. Its vectors start at `first` and are SPACING columns apart.
template <class Format, int ROWS, int VECTORS, int SPACING = LANES>
struct Sums {
    static constexpr Index RUN_BYTES = STRIP * size_of(Format::INPUT);
    Floats values[ROWS][VECTORS];

    INLINE void start(const DenseTile& tile, int first) {
        UNROLLED_FOR (int r = 0; r < ROWS; r++)
            UNROLLED_FOR (int v = 0; v < VECTORS; v++) values[r][v] = Floats{};
        if (!tile.resumed) return;
        UNROLLED_FOR (int r = 0; r < ROWS; r++)
            UNROLLED_FOR (int v = 0; v < VECTORS; v++)
                values[r][v] = load<Floats>(tile.resumed + r * PANEL + first + v * SPACING);
    }

    // Adds a pair of inputs, which the first row has at `x`, times weights(step, vector).
    template <class Weights>
    INLINE void add(const byte* x, Weights weights) {
        UNROLLED_FOR (int step = 0; step < Format::STEPS; step++) {
            Floats held[VECTORS];
            UNROLLED_FOR (int v = 0; v < VECTORS; v++) held[v] = weights(step, v);
            UNROLLED_FOR (int r = 0; r < ROWS; r++)
                UNROLLED_FOR (int v = 0; v < VECTORS; v++)
                    values[r][v] = Format::add(values[r][v], held[v], x + r * RUN_BYTES + 4 * step, r);
        }
    }

    // The next call starts `advance` bytes on, at most MOST. Where tall tiles share the fetching, one line covers that.
    template <int MOST>
    static INLINE void prefetch_weights(const byte* from, int advance) {
        prefetch(from);
        UNROLLED_FOR (int line = LINE; line < MOST; line += LINE) {
            if (ROWS > 4 && advance <= line) return;
            prefetch(from + line);
        }
    }

    // Inputs that another thread has written come from far, and all tiles' inputs are one stream.
    static INLINE void prefetch_inputs(const byte* x, int quad, int second) {
        constexpr int BYTES = ROWS * RUN_BYTES / PAIRS;
        if constexpr (ROWS > 4)
            UNROLLED_FOR (int line = round_up(second * BYTES, LINE); line < (second + 1) * BYTES; line += LINE)
                prefetch_near(x + 2 * quad * BYTES + line);
    }

    INLINE void write(const DenseTile& tile, int first) const {
        float* out = tile.sums + first;
        const Index stride = tile.stride;
        UNROLLED_FOR (int r = 0; r < ROWS; r++, out += stride)
            UNROLLED_FOR (int v = 0; v < VECTORS; v++) store(out + v * SPACING, values[r][v]);
    }
};

// A tile with too many rows for the registers goes over its weights in several passes, of some columns each.
template <class Format, int ROWS>
struct Passes {
    static constexpr int VECTORS = tile_vectors(ROWS, REGISTERS), COLUMNS = VECTORS * LANES, COUNT = PANEL / COLUMNS;
    static constexpr Index PAIR_BYTES = 2 * STRIP * size_of(Format::WEIGHT), INPUT_BYTES = 4 * Format::STEPS;
};

// Only one that FETCHES heeds the tile's `ahead` and `later`.
template <class Format, int ROWS, bool FETCHES>
__attribute__((noinline)) void panel_tile(const PanelTile& tile) {
    using Pass = Passes<Format, ROWS>;
    constexpr int MOST_ADVANCE = 2 * Pass::PAIR_BYTES / Pass::COUNT;
    const int depth = tile.depth, step = tile.step / Pass::COUNT, advance = step / PAIRS;
    const byte* ahead = tile.ahead;
    ROLLED_FOR (int first = 0; first < PANEL; first += Pass::COLUMNS) {
        Sums<Format, ROWS, Pass::VECTORS> sums;
        sums.start(tile, first);
        const byte *x = tile.x, *weights = tile.weights + first / STRIP * Pass::PAIR_BYTES;
        for (int i = 0; i < depth; i++, x += ROWS * sums.RUN_BYTES, ahead += step) {
            // Spread over the pairs, as a burst would take all of the core's room for pending loads. Without a piece,
            // `x` stands in to save a branch.
            const byte* piece = i < tile.later.count ? tile.later.base + tile.later.numbers[i] * Pieces::BYTES : x;
            piece += first / Pass::COLUMNS * Pieces::BYTES / Pass::COUNT;
            ROLLED_FOR (int quad = 0; quad < PAIRS / 2; quad++) {
                UNROLLED_FOR (int second = 0; second < 2; second++, weights += 2 * Pass::PAIR_BYTES) {
                    const int pair = 2 * quad + second;
                    if constexpr (FETCHES) {
                        sums.template prefetch_weights<MOST_ADVANCE>(ahead + pair * advance, advance);
                        prefetch(piece + pair * Pieces::BYTES / Pass::COUNT / PAIRS);
                    }
                    sums.prefetch_inputs(x, quad, second);
                    sums.add(x + pair * Pass::INPUT_BYTES, [&](int step, int v) {
                        return Format::weights(weights + v * LANES / STRIP * Pass::PAIR_BYTES, step,
                                               first % STRIP + v * LANES % STRIP);
                    });
                }
            }
        }
        sums.write(tile, first);
    }
}

template <class Format, int ROWS>
__attribute__((noinline)) void paged_tile(const PagedTile& tile) {
    using Pass = Passes<Format, ROWS>;
    constexpr Index AHEAD_BYTES = ceil_div(2 * Pass::PAIR_BYTES, Pass::COUNT);
    ROLLED_FOR (int first = 0; first < PANEL; first += Pass::COLUMNS) {
        Sums<Format, ROWS, Pass::VECTORS> sums;
        sums.start(tile, first);
        const byte* x = tile.x;
        for (int i = 0; i < tile.depth; i++, x += ROWS * sums.RUN_BYTES) {
            const byte* const strips[] = {tile.strips[2 * i + first / STRIP], tile.strips[2 * i + 1]};
            const byte* ahead = tile.ahead[i] + first / Pass::COLUMNS * PAIRS * AHEAD_BYTES;
            ROLLED_FOR (int pair = 0; pair < PAIRS; pair++) {
                for (int line = 0; line < AHEAD_BYTES; line += LINE) prefetch(ahead + pair * AHEAD_BYTES + line);
                sums.add(x + pair * Pass::INPUT_BYTES, [&](int step, int v) {
                    return Format::weights(strips[v * LANES / STRIP] + pair * Pass::PAIR_BYTES, step,
                                           first % STRIP + v * LANES % STRIP);
                });
            }
        }
        if constexpr (Format::INPUT == INT16)
            UNROLLED_FOR (int r = 0; r < ROWS; r++)
                UNROLLED_FOR (Floats& sum : sums.values[r]) sum = to_floats(Ints(sum)) * load<float>(x + 4 * r);
        sums.write(tile, first);
    }
}

template <class Format>
DenseKernel paged_kernel() {
    return {.input = Format::INPUT,
            .rows = DENSE_ROWS,
            .one_pass_rows = ONE_PASS_ROWS,
            .panel = nullptr,
            .compact = nullptr,
            .paged =
                [](const PagedTile& tile) {
                    with_rows<DENSE_ROWS>(tile.rows, [&]<int ROWS> { paged_tile<Format, ROWS>(tile); });
                },
            .softmax = softmax<Format>};
}

template <class Format>
DenseKernel dense_kernel() {
    DenseKernel kernel = paged_kernel<Format>();
    kernel.panel = [](const PanelTile& tile) {
        with_rows<DENSE_ROWS>(tile.rows, [&]<int ROWS> {
            if (tile.step == 0 && tile.later.count == 0) return panel_tile<Format, ROWS, false>(tile);
            panel_tile<Format, ROWS, true>(tile);
        });
    };
    return kernel;
}

}  // namespace
}  // namespace engine
