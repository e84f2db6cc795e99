// AVX-512 with one instruction for two bfloat16 products.
#include "simd/avx512.h"

#include "simd/compact.h"

namespace engine {

extern const InstructionSet avx512, avx512_vnni;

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

BASELINE bool runs_here() { return avx512_vnni.runs_here() && __builtin_cpu_supports("avx512bf16"); }

Isa kernels() {
    Isa isa = avx512.kernels();
    isa.packed = avx512_vnni.kernels().packed;
    isa.fetches_early = true;
    isa.fast[BF16] = dense_kernel<Bfloat16Dot>();
    isa.narrow[BF16] = narrow<round_natively>;
    return with_compact_tile<Bfloat16Dot>(isa);
}

}  // namespace

extern constinit const InstructionSet avx512_bf16{"avx512_bf16", 50, runs_here, kernels};

}  // namespace engine
