#include "ops/dense_matrix.h"

#include <bit>
#include <cmath>
#include <cstring>

namespace engine {
namespace {

template <Type TYPE>
float widen(uint32_t bits) {
    if (TYPE != F16) return std::bit_cast<float>(TYPE == BF16 ? bits << 16 : bits);
    const uint32_t size = (bits & 0x7fff) << 13;
    const float value =
        size >= 0x0f800000 ? std::bit_cast<float>(size | 0x7f800000) : std::bit_cast<float>(size) * 0x1p112f;
    return bits & 0x8000 ? -value : value;
}

template <class Bits, Type TYPE>
void pack_chunk(const Grid<Bits> weight, Index first_output, Index first_input, Bits* chunk) {
    const int columns = std::min<Index>(weight.rows - first_output, PANEL);
    const int inputs = std::min<Index>(weight.columns - first_input, CHUNK);
    if (columns < PANEL || inputs < CHUNK) std::fill_n(chunk, CHUNK * PANEL, 0);
    for (int column = 0; column < columns; column++) {
        const Bits* from = &weight(first_output + column, first_input);
        Bits* to = chunk + panel_index(TYPE, 0, column);
        if (TYPE == BF16 && inputs == CHUNK && weight.column_stride == 1) {
            for (int i = 0; i < CHUNK; i += 2) std::memcpy(to + panel_index(TYPE, i, 0), from + i, 2 * sizeof(Bits));
        } else {
            for (int i = 0; i < inputs; i++) to[panel_index(TYPE, i, 0)] = from[i * weight.column_stride];
        }
    }
}

}  // namespace

void copy_chunk(const FloatGrid& weight, Index panel, Index chunk, void* to) {
    with_bits(weight.type, [&]<class Bits, Type TYPE> {
        pack_chunk<Bits, TYPE>(weight.as<Bits>(), panel * PANEL, chunk * CHUNK, static_cast<Bits*>(to));
    });
}

std::shared_ptr<DenseMatrix> DenseMatrix::pack(Team& team, const Isa& isa, Arena& arena, bool exact,
                                               const FloatGrid& weight) {
    if (!exact && weight.type == BF16 && isa.fixed.tile) return std::make_shared<FixedMatrix>(team, isa, arena, weight);
    const DenseKernel& kernel = (exact ? isa.exact : isa.fast)[weight.type];
    if (kernel.compact) return std::make_shared<CompactMatrix>(team, isa, arena, kernel, weight);
    return std::make_shared<PlainMatrix>(team, isa, arena, kernel, weight);
}

FloatMatrix::FloatMatrix(const Isa& isa, const DenseKernel& kernel, const FloatGrid& weight)
    : DenseMatrix(isa, weight), kernel_(kernel) {
    chunk_bytes = CHUNK * size_of(kernel.input);
    tile_rows = kernel.rows;
}

void FloatMatrix::prepare(const Patch& patch, Index first_chunk, byte* tile, int row, int rows) const {
    narrow(kernel_.input, patch, first_chunk, tile, row, rows);
}

bool FloatMatrix::prepares_like(const Matrix& other) const {
    const auto* dense = dynamic_cast<const FloatMatrix*>(&other);
    return dense && dense->kernel_.input == kernel_.input && dense->tile_rows == tile_rows;
}

PlainMatrix::PlainMatrix(Team& team, const Isa& isa, Arena& arena, const DenseKernel& kernel, const FloatGrid& weight)
    : FloatMatrix(isa, kernel, weight),
      type_(weight.type),
      memory_(arena.take(team, panels() * chunks * CHUNK * PANEL * size_of(type_))) {
    team.each_row(panels(), inputs, [&](Index panel) {
        for (Index c = 0; c < chunks; c++) copy_chunk(weight, panel, c, memory_.get() + offset(panel, c));
    });
}

void PlainMatrix::multiply(const Pass& pass) const {
    const byte* slab = address(pass.slab.panel, pass.slab.first_chunk);
    multiply_plain(pass, kernel_, slab,
                   plan_prefetch(pass, slab, 2 * strip_bytes(type_), pass.rows <= kernel_.one_pass_rows));
}

void PlainMatrix::read_row(Index output, float* out) const {
    with_bits(type_, [&]<class Bits, Type TYPE> {
        const Bits* panel = reinterpret_cast<const Bits*>(address(output / PANEL, 0));
        for (Index i = 0; i < inputs; i++) out[i] = widen<TYPE>(panel[panel_index(TYPE, i, output % PANEL)]);
    });
}

}  // namespace engine
