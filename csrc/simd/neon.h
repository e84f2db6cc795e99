// The primitives that the three Arm files share.
#pragma once

#include <arm_neon.h>

#ifdef __APPLE__
#include <sys/sysctl.h>
#else
#include <sys/auxv.h>
#endif

#define VECTOR_BYTES 16
#include "simd/vector.h"

namespace engine {
namespace {

// An extension of the architecture, as Linux and as macOS report it.
struct Extension {
    unsigned long entry, bit;  // of the auxiliary vector
    const char* sysctl;

    INLINE bool present() const {
#ifdef __APPLE__
        int value = 0;
        size_t size = sizeof value;
        return sysctlbyname(sysctl, &value, &size, nullptr, 0) == 0 && value;
#else
        return getauxval(entry) >> bit & 1;
#endif
    }
};

constexpr unsigned long HWCAP = 16, HWCAP2 = 26;  // AT_HWCAP and AT_HWCAP2, which macOS does not define

constexpr int REGISTERS = 32, DENSE_ROWS = 6, HELD_VECTORS = 2;

INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
// fmax and fmin would give NaN if either is.
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
INLINE float reduce_sum(Floats value) { return vaddvq_f32(value); }
INLINE float reduce_max(Floats value) { return vmaxvq_f32(value); }
INLINE Floats from_float16(Halves halves) { return vcvt_f32_f16(float16x4_t(halves)); }
inline Halves to_float16(Floats value) { return Halves(vcvt_f16_f32(value)); }
INLINE Floats gather(const float* table, Ints i) { return Floats{table[i[0]], table[i[1]], table[i[2]], table[i[3]]}; }

// A load of one float clears the rest of its register, so it takes no arithmetic to spread four bytes from there.
INLINE uint8x16_t four_bytes(const byte* from) {
    uint8x16_t bytes;
    asm("ldr %s0, %1" : "=w"(bytes) : "m"(*reinterpret_cast<const Unaligned<int32_t>*>(from)));
    return bytes;
}
INLINE Ints widen_bytes(const byte* from) {
    return Ints(vqtbl1q_u8(four_bytes(from), uint8x16_t(Words{0xffffff00, 0xffffff01, 0xffffff02, 0xffffff03})));
}
INLINE Ints widen_signed_bytes(const byte* from) {
    return Ints(vqtbl1q_u8(four_bytes(from), uint8x16_t(Words{0x00ffffff, 0x01ffffff, 0x02ffffff, 0x03ffffff}))) >> 24;
}
INLINE void store_low_bytes(int8_t* to, Ints value) {
    store(to, Ints(vqtbl1q_u8(uint8x16_t(value), uint8x16_t(0x0c080400 + Ints{})))[0]);
}

INLINE Ints look_up(Ints table, Ints indices) { return Ints(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices))); }
INLINE Ints repeat_16_bytes(const uint8_t* from) { return load<Ints>(from); }
INLINE Ints zip_first_bytes(Ints a, Ints b) { return Ints(vzip1q_u8(uint8x16_t(a), uint8x16_t(b))); }
INLINE Ints zip_last_bytes(Ints a, Ints b) { return Ints(vzip2q_u8(uint8x16_t(a), uint8x16_t(b))); }

// Neighbouring bytes' products, each in 16 bits.
INLINE Shorts multiply_first_bytes(Ints a, Ints b) {
    return vmull_s8(vget_low_s8(int8x16_t(a)), vget_low_s8(int8x16_t(b)));
}
INLINE Shorts multiply_last_bytes(Ints a, Ints b) { return vmull_high_s8(int8x16_t(a), int8x16_t(b)); }

// `small` must be under 128 here.
INLINE Shorts multiply_byte_pairs(Ints small, Ints x) {
    return vpaddq_s16(multiply_first_bytes(small, x), multiply_last_bytes(small, x));
}
INLINE Ints multiply_short_pairs(Ints a, Ints b) {
    return vpaddq_s32(vmull_s16(vget_low_s16(Shorts(a)), vget_low_s16(Shorts(b))),
                      vmull_high_s16(Shorts(a), Shorts(b)));
}

INLINE Floats accumulate(Floats sum, Floats a, Floats b) { return fma(a, b, sum); }

// By element: a load that filled the vector would also take a turn in the arithmetic units.
INLINE Floats accumulate_splat(Floats sum, Floats a, const byte* b, int) {
    asm volatile("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(sum) : "w"(a), "w"(load<float>(b)));
    return sum;
}

INLINE Ints pinned(Ints value) {
    asm("" : "+w"(value));
    return value;
}

}  // namespace
}  // namespace engine
