#include "ops/low_rank.h"

#include <numeric>

namespace engine {
namespace {

constexpr Index TASK_WEIGHTS = 16384, RANK_UNIT = 4, COLUMN_UNIT = 64;

// Some tokens of one adapter, and a range of one part's ranks or outputs.
struct Task {
    const int32_t* tokens;
    int rows;
    Index slot, part, rank, first, count;
};

// The tokens that have an adapter, in the order of their slots.
std::vector<int32_t> by_slot(std::span<const int32_t> slots, Index count) {
    std::vector<int32_t> tokens;
    for (int32_t token = 0; token < std::ssize(slots); token++) {
        require(0 <= slots[token] && slots[token] <= count, "an adapter's slot does not exist");
        if (slots[token]) tokens.push_back(token);
    }
    std::ranges::stable_sort(tokens, {}, [&](int32_t token) { return slots[token]; });
    return tokens;
}

// Cuts `count` items, of `weights` each, into equal tasks.
void add_tasks(std::vector<Task>& tasks, Task task, Index count, Index weights, Index unit) {
    const Index step = round_up(ceil_div(count, ceil_div(count * weights, TASK_WEIGHTS)), unit),
                end = task.first + count;
    for (; task.first < end; task.first += step) {
        task.count = std::min(step, end - task.first);
        tasks.push_back(task);
    }
}

}  // namespace

Operation add_low_rank(const Isa& isa, LowRankUpdates updates, std::optional<Rows> x,
                       std::span<const int32_t> token_ids, std::span<const int32_t> slots, Rows out) {
    const Index parts = updates.widths.size(), outputs = std::reduce(updates.widths.begin(), updates.widths.end());
    const Index tokens = slots.size(), inputs = updates.inputs, max_rank = updates.max_rank,
                size = size_of(updates.type);
    require(x ? x->has_shape(tokens, 1, inputs) : std::ssize(token_ids) == tokens, "x must be [tokens, inputs]");
    require(out.has_shape(tokens, 1, outputs), "out must be [tokens, the sum of the widths]");

    const auto run = [=, &kernel = isa.low_rank[updates.type]](Context& context) {
        const std::vector<int32_t> sorted = by_slot(slots, updates.ranks.rows);
        for (const int32_t token : sorted)
            require(x || (0 <= token_ids[token] && token_ids[token] < inputs), "a token is outside the table");
        std::vector<Task> shrinking, expanding;
        for (size_t first = 0, end; first < sorted.size(); first = end) {
            const int32_t slot = slots[sorted[first]];
            end = first + 1;
            while (end < std::min(sorted.size(), first + LowRankTile::ROWS) && slots[sorted[end]] == slot) end++;
            for (Index part = 0, column = 0; part < parts; column += updates.widths[part++]) {
                const Index rank = updates.ranks(slot - 1, part);
                require(0 <= rank && rank <= max_rank, "an adapter's rank is above the highest");
                if (rank == 0) continue;
                Task task{&sorted[first], int(end - first), slot - 1, part, rank, 0, 0};
                add_tasks(shrinking, task, rank, x ? inputs : 1, RANK_UNIT);
                task.first = column;
                add_tasks(expanding, task, updates.widths[part], rank, COLUMN_UNIT);
            }
        }
        if (shrinking.empty()) return;

        float* thin = reinterpret_cast<float*>(context.results.reserve(tokens * parts * max_rank * sizeof(float)));
        const auto thin_of = [&](const Task& task, int row) {
            return thin + (task.tokens[row] * parts + task.part) * max_rank;
        };
        context.team.parallel(shrinking.size(), 0, [&](Index index, byte*) {
            const Task& task = shrinking[index];
            const Index first_row = (task.slot * parts + task.part) * max_rank + task.first;
            LowRankTile tile{updates.down + first_row * inputs * size, inputs, task.count, inputs, task.rows};
            for (int row = 0; row < task.rows; row++) {
                tile.thin[row] = thin_of(task, row) + task.first;
                if (x)
                    tile.wide[row] = x->at(task.tokens[row]);
                else
                    kernel.pick(tile.weights + token_ids[task.tokens[row]] * size, inputs, tile.rank, tile.thin[row]);
            }
            if (x) kernel.shrink(tile);
        });
        context.team.parallel(expanding.size(), 0, [&](Index index, byte*) {
            const Task& task = expanding[index];
            const Index first = task.slot * max_rank * outputs + task.first;
            LowRankTile tile{updates.up + first * size, outputs, task.rank, task.count, task.rows};
            for (int row = 0; row < task.rows; row++) {
                tile.thin[row] = thin_of(task, row);
                tile.wide[row] = out.at(task.tokens[row]) + task.first;
            }
            kernel.expand(tile);
        });
    };
    return {run, x ? std::vector{*x, out} : std::vector{out}};
}

}  // namespace engine
