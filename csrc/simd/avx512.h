// The primitives that the three AVX-512 files share.
#pragma once

// GCC 12 warns of the operands that its own intrinsics leave undefined.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop

#define VECTOR_BYTES 64
#include "simd/vector.h"

namespace engine {
namespace {

constexpr int REGISTERS = 32, DENSE_ROWS = 12, HELD_VECTORS = 2;

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE float reduce_sum(Floats value) { return _mm512_reduce_add_ps(value); }
INLINE float reduce_max(Floats value) { return _mm512_reduce_max_ps(value); }
INLINE Floats from_float16(Halves halves) { return _mm512_cvtph_ps(__m256i(halves)); }
inline Halves to_float16(Floats value) { return Halves(_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }
INLINE Floats gather(const float* table, Ints indices) { return _mm512_i32gather_ps(__m512i(indices), table, 4); }
INLINE Ints widen_bytes(const byte* from) {
    return Ints(_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}
INLINE Ints widen_signed_bytes(const byte* from) {
    return Ints(_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}
INLINE void store_low_bytes(int8_t* to, Ints value) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtepi32_epi8(__m512i(value)));
}

INLINE Ints look_up(Ints table, Ints indices) { return Ints(_mm512_shuffle_epi8(__m512i(table), __m512i(indices))); }
INLINE Ints repeat_16_bytes(const uint8_t* from) {
    return Ints(_mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}
INLINE Ints zip_first_bytes(Ints a, Ints b) { return Ints(_mm512_unpacklo_epi8(__m512i(a), __m512i(b))); }
INLINE Ints zip_last_bytes(Ints a, Ints b) { return Ints(_mm512_unpackhi_epi8(__m512i(a), __m512i(b))); }

INLINE Shorts multiply_byte_pairs(Ints small, Ints x) {
    return Shorts(_mm512_maddubs_epi16(__m512i(small), __m512i(x)));
}
INLINE Ints multiply_short_pairs(Ints a, Ints b) { return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b))); }

INLINE Floats accumulate(Floats sum, Floats a, Floats b) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

// A product can read its own input, which saves an instruction but costs a load. A core that is shared with another
// thread is short of both, so every third row does it.
INLINE Floats accumulate_splat(Floats sum, Floats a, const byte* b, int row) {
    if (row % 3 != 2) return accumulate(sum, a, splat(load<float>(b)));
    asm volatile("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(a), "m"(*reinterpret_cast<const byte(*)[4]>(b)));
    return sum;
}

INLINE Ints pinned(Ints value) {
    asm("" : "+v"(value));
    return value;
}

}  // namespace
}  // namespace engine
