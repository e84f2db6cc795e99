// Powers of two, and the functions that are made of them.
#pragma once

namespace engine {
namespace {

constexpr float LOG2_E = 1.44269504f;

// For x up to 127. The relative error is 2e-7, or 1e-4 if ROUGH. Below -126.5 it is exactly 0.
template <bool ROUGH = false>
INLINE Floats exp2(Floats x) {
    constexpr float BIASED_ROUNDER = ROUNDER + 127;  // leaves the biased exponent in the low bits
    const Floats bounded = larger(splat(-127), x), shifted = bounded + BIASED_ROUNDER;
    const Floats rest = bounded - (shifted - BIASED_ROUNDER);
    const auto series = [&](float first, auto... others) {
        Floats sum = splat(first);
        ((sum = fma(sum, rest, splat(others))), ...);
        return sum;
    };
    const Floats fraction = ROUGH
                                ? series(0.0550087441f, 0.24221113f, 0.693282966f, 1.f)
                                : series(0.00132647352f, 0.00967151754f, 0.0555073377f, 0.24022242f, 0.693146978f, 1.f);
    return fraction * Floats(Words(shifted) << 23);
}

// exp(-x), but finite.
INLINE Floats decay(Floats x) { return exp2(smaller(splat(126), x * -LOG2_E)); }
INLINE Floats sigmoid(Floats x) { return 1 / (1 + decay(x)); }
INLINE Floats tanh(Floats x) { return 2 * sigmoid(2 * x) - 1; }

// Abramowitz and Stegun's formula 7.1.26.
INLINE Floats normal_cdf(Floats x) {
    const Floats z = magnitude(x) * 0.70710678f, t = 1 / fma(z, splat(0.3275911f), splat(1));
    constexpr float COEFFICIENTS[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    Floats series = splat(1.061405429f);
    UNROLLED_FOR (const float coefficient : COEFFICIENTS) series = fma(series, t, splat(coefficient));
    const Floats tail = 0.5f * series * t * decay(z * z);
    return x < 0 ? tail : 1 - tail;
}

INLINE Floats activate(Floats x, Activation activation) {
    if (activation == Activation::silu) return x / (1 + decay(x));
    if (activation == Activation::gelu) return x * normal_cdf(x);
    if (activation == Activation::gelu_tanh) return x * sigmoid(1.59576912f * fma(0.044715f * x * x, x, x));
    if (activation == Activation::sigmoid) return sigmoid(x);
    return activation == Activation::relu ? larger(Floats{}, x) : x;
}

}  // namespace
}  // namespace engine
