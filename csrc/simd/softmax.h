// From a tile's scores over one span to the weights that multiply its values.
#pragma once

#include "simd/exponential.h"

namespace engine {
namespace {

// Overwrites what belongs to the keys that a query does not see.
INLINE void hide_unseen(float* scores, int count, Seen seen, float fill) {
    constexpr int32_t COUNTING[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Floats unseen = splat(fill);
    for (int i = 0; i < std::min(seen.begin, count); i += LANES)
        store(scores + i, load<Ints>(COUNTING) + i < seen.begin ? unseen : load<Floats>(scores + i));
    for (int i = std::max(seen.end, 0) / LANES * LANES; i < count; i += LANES)
        store(scores + i, load<Ints>(COUNTING) + i < seen.end ? load<Floats>(scores + i) : unseen);
}

// A slot's scale is the same for all of its elements, so it goes on the slot's score and on its weight.
template <class Format>
void softmax(const Softmax& shared_tile) {
    constexpr bool SCALED = is_scaled(Format::WEIGHT);
    constexpr Index BYTES = LANES * size_of(Format::INPUT), RUN_BYTES = STRIP / LANES * BYTES;
    constexpr bool ROUGH = BYTES < VECTOR_BYTES;  // rounding to 16 bits loses far more
    const Softmax tile = shared_tile;
    // A positive scale keeps the scores' order, so it can wait for the exponent.
    const bool scaled_first = tile.cap != 0 || tile.scale <= 0;
    const float factor = scaled_first ? LOG2_E : LOG2_E * tile.scale;

    float peaks[MAX_TILE_ROWS];
    for (int row = 0; row < tile.rows; row++) {
        float* scores = tile.scores + row * tile.stride;
        for (int i = 0; SCALED && i < tile.count; i += LANES)
            store(scores + i, load<Floats>(scores + i) * load<Floats>(tile.key_scales + i));
        for (int i = 0; scaled_first && i < tile.count; i += LANES) {
            const Floats score = load<Floats>(scores + i) * tile.scale;
            store(scores + i, tile.cap != 0 ? tile.cap * tanh(score / tile.cap) : score);
        }
        hide_unseen(scores, tile.count, tile.seen[row], -__builtin_inff());
        Floats peak = splat(-__FLT_MAX__);
        for (int i = 0; i < tile.count; i += LANES) peak = larger(peak, load<Floats>(scores + i));
        peaks[row] = reduce_max(peak);
    }
    for (int row = 0; row < tile.rows; row++) {
        float* scores = tile.scores + row * tile.stride;
        byte* run = tile.weights + row * RUN_BYTES;
        const Floats peak = splat(peaks[row]);
        Floats sums{};
        for (int i = 0; i < tile.count; i += STRIP, run += tile.rows * RUN_BYTES) {
            UNROLLED_FOR (int v = 0; v < STRIP / LANES; v++) {
                const Floats weights = exp2<ROUGH>((load<Floats>(scores + i + v * LANES) - peak) * factor);
                sums += weights;
                if constexpr (SCALED)
                    store(scores + i + v * LANES, weights * load<Floats>(tile.value_scales + i + v * LANES));
                else
                    store(run + v * BYTES, Format::to_input(weights));
            }
        }
        tile.normalizers[row] = {std::max(peaks[row] * factor, -__FLT_MAX__), reduce_sum(sums)};
        if (SCALED) hide_unseen(scores, tile.count, tile.seen[row], 0);  // their scales may be anything
    }
    if constexpr (SCALED) Format::to_inputs({tile.scores, tile.rows, tile.count, tile.stride}, tile.weights);
}

}  // namespace
}  // namespace engine
