#include "ops/experts.h"

#include <numeric>

namespace engine {
namespace {

Rows slice(float* data, Index width, Index first, Index end) {
    return {data + first * width, end - first, 1, width, width, 0};
}

}  // namespace

Experts::Experts(std::vector<Layer> gates_, std::vector<Layer> ups_, std::vector<Layer> downs_, Activation activation,
                 std::optional<Clamp> clamp)
    : gates(std::move(gates_)), ups(std::move(ups_)), downs(std::move(downs_)), activation(activation), clamp(clamp) {
    require(!ups.empty() && ups.size() == downs.size() && (gates.empty() || gates.size() == ups.size()),
            "each expert needs an up and a down projection");
    const Index width = ups[0].weight->inputs, inner = ups[0].weight->outputs;
    const auto all_are = [](const std::vector<Layer>& layers, Index outputs, Index inputs) {
        return std::ranges::all_of(
            layers, [&](const Layer& one) { return one.weight->outputs == outputs && one.weight->inputs == inputs; });
    };
    require(all_are(gates, inner, width) && all_are(ups, inner, width) && all_are(downs, width, inner),
            "experts must have one shape, and give as many outputs as they take inputs");
}

Operation mix(std::shared_ptr<const Experts> experts, Rows x, Choices choices, Rows out) {
    const Index count = experts->ups.size(), tokens = x.rows, top_k = choices.shares.width, pairs = tokens * top_k;
    const Matrix& sample = *experts->ups[0].weight;
    const Index width = sample.inputs, inner = sample.outputs;
    require(x.has_shape(tokens, 1, width) && out.shaped_like(x), "x and out must be [tokens, the experts' width]");
    require(choices.shares.has_shape(tokens, 1, top_k), "the choices must be [tokens, top_k]");

    const auto run = [=, &isa = sample.isa](Context& context) {
        // Each of a token's choices gets a row, and the rows are sorted by expert.
        std::vector<Index> starts(count + 1), rows(pairs);
        const auto expert_of = [&](Index pair) { return choices.of(pair / top_k)[pair % top_k]; };
        for (Index pair = 0; pair < pairs; pair++) {
            require(0 <= expert_of(pair) && expert_of(pair) < count, "a chosen expert does not exist");
            rows[pair] = starts[expert_of(pair) + 1]++;
        }
        std::partial_sum(starts.begin(), starts.end(), starts.begin());
        std::vector<int32_t> row_tokens(pairs);
        for (Index pair = 0; pair < pairs; pair++) row_tokens[rows[pair] += starts[expert_of(pair)]] = pair / top_k;

        const Index gate_values = experts->gates.empty() ? 0 : pairs * inner;
        float* gates =
            reinterpret_cast<float*>(context.results.reserve((gate_values + pairs * (inner + width)) * sizeof(float)));
        float *hidden = gates + gate_values, *results = hidden + pairs * inner;
        std::vector<Product> up, down;
        const Activation activation = experts->activation, none = Activation::identity;
        const Activation fused = experts->ups[0].gate ? activation : none;
        for (Index expert = 0; expert < count; expert++) {
            const Index first = starts[expert], end = starts[expert + 1];
            if (first == end) continue;
            const int32_t* from = &row_tokens[first];
            if (gate_values) up.push_back({&experts->gates[expert], none, x, slice(gates, inner, first, end), from});
            up.push_back({&experts->ups[expert], fused, x, slice(hidden, inner, first, end), from});
            down.push_back({&experts->downs[expert], none, up.back().out, slice(results, width, first, end)});
        }
        multiply(context, up);
        context.team.each_row(experts->ups[0].gate ? 0 : pairs, inner, [&](Index row) {
            float *gate = gates + row * inner, *values = hidden + row * inner;
            if (const auto& clamp = experts->clamp)
                isa.clamped_swiglu(gate, values, clamp->limit, clamp->alpha, inner, values);
            else
                isa.gate(gate, values, activation, inner, values);
        });
        multiply(context, down);

        context.team.each_row(tokens, top_k * width, [&](Index token) {
            float* sum = out.at(token);
            std::fill_n(sum, width, 0.f);
            for (Index i = 0; i < top_k; i++)
                isa.blend(sum, 1, results + rows[token * top_k + i] * width, choices.shares.at(token)[i], width, sum);
        });
    };
    return {run, {x, choices.shares}, out};
}

}  // namespace engine
