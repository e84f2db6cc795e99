#include "ops/dense_matrix.h"

namespace engine {

FixedMatrix::FixedMatrix(Team& team, const Isa& isa, Arena& arena, const FloatGrid& weight)
    : DenseMatrix(isa, weight), memory_(arena.take(team, panels() * chunks * sizeof(FixedWeights))) {
    chunk_bytes = sizeof(FixedInputs);
    tile_rows = PACKED_TILE_ROWS;
    any_slab = true;
    team.each_row(panels(), inputs, [&](Index panel) {
        uint16_t plain[CHUNK * PANEL];
        for (Index c = 0; c < chunks; c++) {
            copy_chunk(weight, panel, c, plain);
            isa.fixed.weights(plain, *at(panel, c));
        }
    });
}

void FixedMatrix::prepare(const Patch& patch, Index first_chunk, byte* tile, int row, int rows) const {
    FixedInputs* out = reinterpret_cast<FixedInputs*>(tile) + first_chunk * rows + row;
    for (Index r = 0; r < patch.rows; r++) isa.fixed.inputs(patch.data + r * patch.stride, patch.width, out + r, rows);
}

void FixedMatrix::multiply(const Pass& pass) const {
    const Slab& slab = pass.slab;
    const Prefetch prefetch =
        plan_prefetch(pass, address(slab.panel, slab.first_chunk), sizeof(FixedWeights) / 2, pass.rows <= tile_rows);
    each_tile(pass, false, [&](const DenseTile& tile, int index) {
        isa.fixed.tile({reinterpret_cast<const FixedInputs*>(tile.x), tile.rows, slab.chunks,
                        at(slab.panel, slab.first_chunk), tile.sums, tile.resumed != nullptr, prefetch.ahead(index),
                        2 * prefetch.step_of(index), pass.later});
    });
}

void FixedMatrix::read_row(Index output, float* out) const {
    for (Index i = 0; i < inputs; i++) out[i] = at(output / PANEL, i / CHUNK)->weight(i % CHUNK, output % PANEL);
}

}  // namespace engine
