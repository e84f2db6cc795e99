// The loops over one block of logits. ops/sampling.cpp makes a draw of them.
#pragma once

#include "simd/exponential.h"

namespace engine {
namespace {

constexpr int BLOCK_VECTORS = SamplingKernel::BLOCK / LANES;
constexpr int CHAINS = 4;  // of operations that do not wait for each other

INLINE Floats where(Ints mask, Floats value) { return Floats(Ints(value) & mask); }
INLINE Floats weights_of(Floats logits, Weighing weighing) { return exp2((logits - weighing.peak) * weighing.scale); }

float highest_logit(const float* logits) {
    Floats peaks[CHAINS];
    Ints is_nan{};
    UNROLLED_FOR (int c = 0; c < CHAINS; c++) peaks[c] = splat(-__builtin_inff());
    ROLLED_FOR (int v = 0; v < BLOCK_VECTORS; v += CHAINS) {
        UNROLLED_FOR (int c = 0; c < CHAINS; c++) {
            const Floats x = load<Floats>(logits + (v + c) * LANES);
            peaks[c] = larger(peaks[c], x);
            is_nan |= x != x;
        }
    }
    const Floats peak = larger(larger(peaks[0], peaks[1]), larger(peaks[2], peaks[3]));
    return reduce_max(is_nan ? splat(__builtin_inff()) : peak);
}

void weigh(const float* logits, Weighing weighing, float* weights) {
    for (int i = 0; i < SamplingKernel::BLOCK; i += LANES)
        store(weights + i, weights_of(load<Floats>(logits + i), weighing));
}

SamplingKernel::Two weigh_above(const float* logits, Weighing weighing, SamplingKernel::Two bounds) {
    Floats first{}, second{};
    ROLLED_FOR (int i = 0; i < SamplingKernel::BLOCK; i += LANES) {
        const Floats x = load<Floats>(logits + i), weights = weights_of(x, weighing);
        first += where(x > bounds.first, weights);
        second += where(x > bounds.second, weights);
    }
    return {reduce_sum(first), reduce_sum(second)};
}

float sum_above(const float* logits, const float* weights, float bound) {
    Floats sums[CHAINS]{};
    ROLLED_FOR (int v = 0; v < BLOCK_VECTORS; v += CHAINS) {
        UNROLLED_FOR (int c = 0; c < CHAINS; c++) {
            const int i = (v + c) * LANES;
            sums[c] += where(load<Floats>(logits + i) > bound, load<Floats>(weights + i));
        }
    }
    return reduce_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Each lane collects a bit from each vector of a run, so there is a branch for a hit and none for a vector.
int find_between(const float* logits, float low, float high, int32_t* places) {
    constexpr int RUN = std::min(BLOCK_VECTORS, 32);
    int count = 0;
    for (int first = 0; first < BLOCK_VECTORS; first += RUN) {
        Words hits{};
        UNROLLED_FOR (int v = RUN - 1; v >= 0; v--) {
            const Floats x = load<Floats>(logits + (first + v) * LANES);
            hits = hits + hits - Words((x > low) & (x <= high));
        }
        for (int lane = 0; lane < LANES; lane += 2) {
            for (uint64_t bits = hits[lane] | uint64_t(hits[lane + 1]) << 32; bits; bits &= bits - 1) {
                const int bit = __builtin_ctzll(bits);
                places[count++] = (first + (bit & 31)) * LANES + lane + (bit >> 5);
            }
        }
    }
    return count;
}

}  // namespace
}  // namespace engine
