// Copies a packed weight into its panels.
#pragma once

#include <array>

#include "ops/packed_layout.h"

namespace engine {

class PanelWriter {
public:
    PanelWriter(const PackedSource& source, const PackedLayout& layout);

    // Returns whether every code fits in the weight's bits.
    bool write(Index panel, byte* to) const;

private:
    using Block = uint8_t[PANEL][CHUNK];

    // Integers for the 8-bit floats of a chunk whose largest is below 128 units.
    struct Rounding {
        uint8_t exponent;  // of the unit, biased as a float's
        uint8_t levels[256];
    };

    int32_t input_at(Index place) const { return layout_.order.empty() ? place : layout_.order[place]; }
    void write_headers(Index first, int32_t group, GroupPlace place, const GroupPlace* before, byte* to) const;
    void gather(Index first, Index chunk, Block& block) const;
    void round_floats(Block& block, byte* exponents) const;

    const PackedSource& source_;
    const PackedLayout& layout_;
    std::vector<Rounding> roundings_;
    std::array<uint8_t, 128> rounding_of_{};  // by the largest code, without its sign
};

}  // namespace engine
