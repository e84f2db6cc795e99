// Arithmetic on one row at a time. A value's result depends on its place in the row alone.
#pragma once

namespace engine {
namespace {

// To about an ulp between -87 and 88. Below that it is 0, and above it stays finite.
INLINE Floats exp(Floats x) {
    constexpr float ROUNDER = 0x1.8p23f + 127;  // leaves the biased exponent in the low bits
    constexpr float LOG2_E = 1.44269504f, LN2_HIGH = 0.693359375f, LN2_LOW = -2.12194440e-4f;
    const Floats bounded = splat(88) < x ? splat(88) : x;
    const Floats shifted = fma(bounded, splat(LOG2_E), splat(ROUNDER)), power = shifted - ROUNDER;
    const Floats rest = fma(power, splat(-LN2_LOW), fma(power, splat(-LN2_HIGH), bounded));
    constexpr float TAYLOR[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    Floats series = splat(1.f / 720);
    UNROLLED_FOR (const float coefficient : TAYLOR) series = fma(series, rest, splat(coefficient));
    return x < splat(-87) ? Floats{} : series * Floats(Words(shifted) << 23);
}

INLINE Floats sigmoid(Floats x) { return 1 / (1 + exp(-x)); }
INLINE Floats tanh(Floats x) { return 2 * sigmoid(2 * x) - 1; }

// Abramowitz and Stegun's formula 7.1.26.
INLINE Floats normal_cdf(Floats x) {
    const Floats z = magnitude(x) * 0.70710678f, t = 1 / fma(z, splat(0.3275911f), splat(1));
    constexpr float COEFFICIENTS[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    Floats series = splat(1.061405429f);
    UNROLLED_FOR (const float coefficient : COEFFICIENTS) series = fma(series, t, splat(coefficient));
    const Floats tail = 0.5f * series * t * exp(-z * z);
    return x < 0 ? tail : 1 - tail;
}

INLINE Floats activate(Floats x, Activation activation) {
    if (activation == Activation::silu) return x / (1 + exp(-x));
    if (activation == Activation::gelu) return x * normal_cdf(x);
    return x * sigmoid(1.59576912f * fma(0.044715f * x * x, x, x));
}

inline void gate(const float* gate, const float* up, Activation activation, Index width, float* out) {
    for (Index i = 0; i < width; i += LANES) {
        const Index left = width - i;
        store_some(out + i, activate(load_some(gate + i, left), activation) * load_some(up + i, left), left);
    }
}

inline void finish(const Finish& shared_tile) {
    const Finish tile = shared_tile;
    for (int r = 0; r < tile.rows; r++) {
        for (int i = 0; i < tile.columns; i += LANES) {
            Floats value = load<Floats>(tile.sums + r * PANEL + i);
            if (tile.bias) value += load<Floats>(tile.bias + i);
            if (tile.gate) value *= activate(load<Floats>(tile.gate + r * PANEL + i), tile.activation);
            store_some(tile.out + r * tile.stride + i, value, tile.columns - i);
        }
    }
}

inline void rms_norm(const float* x, float* residual, const float* weight, float eps, Index width, float* out) {
    Floats squares{};
    for (Index i = 0; i < width; i += LANES) {
        Floats value = load_some(x + i, width - i);
        if (residual) store_some(residual + i, value += load_some(residual + i, width - i), width - i);
        squares = fma(value, value, squares);
    }
    const float factor = 1 / __builtin_sqrtf(reduce_sum(squares) / width + eps);
    const float* source = residual ? residual : x;
    for (Index i = 0; i < width; i += LANES)
        store_some(out + i, load_some(source + i, width - i) * factor * load_some(weight + i, width - i), width - i);
}

inline void rotate(float* heads, Index count, Index stride, const float* cos_sin, Index half) {
    for (Index i = 0; i < half; i += LANES) {
        const Index left = half - i;
        const Floats cos = load_some(cos_sin + i, left), sin = load_some(cos_sin + half + i, left);
        for (Index head = 0; head < count; head++) {
            float* at = heads + head * stride + i;
            const Floats first = load_some(at, left), second = load_some(at + half, left);
            store_some(at, first * cos - second * sin, left);
            store_some(at + half, second * cos + first * sin, left);
        }
    }
}

inline Mass softmax(float* scores, int count, int begin, int end, float scale, float cap) {
    constexpr int32_t COUNTING[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Floats unseen = splat(-__builtin_inff());
    Floats peaks = splat(-__FLT_MAX__), sums{};
    for (int i = 0; i < count; i += LANES) {
        Floats score = load<Floats>(scores + i) * scale;
        if (cap != 0) score = cap * tanh(score / cap);
        if (i < begin || i + LANES > end) {
            const Ints place = load<Ints>(COUNTING) + i;
            score = place < begin ? unseen : score;
            score = place < end ? score : unseen;
        }
        peaks = larger(score, peaks);
        store(scores + i, score);
    }
    const float peak = reduce_max(peaks);
    for (int i = 0; i < count; i += LANES) {
        const Floats weights = exp(load<Floats>(scores + i) - peak);
        sums += weights;
        store(scores + i, weights);
    }
    return {peak, reduce_sum(sums)};
}

}  // namespace
}  // namespace engine
