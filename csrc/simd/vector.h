// The thin vector types. An instruction set's file defines VECTOR_BYTES, includes this, defines the primitives that
// differ, and includes the algorithms. All of it has internal linkage, so the linker cannot mix two sets' code.
#pragma once

#include <algorithm>
#include <cstring>
#include <utility>

#include "simd/instruction_set.h"

#define INLINE inline __attribute__((always_inline))
#define UNROLLED_FOR(...) _Pragma("GCC unroll 16") for (__VA_ARGS__)
#define ROLLED_FOR(...) _Pragma("GCC unroll 1") for (__VA_ARGS__)

namespace engine {
namespace {

constexpr int LANES = VECTOR_BYTES / 4, PANEL_VECTORS = PANEL / LANES;
constexpr int32_t LOW_NIBBLES = 0x0f0f0f0f;
constexpr float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

typedef float Floats __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t Ints __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t Words __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t Shorts __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t WrappingShorts __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t Halves __attribute__((vector_size(VECTOR_BYTES / 2)));

// Through memcpy, GCC would move vectors as huge integers and then allocate their registers badly.
template <class T>
struct __attribute__((packed, may_alias)) Unaligned {
    T value;
};

template <class T>
INLINE T load(const void* from) {
    return static_cast<const Unaligned<T>*>(from)->value;
}

template <class T>
INLINE void store(void* to, T value) {
    static_cast<Unaligned<T>*>(to)->value = value;
}

// The first `count` lanes, which may be none or more than all. The others read as zero.
INLINE Floats load_some(const float* from, Index count) {
    if (count >= LANES) [[likely]]
        return load<Floats>(from);
    Floats value{};
    if (count > 0) std::memcpy(&value, from, count * sizeof(float));
    return value;
}

INLINE void store_some(float* to, Floats value, Index count) {
    if (count >= LANES) [[likely]]
        return store(to, value);
    const Floats copy = value;
    if (count > 0) std::memcpy(to, &copy, count * sizeof(float));
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Ints splat_word(const void* from) { return load<int32_t>(from) + Ints{}; }
INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }
INLINE Floats from_e4m3(Ints signed_bytes) { return Floats(Words(signed_bytes) << 20 & 0x87f00000) * 0x1p120f; }
INLINE Floats magnitude(Floats value) { return Floats(Words(value) & 0x7fffffff); }
INLINE void prefetch(const byte* address) { __builtin_prefetch(address, 0, 2); }
// Into the first level, a little ahead of what is being read.
INLINE void prefetch_near(const byte* reading) { __builtin_prefetch(reading + 2560); }

// Calls body.operator()<rows>(), so that a tile's sums can live in registers.
template <int MAX_ROWS, class Body>
INLINE void with_rows(int rows, Body body) {
    [&]<int... R>(std::integer_sequence<int, R...>) {
        (void)((rows == R + 1 && (body.template operator()<R + 1>(), true)) || ...);
    }(std::make_integer_sequence<int, MAX_ROWS>{});
}

// How many vectors of columns go with so many rows, if sums, weights, an input and a mask are to fit the registers.
constexpr int tile_vectors(int rows, int registers) {
    int vectors = PANEL / LANES;
    while ((rows + 1) * vectors + 2 > registers) vectors /= 2;
    return vectors;
}

}  // namespace
}  // namespace engine
