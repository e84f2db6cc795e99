// The innermost loops, as a table that each instruction set fills. docs/cpu.md draws the layouts.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace engine {

using std::byte;
using Index = std::ptrdiff_t;

enum Type { F32, F16, BF16 };
enum class Activation { silu, gelu, gelu_tanh };

constexpr int LINE = 64;          // bytes in a cache line
constexpr int STRIP = 16;         // a strip holds 16 inputs of 16 columns
constexpr int PANEL = 2 * STRIP;  // the columns of a tile
constexpr int CHUNK = 2 * STRIP;  // the inputs that share an int8 scale
constexpr int WORDS = CHUNK / 4;
constexpr int MAX_TILE_ROWS = 12;  // of a dense tile; each kernel's `rows` divides this
constexpr int PACKED_TILE_ROWS = 4 * MAX_TILE_ROWS;

constexpr Index size_of(Type type) { return type == F32 ? 4 : 2; }
constexpr Index strip_bytes(Type type) { return STRIP * STRIP * size_of(type); }
constexpr auto ceil_div(auto a, auto b) { return (a + b - 1) / b; }
constexpr auto round_up(auto a, auto b) { return ceil_div(a, b) * b; }

// Where an element lies in a strip. bfloat16 keeps two inputs in one word, as its dot product wants them.
constexpr int strip_index(Type type, int input, int column) {
    return type == BF16 ? input / 2 * 2 * STRIP + 2 * column + input % 2 : input * STRIP + column;
}

// In a panel the left and the right strip take turns pair by pair, so that a tile reads memory strictly in order.
constexpr Index panel_index(Type type, Index input, int column) {
    return input / 2 * 2 * PANEL + column / STRIP * 2 * STRIP + strip_index(type, input % 2, column % STRIP);
}

// The byte offset of a word, which is four inputs of one column, in a chunk of packed codes with so many words a
// column.
constexpr int word_offset(int words, int word, int column) {
    return 4 * ((column / STRIP * words + word) * STRIP + column % STRIP);
}

// sums[rows][PANEL] = x @ weights, adding one input after another.
struct DenseTile {
    const byte* x;  // [depth][rows][STRIP], of the kernel's input type
    int rows;
    const byte* const* strips;  // [depth][2]: the left and the right half of the columns
    Index pitch;                // the bytes from one pair of a strip's inputs to the next
    int depth;
    float* sums;
    Index stride;
    bool resume;               // add to what `sums` holds
    const byte* const* ahead;  // [depth]: runs of two strips' size that are needed soon...
    int share, shares;         // ...and which part of them to prefetch
};

struct DenseKernel {
    Type input;
    int rows, one_pass_rows;  // the most in a tile, and in a tile that goes over its weights only once
    void (*multiply)(const DenseTile&);
};

struct QuantizedChunk {
    int8_t values[CHUNK];
    float scale;
    int32_t offset;  // -sum(values), times the zero point if all columns share it
};

// Byte offsets in a panel. A header holds a group's PANEL scales, then its PANEL zero points unless they are shared.
struct ChunkPlace {
    uint32_t codes, header;
};

enum Codes { NIBBLES, BOOK_NIBBLES, BYTES };

struct PackedFormat {
    Codes codes;
    Type scale_type;
    int shared_zero;         // negative if the headers hold zero points
    const float* code_book;  // or null
    uint8_t levels[LINE];    // the code book in steps of `unit` above `shared_zero`, repeated every 16
    float unit;
};

struct PackedSlab {
    const PackedFormat* format;
    const byte* panel;
    const ChunkPlace* places;
    int chunks;
};

struct PackedTile {
    const QuantizedChunk* x;  // [chunks][rows]
    int rows;
    PackedSlab weights;
    float* sums;  // [rows][PANEL]
    bool resume;
    const byte* ahead;  // prefetch `step` bytes from here on with each chunk
    int step;
};

// How a tile's sums become outputs: out = sums + bias, or activation(gate) * sums.
struct Finish {
    const float* sums;  // [rows][PANEL], like `gate`
    const float* gate;  // or null
    const float* bias;  // [PANEL], or null
    Activation activation;
    int rows, columns;
    float* out;
    Index stride;
};

// Part of a softmax: its weights are exp(score - max), and `sum` is their total.
struct Mass {
    float max, sum;
};

struct Isa {
    const char* name;
    DenseKernel exact[3], fast[3];         // by the weights' type; `fast` may round its inputs
    void (*packed[3])(const PackedTile&);  // by Codes

    // Converts `count` values to `runs` runs of STRIP, `stride` bytes apart and padded with zeros. By the target type.
    void (*narrow[3])(const float* x, Index count, Index runs, byte* out, Index stride);
    void (*quantize)(const float* x, Index chunks, const PackedFormat&, QuantizedChunk* out, Index stride);
    void (*dequantize)(const PackedSlab&, float* panel);
    void (*finish)(const Finish&);

    // With a residual, adds x to it and normalizes that.
    void (*rms_norm)(const float* x, float* residual, const float* weight, float eps, Index width, float* out);
    void (*rotate)(float* heads, Index count, Index stride, const float* cos_sin, Index half);
    void (*gate)(const float* gate, const float* up, Activation, Index width, float* out);
    // Turns scores[begin:end] into weights and the rest of `count`, a multiple of STRIP, into zeros. 0 is no cap.
    Mass (*softmax)(float* scores, int count, int begin, int end, float scale, float cap);
};

Isa portable_isa();
Isa avx2_isa();
Isa avx512_isa();
Isa avx512_vnni_isa();
Isa avx512_bf16_isa();

// Those that this processor runs, slowest first.
const std::vector<Isa>& supported_isas();

}  // namespace engine
