// The primitives in the compiler's own vector arithmetic. They define what the other files' primitives mean.
#define VECTOR_BYTES 16
#include "simd/vector.h"

namespace engine {
namespace {

typedef uint8_t Bytes __attribute__((vector_size(VECTOR_BYTES)));

constexpr int REGISTERS = 16, DENSE_ROWS = 4, HELD_VECTORS = 1;

INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
// Both give `b` if either is NaN.
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }

INLINE float reduce_sum(Floats v) { return (v[0] + v[2]) + (v[1] + v[3]); }

INLINE float reduce_max(Floats v) {
    v = larger(v, Floats{v[2], v[3], v[0], v[1]});
    return v[0] > v[1] ? v[0] : v[1];
}

INLINE Floats from_float16(Halves halves) {
    const Words bits = __builtin_convertvector(halves, Words), size = (bits & 0x7fff) << 13;
    const Words finite = Words(Floats(size) * 0x1p112f);
    return Floats((size >= 0x0f800000 ? size | 0x7f800000 : finite) | (bits & 0x8000) << 16);
}

inline Halves to_float16(Floats value) {
    const Floats size = magnitude(value);
    const Words bits = Words(size);
    const Words normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    const Words subnormal = Words(size + 0.5f) & 0x7ff;  // the sum's last place is the smallest subnormal
    Words half = size < 0x1p-14f ? subnormal : normal;
    half = size >= 0x1p16f ? 0x7c00 + Words{} : half;
    half = size == size ? half : 0x7e00 + Words{};
    return __builtin_convertvector(half | (Words(value) >> 16 & 0x8000), Halves);
}

INLINE Floats gather(const float* table, Ints i) { return Floats{table[i[0]], table[i[1]], table[i[2]], table[i[3]]}; }
INLINE Ints widen_bytes(const byte* from) { return Ints{int(from[0]), int(from[1]), int(from[2]), int(from[3])}; }
INLINE Ints widen_signed_bytes(const byte* from) { return (widen_bytes(from) ^ 128) - 128; }

// Each lane's low byte, as a signed number.
INLINE void store_low_bytes(int8_t* to, Ints value) {
    for (int i = 0; i < LANES; i++) to[i] = int8_t(value[i]);
}

// Each byte, which is below 16, replaced by that byte of the table.
INLINE Ints look_up(Ints table, Ints indices) {
    Bytes bytes = Bytes(indices);
    for (int i = 0; i < VECTOR_BYTES; i++) bytes[i] = Bytes(table)[bytes[i]];
    return Ints(bytes);
}

// Neighbouring products, added: unsigned times signed bytes whose sum fits, and signed times signed shorts.
INLINE Shorts multiply_byte_pairs(Ints small, Ints x) {
    return (Shorts(small) & 0xff) * (Shorts(Words(x) << 8) >> 8) +
           Shorts(WrappingShorts(small) >> 8) * (Shorts(x) >> 8);
}

INLINE Ints multiply_short_pairs(Ints a, Ints b) {
    return (Ints(Words(a) << 16) >> 16) * (Ints(Words(b) << 16) >> 16) + (a >> 16) * (b >> 16);
}

// Where registers are scarce, these two keep the optimizer from moving or regrouping a tile's sums.
INLINE Floats accumulate(Floats sum, Floats a, Floats b) { return fma(a, b, sum); }
INLINE Ints pinned(Ints value) { return value; }

// Times the float at `b`, which belongs to that row of a tile.
INLINE Floats accumulate_splat(Floats sum, Floats a, const byte* b, int /* row */) {
    return accumulate(sum, a, splat(load<float>(b)));
}

}  // namespace
}  // namespace engine

#include "simd/kernels.h"

namespace engine {

extern constinit const InstructionSet portable{"portable", 0, [] { return true; }, make_isa};

}  // namespace engine
