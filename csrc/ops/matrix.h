// A linear layer's weight in panels of PANEL outputs, each contiguous, and cut along its inputs into chunks.
#pragma once

#include <optional>

#include "ops/view.h"
#include "runtime/placement.h"

namespace engine {

constexpr int SLAB_CHUNKS = 20;  // the most chunks that are multiplied in one pass
constexpr Index SLAB_SCRATCH = SLAB_CHUNKS * CHUNK * PANEL * sizeof(float);

struct Slab {
    Index panel, first_chunk;
    int chunks;
};

struct FusedInput;

// One slab times some prepared rows.
struct Pass {
    Slab slab;
    const byte* next;  // the slab to prefetch meanwhile
    const byte* x;
    Index first_row;
    int rows;
    float* sums;              // [rows][PANEL]
    const Finish* finish;     // for all the rows, if this is the panel's last slab
    const FusedInput* fused;  // or null
    byte* scratch;            // SLAB_SCRATCH bytes
    Pieces* later;            // what the task has yet to prefetch for another operation

    // A tile's share of `later`. The first has none, as it is the one that may wait for its weights.
    Pieces take_later(int tile) const {
        const Pieces taken{later->base, later->numbers, tile ? std::min<Index>(later->count, 2 * slab.chunks) : 0};
        later->numbers += taken.count;
        later->count -= taken.count;
        return taken;
    }
};

class Matrix {
public:
    virtual ~Matrix() = default;

    // Writes inputs, in the form that `multiply` reads, into a tile of `rows`, from that row and that chunk on.
    virtual void prepare(const Patch& patch, Index first_chunk, byte* tile, int row, int rows) const = 0;
    virtual bool prepares_like(const Matrix& other) const = 0;
    // Whether a patch may be some chunks of its rows, rather than the whole of them.
    virtual bool takes_parts() const = 0;
    virtual const byte* address(Index panel, Index chunk) const = 0;
    virtual void multiply(const Pass& pass) const = 0;
    virtual void read_row(Index output, float* out) const = 0;

    void set_bias(std::span<const float> values) {
        require(std::ssize(values) == outputs, "a bias needs one value for each output");
        bias.assign(values.begin(), values.end());
        bias.resize(panels() * PANEL);
    }

    Index panels() const { return ceil_div(outputs, PANEL); }
    std::span<const byte> memory() const { return {address(0, 0), address(panels(), 0)}; }
    virtual Index bytes() const { return memory().size(); }
    Index row_bytes() const { return chunks * chunk_bytes; }

    const Isa& isa;
    const Index outputs, inputs;
    Index chunks = 0, chunk_bytes = 0;  // of a prepared row
    int tile_rows = 0;
    bool any_slab = false;  // `multiply` takes more than SLAB_CHUNKS
    std::vector<float> bias;

protected:
    // With one tile nothing hides the wait for memory, and a short look ahead starts the stream soonest.
    static constexpr Index STREAM_AHEAD = 8192;
    static constexpr int PREFETCHING_TILES = 8;

    Matrix(const Isa& isa, Index outputs, Index inputs) : isa(isa), outputs(outputs), inputs(inputs) {
        require(outputs > 0 && inputs > 0, "a weight cannot be empty");
        require(outputs < 1 << 26 && inputs < 1 << 20, "a weight is too large");
    }

    // Shares the prefetching of a slab among a pass's last tiles. What comes sooner may be evicted before its turn.
    struct Prefetch {
        const byte *next, *idle;
        int first_tile, step, depth;

        const byte* ahead(int tile) const {
            return tile < first_tile ? idle : next + (tile - first_tile) * depth * step;
        }
        int step_of(int tile) const { return tile < first_tile ? 0 : step; }
    };

    // For slabs with so many bytes for each STRIP of inputs. A pass that `streams` looks just ahead of itself.
    Prefetch plan_prefetch(const Pass& pass, const byte* slab, int bytes, bool streams) const {
        const int tiles = ceil_div(pass.rows, tile_rows), sharing = std::min(tiles, PREFETCHING_TILES);
        return {streams ? slab + STREAM_AHEAD : pass.next, pass.x, tiles - sharing, ceil_div(bytes, sharing),
                2 * pass.slab.chunks};
    }

    // Calls multiply(tile, index) for each tile, and finishes it while its sums are at hand. A `dense` one can write
    // its sums anywhere, so outputs that need no finishing go straight to their place.
    template <class Multiply>
    void each_tile(const Pass& pass, bool dense, Multiply multiply) const {
        const Finish* finish = pass.finish;
        const bool direct = dense && finish && !finish->gate && !finish->bias &&
                            finish->activation == Activation::identity && !pass.fused && finish->columns == PANEL;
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
        isa.narrow[type](patch, 2 * ceil_div(patch.width, CHUNK), tile + (2 * first_chunk * rows + row) * run,
                         rows * run);
    }

    // The pass over a slab of plain floats.
    void multiply_plain(const Pass& pass, const DenseKernel& kernel, const byte* slab, const Prefetch& prefetch) const;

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

// Where an operation's outputs go for the product that follows it.
struct FusedInput : PreparedRows {
    bool alone;  // nothing reads the outputs' own array before it is overwritten, so it may be left as it is
};

}  // namespace engine
