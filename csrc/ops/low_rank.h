// LoRA adapters, with the tokens grouped by adapter.
#pragma once

#include "ops/operation.h"

namespace engine {

// As `LowRankUpdates` in the contract. Slots and ranks are checked when they are read, since a replay finds new ones.
struct LowRankUpdates {
    Type type;
    const byte *down, *up;
    Grid<int32_t> ranks;
    Index max_rank, inputs;
    std::vector<Index> widths;
};

// The input is `x`, or else the rows of the identity that `token_ids` name.
Operation add_low_rank(const Isa& isa, LowRankUpdates updates, std::optional<Rows> x,
                       std::span<const int32_t> token_ids, std::span<const int32_t> slots, Rows out);

}  // namespace engine
