#include <bit>
#include <cmath>
#include <cstring>

#include "ops/matrix.h"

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

void Matrix::multiply_dense(const Pass& pass, const DenseKernel& kernel, Type type, const byte* slab,
                            const byte* next) const {
    const byte *strips[4 * SLAB_CHUNKS], *ahead[2 * SLAB_CHUNKS];
    const Index pair_bytes = 2 * STRIP * size_of(type);
    for (int i = 0; i < 2 * pass.slab.chunks; i++) {
        strips[2 * i] = slab + i * 2 * strip_bytes(type);
        strips[2 * i + 1] = strips[2 * i] + pair_bytes;
        ahead[i] = next + i * 2 * strip_bytes(type);
    }
    const int tiles = ceil_div(pass.rows, tile_rows);
    each_tile(pass, [&](const byte* x, int rows, float* sums, int index) {
        kernel.multiply({x, rows, strips, 2 * pair_bytes, 2 * pass.slab.chunks, sums, PANEL, pass.slab.first_chunk > 0,
                         ahead, index, tiles});
    });
}

DenseMatrix::DenseMatrix(Team& team, const Isa& isa, Arena& arena, bool exact, const FloatGrid& weight)
    : Matrix(isa, weight.rows, weight.columns), type_(weight.type), kernel_((exact ? isa.exact : isa.fast)[type_]) {
    chunks = ceil_div(inputs, CHUNK);
    chunk_bytes = CHUNK * size_of(kernel_.input);
    tile_rows = kernel_.rows;
    memory_ = arena.take(panels() * chunks * CHUNK * PANEL * size_of(type_));
    with_bits(type_, [&]<class Bits, Type TYPE> {
        team.each_row(panels(), inputs, [&](Index panel) {
            for (Index c = 0; c < chunks; c++)
                pack_chunk<Bits, TYPE>(weight.as<Bits>(), panel * PANEL, c * CHUNK,
                                       reinterpret_cast<Bits*>(address(panel, c)));
        });
    });
}

void DenseMatrix::prepare(const float* x, byte* tile, int row, int rows) const {
    const Index run = chunk_bytes / 2;
    isa.narrow[kernel_.input](x, inputs, 2 * chunks, tile + row * run, rows * run);
}

bool DenseMatrix::prepares_like(const Matrix& other) const {
    const auto* dense = dynamic_cast<const DenseMatrix*>(&other);
    return dense && dense->kernel_.input == kernel_.input && dense->tile_rows == tile_rows;
}

void DenseMatrix::multiply(const Pass& pass) const {
    const byte* slab = address(pass.slab.panel, pass.slab.first_chunk);
    const byte* next =
        pass.rows > kernel_.one_pass_rows ? address(pass.next.panel, pass.next.first_chunk) : slab + STREAM_AHEAD;
    multiply_dense(pass, kernel_, type_, slab, next);
}

void DenseMatrix::read_row(Index output, float* out) const {
    with_bits(type_, [&]<class Bits, Type TYPE> {
        const Bits* panel = reinterpret_cast<const Bits*>(address(output / PANEL, 0));
        for (Index i = 0; i < inputs; i++) out[i] = widen<TYPE>(panel[panel_index(TYPE, i, output % PANEL)]);
    });
}

}  // namespace engine
