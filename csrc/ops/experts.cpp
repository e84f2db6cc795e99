#include "ops/experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace engine {
namespace {

struct Choice {
    int32_t expert;
    float share;
    Index row = 0;  // among all the choices, sorted by expert
};

// Best first; of equals, the lower index.
void route(const float* logits, int32_t count, std::span<Choice> choices, bool renormalize) {
    Index filled = 0;
    for (int32_t expert = 0; expert < count; expert++) {
        Index place = filled;
        while (place > 0 && logits[expert] > logits[choices[place - 1].expert]) place--;
        if (place == std::ssize(choices)) continue;
        filled = std::min(filled + 1, std::ssize(choices));
        std::shift_right(choices.begin() + place, choices.begin() + filled, 1);
        choices[place].expert = expert;
    }
    const float peak = logits[choices[0].expert];
    float total = 0;
    for (Choice& choice : choices) total += choice.share = std::exp(logits[choice.expert] - peak);
    if (!renormalize) {
        total = 0;
        for (int32_t expert = 0; expert < count; expert++) total += std::exp(logits[expert] - peak);
    }
    // NaN loses every comparison, so its expert would be passed over as if the router were sound.
    if (std::any_of(logits, logits + count, [](float logit) { return std::isnan(logit); })) total = NAN;
    for (Choice& choice : choices) choice.share /= total;
}

Rows slice(float* data, Index width, Index first, Index end) {
    return {data + first * width, end - first, 1, width, width, 0};
}

}  // namespace

Experts::Experts(std::vector<Layer> gated_, std::vector<Layer> down_)
    : gated(std::move(gated_)), down(std::move(down_)) {
    require(!gated.empty() && gated.size() == down.size(), "each expert needs a gated and a down projection");
    const Index width = gated[0].weight->inputs, inner = gated[0].weight->outputs;
    for (size_t i = 0; i < gated.size(); i++) {
        const Matrix &first = *gated[i].weight, &second = *down[i].weight;
        require(first.inputs == width && first.outputs == inner && second.inputs == inner && second.outputs == width,
                "experts must have one shape, and give as many outputs as they take inputs");
    }
}

Operation mix(std::shared_ptr<const Experts> experts, Index top_k, bool renormalize, Activation activation, Rows x,
              Rows router_logits, Rows out) {
    const Index count = experts->gated.size(), tokens = x.rows;
    const Index width = experts->gated[0].weight->inputs, inner = experts->gated[0].weight->outputs;
    require(x.has_shape(tokens, 1, width) && out.shaped_like(x), "x and out must be [tokens, the experts' width]");
    require(router_logits.has_shape(tokens, 1, count), "router_logits must be [tokens, experts]");
    require(1 <= top_k && top_k <= count, "top_k must be between 1 and the number of experts");

    const auto run = [=](Context& context) {
        Team& team = context.team;
        std::vector<Choice> choices(tokens * top_k);
        team.each_row(tokens, 16 * count, [&](Index token) {
            route(router_logits.at(token), count, std::span(choices).subspan(token * top_k, top_k), renormalize);
        });

        std::vector<Index> starts(count + 1);
        for (Choice& choice : choices) choice.row = starts[choice.expert + 1]++;
        std::partial_sum(starts.begin(), starts.end(), starts.begin());
        std::vector<int32_t> row_tokens(choices.size());
        for (size_t i = 0; i < choices.size(); i++) row_tokens[choices[i].row += starts[choices[i].expert]] = i / top_k;

        float* hidden =
            reinterpret_cast<float*>(context.results.reserve(choices.size() * (inner + width) * sizeof(float)));
        float* results = hidden + choices.size() * inner;
        std::vector<Product> up, down;
        for (Index expert = 0; expert < count; expert++) {
            const Index first = starts[expert], end = starts[expert + 1];
            if (first == end) continue;
            up.push_back(
                {&experts->gated[expert], activation, x, slice(hidden, inner, first, end), &row_tokens[first]});
            down.push_back({&experts->down[expert], activation, up.back().out, slice(results, width, first, end)});
        }
        multiply(context, up);
        multiply(context, down);

        team.each_row(tokens, top_k * width, [&](Index token) {
            float* sum = out.at(token);
            std::fill_n(sum, width, 0.f);
            for (const Choice choice : std::span(choices).subspan(token * top_k, top_k))
                for (Index i = 0; i < width; i++) sum[i] += choice.share * results[choice.row * width + i];
        });
    };
    return {run, {x, router_logits}, out};
}

}  // namespace engine
