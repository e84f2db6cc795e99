// A linear layer's weight in panels of PANEL outputs, each contiguous, and cut along its inputs into chunks.
#pragma once

#include <optional>

#include "ops/view.h"
#include "runtime/team.h"

namespace engine {

constexpr int SLAB_CHUNKS = 20;  // the most chunks that are multiplied in one pass
constexpr Index SLAB_SCRATCH = SLAB_CHUNKS * CHUNK * PANEL * sizeof(float);

struct Slab {
    Index panel, first_chunk;
    int chunks;
};

// One slab times some rows, whose tiles lie one after another as [chunks][rows of the tile][chunk_bytes].
struct Pass {
    Slab slab, next;  // `next` is prefetched meanwhile
    const byte* x;
    int rows;
    float* sums;           // [rows][PANEL]
    const Finish* finish;  // for all the rows, if this is the panel's last slab
    byte* scratch;         // SLAB_SCRATCH bytes
};

class Matrix {
public:
    virtual ~Matrix() = default;

    // Writes a row of inputs, in the form that `multiply` reads, as row `row` of a tile of `rows`.
    virtual void prepare(const float* x, byte* tile, int row, int rows) const = 0;
    virtual bool prepares_like(const Matrix& other) const = 0;
    virtual void multiply(const Pass& pass) const = 0;

    void set_bias(std::span<const float> values) {
        require(std::ssize(values) == outputs, "a bias needs one value for each output");
        bias.assign(values.begin(), values.end());
        bias.resize(panels() * PANEL);
    }

    Index panels() const { return ceil_div(outputs, PANEL); }
    Index row_bytes() const { return chunks * chunk_bytes; }

    const Isa& isa;
    const Index outputs, inputs;
    Index chunks = 0, chunk_bytes = 0;  // of a prepared row
    int tile_rows = 0;
    std::vector<float> bias;

protected:
    // With one tile nothing hides the wait for memory, and a short look ahead starts the stream soonest.
    static constexpr Index STREAM_AHEAD = 8192;

    Matrix(const Isa& isa, Index outputs, Index inputs) : isa(isa), outputs(outputs), inputs(inputs) {
        require(outputs > 0 && inputs > 0, "a weight cannot be empty");
        require(outputs < 1 << 26 && inputs < 1 << 20, "a weight is too large");
    }

    // Calls multiply(x, rows, sums, index) for each tile, and finishes it while its sums are at hand.
    template <class Multiply>
    void each_tile(const Pass& pass, Multiply multiply) const {
        for (int first = 0, index = 0; first < pass.rows; first += tile_rows, index++) {
            const int rows = std::min(tile_rows, pass.rows - first);
            float* sums = pass.sums + first * PANEL;
            if (pass.finish && pass.rows > MAX_TILE_ROWS) {
                for (int row = first; row < first + rows; row++)
                    for (int i = 0; i < PANEL; i += STRIP)
                        __builtin_prefetch(pass.finish->out + row * pass.finish->stride + i, 1, 2);
            }
            multiply(pass.x + first * row_bytes() + pass.slab.first_chunk * rows * chunk_bytes, rows, sums, index);
            if (!pass.finish) continue;
            Finish tile = *pass.finish;
            tile.sums = sums;
            tile.rows = rows;
            tile.out += first * tile.stride;
            if (tile.gate) tile.gate += first * PANEL;
            isa.finish(tile);
        }
    }

    // The pass over a slab that holds floats.
    void multiply_dense(const Pass& pass, const DenseKernel& kernel, Type type, const byte* slab,
                        const byte* next) const;
};

class DenseMatrix final : public Matrix {
public:
    DenseMatrix(Team& team, const Isa& isa, Arena& arena, bool exact, const FloatGrid& weight);

    void prepare(const float* x, byte* tile, int row, int rows) const override;
    bool prepares_like(const Matrix& other) const override;
    void multiply(const Pass& pass) const override;
    void read_row(Index output, float* out) const;

private:
    byte* address(Index panel, Index chunk) const {
        return memory_.get() + (panel * chunks + chunk) * 4 * strip_bytes(type_);
    }

    const Type type_;
    const DenseKernel kernel_;
    Memory memory_;
};

// See PackedWeight in the contracts.
struct PackedSource {
    Grid<uint8_t> codes;
    int bits;
    FloatGrid scales;
    std::span<const int32_t> groups;
    std::optional<Grid<uint8_t>> zeros;
    std::span<const float> code_book;
};

// Inputs are sorted by group and each group is padded to whole chunks, so that a chunk has one scale for each output.
class PackedMatrix final : public Matrix {
public:
    PackedMatrix(Team& team, const Isa& isa, Arena& arena, bool exact, const PackedSource& source);

    void prepare(const float* x, byte* tile, int row, int rows) const override;
    bool prepares_like(const Matrix& other) const override;
    void multiply(const Pass& pass) const override;

private:
    void choose_format(const PackedSource& source);
    std::vector<int32_t> lay_out(const PackedSource& source);
    bool pack_panel(const PackedSource& source, std::span<const int32_t> chunk_groups, Index panel);
    const byte* address(const Slab& slab) const;

    bool exact_;
    PackedFormat format_{};
    std::vector<float> code_book_;
    std::vector<int32_t> order_;  // the input at each place, or -1; empty if each is at its own
    std::vector<ChunkPlace> places_;
    Index panel_bytes_ = 0;
    Memory memory_;
};

}  // namespace engine
