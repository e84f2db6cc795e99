#include "ops/linear.h"

#include <utility>

namespace engine {
namespace {

// A task multiplies a block of rows by a few panels, slab by slab, so that the rows' slab stays in the second-level
// cache.
constexpr Index BLOCK_ROWS = 6 * PACKED_TILE_ROWS, TASK_PANELS = 4;
constexpr Index SUMS = BLOCK_ROWS * PANEL * TASK_PANELS;
constexpr Index TASK_SCRATCH = SLAB_SCRATCH + 2 * SUMS * sizeof(float);

// A product, cut into tasks.
struct Job : Product {
    Job(const Product& product, int threads, Index products) : Product(product), threads(threads) {
        const Matrix& weight = *layer->weight;
        unit = std::max(weight.tile_rows, layer->gate ? layer->gate->tile_rows : 0);
        units = ceil_div(out.rows, unit);
        blocks = ceil_div(out.rows, BLOCK_ROWS);
        // Where it costs few more passes over the weight, each thread keeps to the rows it has in other operations.
        if (blocks >= threads) blocks = std::min<Index>(round_up(blocks, threads), units);
        // A weight with too few panels for the threads has its rows cut finer.
        const Index wanted = ceil_div(threads, products * weight.panels());
        blocks = std::max(blocks, std::min({wanted, ceil_div(out.rows, PACKED_TILE_ROWS), units}));
        const Index block_rows = ceil_div(units, blocks) * unit;
        const bool cached = std::min(block_rows, out.rows) * weight.row_bytes() <= CACHED_BYTES;
        task_panels = cached ? 1 : std::clamp<Index>(blocks * weight.panels() / (16 * threads), 1, TASK_PANELS);
        block_tasks = ceil_div(weight.panels(), task_panels);
        tasks = blocks * block_tasks;
    }

    Index block_start(int block) const { return std::min(out.rows, block * units / blocks * unit); }

    void prepare(const Matrix& matrix, byte* memory, Index first, Index count) const {
        const PreparedRows rows{&matrix, memory, out.rows};
        if (!x_rows) return rows.write({x.at(first), count, x.width, x.stride}, first);
        for (Index row = first; row < first + count; row++) rows.write({x.at(x_rows[row]), 1, x.width, 0}, row);
    }

    void run(int task, byte* scratch) const {
        float *sums = reinterpret_cast<float*>(scratch + SLAB_SCRATCH), *gate_sums = sums + SUMS;
        Pieces later = lookahead ? lookahead->of_task(task, tasks, threads) : Pieces{};
        if (layer->gate) sweep(*layer->gate, gate_input, task, gate_sums, nullptr, false, scratch, later);
        sweep(*layer->weight, input, task, sums, layer->gate ? gate_sums : nullptr, true, scratch, later);
    }

    void sweep(const Matrix& matrix, const byte* prepared, int task, float* sums, const float* gate_sums, bool finishes,
               byte* scratch, Pieces& later) const {
        const int block = task / block_tasks;
        const Index first_row = block_start(block), first_panel = task % block_tasks * task_panels;
        const Index end_panel = std::min(first_panel + task_panels, matrix.panels());
        const int rows = block_start(block + 1) - first_row;
        // One tile times one panel reads nothing twice, so slabs would only interrupt it.
        const bool whole = matrix.any_slab && task_panels == 1 && rows <= matrix.tile_rows;
        const Index step =
            whole ? matrix.chunks : ceil_div(int(matrix.chunks), ceil_div(int(matrix.chunks), SLAB_CHUNKS));
        for (Index chunk = 0; chunk < matrix.chunks; chunk += step) {
            const int chunks = std::min(step, matrix.chunks - chunk);
            const bool last = chunk + chunks == matrix.chunks;
            for (Index panel = first_panel; panel < end_panel; panel++) {
                const byte* next = panel + 1 < end_panel ? matrix.address(panel + 1, chunk)
                                   : !last               ? matrix.address(first_panel, chunk + step)
                                   : !finishes           ? layer->weight->address(first_panel, 0)
                                                         : (layer->gate ? *layer->gate : matrix).address(end_panel, 0);
                const Index at = (panel - first_panel) * rows * PANEL, column = panel * PANEL;
                const Finish finish{.sums = sums + at,
                                    .gate = gate_sums ? gate_sums + at : nullptr,
                                    .bias = matrix.bias.empty() ? nullptr : &matrix.bias[column],
                                    .activation = activation,
                                    .rows = rows,
                                    .columns = int(std::min<Index>(PANEL, matrix.outputs - column)),
                                    .out = out.at(first_row) + column,
                                    .stride = out.stride};
                matrix.multiply({{panel, chunk, chunks},
                                 next,
                                 prepared + first_row * matrix.row_bytes(),
                                 first_row,
                                 rows,
                                 sums + at,
                                 finishes && last ? &finish : nullptr,
                                 fused,
                                 scratch,
                                 &later});
            }
        }
    }

    int threads;
    Index unit, units, blocks;  // a block is a whole number of units, which are tiles
    Index task_panels, tasks;
    int block_tasks;                        // 64-bit division is slow enough to show beside a small task
    Index first_group = 0, first_task = 0;  // among all the jobs'
    byte *input = nullptr, *gate_input = nullptr;
};

const Job& owner(const std::vector<Job>& jobs, Index Job::* first, Index index) {
    return *(std::ranges::upper_bound(jobs, index, {}, first) - 1);
}

Index input_bytes(const Matrix& matrix, const Job& job) { return round_up(job.out.rows * matrix.row_bytes(), LINE); }

}  // namespace

Layer::Layer(std::shared_ptr<const Matrix> weight_, std::shared_ptr<const Matrix> gate_)
    : weight(std::move(weight_)), gate(std::move(gate_)), gate_shares_input(!gate || gate->prepares_like(*weight)) {
    if (!gate) return;
    require(gate->outputs == weight->outputs && gate->inputs == weight->inputs, "gate and up must have one shape");
    require(gate->bias.empty(), "a gate cannot have a bias");
}

void multiply(Context& context, std::span<const Product> products) {
    // Neighbouring rows share cache lines, so one thread prepares a group of them.
    constexpr Index GROUP = MAX_TILE_ROWS;
    Team& team = context.team;
    std::vector<Job> jobs;
    Index groups = 0, tasks = 0, bytes = 0;
    for (const Product& product : products) {
        if (product.out.rows == 0) continue;
        Job& job = jobs.emplace_back(product, team.threads(), products.size());
        job.first_group = groups;
        job.first_task = std::exchange(tasks, tasks + job.tasks);
        if (job.prepared) continue;
        groups += ceil_div(job.out.rows, GROUP);
        bytes += input_bytes(*job.layer->weight, job) +
                 (job.layer->gate_shares_input ? 0 : input_bytes(*job.layer->gate, job));
    }
    if (jobs.empty()) return;
    byte* free = context.inputs.reserve(bytes);
    for (Job& job : jobs) {
        job.input = job.gate_input =
            job.prepared ? job.prepared : std::exchange(free, free + input_bytes(*job.layer->weight, job));
        if (!job.layer->gate_shares_input)
            job.gate_input = std::exchange(free, free + input_bytes(*job.layer->gate, job));
    }

    team.each_row(groups, GROUP * jobs[0].x.width, [&](Index group) {
        const Job& job = owner(jobs, &Job::first_group, group);
        const Index first = (group - job.first_group) * GROUP, count = std::min(GROUP, job.out.rows - first);
        job.prepare(*job.layer->weight, job.input, first, count);
        if (job.gate_input != job.input) job.prepare(*job.layer->gate, job.gate_input, first, count);
    });
    const bool alike = std::ranges::all_of(jobs, [&](const Job& job) { return job.tasks == jobs[0].tasks; });
    team.parallel(tasks, TASK_SCRATCH, [&](Index index, byte* scratch) {
        const Index task = alike ? team.by_node(index, jobs.size(), jobs[0].tasks) : index;
        const Job& job = owner(jobs, &Job::first_task, task);
        job.run(task - job.first_task, scratch);
    });
}

Operation linear(std::shared_ptr<const Layer> layer, Activation activation, Rows x, Rows out) {
    require(x.has_shape(x.rows, 1, layer->weight->inputs), "x must be [tokens, the weight's inputs]");
    require(out.has_shape(x.rows, 1, layer->weight->outputs), "out must be [tokens, the weight's outputs]");
    const auto run = [=](Context& context) {
        const std::optional<FusedInput> fused = context.fuse_input();
        const Lookahead ahead = x.rows > MAX_TILE_ROWS ? context.look_ahead() : Lookahead{};
        const Product product{layer.get(), activation, x, out, nullptr, context.received(), fused ? &*fused : nullptr,
                              &ahead};
        multiply(context, {&product, 1});
    };
    // With more rows arithmetic is what limits, and threads share the rows and not the weight.
    Streams weights;
    if (x.rows <= MAX_TILE_ROWS) weights[0] = layer->weight->memory();
    if (x.rows <= MAX_TILE_ROWS && layer->gate) weights[1] = layer->gate->memory();
    const Index bytes = layer->weight->bytes() + (layer->gate ? layer->gate->bytes() : 0);
    return {run, {x}, out, layer->gate_shares_input ? layer->weight.get() : nullptr, weights, bytes};
}

}  // namespace engine
