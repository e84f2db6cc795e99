// The exact way to multiply packed weights: a slab becomes floats for the dense tile.
#pragma once

#include "simd/packed_reader.h"

namespace engine {
namespace {

template <int BITS>
void dequantize_codes(const PackedSlab& slab, float* panel) {
    const PackedFormat format = *slab.format;
    FactorReader reader(format, slab.panel);
    for (int c = 0; c < slab.chunks; c++, panel += CHUNK * PANEL) {
        const ChunkPlace& place = slab.places[c];
        Ints codes[PANEL_VECTORS][WORDS];
        ROLLED_FOR (int v = 0; v < PANEL_VECTORS; v++)
            UNROLLED_FOR (int word = 0; word < WORDS; word++)
                codes[v][word] = load_codes<BITS>(slab.panel + place.codes, word, v * LANES);
        ROLLED_FOR (int part = 0, words = WORDS / format.coding.parts; part < format.coding.parts; part++) {
            Factors factors;
            read_factors<false>(reader, place.parts[part], 0, factors);
            reader.read_offsets(slab.panel + place.parts[part].header, factors);
            ROLLED_FOR (int v = 0; v < PANEL_VECTORS; v++) {
                const Ints zeros = reader.zeros(place.parts[part], v);
                for (int word = part * words; word < (part + 1) * words; word++) {
                    UNROLLED_FOR (int i = 0; i < 4; i++) {
                        const Ints code = codes[v][word] >> 8 * i & 0xff;
                        const Floats levels =
                            format.code_book ? gather(format.code_book, code) : to_floats(code - zeros);
                        store(panel + panel_index(F32, 4 * word + i, v * LANES),
                              levels * factors.scales[v] + factors.offsets[v]);
                    }
                }
            }
        }
    }
}

inline void dequantize(const PackedSlab& slab, float* panel) {
    switch (slab.format->coding.bits) {
        case 2:
            return dequantize_codes<2>(slab, panel);
        case 3:
            return dequantize_codes<3>(slab, panel);
        case 4:
            return dequantize_codes<4>(slab, panel);
        case 5:
            return dequantize_codes<5>(slab, panel);
        case 6:
            return dequantize_codes<6>(slab, panel);
        default:
            return dequantize_codes<8>(slab, panel);
    }
}

}  // namespace
}  // namespace engine
