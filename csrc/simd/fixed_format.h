// How bfloat16 weights and their inputs are held as 16-bit integers.
#pragma once

#include <bit>

#include "simd/isa.h"

namespace engine {

// A chunk of bfloat16 as integers of BITS and a sign, in 12 bits each: a magnitude, and a code of its sign and shift.
struct FixedWeights {
    static constexpr int MAX_SHIFT = 6, BITS = 8 + MAX_SHIFT;

    // Four inputs, as a word for each column. The left strip's codes take the low nibbles, the right's the high.
    struct Quad {
        uint8_t codes[2 * PANEL], magnitudes[4 * PANEL];
    };
    // An input's byte in its word: one pair has the even bytes and the other the odd.
    static constexpr int place(int input) { return input % 2 * 2 + input / 2 % 2; }
    // Where a column's word of codes starts, and in which nibbles.
    static constexpr int code_offset(int column) { return 4 * (column % STRIP); }
    static constexpr int code_shift(int column) { return column / STRIP * 4; }

    uint8_t exponents[PANEL];  // of each column's unit, biased as a float's
    Quad quads[CHUNK / 4];

    float weight(int input, int column) const {
        const Quad& quad = quads[input / 4];
        const int at = place(input % 4), code = quad.codes[code_offset(column) + at] >> code_shift(column);
        const float size =
            (quad.magnitudes[4 * column + at] << (code & 7)) * std::bit_cast<float>(uint32_t(exponents[column]) << 23);
        return code & 8 ? -size : size;
    }
};

struct FixedInputs {
    int16_t values[CHUNK];
    float unit;
};

}  // namespace engine
