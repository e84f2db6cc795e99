#include "ops/packed_matrix.h"

#include "ops/packed_writer.h"

namespace engine {

PackedMatrix::PackedMatrix(Team& team, const Isa& isa, Arena& arena, bool exact, const PackedSource& source)
    : Matrix(isa, source.codes.rows, source.codes.columns),
      layout_(source, exact),
      kernel_(isa.packed(layout_.format)),
      memory_(arena.take(team, panels() * layout_.panel_bytes)) {
    require(kernel_.tile, "no kernel multiplies this coding");
    chunks = layout_.places.size();
    chunk_bytes = layout_.exact ? CHUNK * sizeof(float) : kernel_.chunk_bytes;
    tile_rows = layout_.exact ? isa.exact[F32].rows : PACKED_TILE_ROWS;
    any_slab = !layout_.exact;

    const PanelWriter writer(source, layout_);
    std::atomic<bool> fits = true;
    team.each_row(panels(), inputs, [&](Index panel) {
        if (!writer.write(panel, start(panel))) fits = false;
    });
    require(fits, "a code does not fit in the weight's bits");
}

void PackedMatrix::prepare(const Patch& patch, Index first_chunk, byte* tile, int row, int rows) const {
    const auto convert = [&](const float* x, Index first, Index count, int row) {
        if (layout_.exact) return narrow(F32, {x, 1, count * CHUNK, 0}, first, tile, row, rows);
        kernel_.quantize(x, count, layout_.format, tile + (first * rows + row) * chunk_bytes, rows);
    };
    for (Index r = 0; r < patch.rows; r++) {
        const float* x = patch.data + r * patch.stride;
        if (layout_.order.empty()) {
            convert(x, first_chunk, patch.width / CHUNK, row + r);
            continue;
        }
        float gathered[SLAB_CHUNKS * CHUNK];
        for (Index first = 0; first < chunks; first += SLAB_CHUNKS) {
            const Index count = std::min<Index>(SLAB_CHUNKS, chunks - first);
            const int32_t* order = &layout_.order[first * CHUNK];
            for (Index i = 0; i < count * CHUNK; i++) gathered[i] = order[i] < 0 ? 0 : x[order[i]];
            convert(gathered, first, count, row + r);
        }
    }
}

bool PackedMatrix::prepares_like(const Matrix& other) const {
    const auto* packed = dynamic_cast<const PackedMatrix*>(&other);
    if (!packed || packed->layout_.exact != layout_.exact || packed->tile_rows != tile_rows ||
        packed->layout_.order != layout_.order)
        return false;
    const PackedFormat &ours = layout_.format, &theirs = packed->layout_.format;
    return layout_.exact || (packed->kernel_.quantize == kernel_.quantize && theirs.shared_zero == ours.shared_zero &&
                             theirs.unit == ours.unit);
}

void PackedMatrix::multiply(const Pass& pass) const {
    const Slab& slab = pass.slab;
    const PackedSlab weights = slab_at(slab);
    const Prefetch prefetch =
        plan_prefetch(pass, address(slab.panel, slab.first_chunk), ceil_div(int(layout_.panel_bytes), 2 * int(chunks)),
                      pass.rows <= tile_rows);
    if (layout_.exact) {
        isa.dequantize(weights, reinterpret_cast<float*>(pass.scratch));
        return multiply_plain(pass, isa.exact[F32], pass.scratch, prefetch);
    }
    each_tile(pass, false, [&](const DenseTile& tile, int index) {
        kernel_.tile({tile.x, tile.rows, weights, tile.sums, tile.resumed != nullptr, prefetch.ahead(index),
                      2 * prefetch.step_of(index)});
    });
}

// The row's neighbours are dequantized with it, which costs little beside the rest of a token.
void PackedMatrix::read_row(Index output, float* out) const {
    alignas(LINE) float chunk[CHUNK * PANEL];
    for (Index c = 0; c < chunks; c++) {
        isa.dequantize(slab_at({output / PANEL, c, 1}), chunk);
        for (Index i = 0, at = c * CHUNK; i < CHUNK; i++, at++)
            if (const Index input = layout_.order.empty() ? at : layout_.order[at]; input >= 0)
                out[input] = chunk[panel_index(F32, i, output % PANEL)];
    }
}

}  // namespace engine
