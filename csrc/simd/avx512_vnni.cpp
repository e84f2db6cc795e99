// AVX-512 with one instruction for four byte products, or two of 16-bit integers.
#include "simd/avx512.h"

namespace engine {
namespace {

INLINE Ints add_short_pairs(Ints sum, Ints a, Ints b) {
    asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

INLINE Floats accumulate_short_pairs(Floats sum, Floats a, Ints b) {
    asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

INLINE void store_low_halves(byte* to, const Ints (&strip)[1]) {
    store(to, __builtin_convertvector(Words(strip[0]), Halves));
}

}  // namespace
}  // namespace engine

#include "simd/fixed.h"
#include "simd/packed_row.h"
#include "simd/short_attention.h"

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
    Isa isa = with_fixed_tile(with_short_attention(avx512.kernels()));
    isa.packed = row_kernel<VnniDot>;
    return isa;
}

}  // namespace

extern constinit const InstructionSet avx512_vnni{"avx512_vnni", 40, runs_here, kernels};

}  // namespace engine
