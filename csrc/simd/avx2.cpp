#include <immintrin.h>

#define VECTOR_BYTES 32
#include "simd/vector.h"

namespace engine {
namespace {

constexpr int REGISTERS = 16, DENSE_ROWS = 6, HELD_VECTORS = 2;

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }

INLINE float reduce_sum(Floats v) {
    v += _mm256_permute2f128_ps(v, v, 1);
    v += _mm256_permute_ps(v, 0x4e);
    return v[0] + v[1];
}

INLINE float reduce_max(Floats v) {
    v = larger(v, _mm256_permute2f128_ps(v, v, 1));
    v = larger(v, _mm256_permute_ps(v, 0x4e));
    return v[0] > v[1] ? v[0] : v[1];
}

INLINE Floats from_float16(Halves halves) { return _mm256_cvtph_ps(__m128i(halves)); }
inline Halves to_float16(Floats value) { return Halves(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }
INLINE Floats gather(const float* table, Ints indices) { return _mm256_i32gather_ps(table, __m256i(indices), 4); }
INLINE Ints widen_bytes(const byte* from) { return Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)))); }
INLINE Ints widen_signed_bytes(const byte* from) {
    return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}

INLINE void store_low_bytes(int8_t* to, Ints value) {
    const Ints gathered = Ints(_mm256_shuffle_epi8(__m256i(value), _mm256_set1_epi32(0x0c080400)));
    store(to, gathered[0]);
    store(to + 4, gathered[4]);
}

INLINE void store_low_halves(byte* to, const Ints (&strip)[2]) {
    const __m256i interleaved = _mm256_packus_epi32(__m256i(strip[0] & 0xffff), __m256i(strip[1] & 0xffff));
    store(to, Ints(_mm256_permute4x64_epi64(interleaved, 0xd8)));
}

INLINE Ints look_up(Ints table, Ints indices) { return Ints(_mm256_shuffle_epi8(__m256i(table), __m256i(indices))); }
INLINE Ints repeat_16_bytes(const uint8_t* from) {
    return Ints(_mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}
INLINE Ints zip_first_bytes(Ints a, Ints b) { return Ints(_mm256_unpacklo_epi8(__m256i(a), __m256i(b))); }
INLINE Ints zip_last_bytes(Ints a, Ints b) { return Ints(_mm256_unpackhi_epi8(__m256i(a), __m256i(b))); }

INLINE Shorts multiply_byte_pairs(Ints small, Ints x) {
    return Shorts(_mm256_maddubs_epi16(__m256i(small), __m256i(x)));
}
INLINE Ints multiply_short_pairs(Ints a, Ints b) { return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))); }

INLINE Floats accumulate(Floats sum, Floats a, Floats b) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

INLINE Floats accumulate_splat(Floats sum, Floats a, const byte* b, int) {
    return accumulate(sum, a, splat(load<float>(b)));
}

INLINE Floats accumulate_short_pairs(Floats sum, Floats a, Ints b) {
    Ints products;
    asm volatile("vpmaddwd %3, %2, %1\n vpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
    return sum;
}

INLINE Ints pinned(Ints value) {
    asm("" : "+x"(value));
    return value;
}

// Unsigned, as a sum may wrap if an input is not finite.
INLINE Ints add_short_pairs(Ints sum, Ints a, Ints b) {
    return pinned(Ints(Words(sum) + Words(multiply_short_pairs(a, b))));
}

}  // namespace
}  // namespace engine

#include "simd/compact.h"
#include "simd/fixed.h"
#include "simd/kernels.h"
#include "simd/packed_row.h"
#include "simd/short_attention.h"

namespace engine {
namespace {

BASELINE bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

Isa float_kernels() { return with_compact_tile<Widened<BF16>>(make_isa<row_kernel<ShortDot>>()); }

// Older cores multiply integers no faster than floats. No flag says so, but these came with ones that do.
BASELINE bool has_fast_integers() {
    return has_avx2() && (__builtin_cpu_supports("vpclmulqdq") || __builtin_cpu_supports("avx512f"));
}

Isa integer_kernels() { return with_fixed_tile(with_short_attention(float_kernels())); }

}  // namespace

extern constinit const InstructionSet avx2{"avx2", 10, has_avx2, float_kernels};
extern constinit const InstructionSet avx2_int16{"avx2_int16", 20, has_fast_integers, integer_kernels};

}  // namespace engine
