// The tile that reads compact bfloat16. It restores each weight in registers, and so gives the plain tile's bits.
// The portable set goes without, as it looks up bytes one at a time. The others define three more primitives:
// `repeat_16_bytes` fills a vector, and `zip_first_bytes` and `zip_last_bytes` interleave eight of each 16 bytes of
// two.
#pragma once

#include "simd/compact_format.h"
#include "simd/dense.h"

namespace engine {
namespace {

// With no rows it only expands.
template <class Format, int ROWS, bool EXPANDS>
__attribute__((noinline)) void compact_tile(const PanelTile& tile) {
    constexpr int PARTS = STRIP / LANES;  // each takes a vector of the left strip and one of the right
    constexpr Index INPUT_BYTES = 4 * Format::STEPS;
    Sums<Format, std::max(ROWS, 1), 2, STRIP> sums[PARTS]{};
    if constexpr (ROWS > 0)
        UNROLLED_FOR (int part = 0; part < PARTS; part++) sums[part].start(tile, part * LANES);

    const auto* chunk = reinterpret_cast<const CompactChunk*>(tile.weights);
    const byte *x = tile.x, *ahead = tile.ahead;
    byte* expanded = tile.expanded;
    const int depth = tile.depth, step = tile.step, advance = step / (PAIRS / 2);
    for (int i = 0; i < depth; i++, x += ROWS * sums->RUN_BYTES, ahead += step) {
        Ints table = repeat_16_bytes(chunk[i / 2].table);
        const CompactChunk::Spill* spill = chunk[i / 2].spill;
        ROLLED_FOR (int four = 0; four < PAIRS / 2; four++) {
            const int index = i % 2 * PAIRS / 2 + four;
            const CompactChunk::Quad& quad = chunk[i / 2].quads[index];
            sums->template prefetch_weights<sizeof quad>(ahead + four * advance, advance);
            for (int line = 0; line < int(sizeof quad); line += LINE)
                prefetch_near(reinterpret_cast<const byte*>(&quad) + line);
            UNROLLED_FOR (int pair = 0; pair < 2; pair++) {
                sums->prefetch_inputs(x, four, pair);
                UNROLLED_FOR (int part = 0; part < PARTS; part++) {
                    const int at = part * VECTOR_BYTES;
                    // Beside so many sums and the widened weights, no register is free to keep the table.
                    if constexpr (ROWS == MAX_TILE_ROWS && Format::INPUT == F32) {
                        asm volatile("" ::: "memory");
                        table = repeat_16_bytes(chunk[i / 2].table);
                    }
                    const auto nibbles = [&](const uint8_t* from) {
                        return load<Ints>(from + at) >> CompactChunk::code_shift(pair) & LOW_NIBBLES;
                    };
                    Ints highs = look_up(table, nibbles(quad.codes));
                    if (spill) [[unlikely]]
                        highs = nibbles(quad.codes) | nibbles(spill->codes[index]) << 4;
                    const Ints lows = load<Ints>(quad.lows[pair] + at);
                    const Words words[] = {Words(zip_first_bytes(lows, highs)), Words(zip_last_bytes(lows, highs))};
                    if constexpr (EXPANDS)
                        UNROLLED_FOR (int side = 0; side < 2; side++)
                            store(expanded + (2 * pair + side) * LINE + at, words[side]);
                    if constexpr (ROWS > 0)
                        sums[part].add(x + (2 * four + pair) * INPUT_BYTES,
                                       [&](int step, int side) { return Format::of_bfloat16(words[side], step); });
                }
            }
            if constexpr (EXPANDS) expanded += 4 * LINE;
        }
    }
    if constexpr (ROWS > 0)
        UNROLLED_FOR (int part = 0; part < PARTS; part++) sums[part].write(tile, part * LANES);
}

template <class Format>
Isa with_compact_tile(Isa isa) {
    isa.fast[BF16].compact = [](const PanelTile& tile) {
        if (tile.rows == 0) return compact_tile<Format, 0, true>(tile);
        if (tile.expanded) return compact_tile<Format, ONE_PASS_ROWS, true>(tile);
        with_rows<ONE_PASS_ROWS>(tile.rows, [&]<int ROWS> { compact_tile<Format, ROWS, false>(tile); });
    };
    return isa;
}

}  // namespace
}  // namespace engine
