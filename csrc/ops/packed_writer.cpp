#include "ops/packed_writer.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace engine {
namespace {

template <int SIZE>
void copy_column(const NumberGrid grid, Index first, Index column, byte* to) {
    const Index count = std::min<Index>(PANEL, grid.rows - first);
    const byte* from = grid.data + (first * grid.row_stride + column * grid.column_stride) * SIZE;
    for (Index i = 0; i < count; i++) std::memcpy(to + i * SIZE, from + i * grid.row_stride * SIZE, SIZE);
    if (count < PANEL) std::memset(to + count * SIZE, 0, (PANEL - count) * SIZE);
}

void copy_field(const NumberGrid& grid, Index first, Index column, byte* to) {
    const Index size = size_of(grid.type);
    (size == 1 ? copy_column<1> : size == 2 ? copy_column<2> : copy_column<4>)(grid, first, column, to);
}

// Returns all the codes' bits together.
template <int BITS>
uint32_t store_codes(const uint8_t (&block)[PANEL][CHUNK], byte* to) {
    uint32_t seen = 0;
    for (int column = 0; column < PANEL; column++) {
        uint32_t words[WORDS], stored[BITS]{};
        std::memcpy(words, block[column], CHUNK);
#pragma GCC unroll 8
        for (int word = 0; word < WORDS; word++) {
            seen |= words[word];
#pragma GCC unroll 3
            for (const CodePiece piece : CODE_PIECES<BITS>.of[word]) {
                const uint32_t mask = piece.count == BITS ? ~0u : 0x01010101u * ((1 << piece.count) - 1);
                stored[piece.stored] |= (words[word] >> piece.to & mask) << piece.from;
            }
        }
        for (int i = 0; i < BITS; i++) std::memcpy(to + word_offset(BITS, i, column), &stored[i], 4);
    }
    return seen;
}

constexpr decltype(&store_codes<8>) STORE_CODES[] = {nullptr,        nullptr,        store_codes<2>,
                                                     store_codes<3>, store_codes<4>, store_codes<5>,
                                                     store_codes<6>, nullptr,        store_codes<8>};

}  // namespace

PanelWriter::PanelWriter(const PackedSource& source, const PackedLayout& layout) : source_(source), layout_(layout) {
    if (!layout.rounds_floats) return;
    for (int peak = 0; peak < 128; peak++) {
        const int exponent = std::clamp(std::ilogb(std::max(source.code_book[peak], 1e-30f)) - 6, -126, 127);
        if (roundings_.empty() || roundings_.back().exponent != exponent + 127) {
            Rounding& rounding = roundings_.emplace_back();
            const float inverse = std::ldexp(1.f, -exponent);
            rounding.exponent = exponent + 127;
            for (int code = 0; code < 256; code++)
                rounding.levels[code] =
                    layout.format.shared_zero + std::lrint(std::clamp(source.code_book[code] * inverse, -127.f, 127.f));
        }
        rounding_of_[peak] = roundings_.size() - 1;
    }
}

bool PanelWriter::write(Index panel, byte* to) const {
    const Coding coding = layout_.format.coding;
    const GroupPlace* before = nullptr;
    uint32_t seen = 0;
    for (Index c = 0; c < std::ssize(layout_.places); c++) {
        const ChunkPlace& place = layout_.places[c];
        for (int part = 0; part < coding.parts; before = &place.parts[part++])
            if (const int32_t input = input_at(c * CHUNK + part * CHUNK / 2); input >= 0)
                write_headers(panel * PANEL, source_.groups[input], place.parts[part], before, to);
        alignas(LINE) Block block;
        gather(panel * PANEL, c, block);
        if (layout_.rounds_floats) round_floats(block, to + place.parts[0].header);
        seen |= STORE_CODES[coding.bits](block, to + place.codes);
    }
    return (seen & ~(0x01010101u * ((1 << source_.bits) - 1))) == 0;
}

void PanelWriter::write_headers(Index first, int32_t group, GroupPlace place, const GroupPlace* before,
                                byte* to) const {
    const PackedFormat& format = layout_.format;
    byte *header = to + place.header, *super_header = to + place.super_header;
    if (format.super_scales && (!before || before->super_header != place.super_header)) {
        if (layout_.rounds_floats) return copy_field(source_.scales, first, group, super_header);
        const int32_t super = source_.super_groups[group];
        copy_field(*source_.super_scales, first, super, super_header);
        if (format.super_offsets)
            copy_field(*source_.super_offsets, first, super, super_header + format.super_offsets.at);
    }
    if (layout_.rounds_floats || (before && before->header == place.header)) return;
    copy_field(source_.scales, first, group, header);
    if (format.offsets.at > 0) copy_field(*source_.offsets, first, group, header + format.offsets.at);
    if (!format.zeros) return;
    const auto& [data, rows, columns, row_stride, column_stride] = *source_.zeros;
    copy_field({reinterpret_cast<const byte*>(data), rows, columns, row_stride, column_stride, Number::u8}, first,
               group, header + format.zeros.at);
}

// Reads along whichever dimension is contiguous. Padding gets the code 0.
void PanelWriter::gather(Index first, Index chunk, Block& block) const {
    const Grid<uint8_t> codes = source_.codes;
    const int columns = std::min<Index>(PANEL, codes.rows - first);
    int32_t inputs[CHUNK];
    bool in_a_row = codes.column_stride == 1;
    for (int i = 0; i < CHUNK; i++) {
        inputs[i] = input_at(chunk * CHUNK + i);
        in_a_row &= inputs[i] == inputs[0] + i;
    }
    if (!in_a_row || columns < PANEL) std::memset(block, 0, sizeof(Block));
    if (in_a_row) {
        for (int column = 0; column < columns; column++)
            std::memcpy(block[column], &codes(first + column, inputs[0]), CHUNK);
    } else if (codes.column_stride != 1) {
        for (int i = 0; i < CHUNK; i++)
            for (int column = 0; inputs[i] >= 0 && column < columns; column++)
                block[column][i] = codes(first + column, inputs[i]);
    } else {
        for (int column = 0; column < columns; column++)
            for (int i = 0; i < CHUNK; i++)
                if (inputs[i] >= 0) block[column][i] = codes(first + column, inputs[i]);
    }
}

void PanelWriter::round_floats(Block& block, byte* exponents) const {
    for (int column = 0; column < PANEL; column++) {
        uint8_t peak = 0;
#pragma GCC unroll 1
        for (const uint8_t code : block[column]) peak = std::max<uint8_t>(peak, code & 127);
        const Rounding& rounding = roundings_[rounding_of_[peak]];
        exponents[column] = byte(rounding.exponent);
        for (uint8_t& code : block[column]) code = rounding.levels[code];
    }
}

}  // namespace engine
