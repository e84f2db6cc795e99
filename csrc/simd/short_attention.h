// Attention in 16-bit integers, for the processors that multiply those faster than floats.
#pragma once

#include "simd/dense.h"

namespace engine {
namespace {

// Returns the finest scale that keeps the row within its bounds, which is NaN if an element is not finite.
INLINE float to_shorts(const float* x, Index width, Bounds bounds, byte* out, Index stride) {
    Floats peaks{}, sums{}, squares{};
    for (Index i = 0; i < width; i += LANES) {
        const Floats sizes = magnitude(load_some(x + i, width - i));
        peaks = larger(sizes, peaks);
        sums += sizes;
        if (bounds.length != UNBOUNDED) squares = fma(sizes * 0x1p-20f, sizes * 0x1p-20f, squares);
    }
    // std::max keeps its first argument's NaN, and an infinite sum over no bound is NaN too.
    const float length = __builtin_sqrtf(reduce_sum(squares)) * 0x1p20f;
    const float unit = std::max({reduce_sum(sums) / bounds.sum, reduce_max(peaks) / bounds.each, length / bounds.length,
                                 bounds.length != UNBOUNDED ? 0x1p-50f : 0x1p-120f});
    const Floats inverse = splat(1 / unit);
    for (Index i = 0; i < width; i += STRIP, out += stride) {
        Ints rounded[STRIP / LANES];
        UNROLLED_FOR (int v = 0; v < STRIP / LANES; v++)
            rounded[v] = Ints(fma(load_some(x + i + v * LANES, width - i - v * LANES), inverse, splat(ROUNDER)));
        store_low_halves(out, rounded);
    }
    return unit;
}

// A format for the paged tile. Its sums are integers until they are written.
struct ShortPairs {
    static constexpr Type WEIGHT = INT16, INPUT = INT16;
    static constexpr int STEPS = 1;

    static INLINE void to_inputs(const Patch& weights, byte* out) {
        constexpr Index RUN_BYTES = STRIP * sizeof(int16_t);
        byte* scales = out + weights.rows * weights.width * sizeof(int16_t);
        for (Index row = 0; row < weights.rows; row++)
            store(scales + row * sizeof(float), to_shorts(weights.data + row * weights.stride, weights.width, WEIGHTS,
                                                          out + row * RUN_BYTES, weights.rows * RUN_BYTES));
    }

    static INLINE Floats weights(const byte* pair, int, int column) {
        asm volatile("" ::: "memory");
        return load<Floats>(pair + 4 * column);
    }

    static INLINE Floats add(Floats sum, Floats weights, const byte* x, int) {
        return accumulate_short_pairs(sum, weights, splat_word(x));
    }
};

inline Isa with_short_attention(Isa isa) {
    isa.fast[INT16] = paged_kernel<ShortPairs>();
    isa.to_shorts = to_shorts;
    return isa;
}

}  // namespace
}  // namespace engine
