#include "ops/rowwise.h"

namespace engine {
namespace {

void require_below(std::span<const int32_t> indices, Index end, const char* message) {
    for (const int32_t index : indices) require(0 <= index && index < end, message);
}

// Calls write(row, head, to) for all of `out`, and hands the rows on to a product that follows.
template <class Write>
void normalize(Context& context, const Rows& out, Write write) {
    const std::optional<FusedInput> fused = out.heads == 1 ? context.fuse_input() : std::nullopt;
    const bool alone = fused && fused->alone;
    // A fused input has its rows side by side, so one thread takes a few.
    constexpr Index GROUP = MAX_TILE_ROWS;
    context.team.parallel(
        ceil_div(out.rows, GROUP), alone ? GROUP * out.width * sizeof(float) : 0, [&](Index group, byte* scratch) {
            const Index first = group * GROUP, count = std::min(GROUP, out.rows - first);
            const Rows to = alone ? Rows{reinterpret_cast<float*>(scratch), count, 1, out.width, out.width, 0}
                                  : Rows{out.at(first), count, out.heads, out.width, out.stride, out.head_stride};
            for (Index row = 0; row < count; row++)
                for (Index head = 0; head < out.heads; head++) write(first + row, head, to.at(row, head));
            if (fused) fused->write({to.data, count, to.width, to.stride}, first);
        });
}

}  // namespace

Operation embed(std::shared_ptr<const Matrix> table, std::span<const int32_t> token_ids, Rows out) {
    require(out.has_shape(token_ids.size(), 1, table->inputs), "out must be [tokens, the table's width]");
    const auto run = [=](Context& context) {
        require_below(token_ids, table->outputs, "a token id is outside the embedding table");
        context.team.each_row(out.rows, 4 * out.width,
                              [&](Index row) { table->read_row(token_ids[row], out.at(row)); });
    };
    return {run, {}, out};
}

Operation rms_norm(const Isa& isa, Rows x, std::optional<Rows> residual, std::span<const float> weight, float eps,
                   Rows out) {
    require(out.shaped_like(x) && (!residual || residual->shaped_like(x)), "x, residual and out must have one shape");
    require(std::ssize(weight) == x.width, "the norm's weight must be as wide as x");
    const auto run = [=, &isa](Context& context) {
        normalize(context, out, [&](Index row, Index head, float* to) {
            isa.rms_norm(x.at(row, head), residual ? residual->at(row, head) : nullptr, weight.data(), eps, x.width,
                         to);
        });
    };
    return {run, {x, residual.value_or(x), as_row(weight)}, out};
}

Operation layer_norm(const Isa& isa, Rows x, std::optional<Rows> addend, std::span<const float> weight,
                     std::span<const float> bias, float eps, Rows out) {
    require(out.shaped_like(x) && (!addend || addend->shaped_like(x)), "x, addend and out must have one shape");
    require(std::ssize(weight) == x.width && std::ssize(bias) == x.width,
            "the norm's weight and bias must be as wide as x");
    const auto run = [=, &isa](Context& context) {
        normalize(context, out, [&](Index row, Index head, float* to) {
            isa.layer_norm(x.at(row, head), addend ? addend->at(row, head) : nullptr, weight.data(), bias.data(), eps,
                           x.width, to);
        });
    };
    return {run, {x, addend.value_or(x), as_row(weight), as_row(bias)}, out};
}

Operation rotary(const Isa& isa, Rows query, Rows key, std::span<const int32_t> positions, Rows cos_sin) {
    const Index tokens = positions.size(), width = cos_sin.width;
    require(cos_sin.heads == 1 && width % 2 == 0, "cos_sin must be [positions, an even head_dim]");
    require(query.has_shape(tokens, query.heads, width) && key.has_shape(tokens, key.heads, width),
            "query and key must be [tokens, heads, head_dim], with a position for each token");
    const auto run = [=, &isa](Context& context) {
        require_below(positions, cos_sin.rows, "a position is outside the rotary table");
        context.team.each_row(tokens, (query.heads + key.heads) * width, [&](Index row) {
            for (const Rows& x : {query, key})
                isa.rotate(x.at(row), x.heads, x.head_stride, cos_sin.at(positions[row]), width / 2);
        });
    };
    return {run, {query, key, cos_sin}};
}

Operation gated_activation(const Isa& isa, Rows gate, Rows up, Activation activation, Rows out) {
    require(up.heads == 1 && out.shaped_like(up) && (gate.shaped_like(up) || gate.has_shape(up.rows, 1, 1)),
            "gate, up and out must be matrices of one shape");
    const auto run = [=, &isa](Context& context) {
        context.team.each_row(out.rows, out.width, [&](Index row) {
            if (gate.width == out.width) return isa.gate(gate.at(row), up.at(row), activation, out.width, out.at(row));
            float factor;
            isa.gate(gate.at(row), nullptr, activation, 1, &factor);
            isa.scale(up.at(row), factor, out.width, out.at(row));
        });
    };
    return {run, {gate, up}, out};
}

Operation scale_add(const Isa& isa, Rows x, float factor, std::optional<Rows> addend, Rows out) {
    require(x.heads == 1 && out.shaped_like(x) && (!addend || addend->shaped_like(x)),
            "x, addend and out must be matrices of one shape");
    const auto run = [=, &isa](Context& context) {
        context.team.each_row(out.rows, out.width, [&](Index row) {
            if (!addend) return isa.scale(x.at(row), factor, out.width, out.at(row));
            isa.blend(x.at(row), factor, addend->at(row), 1, out.width, out.at(row));
        });
    };
    return {run, {x, addend.value_or(x)}, out};
}

Operation soft_cap(const Isa& isa, Rows x, float cap) {
    constexpr Index PART = 8192;  // a lone row of logits is worth sharing
    require(x.heads == 1 && cap > 0, "x must be a matrix, and the cap positive");
    const auto run = [=, &isa](Context& context) {
        const Index parts = ceil_div(x.width, PART);
        context.team.each_row(x.rows * parts, std::min(PART, x.width), [&](Index task) {
            const Index first = task % parts * PART;
            isa.soft_cap(x.at(task / parts) + first, cap, std::min(PART, x.width - first));
        });
    };
    return {run, {x}};
}

}  // namespace engine
