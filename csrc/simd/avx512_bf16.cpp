// AVX-512 with one instruction for two bfloat16 products.
#include "simd/avx512.h"

#include "simd/compact.h"

namespace engine {
namespace {

inline Halves round_natively(Floats value) { return Halves(_mm512_cvtneps_pbh(value)); }

struct Bfloat16Dot {
    static constexpr Type WEIGHT = BF16, INPUT = BF16;
    static constexpr int STEPS = 1;
    static constexpr auto to_input = round_natively;
    static INLINE Floats of_bfloat16(Words both, int) { return Floats(both); }
    static INLINE Floats weights(const byte* pair, int, int column) { return load<Floats>(pair + 4 * column); }
    static INLINE Floats add(Floats sum, Floats weights, const byte* x, int) {
        asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(splat_word(x)));
        return sum;
    }
};

}  // namespace

Isa avx512_bf16_isa() {
    Isa isa = avx512_vnni_isa();
    isa.name = "avx512_bf16";
    isa.fetches_early = true;
    isa.fast[BF16] = dense_kernel<Bfloat16Dot>();
    isa.narrow[BF16] = narrow<round_natively>;
    return with_compact_tile<Bfloat16Dot>(isa);
}

}  // namespace engine
