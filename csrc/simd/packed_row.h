// Packed tiles that keep one or two rows' sums for a whole panel in registers, and unpack weights as they go. With 16
// registers, which cannot hold a chunk's weights, taller tiles do so too: their first rows leave the weights in memory.
#pragma once

#include "simd/packed.h"
#include "simd/stream.h"

namespace engine {
namespace {

template <class S>
struct RowChunk {
    static constexpr int STEPS = S::PASSES * S::PART_WORDS;
    static constexpr int BYTES =
        S::BITS * PANEL * CHUNK / 8 + (S::OFFSET || S::PARTS > 1 ? 2 : 1) * LINE;  // with usual headers

    Ints weights[S::PARTS][STEPS][PANEL_VECTORS], zeros[PANEL_VECTORS];
    Factors factors[S::PARTS];

    // Nibbles that share bytes follow one another.
    static constexpr int word_at(int part, int step) {
        const int at = step / S::PASSES;
        return S::PARTS == 1 && S::BITS == 4 ? at / 2 + at % 2 * WORDS / 2 : part * S::PART_WORDS + at;
    }

    // Adds a part's products to `out`. `ready` is called before its factors are needed.
    template <int ROWS, class Weights, class Ready>
    INLINE void multiply(const S::Inputs* x, int part, Floats (*out)[PANEL_VECTORS], Weights weights_at, Ready ready) {
        Ints sums[ROWS][PANEL_VECTORS]{};
        UNROLLED_FOR (int step = 0; step < STEPS; step++) {
            Ints inputs[ROWS];
            UNROLLED_FOR (int r = 0; r < ROWS; r++) inputs[r] = S::inputs(x[r], word_at(part, step), step % S::PASSES);
            UNROLLED_FOR (int v = 0; v < PANEL_VECTORS; v++) {
                const Ints levels = pinned(weights_at(step, v));
                UNROLLED_FOR (int r = 0; r < ROWS; r++)
                    sums[r][v] = S::add(sums[r][v], step == 0, S::offset(zeros[v], x[r], part), levels, inputs[r]);
            }
        }
        ready();
        UNROLLED_FOR (int r = 0; r < ROWS; r++) {
            const typename S::Inputs row = x[r];  // a copy, which the stores cannot be taken to change
            UNROLLED_FOR (int v = 0; v < PANEL_VECTORS; v++)
                store(&out[r][v],
                      S::finish(load<Floats>(&out[r][v]), sums[r][v], zeros[v], factors[part], v, row, part, 0));
        }
    }

    template <int ROWS, bool KEEPS>
    INLINE void first_rows(const PackedTile& tile, int c, auto& reader, const S::Inputs* x,
                           Floats (*out)[PANEL_VECTORS]) {
        const PackedSlab& slab = tile.weights;
        const ChunkPlace& place = slab.places[c];
        const byte* codes = slab.panel + place.codes;
        const Ints table = S::table(*slab.format);
        const StreamAhead<BYTES> ahead(codes, tile.end);
        UNROLLED_FOR (int part = 0; part < S::PARTS; part++) {
            const auto unpack = [&](int step, int v) __attribute__((always_inline)) {
                if (v == 0) ahead.fetch(part * STEPS + step, S::PARTS * STEPS);
                const Ints levels = S::levels(codes, word_at(part, step), v * LANES, table, step % S::PASSES);
                if constexpr (KEEPS) weights[part][step][v] = levels;
                return levels;
            };
            UNROLLED_FOR (int v = 0; v < PANEL_VECTORS; v++) zeros[v] = S::zeros(reader, place.parts[part], v);
            multiply<ROWS>(x, part, out, unpack, [&]() __attribute__((always_inline)) {
                reader.template read<S::OFFSET>(place.parts[part], S::CENTER, factors[part]);
            });
        }
    }

    template <int ROWS>
    INLINE void more_rows(const S::Inputs* x, Floats (*out)[PANEL_VECTORS]) {
        asm volatile("" : "+m"(*this));  // or the compiler hoists the weights' loads, only to spill them
        UNROLLED_FOR (int part = 0; part < S::PARTS; part++)
            multiply<ROWS>(x, part, out, [&](int step, int v) { return weights[part][step][v]; }, [] {});
    }
};

// With USUAL the headers' types are constants, which saves a lone row a fifth of its instructions.
template <class S, bool USUAL>
using RowReader = FactorReader<std::conditional_t<USUAL, S, void>>;

// For so few rows that their totals stay in registers too.
template <class S, bool USUAL, int ROWS>
void short_tile(const PackedTile& shared_tile) {
    const PackedTile tile = shared_tile;  // copies, which the stores below cannot be taken to change
    RowReader<S, USUAL> reader(*tile.weights.format, tile.weights.panel);
    const auto* x = reinterpret_cast<const S::Inputs*>(tile.x);
    Floats totals[ROWS][PANEL_VECTORS];
    UNROLLED_FOR (int r = 0; r < ROWS; r++)
        UNROLLED_FOR (int v = 0; v < PANEL_VECTORS; v++)
            totals[r][v] = tile.resume ? load<Floats>(tile.sums + r * PANEL + v * LANES) : Floats{};
    for (int c = 0; c < tile.weights.chunks; c++, x += ROWS) {
        RowChunk<S> chunk;
        chunk.template first_rows<ROWS, false>(tile, c, reader, x, totals);
    }
    UNROLLED_FOR (int r = 0; r < ROWS; r++)
        UNROLLED_FOR (int v = 0; v < PANEL_VECTORS; v++) store(tile.sums + r * PANEL + v * LANES, totals[r][v]);
}

// For two rows or more.
template <class S, bool USUAL>
void row_tile(const PackedTile& shared_tile) {
    const PackedTile tile = shared_tile;
    RowReader<S, USUAL> reader(*tile.weights.format, tile.weights.panel);
    const auto* x = reinterpret_cast<const S::Inputs*>(tile.x);
    auto* out = reinterpret_cast<Floats(*)[PANEL_VECTORS]>(tile.sums);
    for (int i = 0; !tile.resume && i < tile.rows * PANEL; i += LANES) store(tile.sums + i, pinned(Ints{}));
    RowChunk<S> chunk;
    for (int c = 0; c < tile.weights.chunks; c++, x += tile.rows) {
        for (int at = 0; tile.rows > MAX_TILE_ROWS && at < tile.step; at += LINE)
            prefetch(tile.ahead + c * tile.step + at);
        chunk.template first_rows<2, true>(tile, c, reader, x, out);
        int r = 2;
        ROLLED_FOR (; r + 2 <= tile.rows; r += 2) chunk.template more_rows<2>(x + r, out + r);
        if (r < tile.rows) chunk.template more_rows<1>(x + r, out + r);
    }
}

template <class S, bool USUAL>
void any_tile(const PackedTile& tile) {
    if (tile.rows == 1) return short_tile<S, USUAL, 1>(tile);
    if constexpr (REGISTERS <= 16)
        row_tile<S, USUAL>(tile);
    else if (tile.rows == 2)
        short_tile<S, USUAL, 2>(tile);
    else
        packed_tile<S>(tile);
}

template <class Dot>
PackedKernel row_kernel(const PackedFormat& format) {
    PackedKernel kernel{};
    with_scheme<Dot>(format, [&]<class S> {
        const bool usual = static_cast<const Headers&>(format) == S::USUAL_HEADERS;
        kernel = {sizeof(typename S::Inputs), S::quantize, usual ? any_tile<S, true> : any_tile<S, false>};
    });
    return kernel;
}

}  // namespace
}  // namespace engine
