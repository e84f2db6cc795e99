// What every 64-bit Arm processor has.
#include "simd/neon.h"

#include <bit>

#include "simd/compact.h"
#include "simd/kernels.h"
#include "simd/packed_signed.h"

namespace engine {
namespace {

// Each byte of a word has a 16-bit sum of its own, which takes as many words as cannot overflow it.
struct WideningProducts {
    static constexpr int ROWS_AT_ONCE = 1;  // a row has four chains of sums, and a second row's would spill

    template <class S, int ROWS>
    static INLINE void add(HeldSums<ROWS>& sums, const HeldWeights& weights, const S::Inputs* x, int first) {
        constexpr int RUN = std::min<int>(S::PART_WORDS, std::bit_floor(INT16_MAX / 127u / S::LARGEST_LEVEL));
        UNROLLED_FOR (int r = 0; r < ROWS; r++) {
            Ints pairs[HELD_VECTORS][2];  // two sums for each column
            UNROLLED_FOR (int start = first; start < first + S::PART_WORDS; start += RUN) {
                Shorts shorts[HELD_VECTORS][2];
                UNROLLED_FOR (int word = start; word < start + RUN; word++) {
                    const Ints input = S::inputs(x[r], word, 0);
                    UNROLLED_FOR (int v = 0; v < HELD_VECTORS; v++)
                        multiply(shorts[v], word == start, weights[word][v], input);
                }
                UNROLLED_FOR (int v = 0; v < HELD_VECTORS; v++)
                    UNROLLED_FOR (int i = 0; i < 2; i++)
                        pairs[v][i] =
                            start == first ? vpaddlq_s16(shorts[v][i]) : vpadalq_s16(pairs[v][i], shorts[v][i]);
            }
            UNROLLED_FOR (int v = 0; v < HELD_VECTORS; v++) sums[r][v] += vpaddq_s32(pairs[v][0], pairs[v][1]);
        }
    }

    static INLINE void multiply(Shorts (&sums)[2], bool starts, Ints weights, Ints x) {
        if (starts)
            asm volatile("smull %0.8h, %2.8b, %3.8b\n smull2 %1.8h, %2.16b, %3.16b"
                         : "=&w"(sums[0]), "=w"(sums[1])
                         : "w"(weights), "w"(x));
        else
            asm volatile("smlal %0.8h, %2.8b, %3.8b\n smlal2 %1.8h, %2.16b, %3.16b"
                         : "+&w"(sums[0]), "+w"(sums[1])
                         : "w"(weights), "w"(x));
    }
};

Isa kernels() { return with_compact_tile<Widened<BF16>>(make_isa<signed_kernel<WideningProducts>>()); }

}  // namespace

extern constinit const InstructionSet neon{"neon", 10, [] { return true; }, kernels};

}  // namespace engine
