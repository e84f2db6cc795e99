// AVX-512 with one instruction for four byte products.
#include "simd/avx512.h"

#include "simd/packed.h"

namespace engine {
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

}  // namespace

Isa avx512_vnni_isa() {
    Isa isa = avx512_isa();
    isa.name = "avx512_vnni";
    isa.packed = packed_kernel<VnniDot>;
    return isa;
}

}  // namespace engine
