// Chooses a packed weight's format, and the place of everything in its panels.
#pragma once

#include "ops/packed_source.h"

namespace engine {

// Inputs are sorted by group and each group is padded to whole parts of a chunk, so that a part has one scale for each
// output. A header lies before the first codes that need it.
struct PackedLayout {
    PackedLayout(const PackedSource& source, bool exact);
    PackedLayout(const PackedLayout&) = delete;  // the format points into it

    bool exact;          // it is multiplied in floats
    bool rounds_floats;  // 8-bit floats become integers with an exponent for each chunk, and groups super groups
    PackedFormat format{};
    std::vector<int32_t> order;  // the input at each place, or -1; empty if each is at its own
    std::vector<ChunkPlace> places;
    Index panel_bytes = 0;

private:
    void choose_coding(const PackedSource& source);
    void choose_levels(const PackedSource& source);
    void place(const PackedSource& source);

    std::vector<float> code_book_;
};

}  // namespace engine
