// Chooses a token from each row of logits. See `Kernels.sample` in the contracts.
#pragma once

#include <optional>

#include "ops/operation.h"

namespace engine {

// One number for each row.
struct Column {
    int32_t* data;
    Index rows, stride;

    int32_t& operator[](Index row) const { return data[row * stride]; }
};

Operation sample(const Isa& isa, Rows logits, std::optional<Grid<float>> settings, Column tokens, Column finite);

}  // namespace engine
