// The packed tile for a few rows, one after another, with the same bits. It keeps the sums in registers instead of the
// weights, and so takes about half the time for a lone row, which a core that is shared with another thread needs.
#pragma once

#include "simd/packed.h"

namespace engine {
namespace {

constexpr int MOST_LONE_ROWS = 3;

template <class S>
void packed_row(const PackedTile& tile, int row) {
    constexpr int LINES = S::BITS * PANEL * CHUNK / 8 / LINE, STEPS = S::PASSES * WORDS;
    const PackedSlab slab = tile.weights;
    const PackedFormat& format = *slab.format;
    FactorReader reader(format, slab.panel);
    float* const out = tile.sums + row * PANEL;
    Floats totals[PANEL_VECTORS]{};
    UNROLLED_FOR (int v = 0; v < PANEL_VECTORS; v++)
        if (tile.resume) totals[v] = load<Floats>(out + v * LANES);
    const byte* fetched = slab.panel + slab.places[0].codes - LINE;
    for (int c = 0; c < slab.chunks; c++) {
        const ChunkPlace& place = slab.places[c];
        const byte* codes = slab.panel + place.codes;
        const auto& x = reinterpret_cast<const S::Inputs*>(tile.x)[c * tile.rows + row];
        // Only near prefetches: on Zen 3, fetching `ahead` as well costs a tenth of the bandwidth.
        for (; fetched < codes; fetched += LINE) prefetch_near(fetched);
        fetched = codes + LINES * LINE;
        UNROLLED_FOR (int part = 0; part < S::PARTS; part++) {
            Factors factors;
            UNROLLED_FOR (int pass = 0; pass < S::PASSES; pass++) {
                const Ints table = S::table(format, pass);
                Ints sums[PANEL_VECTORS]{};
                UNROLLED_FOR (int step = 0; step < S::PART_WORDS; step++) {
                    const int done = pass * WORDS + part * S::PART_WORDS + step;
                    UNROLLED_FOR (int line = done * LINES / STEPS; line < (done + 1) * LINES / STEPS; line++)
                        prefetch_near(codes + line * LINE);
                    // Nibbles that share bytes follow one another.
                    const int word = S::PARTS == 1 ? step / 2 + step % 2 * WORDS / 2 : part * S::PART_WORDS + step;
                    const Ints input = S::inputs(x, word, pass);
                    UNROLLED_FOR (int v = 0; v < PANEL_VECTORS; v++) {
                        const Ints offset = S::offset(Ints{}, x, part);  // a sum starts from it only without zeros
                        sums[v] =
                            S::add(sums[v], step == 0, offset, S::levels(codes, word, v * LANES, table, pass), input);
                    }
                }
                if (pass == 0) reader.read<S::OFFSET>(place.parts[part], S::CENTER, factors);
                UNROLLED_FOR (int v = 0; v < PANEL_VECTORS; v++)
                    totals[v] = S::finish(totals[v], sums[v], S::zeros(reader, place.parts[part], v), factors, v, x,
                                          part, pass);
            }
        }
    }
    UNROLLED_FOR (int v = 0; v < PANEL_VECTORS; v++) store(out + v * LANES, totals[v]);
}

Isa with_packed_row(Isa isa) {
    isa.packed = [](const PackedFormat& format) {
        PackedKernel kernel = packed_kernel<ShortDot>(format);
        with_scheme<ShortDot>(format, [&]<class S> {
            kernel.tile = [](const PackedTile& tile) {
                if (tile.rows > MOST_LONE_ROWS) return packed_tile<S>(tile);
                for (int row = 0; row < tile.rows; row++) packed_row<S>(tile, row);
            };
        });
        return kernel;
    };
    return isa;
}

}  // namespace
}  // namespace engine
