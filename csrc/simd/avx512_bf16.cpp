// AVX-512 with one instruction for two bfloat16 products.
#include "simd/avx512.h"

#include "simd/dense.h"

namespace engine {
namespace {

struct Bfloat16Dot {
    static constexpr Type WEIGHT = BF16, INPUT = BF16;
    static constexpr int STEPS = 1;
    static INLINE Floats weights(const byte* pair, int, int column) { return load<Floats>(pair + 4 * column); }
    static INLINE Floats add(Floats sum, Floats weights, Floats x) {
        return _mm512_dpbf16_ps(sum, __m512bh(weights), __m512bh(x));
    }
};

Halves round_natively(Floats value) { return Halves(_mm512_cvtneps_pbh(value)); }

}  // namespace

Isa avx512_bf16_isa() {
    Isa isa = avx512_vnni_isa();
    isa.name = "avx512_bf16";
    isa.fast[BF16] = dense_kernel<Bfloat16Dot>();
    isa.narrow[BF16] = narrow<round_natively>;
    return isa;
}

}  // namespace engine
