// The packed tile for processors that multiply signed bytes by signed bytes. A set supplies only the integer sums of a
// part of a chunk. Those are exact, so all such sets give the same bits.
#pragma once

#include "simd/packed.h"

namespace engine {
namespace {

// Sums that start from their offset, and need nothing more.
template <int ROWS_AT_ONCE>
struct WholeSums {
    static constexpr bool WHOLE_BYTES = true;
    static constexpr int ROWS = ROWS_AT_ONCE;
    template <bool>
    static INLINE Ints total(Ints sum, Ints, int) {
        return sum;
    }
};

template <class Unsigned>
struct SignedScheme;

// Levels of eight bits are lowered by 128, and so is their zero point.
template <class Sums, Coding CODING, Shift SHIFT>
struct SignedScheme<Scheme<Sums, CODING, SHIFT>> : Scheme<Sums, CODING, SHIFT> {
    using Base = Scheme<Sums, CODING, SHIFT>;
    static constexpr int LOWERED = CODING.level_bits == 8 ? 128 : 0, CENTER = Base::CENTER + LOWERED;
    static constexpr int LARGEST_LEVEL = LOWERED ? LOWERED : (1 << CODING.level_bits) - 1;  // in magnitude

    // The codes with `first` as their first vector. The held ones share a strip, so their words lie at fixed distances.
    static INLINE const byte* from_vector(const byte* codes, int first) {
        static_assert(STRIP % (HELD_VECTORS * LANES) == 0);
        return codes + word_offset(CODING.bits, 0, first * LANES);
    }

    static INLINE Ints signed_levels(const PackedFormat& format, const byte* codes, int word, int column) {
        const auto lower = [](Ints levels) { return Ints(Words(levels) ^ 0x01010101u * LOWERED); };
        const Ints four = load_codes<CODING.bits>(codes, word, column);
        return CODING.looks_up() ? look_up(lower(load<Ints>(format.levels)), four) : lower(four);
    }

    // Four words of a row's inputs.
    static INLINE Ints four_words(const Base::Inputs& x, int first) {
        return load<Ints>(reinterpret_cast<const byte*>(&x.values) + 4 * first);
    }

    // What a sum starts from, given its column's zero point and its part's `offset`.
    static INLINE Ints start(Ints zeros, Ints offset) {
        return SHIFT == ZEROS ? (zeros - LOWERED) * offset : SHIFT == OFFSETS && !Base::CENTER ? Ints{} : offset;
    }

    static void quantize(const float* x, Index chunks, const PackedFormat& format, byte* to, Index stride) {
        PackedFormat lowered = format;
        lowered.shared_zero -= LOWERED;
        Base::quantize(x, chunks, lowered, to, stride);
    }
};

using HeldWeights = Ints[WORDS][HELD_VECTORS];
template <int ROWS>
using HeldSums = Ints[ROWS][HELD_VECTORS];

// Products::add<S, ROWS>(sums, weights, x, first) adds the products of the S::PART_WORDS words from `first` on.
template <class S, class Products>
struct SignedChunk : HeldChunk<S> {
    INLINE void unpack(const PackedFormat& format, const byte* codes, int first, int) {
        UNROLLED_FOR (int v = 0; v < HELD_VECTORS; v++)
            UNROLLED_FOR (int word = 0; word < WORDS; word++)
                this->weights[word][v] = S::signed_levels(format, S::from_vector(codes, first), word, v * LANES);
    }

    template <int ROWS>
    INLINE void multiply(const S::Inputs* x, int, float* out) const {
        UNROLLED_FOR (int part = 0; part < S::PARTS; part++) {
            HeldSums<ROWS> sums;
            UNROLLED_FOR (int r = 0; r < ROWS; r++)
                UNROLLED_FOR (int v = 0; v < HELD_VECTORS; v++)
                    sums[r][v] = S::start(this->zeros[v], x[r].parts[part].offset + Ints{});
            Products::template add<S, ROWS>(sums, this->weights, x, part * S::PART_WORDS);
            UNROLLED_FOR (int r = 0; r < ROWS; r++) {
                Floats totals[HELD_VECTORS];
                UNROLLED_FOR (int v = 0; v < HELD_VECTORS; v++)
                    totals[v] = S::finish(load<Floats>(out + r * PANEL + v * LANES), sums[r][v], Ints{},
                                          this->factors[part], v, x[r], part, 0);
                UNROLLED_FOR (int v = 0; v < HELD_VECTORS; v++) store(out + r * PANEL + v * LANES, totals[v]);
            }
        }
    }
};

template <class Products>
PackedKernel signed_kernel(const PackedFormat& format) {
    PackedKernel kernel{};
    with_scheme<WholeSums<Products::ROWS_AT_ONCE>>(format, [&]<class Unsigned> {
        using S = SignedScheme<Unsigned>;
        kernel = {sizeof(typename S::Inputs), S::quantize, packed_tile<S, SignedChunk<S, Products>>};
    });
    return kernel;
}

}  // namespace
}  // namespace engine
