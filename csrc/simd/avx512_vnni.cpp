// AVX-512 with one instruction for four byte products.
#include "simd/avx512.h"

#include "simd/packed.h"

namespace engine {

extern const InstructionSet avx512;

namespace {

struct VnniDot {
    static constexpr bool WHOLE_BYTES = true;
    static constexpr int ROWS = 4;
    template <bool>
    static INLINE Ints start(Ints offset, Ints weights, Ints x) {
        return add(offset, weights, x);
    }
    static INLINE Ints add(Ints sum, Ints weights, Ints x) {
        asm volatile("vpdpbusd %2, %1, %0"
                     : "+v"(sum)
                     : "v"(weights), "v"(x));  // GCC copies the sum around its intrinsic
        return sum;
    }
    template <bool>
    static INLINE Ints total(Ints sum, Ints, int) {
        return sum;
    }
};

BASELINE bool runs_here() { return avx512.runs_here() && __builtin_cpu_supports("avx512vnni"); }

Isa kernels() {
    Isa isa = avx512.kernels();
    isa.packed = packed_kernel<VnniDot>;
    return isa;
}

}  // namespace

extern constinit const InstructionSet avx512_vnni{"avx512_vnni", 40, runs_here, kernels};

}  // namespace engine
