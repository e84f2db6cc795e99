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

struct PreparedRows;

// One slab times some prepared rows.
struct Pass {
    Slab slab, next;  // `next` is prefetched meanwhile
    const byte* x;
    Index first_row;
    int rows;
    float* sums;           // [rows][PANEL]
    const Finish* finish;  // for all the rows, if this is the panel's last slab
    const PreparedRows* copy;  // if not null, it is given the outputs too
    byte* scratch;         // SLAB_SCRATCH bytes
};

class Matrix {
public:
    virtual ~Matrix() = default;

    // Writes inputs, in the form that `multiply` reads, into a tile of `rows`, from that row and that chunk on.
    virtual void prepare(const Patch& patch, Index first_chunk, byte* tile, int row, int rows) const = 0;
    virtual bool prepares_like(const Matrix& other) const = 0;
    // Whether a patch may be some chunks of its rows, rather than the whole of them.
    virtual bool takes_parts() const = 0;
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

    int tiles(const Pass& pass) const { return ceil_div(pass.rows, tile_rows); }

    // Calls multiply(tile, index) for each tile, and finishes it while its sums are at hand. A `dense` one can write
    // its sums anywhere, so outputs that need no finishing go straight to their place.
    template <class Multiply>
    void each_tile(const Pass& pass, bool dense, Multiply multiply) const {
        const Finish* finish = pass.finish;
        const bool direct = dense && finish && !finish->gate && !finish->bias && !pass.copy && finish->columns == PANEL;
        for (int first = 0, index = 0; first < pass.rows; first += tile_rows, index++) {
            const int rows = std::min(tile_rows, pass.rows - first);
            float* sums = pass.sums + first * PANEL;
            if (finish && pass.rows > MAX_TILE_ROWS) prefetch_outputs(pass, first, rows);
            multiply(DenseTile{.x = pass.x + first * row_bytes() + pass.slab.first_chunk * rows * chunk_bytes,
                               .rows = rows,
                               .depth = 2 * pass.slab.chunks,
                               .resumed = pass.slab.first_chunk > 0 ? sums : nullptr,
                               .sums = direct ? finish->out + first * finish->stride : sums,
                               .stride = direct ? finish->stride : PANEL},
                     index);
            if (finish && !direct) finish_tile(pass, first, rows);
        }
    }

    // `prepare`, for tiles that take floats of that type.
    void narrow(Type type, const Patch& patch, Index first_chunk, byte* tile, int row, int rows) const {
        const Index run = chunk_bytes / 2;
        isa.narrow[type](patch, 2 * ceil_div(patch.width, CHUNK), tile + (2 * first_chunk * rows + row) * run, rows * run);
    }

    // The pass over a slab of plain floats.
    void multiply_plain(const Pass& pass, const DenseKernel& kernel, Type type, const byte* slab,
                        const byte* next) const;

private:
    void prefetch_outputs(const Pass& pass, int first, int rows) const;
    void finish_tile(const Pass& pass, int first, int rows) const;
};

// Rows in the form that a matrix multiplies: tiles, one after another, as [chunks][rows of the tile][chunk_bytes].
struct PreparedRows {
    const Matrix* matrix;
    byte* memory;
    Index rows;

    // Writes `patch` from that row and that chunk of inputs on.
    void write(Patch patch, Index first_row, Index first_chunk = 0) const;
    // Prefetches where one chunk of some rows will be written.
    void prefetch(Index first_row, Index count, Index chunk) const;
};

}  // namespace engine
