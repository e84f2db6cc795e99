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
    const float value = size >= 0x0f800000 ? std::bit_cast<float>(size | 0x7f800000) : std::bit_cast<float>(size) * 0x1p112f;
    return bits & 0x8000 ? -value : value;
}

template <class Bits, Type TYPE>
void pack_strip(const Grid<Bits> weight, Index first_output, Index first_input, Bits* strip) {
    const int columns = std::clamp<Index>(weight.rows - first_output, 0, STRIP);
    const int inputs = std::clamp<Index>(weight.columns - first_input, 0, STRIP);
    if (columns < STRIP || inputs < STRIP) std::memset(strip, 0, strip_bytes(TYPE));
    for (int column = 0; column < columns && inputs; column++) {
        const Bits* from = &weight(first_output + column, first_input);
        if (TYPE == BF16 && inputs == STRIP && weight.column_stride == 1) {
            for (int i = 0; i < STRIP; i += 2) std::memcpy(strip + strip_index(TYPE, i, column), from + i, 4);
        } else {
            for (int i = 0; i < inputs; i++) strip[strip_index(TYPE, i, column)] = from[i * weight.column_stride];
        }
    }
}

}  // namespace

void Matrix::multiply_strips(const Pass& pass, const DenseKernel& kernel, Type type, const byte* slab,
                             const byte* next) const {
    const byte *strips[4 * SLAB_CHUNKS], *ahead[4 * SLAB_CHUNKS];
    for (int i = 0; i < 4 * pass.slab.chunks; i++) {
        strips[i] = slab + i * strip_bytes(type);
        ahead[i] = next + i * strip_bytes(type);
    }
    const int lines = next == slab ? 0 : strip_bytes(type) / LINE, tiles = ceil_div(pass.rows, tile_rows);
    each_tile(pass, [&](const byte* x, int rows, float* sums, int index) {
        kernel.multiply({x, rows, strips, 2 * pass.slab.chunks, sums, PANEL, pass.slab.first_chunk > 0, ahead,
                         lines * index / tiles, lines * (index + 1) / tiles});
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
            Bits* strip = reinterpret_cast<Bits*>(address(panel, 0));
            for (Index i = 0; i < 4 * chunks; i++, strip += STRIP * STRIP)
                pack_strip<Bits, TYPE>(weight.as<Bits>(), panel * PANEL + i % 2 * STRIP, i / 2 * STRIP, strip);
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
    const byte* next = pass.rows > tile_rows ? address(pass.next.panel, pass.next.first_chunk) : slab + STREAM_AHEAD;
    multiply_strips(pass, kernel_, type_, slab, next);
}

void DenseMatrix::read_row(Index output, float* out) const {
    with_bits(type_, [&]<class Bits, Type TYPE> {
        const Bits* strips = reinterpret_cast<const Bits*>(address(output / PANEL, 0)) + output / STRIP % 2 * STRIP * STRIP;
        for (Index i = 0; i < inputs; i++)
            out[i] = widen<TYPE>(strips[i / STRIP * STRIP * PANEL + strip_index(TYPE, i % STRIP, output % STRIP)]);
    });
}

}  // namespace engine
