// The innermost loops, as a table that each instruction set fills. docs/cpu.md draws the layouts.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace engine {

using std::byte;
using Index = std::ptrdiff_t;

enum Type { F32, F16, BF16, INT8, FP8, INT16 };  // only a cache has the last three
enum class Activation { silu, gelu, gelu_tanh, identity, sigmoid, relu };

constexpr int LINE = 64;           // bytes in a cache line
constexpr int STRIP = 16;          // a strip holds 16 inputs of 16 columns
constexpr int PANEL = 2 * STRIP;   // the columns of a tile
constexpr int CHUNK = 2 * STRIP;   // the inputs that share an int8 scale
constexpr int MAX_TILE_ROWS = 12;  // of a dense tile; each kernel's `rows` divides this
constexpr int PACKED_TILE_ROWS = 4 * MAX_TILE_ROWS;

constexpr Index size_of(Type type) { return type == F32 ? 4 : type == INT8 || type == FP8 ? 1 : 2; }
constexpr bool is_scaled(Type type) { return type >= INT8; }
constexpr Index strip_bytes(Type type) { return STRIP * STRIP * size_of(type); }
constexpr auto ceil_div(auto a, auto b) { return (a + b - 1) / b; }
constexpr auto round_up(auto a, auto b) { return ceil_div(a, b) * b; }

// Where an element lies in a strip. Two types keep two inputs in one word, as their dot products want them.
constexpr int strip_index(Type type, int input, int column) {
    return type == BF16 || type == INT16 ? input / 2 * 2 * STRIP + 2 * column + input % 2 : input * STRIP + column;
}

// In a panel the left and the right strip take turns pair by pair, so that a tile reads memory strictly in order.
constexpr Index panel_index(Type type, Index input, int column) {
    return input / 2 * 2 * PANEL + column / STRIP * 2 * STRIP + strip_index(type, input % 2, column % STRIP);
}

// Some rows of floats.
struct Patch {
    const float* data;
    Index rows, width, stride;
};

// sums[rows][PANEL] = resumed + x @ weights, adding one input after another.
struct DenseTile {
    const byte* x = nullptr;  // [depth][rows][STRIP], of the kernel's input type
    int rows, depth;
    const float* resumed = nullptr;  // [rows][PANEL], or null
    float* sums = nullptr;
    Index stride = 0;
};

// Scattered memory that a later operation reads, as the numbers of its pieces.
struct Pieces {
    static constexpr Index BYTES = STRIP / 2 * LINE;
    const byte* base = nullptr;
    const uint32_t* numbers = nullptr;
    Index count = 0;
};

struct PanelTile : DenseTile {
    const byte* weights;
    const byte* ahead;  // prefetch `step` bytes from here on with each STRIP of inputs
    int step;
    byte* expanded;  // if not null, a compact tile, of no rows or one_pass_rows, also writes the plain weights here
    Pieces later{};  // a plain tile also prefetches one of these with each STRIP of inputs
};

// Inputs of INT16 are followed by each row's scale.
struct PagedTile : DenseTile {
    const byte* const* strips;  // [depth][2]: the left and the right half of the columns
    const byte* const* ahead;   // [depth]: runs of two strips' size to prefetch
};

// The keys of a span that a query sees. Either end may lie outside the span.
struct Seen {
    int begin, end;
};

// Part of a softmax: its weights are 2 ** (exponent - max), and `sum` is their total.
struct Normalizer {
    float max, sum;
};

struct Softmax {
    float* scores;  // `count` for each row, a multiple of STRIP; they are spoilt
    Index stride;
    int rows, count;
    const Seen* seen;
    const float *key_scales, *value_scales;  // `count` of each, if the cache is scaled
    float scale, cap;                        // a cap of 0 is none
    byte* weights;                           // written as a tile's x
    Normalizer* normalizers;
};

// What a row may reach as 16-bit integers: each magnitude, their sum, and its length as a vector.
struct Bounds {
    float each, sum, length;
};

// No dot product overflows 32 bits, even if every element is rounded up: not of two KEYS, nor of WEIGHTS and VALUES.
constexpr float UNBOUNDED = __builtin_inff();
constexpr Bounds KEYS{32767, UNBOUNDED, 46300}, VALUES{8191, UNBOUNDED, UNBOUNDED}, WEIGHTS{32767, 262000, UNBOUNDED};

struct DenseKernel {
    Type input;
    int rows, one_pass_rows;  // the most in a tile, and in a tile that goes over its weights only once
    void (*panel)(const PanelTile&);
    void (*compact)(const PanelTile&);  // for up to one_pass_rows, or null
    void (*paged)(const PagedTile&);
    void (*softmax)(const Softmax&);
};

struct PackedFormat;
struct ChunkPlace;

struct PackedSlab {
    const PackedFormat* format;
    const byte* panel;
    const ChunkPlace* places;
    int chunks;
};

struct PackedTile {
    const byte* x;  // [chunks][rows], as the kernel has quantized them
    int rows;
    PackedSlab weights;
    float* sums;  // [rows][PANEL]
    bool resume;
    const byte* ahead;  // prefetch `step` bytes from here on with each chunk, unless there are few rows
    int step;
    const byte* end;  // of the weights that this thread will probably read
};

struct PackedKernel {
    int chunk_bytes;  // of a quantized row
    void (*quantize)(const float* x, Index chunks, const PackedFormat&, byte* out, Index stride);
    void (*tile)(const PackedTile&);
};

struct FixedWeights;
struct FixedInputs;

struct FixedTile {
    const FixedInputs* x;  // [chunks][rows]
    int rows, chunks;
    const FixedWeights* weights;
    float* sums;  // [rows][PANEL]
    bool resume;
    const byte* ahead;  // prefetch `step` bytes from here on with each chunk, unless there are few rows
    int step;
    const byte* end;  // of the weights that this thread will probably read
    Pieces* later;    // the tile prefetches as many as it has time for, and takes them off
};

struct FixedKernel {
    void (*weights)(const uint16_t* plain_chunk, FixedWeights&);
    void (*inputs)(const float* x, Index width, FixedInputs* out, Index stride);
    void (*tile)(const FixedTile&);
};

// How a tile's sums become outputs: out = activation(sums + bias), or activation(gate) * (sums + bias).
struct Finish {
    float* sums;        // [rows][PANEL], like `gate`; they become the outputs too
    const float* gate;  // or null
    const float* bias;  // [PANEL], or null
    Activation activation;
    int rows, columns;
    float* out;  // or null
    Index stride;
};

// One token's turn at some columns of a state S[depth][columns]: S = decay * S + key * written, and out = S.T query.
struct Recurrence {
    static constexpr int COLUMNS = 32;  // the most

    float* state;
    Index depth, columns;
    const float *query, *key, *value;
    float decay, strength;
    // The delta rule normalizes the query and the key, and writes strength * (value - decay * S.T key). Otherwise
    // strength * value is written, and skip * value is added to the result.
    bool delta;
    float skip;
    float* out;
};

// Some rows, and `rank` rows of weights that are `stride` elements apart and `width` long.
struct LowRankTile {
    static constexpr int ROWS = 4;  // the most

    const byte* weights;
    Index stride, rank, width;
    int rows;
    float *wide[ROWS]{}, *thin[ROWS]{};
};

struct LowRankKernel {
    void (*shrink)(const LowRankTile&);                                        // thin = wide @ weights.T
    void (*pick)(const byte* weights, Index stride, Index rank, float* thin);  // thin = the weights' first column
    void (*expand)(const LowRankTile&);                                        // wide += thin @ weights
};

// A logit weighs 2 ** ((logit - peak) * scale).
struct Weighing {
    float peak, scale;
};

// Each takes a whole block of logits.
struct SamplingKernel {
    static constexpr int BLOCK = 256;
    struct Two {
        float first, second;
    };

    float (*highest)(const float* logits);  // infinity if one is NaN
    void (*weigh)(const float* logits, Weighing, float* weights);
    // Both give the total weight of the logits that exceed a bound.
    Two (*weigh_above)(const float* logits, Weighing, Two bounds);
    float (*sum_above)(const float* logits, const float* weights, float bound);
    // The places of the logits in (low, high], in any order. Returns their count.
    int (*find_between)(const float* logits, float low, float high, int32_t* places);
};

struct Isa {
    const char* name;
    DenseKernel exact[3], fast[6];  // by the weights' type; `fast` may round its inputs, and if scaled is only paged
    PackedKernel (*packed)(const PackedFormat&);
    FixedKernel fixed;  // if set, it takes bfloat16 weights in place of `fast`
    // Whether a product of many rows prefetches its next compact slab, and the history for the next attention.
    bool fetches_early = true;

    // Converts each row to `runs` runs of STRIP, `stride` bytes apart and padded with zeros. A row's run follows that
    // of the row before. By the target type.
    void (*narrow[3])(const Patch&, Index runs, byte* out, Index stride);
    // The same for one row and INT16, if the set has that kernel. Returns the row's scale.
    float (*to_shorts)(const float* x, Index width, Bounds, byte* out, Index stride);
    void (*dequantize)(const PackedSlab&, float* panel);
    void (*finish)(const Finish&);

    // With a residual, adds x to it and normalizes that.
    void (*rms_norm)(const float* x, float* residual, const float* weight, float eps, Index width, float* out);
    // Of x + addend. The addend may be null.
    void (*layer_norm)(const float* x, const float* addend, const float* weight, const float* bias, float eps,
                       Index width, float* out);
    void (*rotate)(float* heads, Index count, Index stride, const float* cos_sin, Index half);
    // Without `up`, the activation alone.
    void (*gate)(const float* gate, const float* up, Activation, Index width, float* out);
    void (*scale)(const float* x, float factor, Index width, float* out);
    // out = first * first_share + second * second_share
    void (*blend)(const float* first, float first_share, const float* second, float second_share, Index width,
                  float* out);
    void (*clamped_swiglu)(const float* gate, const float* up, float limit, float alpha, Index width, float* out);
    void (*soft_cap)(float* x, float cap, Index width);

    // out = activation(bias + the sum of inputs[i] * weights[i * stride]). The bias may be null.
    void (*convolve)(const float* const* inputs, Index size, const float* weights, Index stride, const float* bias,
                     Activation, Index width, float* out);
    void (*recur)(const Recurrence&);

    LowRankKernel low_rank[3];  // by the weights' type
    SamplingKernel sampling;
};

}  // namespace engine
