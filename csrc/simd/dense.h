// The dense tile, which serves linear layers and both halves of attention.
#pragma once

namespace engine {
namespace {

// A format reads a strip two inputs at a time, in STEPS multiply-adds.
template <Type TYPE>
struct Widened {
    static constexpr Type WEIGHT = TYPE, INPUT = F32;
    static constexpr int STEPS = 2;

    static INLINE Floats weights(const byte* pair, int step, int column) {
        if constexpr (TYPE == BF16) {
            const Words both = load<Words>(pair + 4 * column);
            return Floats(step ? both & 0xffff0000 : both << 16);
        }
        const byte* from = pair + (step * STRIP + column) * size_of(TYPE);
        return TYPE == F16 ? from_float16(load<Halves>(from)) : load<Floats>(from);
    }

    static INLINE Floats add(Floats sum, Floats weights, Floats x) { return accumulate(sum, weights, x); }
};

template <class Format, int ROWS, int VECTORS>
INLINE void dense_columns(const DenseTile& tile, int first) {
    constexpr Index PAIR_BYTES = 2 * STRIP * size_of(Format::WEIGHT), RUN_BYTES = STRIP * size_of(Format::INPUT);
    float* const out = tile.sums + first;
    const Index stride = tile.stride, pitch = tile.pitch;
    // Prefetches are spread over all the tiles and all their passes, so that memory works steadily behind them.
    constexpr int PAIRS = STRIP / 2, PASSES = PANEL / (VECTORS * LANES), AHEAD_BYTES = 2 * strip_bytes(Format::WEIGHT);
    const unsigned parts = tile.shares * PASSES, part = tile.share * PASSES + first / (VECTORS * LANES);
    const unsigned portion = AHEAD_BYTES / parts, advance = portion / PAIRS;
    unsigned prefetched = AHEAD_BYTES * tile.depth * part / parts;

    Floats sums[ROWS][VECTORS];
    UNROLLED_FOR (int r = 0; r < ROWS; r++)
        UNROLLED_FOR (int v = 0; v < VECTORS; v++) sums[r][v] = Floats{};
    if (tile.resume) {
        UNROLLED_FOR (int r = 0; r < ROWS; r++)
            UNROLLED_FOR (int v = 0; v < VECTORS; v++) sums[r][v] = load<Floats>(out + r * stride + v * LANES);
    }
    for (int i = 0; i < tile.depth; i++, prefetched += portion) {
        const byte* x = tile.x + i * ROWS * RUN_BYTES;
        const byte* const strips[] = {tile.strips[2 * i + first / STRIP], tile.strips[2 * i + 1]};
        const byte* ahead = tile.ahead[prefetched / AHEAD_BYTES] + prefetched % AHEAD_BYTES;
        ROLLED_FOR (int pair = 0; pair < PAIRS; pair++, ahead += advance) {
            for (int line = 0; line < ceil_div(2 * PAIR_BYTES, PASSES); line += LINE) prefetch(ahead + line);
            UNROLLED_FOR (int step = 0; step < Format::STEPS; step++) {
                // A pair is read again for its second step, as no register is free to keep it.
                asm volatile("" ::: "memory");
                Floats weights[VECTORS];
                UNROLLED_FOR (int v = 0; v < VECTORS; v++) {
                    const byte* from = strips[v * LANES / STRIP] + pair * pitch;
                    weights[v] = Format::weights(from, step, (first + v * LANES) % STRIP);
                }
                UNROLLED_FOR (int r = 0; r < ROWS; r++) {
                    const Floats input = splat(load<float>(x + r * RUN_BYTES + 4 * (pair * Format::STEPS + step)));
                    UNROLLED_FOR (int v = 0; v < VECTORS; v++) sums[r][v] = Format::add(sums[r][v], weights[v], input);
                }
            }
        }
    }
    UNROLLED_FOR (int r = 0; r < ROWS; r++)
        UNROLLED_FOR (int v = 0; v < VECTORS; v++) store(out + r * stride + v * LANES, sums[r][v]);
}

template <class Format, int ROWS>
__attribute__((noinline)) void dense_rows(const DenseTile& tile) {
    constexpr int VECTORS = tile_vectors(ROWS, REGISTERS);
    ROLLED_FOR (int first = 0; first < PANEL; first += VECTORS * LANES)
        dense_columns<Format, ROWS, VECTORS>(tile, first);
}

template <class Format>
DenseKernel dense_kernel() {
    constexpr int ONE_PASS_ROWS = std::min(DENSE_ROWS, (REGISTERS - 2) / (PANEL / LANES) - 1);
    return {Format::INPUT, DENSE_ROWS, ONE_PASS_ROWS, [](const DenseTile& tile) {
                with_rows<DENSE_ROWS>(tile.rows, [&]<int ROWS> { dense_rows<Format, ROWS>(tile); });
            }};
}

// `convert` turns a vector of floats into the target's.
template <auto convert>
void narrow(const float* x, Index count, Index runs, byte* out, Index stride) {
    for (Index run = 0; run < runs; run++) {
        UNROLLED_FOR (int v = 0; v < STRIP / LANES; v++) {
            const Index at = run * STRIP + v * LANES;
            const auto converted = convert(load_some(x + at, count - at));
            store(out + run * stride + v * sizeof converted, converted);
        }
    }
}

inline Floats to_float32(Floats value) { return value; }

inline Halves to_bfloat16(Floats value) {
    const Words bits = Words(value), nearest_even = bits + 0x7fff + (bits >> 16 & 1);
    return __builtin_convertvector((value == value ? nearest_even : bits | 0x400000) >> 16, Halves);
}

}  // namespace
}  // namespace engine
