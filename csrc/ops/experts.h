// A mixture of experts, with the tokens grouped by expert.
#pragma once

#include "ops/linear.h"
#include "ops/routing.h"

namespace engine {

struct Clamp {
    float limit, alpha;
};

struct Experts {
    // With no `gates`, each of `ups` has a gate of its own, or else is its own gate.
    Experts(std::vector<Layer> gates, std::vector<Layer> ups, std::vector<Layer> downs, Activation activation,
            std::optional<Clamp> clamp);

    std::vector<Layer> gates, ups, downs;
    Activation activation;
    std::optional<Clamp> clamp;  // a clamped SwiGLU in place of the activation
};

Operation mix(std::shared_ptr<const Experts> experts, Rows x, Choices choices, Rows out);

}  // namespace engine
