// Arithmetic on one row at a time. A value's result depends on its place in the row alone.
#pragma once

#include "simd/exponential.h"

namespace engine {
namespace {

inline void gate(const float* gate, const float* up, Activation activation, Index width, float* out) {
    for (Index i = 0; i < width; i += LANES) {
        const Index left = width - i;
        const Floats activated = activate(load_some(gate + i, left), activation);
        store_some(out + i, up ? activated * load_some(up + i, left) : activated, left);
    }
}

inline void clamped_swiglu(const float* gate, const float* up, float limit, float alpha, Index width, float* out) {
    for (Index i = 0; i < width; i += LANES) {
        const Index left = width - i;
        const Floats g = smaller(splat(limit), load_some(gate + i, left));
        const Floats u = larger(splat(-limit), smaller(splat(limit), load_some(up + i, left)));
        store_some(out + i, g * sigmoid(alpha * g) * (u + 1), left);
    }
}

inline void soft_cap(float* x, float cap, Index width) {
    for (Index i = 0; i < width; i += LANES)
        store_some(x + i, cap * tanh(load_some(x + i, width - i) / cap), width - i);
}

inline void finish(const Finish& shared_tile) {
    const Finish tile = shared_tile;
    for (int i = 0; tile.bias && i < tile.rows * PANEL; i += LANES)
        store(tile.sums + i, load<Floats>(tile.sums + i) + load<Floats>(tile.bias + i % PANEL));
    for (int i = 0; tile.gate && i < tile.rows * PANEL; i += LANES)
        store(tile.sums + i, load<Floats>(tile.sums + i) * activate(load<Floats>(tile.gate + i), tile.activation));
    if (!tile.gate && tile.activation != Activation::identity)
        gate(tile.sums, nullptr, tile.activation, tile.rows * PANEL, tile.sums);
    for (int r = 0; tile.out && r < tile.rows; r++)
        UNROLLED_FOR (int i = 0; i < PANEL; i += LANES)
            store_some(tile.out + r * tile.stride + i, load<Floats>(tile.sums + r * PANEL + i), tile.columns - i);
}

inline void rms_norm(const float* x, float* residual, const float* weight, float eps, Index width, float* out) {
    Floats squares{};
    for (Index i = 0; i < width; i += LANES) {
        prefetch(reinterpret_cast<const byte*>(x + i) + 4096);
        if (residual) prefetch(reinterpret_cast<const byte*>(residual + i) + 4096);
        Floats value = load_some(x + i, width - i);
        if (residual) store_some(residual + i, value += load_some(residual + i, width - i), width - i);
        squares = fma(value, value, squares);
    }
    const float factor = 1 / __builtin_sqrtf(reduce_sum(squares) / width + eps);
    const float* source = residual ? residual : x;
    for (Index i = 0; i < width; i += LANES)
        store_some(out + i, load_some(source + i, width - i) * factor * load_some(weight + i, width - i), width - i);
}

inline void layer_norm(const float* x, const float* addend, const float* weight, const float* bias, float eps,
                       Index width, float* out) {
    Floats sums{}, squares{};
    for (Index i = 0; i < width; i += LANES) {
        Floats value = load_some(x + i, width - i);
        if (addend) value += load_some(addend + i, width - i);
        store_some(out + i, value, width - i);
        sums += value;
    }
    const float mean = reduce_sum(sums) / width;
    for (Index i = 0; i < width; i += LANES) {
        store_some(out + i, load_some(out + i, width - i) - mean, width - i);
        const Floats centered = load_some(out + i, width - i);  // again, so that lanes past the end are zero
        squares = fma(centered, centered, squares);
    }
    const float factor = 1 / __builtin_sqrtf(reduce_sum(squares) / width + eps);
    for (Index i = 0; i < width; i += LANES) {
        const Index left = width - i;
        store_some(out + i,
                   fma(load_some(out + i, left) * factor, load_some(weight + i, left), load_some(bias + i, left)),
                   left);
    }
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

inline void scale(const float* x, float factor, Index width, float* out) {
    for (Index i = 0; i < width; i += LANES) store_some(out + i, load_some(x + i, width - i) * factor, width - i);
}

inline void blend(const float* first, float first_share, const float* second, float second_share, Index width,
                  float* out) {
    for (Index i = 0; i < width; i += LANES) {
        const Index left = width - i;
        store_some(out + i, load_some(first + i, left) * first_share + load_some(second + i, left) * second_share,
                   left);
    }
}

}  // namespace
}  // namespace engine
