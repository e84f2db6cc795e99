// Weights that are floats.
#pragma once

#include "ops/matrix.h"
#include "simd/compact_format.h"
#include "simd/fixed_format.h"

namespace engine {

class DenseMatrix : public Matrix {
public:
    // In the form that `isa` multiplies fastest.
    static std::shared_ptr<DenseMatrix> pack(Team& team, const Isa& isa, Arena& arena, bool exact,
                                             const FloatGrid& weight);

    bool takes_parts() const override { return true; }

protected:
    DenseMatrix(const Isa& isa, const FloatGrid& weight) : Matrix(isa, weight.rows, weight.columns) {
        chunks = ceil_div(inputs, CHUNK);
    }
};

// One that is multiplied in floating point.
class FloatMatrix : public DenseMatrix {
public:
    void prepare(const Patch& patch, Index first_chunk, byte* tile, int row, int rows) const override;
    bool prepares_like(const Matrix& other) const override;

protected:
    FloatMatrix(const Isa& isa, const DenseKernel& kernel, const FloatGrid& weight);

    const DenseKernel kernel_;
};

// In the checkpoint's own type.
class PlainMatrix final : public FloatMatrix {
public:
    PlainMatrix(Team& team, const Isa& isa, Arena& arena, const DenseKernel& kernel, const FloatGrid& weight);

    void multiply(const Pass& pass) const override;
    void read_row(Index output, float* out) const override;
    const byte* address(Index panel, Index chunk) const override { return memory_.get() + offset(panel, chunk); }

private:
    Index offset(Index panel, Index chunk) const { return (panel * chunks + chunk) * 4 * strip_bytes(type_); }

    const Type type_;
    Memory memory_;
};

// bfloat16 in about three quarters of the bytes, with nothing lost. See CompactChunk.
class CompactMatrix final : public FloatMatrix {
public:
    CompactMatrix(Team& team, const Isa& isa, Arena& arena, const DenseKernel& kernel, const FloatGrid& weight);

    void multiply(const Pass& pass) const override;
    void read_row(Index output, float* out) const override;
    const byte* address(Index panel, Index chunk) const override {
        return reinterpret_cast<const byte*>(&at(panel, chunk));
    }
    Index bytes() const override { return memory().size() + spill_bytes_; }

private:
    CompactChunk& at(Index panel, Index chunk) const {
        return reinterpret_cast<CompactChunk*>(memory_.get())[panel * chunks + chunk];
    }

    Memory memory_, spills_;
    Index spill_bytes_;
};

// bfloat16 that is multiplied in integers, for which the smallest weights are rounded. See FixedWeights.
class FixedMatrix final : public DenseMatrix {
public:
    FixedMatrix(Team& team, const Isa& isa, Arena& arena, const FloatGrid& weight);

    void prepare(const Patch& patch, Index first_chunk, byte* tile, int row, int rows) const override;
    bool prepares_like(const Matrix& other) const override { return dynamic_cast<const FixedMatrix*>(&other); }
    void multiply(const Pass& pass) const override;
    void read_row(Index output, float* out) const override;
    const byte* address(Index panel, Index chunk) const override {
        return reinterpret_cast<const byte*>(at(panel, chunk));
    }

private:
    FixedWeights* at(Index panel, Index chunk) const {
        return reinterpret_cast<FixedWeights*>(memory_.get()) + panel * chunks + chunk;
    }

    Memory memory_;
};

// Lays out one chunk of a weight as a plain panel has it, with zeros past the weight's edges.
void copy_chunk(const FloatGrid& weight, Index panel, Index chunk, void* to);

}  // namespace engine
