// Weights that are codes and scales.
#pragma once

#include "ops/matrix.h"

namespace engine {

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
    static std::shared_ptr<PackedMatrix> pack(Team& team, const Isa& isa, Arena& arena, bool exact,
                                              const PackedSource& source) {
        return std::make_shared<PackedMatrix>(team, isa, arena, exact, source);
    }

    PackedMatrix(Team& team, const Isa& isa, Arena& arena, bool exact, const PackedSource& source);

    void prepare(const Patch& patch, Index first_chunk, byte* tile, int row, int rows) const override;
    bool prepares_like(const Matrix& other) const override;
    bool takes_parts() const override { return order_.empty(); }
    const byte* address(Index panel, Index chunk) const override;
    void multiply(const Pass& pass) const override;

private:
    void choose_format(const PackedSource& source);
    std::vector<int32_t> lay_out(const PackedSource& source);
    bool pack_panel(const PackedSource& source, std::span<const int32_t> chunk_groups, Index panel);

    bool exact_;
    PackedFormat format_{};
    std::vector<float> code_book_;
    std::vector<int32_t> order_;  // the input at each place, or -1; empty if each is at its own
    std::vector<ChunkPlace> places_;
    Index panel_bytes_ = 0;
    Memory memory_;
};

}  // namespace engine
