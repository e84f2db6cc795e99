#include "ops/operation.h"

#include <utility>

namespace engine {
namespace {

constexpr size_t LOOK_AHEAD = 8;  // operations, in the search for the next weights

}  // namespace

void Context::run(std::span<const Operation> operations, int threads) {
    team.run(threads, operations.size() > 1, [&] {
        handed_on_ = nullptr;
        for (const Operation& operation : operations) {
            rest_ = operations.subspan(&operation - operations.data());
            const auto later = rest_.subspan(1).first(std::min<size_t>(rest_.size() - 1, LOOK_AHEAD));
            const auto product =
                std::ranges::find_if(later, [](const Operation& next) { return !next.weights[0].empty(); });
            team.expect(product == later.end() ? nullptr : &product->weights);
            received_ = std::exchange(handed_on_, nullptr);
            operation.run(*this);
        }
    });
}

std::optional<Handover> Context::hand_on() {
    const Matrix* reader = rest_.size() > 1 ? rest_[1].reader : nullptr;
    if (!reader || !reader->takes_parts()) return {};
    const Rows& output = rest_[0].output;
    if (!output.same_values(rest_[1].inputs[0]) || (output.heads > 1 && output.width % CHUNK != 0)) return {};
    if (output.rows > 1 && output.stride < output.heads * output.width) return {};  // its rows share memory
    handed_on_ = handed_[turn_ ^= 1].reserve(output.rows * reader->row_bytes());
    // A few rows cost less to write than this costs to find out.
    return Handover{{reader, handed_on_, output.rows}, output.rows > MAX_TILE_ROWS && !output_is_read_later()};
}

bool Context::output_is_read_later() const {
    const Rows& output = rest_[0].output;
    for (const Operation& later : rest_.subspan(2)) {
        if (std::ranges::any_of(later.inputs, [&](const Rows& input) { return input.may_overlap(output); })) break;
        if (later.output.same_values(output)) return false;
    }
    return true;
}

}  // namespace engine
