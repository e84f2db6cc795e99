// Reads the codes and the scales of a packed panel into vectors.
#pragma once

#include "simd/packed_format.h"

namespace engine {
namespace {

template <int BITS>
INLINE Ints load_codes(const byte* codes, int word, int column) {
    Words four{};
    UNROLLED_FOR (int i = 0; i < CodePieces::MOST; i++) {
        const CodePiece piece = CODE_PIECES<BITS>.of[word][i];
        if (piece.count == 0) break;
        const Words stored = load<Words>(codes + word_offset(BITS, piece.stored, column));
        four |= stored >> (piece.from - piece.to) & 0x01010101u * (((1 << piece.count) - 1) << piece.to);
    }
    return Ints(four);
}

// Calls body(v, numbers) for each vector of a field. Choosing the type once for all of them saves branches.
template <class Body>
INLINE void each_vector(const Field& field, const byte* header, Body body) {
    const auto each = [&](int size, auto read) __attribute__((always_inline)) {
        UNROLLED_FOR (int v = 0; v < PANEL_VECTORS; v++) body(v, read(header + field.at + v * LANES * size));
    };
    using From = const byte*;
    const Number type = field.type;
    if (type == Number::f16) return each(2, [](From at) { return from_float16(load<Halves>(at)); });
    if (type == Number::u8) return each(1, [](From at) { return to_floats(widen_bytes(at)); });
    if (type == Number::i8) return each(1, [](From at) { return to_floats(widen_signed_bytes(at)); });
    if (type == Number::f32) return each(4, [](From at) { return load<Floats>(at); });
    if (type == Number::e8m0) return each(1, [](From at) { return Floats(widen_bytes(at) << 23); });  // 2 ** -127 is 0
    if (type == Number::bf16)
        return each(2, [](From at) { return Floats(__builtin_convertvector(load<Halves>(at), Words) << 16); });
    if (type == Number::e4m3) return each(1, [](From at) { return from_e4m3(widen_signed_bytes(at)); });
    const int shift = type == Number::high_nibble ? 4 : 0;
    each(1, [=](From at) { return to_floats(widen_bytes(at) >> shift & 15); });
}

// A group's scales and offsets, with both of their levels multiplied out.
struct Factors {
    Floats scales[PANEL_VECTORS], offsets[PANEL_VECTORS];
};

// If a scheme is named, the headers are its usual ones, and known while compiling.
template <class Usual = void>
class FactorReader {
public:
    INLINE FactorReader(const PackedFormat& format, const byte* panel) : format_(format), panel_(panel) {
        asm("" : "=m"(super_));  // it is read only once it is set, which GCC cannot see
    }

    // With `OFFSET`, a weight is (level - center) * scale + offset whatever its zero point.
    template <bool OFFSET>
    INLINE void read(GroupPlace place, int center, Factors& out) {
        const byte* header = panel_ + place.header;
        each_vector(headers().scales, header, [&](int v, Floats scales) { out.scales[v] = scales; });
        if (headers().super_scales) {
            if (place.super_header != super_header_) read_super(place.super_header);
            UNROLLED_FOR (int v = 0; v < PANEL_VECTORS; v++) out.scales[v] *= super_.scales[v];
        }
        if (!OFFSET) return;
        read_offsets(header, out);
        if (!headers().zeros && center == format_.shared_zero) return;
        UNROLLED_FOR (int v = 0; v < PANEL_VECTORS; v++)
            out.offsets[v] = fma(to_floats(center - zeros(place, v)) * format_.unit, out.scales[v], out.offsets[v]);
    }

    // Call it after `read`.
    INLINE void read_offsets(const byte* header, Factors& out) const {
        UNROLLED_FOR (int v = 0; v < PANEL_VECTORS; v++) out.offsets[v] = Floats{};
        if (headers().offsets)
            each_vector(headers().offsets, header, [&](int v, Floats offsets) { out.offsets[v] = offsets; });
        if (headers().super_offsets)
            UNROLLED_FOR (int v = 0; v < PANEL_VECTORS; v++) out.offsets[v] *= super_.offsets[v];
    }

    INLINE Ints zeros(GroupPlace place, int v) const {
        if (!headers().zeros) return format_.shared_zero + Ints{};
        return widen_bytes(panel_ + place.header + headers().zeros.at + v * LANES);
    }

private:
    INLINE const Headers& headers() const {
        if constexpr (!std::is_void_v<Usual>) return Usual::USUAL_HEADERS;
        return format_;
    }

    INLINE void read_super(uint32_t header) {
        super_header_ = header;
        each_vector(headers().super_scales, panel_ + header, [&](int v, Floats scales) { super_.scales[v] = scales; });
        if (headers().super_offsets)
            each_vector(headers().super_offsets, panel_ + header,
                        [&](int v, Floats offsets) { super_.offsets[v] = offsets; });
    }

    const PackedFormat& format_;
    const byte* panel_;
    uint32_t super_header_ = UINT32_MAX;
    Factors super_;
};

// One copy for all the tiles that can afford a call.
template <bool OFFSET>
__attribute__((noinline)) void read_factors(FactorReader<>& reader, GroupPlace place, int center, Factors& out) {
    reader.read<OFFSET>(place, center, out);
}

}  // namespace
}  // namespace engine
