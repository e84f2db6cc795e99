// Chooses each token's experts. See `Kernels.route` in the contracts.
#pragma once

#include "ops/operation.h"

namespace engine {

struct Routing {
    bool renormalize, sigmoid;
    Index groups, top_groups;
    std::span<const float> bias, scales;  // either may be empty
};

// [tokens, top_k], like `shares`.
struct Choices {
    int32_t* experts;
    Index stride;
    Rows shares;

    std::span<int32_t> of(Index token) const { return {experts + token * stride, size_t(shares.width)}; }
};

Operation route(const Isa& isa, Rows router_logits, Routing routing, Choices choices);

}  // namespace engine
