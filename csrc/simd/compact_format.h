// How bfloat16 weights are held without loss, for those who write them and those who read them.
#pragma once

#include <bit>

#include "simd/isa.h"

namespace engine {

// A chunk of bfloat16 in 12 bits a weight. A weight's high byte is its sign and most of its exponent, and neighbouring
// weights seldom have more than 16 different ones, so each has a 4-bit code for a table of them.
struct CompactChunk {
    // Two pairs of inputs. The second pair's codes are the high nibbles.
    struct Quad {
        uint8_t codes[LINE], lows[2][LINE];
    };
    // Where they do have more, the codes are the high bytes' lower halves and these are the upper.
    struct Spill {
        uint8_t codes[CHUNK / 4][LINE];
    };

    uint8_t table[16];
    const Spill* spill;  // or null
    Quad quads[CHUNK / 4];

    // Which of a pair's bytes belongs to its weight `index` of a plain panel: the tile zips bytes within each 16.
    static constexpr int place(int index) { return index % PANEL / 8 * 16 + index / PANEL * 8 + index % 8; }
    static constexpr int code_shift(int pair) { return 4 * pair; }

    float weight(int input, int column) const {
        const int quad = input / 4, pair = input / 2 % 2, at = place(panel_index(BF16, input % 2, column));
        const auto nibble = [&](const uint8_t* codes) -> uint32_t { return codes[at] >> code_shift(pair) & 15; };
        const uint32_t code = nibble(quads[quad].codes),
                       high = spill ? nibble(spill->codes[quad]) << 4 | code : table[code];
        return std::bit_cast<float>(high << 24 | quads[quad].lows[pair][at] << 16);
    }
};

}  // namespace engine
