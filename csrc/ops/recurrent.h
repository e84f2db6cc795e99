// State layers. See `Kernels` in the contracts.
#pragma once

#include "ops/operation.h"

namespace engine {

struct States {
    float* data;
    Index slots, size;     // a slot's floats
    Grid<int32_t> tokens;  // each one's slot, position and snapshot
};

Operation convolve(const Isa& isa, Rows x, Rows weight, std::span<const float> bias, bool silu, States states,
                   Rows out);

struct Scan {
    Rows query, key, value, dt;
    std::span<const float> dt_bias, rates;
    std::optional<Rows> beta;     // for the delta rule...
    std::span<const float> skip;  // ...or else Mamba 2
    float lowest_dt, highest_dt;
};

Operation scan(const Isa& isa, Scan scan, States states, Rows out);

}  // namespace engine
