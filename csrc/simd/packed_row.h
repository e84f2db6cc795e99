// The packed tile for a lone row, with the same bits. It keeps the sums in registers instead of the weights, and so
// takes about half the time once the weights are there, which a core that is shared with another thread needs.
#pragma once

#include "simd/packed.h"

namespace engine {
namespace {

template <Codes CODES, bool SHARED_ZERO>
void packed_row(const PackedTile& tile) {
    constexpr int VECTORS = PANEL / LANES;
    using Reader = CodeReader<ShortDot, CODES>;
    const PackedSlab slab = tile.weights;
    const PackedFormat& format = *slab.format;
    const int header_bytes = format.header_bytes();
    Floats totals[VECTORS]{};
    UNROLLED_FOR (int v = 0; v < VECTORS; v++)
        if (tile.resume) totals[v] = load<Floats>(tile.sums + v * LANES);
    for (int c = 0; c < slab.chunks; c++) {
        const byte *codes = slab.panel + slab.places[c].codes, *header = slab.panel + slab.places[c].header;
        const QuantizedChunk& x = tile.x[c];
        // Only near prefetches: on Zen 3, fetching `ahead` as well costs a tenth of the bandwidth.
        for (int at = 0; at < header_bytes; at += LINE) prefetch_near(header + at);
        UNROLLED_FOR (int pass = 0; pass < Reader::PASSES; pass++) {
            const Reader reader(format, pass);
            Ints sums[VECTORS];
            UNROLLED_FOR (int step = 0; step < WORDS; step++) {
                const int word = step / 2 + step % 2 * WORDS / 2;  // words that share bytes follow one another
                if (pass == 0) prefetch_near(codes + step * LINE);
                if (pass == Reader::PASSES - 1 && CODES == BYTES) prefetch_near(codes + (WORDS + step) * LINE);
                const Ints input = splat_word(x.values + 4 * word);
                UNROLLED_FOR (int v = 0; v < VECTORS; v++) {
                    const Ints weights = reader.read(codes, word, v * LANES);
                    sums[v] = step ? ShortDot::add(sums[v], weights, input) : ShortDot::start(Ints{}, weights, input);
                }
            }
            UNROLLED_FOR (int v = 0; v < VECTORS; v++) {
                const Ints zeros = SHARED_ZERO ? Ints{} : load_zeros(format, header, v * LANES);
                const Floats total = to_floats(ShortDot::total(sums[v], zero_offset<SHARED_ZERO>(zeros, x), pass));
                totals[v] = fma(total, load_scales(format, header, v * LANES) * splat(x.scale), totals[v]);
            }
        }
    }
    UNROLLED_FOR (int v = 0; v < VECTORS; v++) store(tile.sums + v * LANES, totals[v]);
}

template <Codes CODES>
void any_packed_row(const PackedTile& tile) {
    if (tile.weights.format->shared_zero >= 0) return packed_row<CODES, true>(tile);
    if constexpr (CODES != BOOK_NIBBLES) packed_row<CODES, false>(tile);
}

Isa with_packed_row(Isa isa) {
    isa.packed_row[NIBBLES] = any_packed_row<NIBBLES>;
    isa.packed_row[BOOK_NIBBLES] = any_packed_row<BOOK_NIBBLES>;
    isa.packed_row[BYTES] = any_packed_row<BYTES>;
    return isa;
}

}  // namespace
}  // namespace engine
