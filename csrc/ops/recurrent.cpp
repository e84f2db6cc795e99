// A task takes one sequence through its tokens, for a part of the state that stays in the first-level cache.
#include "ops/recurrent.h"

#include <cmath>
#include <cstring>

namespace engine {
namespace {

constexpr Index TASK_CHANNELS = 512, LEAST_CHANNELS = 64, MAX_TAPS = 64;
enum StateField { SLOT, POSITION, SNAPSHOT };

// The first token of each sequence, and then the number of tokens.
std::vector<Index> sequence_starts(const States& states) {
    const Grid<int32_t>& tokens = states.tokens;
    std::vector<Index> starts, slots;
    for (Index token = 0; token < tokens.rows; token++) {
        for (const StateField column : {SLOT, SNAPSHOT})
            require(0 <= tokens(token, column) && tokens(token, column) < states.slots, "a slot is outside the state");
        const Index slot = tokens(token, SLOT);
        require(slot == 0 || tokens(token, SNAPSHOT) != slot, "a snapshot needs another slot than its sequence's");
        if (token > 0 && slot == tokens(token - 1, SLOT)) continue;
        starts.push_back(token);
        if (slot != 0) slots.push_back(slot);  // nothing reads what padding leaves in slot 0
    }
    // Two tasks would race for one slot.
    std::ranges::sort(slots);
    require(std::ranges::adjacent_find(slots) == slots.end(), "a sequence's tokens must follow each other");
    starts.push_back(tokens.rows);
    return starts;
}

Rows all_slots(const States& states) { return as_row({states.data, size_t(states.slots * states.size)}); }

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

}  // namespace

Operation convolve(const Isa& isa, Rows x, Rows weight, std::span<const float> bias, bool silu, States states,
                   Rows out) {
    const Index channels = x.width, history = weight.rows - 1;
    require(x.has_shape(states.tokens.rows, 1, channels) && out.shaped_like(x) && states.tokens.columns == 3,
            "x and out must be [tokens, channels], and rows [tokens, 3]");
    require(0 <= history && history < MAX_TAPS && weight.has_shape(history + 1, 1, channels) &&
                (bias.empty() || std::ssize(bias) == channels),
            "the weight must be [1 to 64, channels], and the bias [channels]");
    require(states.size == history * channels, "the state must be [slots, size - 1, channels]");
    require(x.empty() || out.data != x.data, "a convolution cannot work in place");

    const auto run = [=, &isa](Context& context) {
        const std::vector<Index> starts = sequence_starts(states);
        // A prompt has enough tokens to be worth narrower tasks, if there are threads for them.
        const Index sequences = starts.size() - 1, each = channels * sequences / context.team.threads();
        const Index least = x.rows >= sequences * TASK_CHANNELS / LEAST_CHANNELS ? LEAST_CHANNELS : TASK_CHANNELS;
        const Index step = std::clamp(each / LEAST_CHANNELS * LEAST_CHANNELS, least, TASK_CHANNELS);
        const Index parts = ceil_div(channels, step);
        context.team.parallel(sequences * parts, 0, [&](Index task, byte*) {
            const Index first = starts[task / parts], end = starts[task / parts + 1];
            const Index channel = task % parts * step, width = std::min(step, channels - channel);
            const auto stored = [&](Index slot, Index row) {
                return states.data + slot * states.size + row * channels + channel;
            };
            const Index slot = states.tokens(first, SLOT);
            const float* inputs[MAX_TAPS];
            const auto save = [&](Index to) {
                for (Index row = 0; row < history; row++) std::memmove(stored(to, row), inputs[row], 4 * width);
            };
            for (Index token = first; token < end; token++) {
                const bool clears = states.tokens(token, POSITION) == 0;
                for (Index row = 0; row < history && (clears || token == first); row++) {
                    inputs[row] = stored(slot, row);
                    if (clears) std::fill_n(stored(slot, row), width, 0.f);
                }
                inputs[history] = x.at(token) + channel;
                isa.convolve(inputs, history + 1, weight.data + channel, weight.stride,
                             bias.empty() ? nullptr : &bias[channel], silu ? Activation::silu : Activation::identity,
                             width, out.at(token) + channel);
                std::copy_n(inputs + 1, history, inputs);
                if (const Index snapshot = states.tokens(token, SNAPSHOT)) save(snapshot);
            }
            save(slot);
        });
    };
    return {run, {x, weight, as_row(bias), all_slots(states)}, out};
}

// A head's state is stored as tiles of Recurrence::COLUMNS, one after another.
Operation scan(const Isa& isa, Scan scan, States states, Rows out) {
    const Index tokens = states.tokens.rows, heads = scan.value.heads, width = scan.value.width;
    const Index groups = scan.key.heads, depth = scan.key.width;
    require(scan.key.rows == tokens && scan.query.shaped_like(scan.key) && states.tokens.columns == 3,
            "query and key must be [tokens, groups, key_dim], and rows [tokens, 3]");
    require(scan.value.rows == tokens && out.shaped_like(scan.value) && groups > 0 && heads % groups == 0,
            "value and out must be [tokens, a multiple of the groups, value_dim]");
    require(scan.dt.has_shape(tokens, 1, heads) && (!scan.beta || scan.beta->shaped_like(scan.dt)),
            "dt and beta must be [tokens, heads]");
    require(std::ssize(scan.dt_bias) == heads && std::ssize(scan.rates) == heads &&
                (scan.beta || std::ssize(scan.skip) == heads),
            "dt_bias, rates and skip need one value for each head");
    require(states.size == heads * depth * width, "the state must be [slots, heads, key_dim, value_dim]");

    const auto run = [=, &isa](Context& context) {
        const std::vector<Index> starts = sequence_starts(states);
        const Index tiles = ceil_div(width, Recurrence::COLUMNS);
        context.team.parallel((starts.size() - 1) * heads * tiles, 0, [&](Index task, byte*) {
            const Index sequence = task / tiles / heads, head = task / tiles % heads, group = head / (heads / groups);
            const Index column = task % tiles * Recurrence::COLUMNS;
            const Index columns = std::min<Index>(Recurrence::COLUMNS, width - column);
            const auto tile = [&](Index slot) {
                return states.data + slot * states.size + (head * width + column) * depth;
            };
            float* state = tile(states.tokens(starts[sequence], SLOT));
            for (Index token = starts[sequence]; token < starts[sequence + 1]; token++) {
                if (states.tokens(token, POSITION) == 0) std::fill_n(state, depth * columns, 0.f);
                const float dt = std::min(
                    std::max(softplus(scan.dt.at(token)[head] + scan.dt_bias[head]), scan.lowest_dt), scan.highest_dt);
                isa.recur({.state = state,
                           .depth = depth,
                           .columns = columns,
                           .query = scan.query.at(token, group),
                           .key = scan.key.at(token, group),
                           .value = scan.value.at(token, head) + column,
                           .decay = std::exp(-scan.rates[head] * dt),
                           .strength = scan.beta ? 1 / (1 + std::exp(-scan.beta->at(token)[head])) : dt,
                           .delta = scan.beta.has_value(),
                           .skip = scan.beta ? 0 : scan.skip[head],
                           .out = out.at(token, head) + column});
                if (const Index snapshot = states.tokens(token, SNAPSHOT))
                    std::memmove(tile(snapshot), state, 4 * depth * columns);
            }
        });
    };
    return {run,
            {scan.query, scan.key, scan.value, scan.dt, scan.beta.value_or(as_row(scan.skip)), as_row(scan.dt_bias),
             as_row(scan.rates), all_slots(states)},
            out};
}

}  // namespace engine
