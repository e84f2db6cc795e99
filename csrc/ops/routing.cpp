#include "ops/routing.h"

#include <cmath>

namespace engine {
namespace {

// Best first; of equals, the lower index.
void choose_best(const float* merits, int32_t count, std::span<int32_t> best) {
    Index filled = 0;
    for (int32_t index = 0; index < count; index++) {
        Index place = filled;
        while (place > 0 && merits[index] > merits[best[place - 1]]) place--;
        if (place == std::ssize(best)) continue;
        filled = std::min(filled + 1, std::ssize(best));
        std::shift_right(best.begin() + place, best.begin() + filled, 1);
        best[place] = index;
    }
}

// `scratch` holds two values for each group.
void keep_best_groups(float* merits, Index count, const Routing& routing, float* scratch) {
    const Index size = count / routing.groups;
    for (Index group = 0; group < routing.groups; group++) {
        int32_t two[2];
        choose_best(merits + group * size, size, {two, size_t(std::min<Index>(size, 2))});
        scratch[group] = merits[group * size + two[0]] + (size > 1 ? merits[group * size + two[1]] : 0);
    }
    const std::span best(reinterpret_cast<int32_t*>(scratch + routing.groups), routing.top_groups);
    choose_best(scratch, routing.groups, best);
    for (Index group = 0; group < routing.groups; group++)
        if (std::ranges::find(best, group) == best.end()) std::fill_n(merits + group * size, size, -INFINITY);
}

// `scratch` holds four values for each expert.
void route_token(const Isa& isa, const float* logits, Index count, const Routing& routing, std::span<int32_t> chosen,
                 float* shares, float* scratch) {
    float *scores = scratch, *merits = scratch + count, total = 1;
    const bool by_logits = !routing.sigmoid && routing.bias.empty() && routing.top_groups == routing.groups;
    if (by_logits) choose_best(logits, count, chosen);
    if (routing.sigmoid) {
        isa.gate(logits, nullptr, Activation::sigmoid, count, scores);
    } else if (by_logits && routing.renormalize) {
        for (const int32_t expert : chosen) scores[expert] = std::exp(logits[expert] - logits[chosen[0]]);
    } else {
        const float peak = *std::max_element(logits, logits + count);
        total = 0;
        for (Index expert = 0; expert < count; expert++) total += scores[expert] = std::exp(logits[expert] - peak);
    }
    if (!by_logits) {
        for (Index expert = 0; expert < count; expert++)
            merits[expert] = scores[expert] / total + (routing.bias.empty() ? 0 : routing.bias[expert]);
        if (routing.top_groups < routing.groups) keep_best_groups(merits, count, routing, merits + count);
        choose_best(merits, count, chosen);
    }
    if (routing.renormalize) {
        total = 1e-20f;
        for (const int32_t expert : chosen) total += scores[expert];
    }
    // A router that is not finite must show in the result, also where its experts were not chosen.
    if (std::any_of(logits, logits + count, [](float logit) { return std::isnan(logit); })) total = NAN;
    for (size_t i = 0; i < chosen.size(); i++)
        shares[i] = scores[chosen[i]] / total * (routing.scales.empty() ? 1 : routing.scales[chosen[i]]);
}

}  // namespace

Operation route(const Isa& isa, Rows router_logits, Routing routing, Choices choices) {
    const Index tokens = router_logits.rows, count = router_logits.width, top_k = choices.shares.width;
    require(router_logits.heads == 1 && choices.shares.has_shape(tokens, 1, top_k),
            "router_logits must be [tokens, experts], and the choices [tokens, top_k]");
    require(1 <= routing.top_groups && routing.top_groups <= routing.groups && count % routing.groups == 0,
            "the groups must divide the experts, and top_groups be between 1 and their number");
    require(1 <= top_k && top_k <= count / routing.groups * routing.top_groups,
            "top_k must be between 1 and the number of experts in the top groups");
    for (const auto& values : {routing.bias, routing.scales})
        require(values.empty() || std::ssize(values) == count, "bias and scales need one value for each expert");

    const auto run = [=, &isa](Context& context) {
        constexpr Index TASK_TOKENS = 16;
        context.team.parallel(ceil_div(tokens, TASK_TOKENS), 4 * count * sizeof(float), [&](Index task, byte* scratch) {
            for (Index token = task * TASK_TOKENS; token < std::min(tokens, (task + 1) * TASK_TOKENS); token++)
                route_token(isa, router_logits.at(token), count, routing, choices.of(token), choices.shares.at(token),
                            reinterpret_cast<float*>(scratch));
        });
    };
    return {run, {router_logits, as_row(routing.bias), as_row(routing.scales)}};
}

}  // namespace engine
