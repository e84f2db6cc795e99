// One token of a state layer. A prompt runs the same code token by token, so no sum is ever regrouped.
#pragma once

#include "simd/exponential.h"

namespace engine {
namespace {

inline void convolve(const float* const* inputs, Index size, const float* weights, Index stride, const float* bias,
                     Activation activation, Index width, float* out) {
    for (Index i = 0; i < width; i += LANES) {
        const Index left = width - i;
        Floats sum = bias ? load_some(bias + i, left) : Floats{};
        for (Index tap = 0; tap < size; tap++)
            sum = fma(load_some(inputs[tap] + i, left), load_some(weights + tap * stride + i, left), sum);
        store_some(out + i, activate(sum, activation), left);
    }
}

INLINE float inverse_length(const float* x, Index width) {
    Floats squares{};
    for (Index i = 0; i < width; i += LANES) {
        const Floats value = load_some(x + i, width - i);
        squares = fma(value, value, squares);
    }
    return 1 / __builtin_sqrtf(reduce_sum(squares) + 1e-6f);
}

// WHOLE tells the compiler that no vector is cut short.
template <bool WHOLE>
void recur_columns(const Recurrence& shared) {
    constexpr int VECTORS = Recurrence::COLUMNS / LANES;
    const Recurrence step = shared;
    const Index columns = WHOLE ? Recurrence::COLUMNS : step.columns;
    const auto read = [&](const float* row, int v) { return load_some(row + v * LANES, columns - v * LANES); };

    Floats written[VECTORS], sums[VECTORS] = {};
    float out_factor = 1;
    if (step.delta) {
        Floats odd[VECTORS] = {};  // a second chain of sums hides the latency of the first
        Index i = 0;
        for (; i + 1 < step.depth; i += 2) {
            UNROLLED_FOR (int v = 0; v < VECTORS; v++) {
                sums[v] = fma(read(step.state + i * columns, v), splat(step.key[i]), sums[v]);
                odd[v] = fma(read(step.state + (i + 1) * columns, v), splat(step.key[i + 1]), odd[v]);
            }
        }
        const float key_factor = inverse_length(step.key, step.depth);
        out_factor = inverse_length(step.query, step.depth) / __builtin_sqrtf(step.depth);
        UNROLLED_FOR (int v = 0; v < VECTORS; v++) {
            if (i < step.depth) sums[v] = fma(read(step.state + i * columns, v), splat(step.key[i]), sums[v]);
            const Floats recalled = (sums[v] + odd[v]) * (step.decay * key_factor);
            written[v] = (read(step.value, v) - recalled) * (step.strength * key_factor);
            sums[v] = Floats{};
        }
    } else {
        UNROLLED_FOR (int v = 0; v < VECTORS; v++) {
            written[v] = read(step.value, v) * step.strength;
            sums[v] = read(step.value, v) * step.skip;
        }
    }
    for (Index i = 0; i < step.depth; i++) {
        float* row = step.state + i * columns;
        const Floats key = splat(step.key[i]), query = splat(step.query[i]);
        UNROLLED_FOR (int v = 0; v < VECTORS; v++) {
            const Floats value = fma(written[v], key, read(row, v) * step.decay);
            store_some(row + v * LANES, value, columns - v * LANES);
            sums[v] = fma(value, query, sums[v]);
        }
    }
    UNROLLED_FOR (int v = 0; v < VECTORS; v++)
        store_some(step.out + v * LANES, sums[v] * out_factor, columns - v * LANES);
}

inline void recur(const Recurrence& step) {
    step.columns == Recurrence::COLUMNS ? recur_columns<true>(step) : recur_columns<false>(step);
}

}  // namespace
}  // namespace engine
