#include <bit>
#include <cstring>

#include "ops/dense_matrix.h"

namespace engine {
namespace {

constexpr int QUADS = CHUNK / 4, PAIR_WEIGHTS = 2 * PANEL;

// A chunk's bytes, in the order of a compact chunk's.
struct Planes {
    uint8_t lows[QUADS][2][LINE], highs[QUADS][2][LINE];

    Planes(const FloatGrid& weight, Index panel, Index chunk) {
        uint16_t plain[2 * QUADS][PAIR_WEIGHTS];
        copy_chunk(weight, panel, chunk, plain);
        for (int pair = 0; pair < 2 * QUADS; pair++) {
            uint16_t zipped[PAIR_WEIGHTS];
            for (int i = 0; i < PAIR_WEIGHTS; i += 8) std::memcpy(&zipped[CompactChunk::place(i)], &plain[pair][i], 16);
            for (int i = 0; i < LINE; i++) {
                lows[pair / 2][pair % 2][i] = zipped[i] & 0xff;
                highs[pair / 2][pair % 2][i] = zipped[i] >> 8;
            }
        }
    }

    // Stores code(high byte), of four bits, for a quad's two pairs.
    template <class Code>
    void encode(int quad, uint8_t* to, Code code) const {
        for (int i = 0; i < LINE; i++)
            to[i] = code(highs[quad][0][i]) | code(highs[quad][1][i]) << CompactChunk::code_shift(1);
    }
};

// Returns false if the table is too small, and the chunk needs a spill.
bool compress(const Planes& planes, CompactChunk& chunk) {
    uint8_t codes[256] = {};
    for (const auto& quad : planes.highs)
        for (const auto& pair : quad)
            for (const uint8_t high : pair) codes[high] = 1;
    int count = 0;
    std::memset(chunk.table, 0, sizeof chunk.table);
    for (int first = 0; first < 256; first += 8) {
        uint64_t present;
        std::memcpy(&present, codes + first, 8);
        for (; present; present &= present - 1) {
            const int high = first + std::countr_zero(present) / 8;
            chunk.table[count % 16] = high;
            codes[high] = count++;
        }
    }
    chunk.spill = nullptr;
    const bool fits = count <= 16;
    for (int quad = 0; quad < QUADS; quad++) {
        std::memcpy(chunk.quads[quad].lows, planes.lows[quad], 2 * LINE);
        if (fits)
            planes.encode(quad, chunk.quads[quad].codes, [&](uint8_t high) { return codes[high]; });
        else
            planes.encode(quad, chunk.quads[quad].codes, [](uint8_t high) { return high & 15; });
    }
    return fits;
}

}  // namespace

CompactMatrix::CompactMatrix(Team& team, const Isa& isa, Arena& arena, const DenseKernel& kernel,
                             const FloatGrid& weight)
    : FloatMatrix(isa, kernel, weight), memory_(arena.take(team, panels() * chunks * sizeof(CompactChunk))) {
    std::vector<uint8_t> fits(panels() * chunks);
    team.each_row(panels(), inputs, [&](Index panel) {
        for (Index c = 0; c < chunks; c++) fits[panel * chunks + c] = compress({weight, panel, c}, at(panel, c));
    });

    std::vector<Index> spilled;
    for (Index i = 0; i < std::ssize(fits); i++)
        if (!fits[i]) spilled.push_back(i);
    spill_bytes_ = spilled.size() * sizeof(CompactChunk::Spill);
    spills_ = arena.take(team, spill_bytes_);
    team.each_row(spilled.size(), CHUNK * PANEL, [&](Index i) {
        const Index panel = spilled[i] / chunks, chunk = spilled[i] % chunks;
        const Planes planes(weight, panel, chunk);
        auto* spill = reinterpret_cast<CompactChunk::Spill*>(spills_.get()) + i;
        for (int quad = 0; quad < QUADS; quad++)
            planes.encode(quad, spill->codes[quad], [](uint8_t high) { return high >> 4; });
        at(panel, chunk).spill = spill;
    });
}

// The first tile expands the slab for the others as it goes. One with too many rows for that leaves it to a pass apart.
void CompactMatrix::multiply(const Pass& pass) const {
    const byte* slab = address(pass.slab.panel, pass.slab.first_chunk);
    const bool streams = pass.rows <= kernel_.one_pass_rows;
    const int bytes = streams || isa.fetches_early ? sizeof(CompactChunk) / 2 : 0;
    const Prefetch prefetch = plan_prefetch(pass, slab, bytes, streams);
    each_tile(pass, true, [&](const DenseTile& dense, int index) {
        PanelTile tile{dense, slab, prefetch.ahead(index), prefetch.step_of(index), streams ? nullptr : pass.scratch};
        if (index == 0) {
            if (tile.rows <= kernel_.one_pass_rows) return kernel_.compact(tile);
            kernel_.compact({{.rows = 0, .depth = tile.depth}, slab, slab, 0, pass.scratch});
        }
        tile.weights = pass.scratch;
        tile.later = pass.take_later(index);
        kernel_.panel(tile);
    });
}

void CompactMatrix::read_row(Index output, float* out) const {
    for (Index i = 0; i < inputs; i++) out[i] = at(output / PANEL, i / CHUNK).weight(i % CHUNK, output % PANEL);
}

}  // namespace engine
