// A mixture of experts, with its routing.
#pragma once

#include "ops/linear.h"

namespace engine {

struct Experts {
    Experts(std::vector<Layer> gated, std::vector<Layer> down);

    std::vector<Layer> gated, down;
};

Operation mix(std::shared_ptr<const Experts> experts, Index top_k, bool renormalize, Activation activation, Rows x,
              Rows router_logits, Rows out);

}  // namespace engine
