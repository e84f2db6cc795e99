#include "ops/operation.h"

#include <utility>

namespace engine {
namespace {

constexpr size_t LOOK_AHEAD = 8;  // operations, in the search for what to fetch

// Products fetch at most what a last-level cache keeps, and one piece for every so many bytes of their weights.
constexpr Index MOST_PIECES = (8 << 20) / Pieces::BYTES, WEIGHT_BYTES_FOR_A_PIECE = 3 * Pieces::BYTES / 4;

}  // namespace

void Context::run(std::span<const Operation> operations, const ThreadPlan& plan) {
    team.run(plan, operations.size() > 1, [&] {
        fused_ = nullptr;
        for (const Operation& operation : operations) {
            rest_ = operations.subspan(&operation - operations.data());
            const auto later = coming();
            const auto product =
                std::ranges::find_if(later, [](const Operation& next) { return !next.weights[0].empty(); });
            team.expect(product == later.end() ? nullptr : &product->weights);
            received_ = std::exchange(fused_, nullptr);
            operation.run(*this);
        }
    });
}

std::span<const Operation> Context::coming() const { return rest_.subspan(1, std::min(rest_.size() - 1, LOOK_AHEAD)); }

std::optional<FusedInput> Context::fuse_input() {
    const Matrix* reader = rest_.size() > 1 ? rest_[1].reader : nullptr;
    if (!reader || !reader->takes_parts()) return {};
    const Rows& output = rest_[0].output;
    if (!output.same_values(rest_[1].inputs[0]) || (output.heads > 1 && output.width % CHUNK != 0)) return {};
    if (output.rows > 1 && output.stride < output.heads * output.width) return {};  // its rows share memory
    fused_ = fused_inputs_[turn_ ^= 1].reserve(output.rows * reader->row_bytes());
    // A few rows cost less to write than this costs to find out.
    return FusedInput{{reader, fused_, output.rows}, output.rows > MAX_TILE_ROWS && !output_is_read_later()};
}

// The last products before the operation do the fetching, since weights that stream by would evict what came sooner.
Lookahead Context::look_ahead() const {
    Index between = 0;  // bytes of weights
    for (const Operation& later : coming()) {
        between += later.weight_bytes;
        if (!later.lookahead) continue;
        Lookahead ahead = later.lookahead();
        const Index threads = team.threads(), unit = threads * WEIGHT_BYTES_FOR_A_PIECE;
        ahead.count = rest_[0].weight_bytes / unit;
        ahead.first = std::min(ahead.pieces.count, MOST_PIECES) / threads - between / unit - ahead.count;
        return ahead.first + ahead.count > 0 ? ahead : Lookahead{};
    }
    return {};
}

// Threads start on runs of neighbouring tasks, here and in the later operation, so each fetches what it will read.
Pieces Lookahead::of_task(int task, int tasks, int threads) const {
    if (count == 0) return {};
    const Index thread = Index(task) * threads / tasks, place = Index(task) * threads % tasks;
    const Index begin = std::max<Index>(first + count * place / tasks, 0);
    const Index end = std::max<Index>(first + count * std::min<Index>(place + threads, tasks) / tasks, 0);
    return {pieces.base, pieces.numbers + pieces.count / threads * thread + begin, end - begin};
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
