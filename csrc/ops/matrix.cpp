#include "ops/matrix.h"

namespace engine {
namespace {

// Calls body(tile, row, count, rows) for each tile that some rows lie in: `count` of its `rows`, from `row` on.
template <class Body>
void each_part(const PreparedRows& prepared, Index first_row, Index count, Body body) {
    const int tile_rows = prepared.matrix->tile_rows;
    int row = int(first_row) % tile_rows;
    for (Index start = first_row - row; count > 0; start += tile_rows, row = 0) {
        const int rows = std::min<Index>(tile_rows, prepared.rows - start), part = std::min<Index>(count, rows - row);
        body(prepared.memory + start * prepared.matrix->row_bytes(), row, part, rows);
        count -= part;
    }
}

}  // namespace

void PreparedRows::write(Patch patch, Index first_row, Index first_chunk) const {
    each_part(*this, first_row, patch.rows, [&](byte* tile, int row, int count, int rows) {
        matrix->prepare({patch.data, count, patch.width, patch.stride}, first_chunk, tile, row, rows);
        patch.data += count * patch.stride;
    });
}

void PreparedRows::prefetch(Index first_row, Index count, Index chunk) const {
    each_part(*this, first_row, count, [&](byte* tile, int, int, int rows) {
        const Index bytes = rows * matrix->chunk_bytes;
        for (Index at = 0; at < bytes; at += LINE) __builtin_prefetch(tile + chunk * bytes + at, 1, 2);
    });
}

void Matrix::multiply_plain(const Pass& pass, const DenseKernel& kernel, const byte* slab,
                            const Prefetch& prefetch) const {
    each_tile(pass, true, [&](const DenseTile& tile, int index) {
        kernel.panel({tile, slab, prefetch.ahead(index), prefetch.step_of(index), nullptr, pass.take_later(index)});
    });
}

void Matrix::prefetch_outputs(const Pass& pass, int first, int rows) const {
    if (pass.fused) pass.fused->prefetch(pass.first_row + first, rows, pass.slab.panel);
    if (pass.fused && pass.fused->alone) return;
    for (int row = first; row < first + rows; row++)
        for (int i = 0; i < PANEL; i += STRIP)
            __builtin_prefetch(pass.finish->out + row * pass.finish->stride + i, 1, 2);
}

void Matrix::finish_tile(const Pass& pass, int first, int rows) const {
    Finish tile = *pass.finish;
    tile.sums += first * PANEL;
    tile.rows = rows;
    tile.out = pass.fused && pass.fused->alone ? nullptr : tile.out + first * tile.stride;
    if (tile.gate) tile.gate += first * PANEL;
    isa.finish(tile);
    static_assert(PANEL == CHUNK);
    if (pass.fused) pass.fused->write({tile.sums, rows, tile.columns, PANEL}, pass.first_row + first, pass.slab.panel);
}

}  // namespace engine
