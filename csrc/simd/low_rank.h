// The two thin products of a LoRA adapter. Each sum has one order, however many rows share a tile.
#pragma once

#include "simd/vector.h"

namespace engine {
namespace {

// As `load_some`, from element `first` of weights of any floating type.
template <Type TYPE>
INLINE Floats widen_some(const byte* weights, Index first, Index count) {
    const byte* from = weights + first * size_of(TYPE);
    if constexpr (TYPE == F32) return load_some(reinterpret_cast<const float*>(from), count);
    Halves halves{};
    if (count >= LANES) [[likely]]
        halves = load<Halves>(from);
    else if (count > 0)
        std::memcpy(&halves, from, count * size_of(TYPE));
    return TYPE == F16 ? from_float16(halves) : Floats(__builtin_convertvector(halves, Words) << 16);
}

template <Type TYPE>
void shrink(const LowRankTile& tile) {
    constexpr int RANKS = REGISTERS / 8;
    with_rows<LowRankTile::ROWS>(tile.rows, [&]<int ROWS>() {
        for (Index first = 0; first < tile.rank; first += RANKS) {
            Floats sums[ROWS][RANKS] = {};
            const auto add = [&](Index i, Index left) __attribute__((always_inline)) {
                UNROLLED_FOR (int k = 0; k < RANKS; k++) {
                    const Index row = std::min(first + k, tile.rank - 1);
                    const Floats weights = widen_some<TYPE>(tile.weights, row * tile.stride + i, left);
                    prefetch(tile.weights + ((row + 2 * RANKS) * tile.stride + i) * size_of(TYPE));
                    UNROLLED_FOR (int r = 0; r < ROWS; r++)
                        sums[r][k] = fma(weights, load_some(tile.wide[r] + i, left), sums[r][k]);
                }
            };
            Index i = 0;
            for (; i + LANES <= tile.width; i += LANES) add(i, LANES);
            if (i < tile.width) add(i, tile.width - i);
            UNROLLED_FOR (int r = 0; r < ROWS; r++)
                UNROLLED_FOR (int k = 0; k < RANKS; k++)
                    if (first + k < tile.rank) tile.thin[r][first + k] = reduce_sum(sums[r][k]);
        }
    });
}

template <Type TYPE>
void expand(const LowRankTile& tile) {
    constexpr int VECTORS = REGISTERS / 8, SPAN = VECTORS * LANES, AHEAD = 256;
    with_rows<LowRankTile::ROWS>(tile.rows, [&]<int ROWS>() {
        const auto add = [&](Index i, Index left) __attribute__((always_inline)) {
            Floats sums[ROWS][VECTORS] = {};
            for (Index k = 0; k < tile.rank; k++) {
                UNROLLED_FOR (int v = 0; v < VECTORS; v++) {
                    const Index at = k * tile.stride + i + v * LANES;
                    const Floats weights = widen_some<TYPE>(tile.weights, at, left - v * LANES);
                    if (v * LANES * size_of(TYPE) % 64 == 0) prefetch(tile.weights + (at + AHEAD) * size_of(TYPE));
                    UNROLLED_FOR (int r = 0; r < ROWS; r++)
                        sums[r][v] = fma(weights, splat(tile.thin[r][k]), sums[r][v]);
                }
            }
            UNROLLED_FOR (int r = 0; r < ROWS; r++) {
                UNROLLED_FOR (int v = 0; v < VECTORS; v++) {
                    float* out = tile.wide[r] + i + v * LANES;
                    store_some(out, load_some(out, left - v * LANES) + sums[r][v], left - v * LANES);
                }
            }
        };
        Index i = 0;
        for (; i + SPAN <= tile.width; i += SPAN) add(i, SPAN);
        if (i < tile.width) add(i, tile.width - i);
    });
}

template <Type TYPE>
void pick(const byte* weights, Index stride, Index rank, float* thin) {
    for (Index k = 0; k < rank; k++) thin[k] = widen_some<TYPE>(weights, k * stride, 1)[0];
}

template <Type TYPE>
constexpr LowRankKernel low_rank_kernel() {
    return {shrink<TYPE>, pick<TYPE>, expand<TYPE>};
}

}  // namespace
}  // namespace engine
