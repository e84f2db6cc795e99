#include "ops/rowwise.h"

namespace engine {
namespace {

void require_below(std::span<const int32_t> indices, Index end, const char* message) {
    for (const int32_t index : indices) require(0 <= index && index < end, message);
}

}  // namespace

Operation embed(std::shared_ptr<const DenseMatrix> table, std::span<const int32_t> token_ids, Rows out) {
    require(out.has_shape(token_ids.size(), 1, table->inputs), "out must be [tokens, the table's width]");
    return {[=](Context& context) {
        require_below(token_ids, table->outputs, "a token id is outside the embedding table");
        context.team.each_row(out.rows, 4 * out.width, [&](Index row) { table->read_row(token_ids[row], out.at(row)); });
    }};
}

Operation rms_norm(const Isa& isa, Rows x, std::optional<Rows> residual, std::span<const float> weight, float eps,
                   Rows out) {
    require(out.shaped_like(x) && (!residual || residual->shaped_like(x)), "x, residual and out must have one shape");
    require(std::ssize(weight) == x.width, "the norm's weight must be as wide as x");
    return {[=, &isa](Context& context) {
        const std::optional<PreparedRows> copy = x.heads == 1 ? context.hand_on(out) : std::nullopt;
        const Index group = MAX_TILE_ROWS;
        context.team.each_row(ceil_div(x.rows, group), group * x.heads * x.width, [&](Index index) {
            const Index first = index * group, end = std::min(first + group, x.rows);
            for (Index row = first; row < end; row++) {
                for (Index head = 0; head < x.heads; head++) {
                    float* sum = residual ? residual->at(row, head) : nullptr;
                    isa.rms_norm(x.at(row, head), sum, weight.data(), eps, x.width, out.at(row, head));
                }
            }
            if (copy) copy->write({out.at(first), end - first, out.width, out.stride}, first);
        });
    }};
}

Operation rotary(const Isa& isa, Rows query, Rows key, std::span<const int32_t> positions, Rows cos_sin) {
    const Index tokens = positions.size(), width = cos_sin.width;
    require(cos_sin.heads == 1 && width % 2 == 0, "cos_sin must be [positions, an even head_dim]");
    require(query.has_shape(tokens, query.heads, width) && key.has_shape(tokens, key.heads, width),
            "query and key must be [tokens, heads, head_dim], with a position for each token");
    return {[=, &isa](Context& context) {
        require_below(positions, cos_sin.rows, "a position is outside the rotary table");
        context.team.each_row(tokens, (query.heads + key.heads) * width, [&](Index row) {
            for (const Rows& x : {query, key})
                isa.rotate(x.at(row), x.heads, x.head_stride, cos_sin.at(positions[row]), width / 2);
        });
    }};
}

Operation gated_activation(const Isa& isa, Rows gate, Rows up, Activation activation, Rows out) {
    require(gate.heads == 1 && up.shaped_like(gate) && out.shaped_like(gate),
            "gate, up and out must be matrices of one shape");
    return {[=, &isa](Context& context) {
        context.team.each_row(out.rows, out.width,
                      [&](Index row) { isa.gate(gate.at(row), up.at(row), activation, out.width, out.at(row)); });
    }};
}

}  // namespace engine
