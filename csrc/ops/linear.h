// Rows times weights.
#pragma once

#include "ops/operation.h"

namespace engine {

// activation(x @ weight.T), or with a gate activation(x @ gate.T) * (x @ weight.T).
struct Layer {
    explicit Layer(std::shared_ptr<const Matrix> weight, std::shared_ptr<const Matrix> gate = nullptr);

    std::shared_ptr<const Matrix> weight, gate;
    bool gate_shares_input;
};

struct Product {
    const Layer* layer;
    Activation activation;
    Rows x, out;
    const int32_t* x_rows = nullptr;  // which row of x gives each row of out, if not the same
    byte* prepared = nullptr;         // x as the weight takes it, if that is at hand
    const FusedInput* fused = nullptr;
    const Lookahead* lookahead = nullptr;
};

// The products' tasks are shared out together.
void multiply(Context& context, std::span<const Product> products);

Operation linear(std::shared_ptr<const Layer> layer, Activation activation, Rows x, Rows out);

}  // namespace engine
