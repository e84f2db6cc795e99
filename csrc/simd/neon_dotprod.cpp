// NEON with one instruction for four byte products in each lane.
#include "simd/neon.h"

#include "simd/packed_signed.h"

namespace engine {

extern const InstructionSet neon;

namespace {

// One load brings four words of a row, and each product picks its own.
struct DotProducts {
    static constexpr int ROWS_AT_ONCE = 2;

    template <class S, int ROWS>
    static INLINE void add(HeldSums<ROWS>& sums, const HeldWeights& weights, const S::Inputs* x, int first) {
        UNROLLED_FOR (int word = first; word < first + S::PART_WORDS; word += 4) {
            add_word<S, ROWS, 0>(sums, weights, x, word);
            add_word<S, ROWS, 1>(sums, weights, x, word);
            add_word<S, ROWS, 2>(sums, weights, x, word);
            add_word<S, ROWS, 3>(sums, weights, x, word);
        }
    }

    template <class S, int ROWS, int LANE>
    static INLINE void add_word(HeldSums<ROWS>& sums, const HeldWeights& weights, const S::Inputs* x, int first) {
        UNROLLED_FOR (int r = 0; r < ROWS; r++)
            UNROLLED_FOR (int v = 0; v < HELD_VECTORS; v++)
                asm volatile("sdot %0.4s, %1.16b, %2.4b[%3]"
                             : "+w"(sums[r][v])
                             : "w"(weights[first + LANE][v]), "w"(S::four_words(x[r], first)), "i"(LANE));
    }
};

BASELINE bool runs_here() { return Extension{HWCAP, 20, "hw.optional.arm.FEAT_DotProd"}.present(); }

Isa kernels() {
    Isa isa = neon.kernels();
    isa.packed = signed_kernel<DotProducts>;
    return isa;
}

}  // namespace

extern constinit const InstructionSet neon_dotprod{"neon_dotprod", 20, runs_here, kernels};

}  // namespace engine
