// Weights that are codes and scales.
#pragma once

#include "ops/matrix.h"
#include "ops/packed_layout.h"

namespace engine {

class PackedMatrix final : public Matrix {
public:
    static std::shared_ptr<PackedMatrix> pack(Team& team, const Isa& isa, Arena& arena, bool exact,
                                              const PackedSource& source) {
        return std::make_shared<PackedMatrix>(team, isa, arena, exact, source);
    }

    PackedMatrix(Team& team, const Isa& isa, Arena& arena, bool exact, const PackedSource& source);

    void prepare(const Patch& patch, Index first_chunk, byte* tile, int row, int rows) const override;
    bool prepares_like(const Matrix& other) const override;
    bool takes_parts() const override { return layout_.order.empty(); }
    const byte* address(Index panel, Index chunk) const override { return start(panel) + layout_.places[chunk].codes; }
    void multiply(const Pass& pass) const override;
    void read_row(Index output, float* out) const override;

private:
    byte* start(Index panel) const { return memory_.get() + panel * layout_.panel_bytes; }
    PackedSlab slab_at(const Slab& slab) const {
        return {&layout_.format, start(slab.panel), &layout_.places[slab.first_chunk], slab.chunks};
    }

    const PackedLayout layout_;
    const PackedKernel kernel_;
    const Memory memory_;
};

}  // namespace engine
