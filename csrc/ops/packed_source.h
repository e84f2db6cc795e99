// A packed weight as the caller has it. See PackedWeight in the contracts.
#pragma once

#include <optional>

#include "ops/view.h"
#include "simd/packed_format.h"

namespace engine {

// [outputs, groups] with any strides, which count elements.
struct NumberGrid {
    const byte* data;
    Index rows, columns, row_stride, column_stride;
    Number type;
};

struct PackedSource {
    Grid<uint8_t> codes;
    int bits;
    std::span<const int32_t> groups;
    NumberGrid scales;
    std::span<const float> code_book;
    bool floats;  // the code book is that of a floating type
    std::span<const int32_t> super_groups;
    std::optional<Grid<uint8_t>> zeros{};
    std::optional<NumberGrid> offsets{}, super_scales{}, super_offsets{};
};

}  // namespace engine
