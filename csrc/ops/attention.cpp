// Keys are cut into spans at fixed positions. A query takes a softmax over each span alone and merges the results in
// order, so its bits are the same whether one thread walks its spans or several share them, and whatever its tile
// holds.
#include "ops/attention.h"

#include <cmath>
#include <cstring>
#include <numbers>
#include <utility>

namespace engine {
namespace {

constexpr Index SPAN_PAGES = SPAN / STRIP;
constexpr Index MAX_STRIPS = SPAN_PAGES * MAX_HEAD_DIM / STRIP;

// Some of a span's pages, or of a page's strips. It begins at an even one, as a tile multiplies two at a time.
struct Slice {
    Index begin, end;
};

// What a tile's queries have gathered from some keys: weighted sums of values, not yet divided by their normalizer.
struct Partial {
    Normalizer* normalizers;
    float* sums;  // [rows][width]
    Index width;

    static constexpr Index NORMALIZER_BYTES = round_up(MAX_TILE_ROWS * sizeof(Normalizer), LINE);
    static Index bytes(Index width) { return NORMALIZER_BYTES + MAX_TILE_ROWS * width * sizeof(float); }
    Partial(byte* memory, Index width)
        : normalizers(reinterpret_cast<Normalizer*>(memory)),
          sums(reinterpret_cast<float*>(memory + NORMALIZER_BYTES)),
          width(width) {}

    Partial from(Index row) const {
        Partial rest = *this;
        rest.normalizers += row;
        rest.sums += row * width;
        return rest;
    }

    // A span that a query does not see has no normalizer, and changes nothing.
    void absorb(const Isa& isa, const Partial& other, Index rows) const {
        for (Index row = 0; row < rows; row++) {
            const Normalizer mine = normalizers[row], theirs = other.normalizers[row];
            const bool rises = theirs.max > mine.max;
            const float factor = std::exp2(-std::abs(mine.max - theirs.max)), keep = rises ? factor : 1,
                        add = rises ? 1 : factor;
            normalizers[row] = {rises ? theirs.max : mine.max, mine.sum * keep + theirs.sum * add};
            isa.blend(sums + row * width, keep, other.sums + row * width, add, width, sums + row * width);
        }
    }
};

class Run {
public:
    Run(const Attention& attention, const AttentionPlan& plan, const KvCache& cache, Rows query,
        std::span<const float> sinks, Rows out, std::optional<FusedInput> fused)
        : isa(attention.isa),
          shape(attention.shape),
          kernel(attention.kernel),
          plan(plan),
          cache(cache),
          query(query),
          out(out),
          sinks(sinks),
          fused(fused) {}

    void whole_tiles(Team& team) const {
        team.parallel(plan.tiles.size(), scratch_bytes() + 2 * Partial::bytes(width), [&](Index index, byte* scratch) {
            const QueryTile& tile = plan.tiles[index];
            const Partial total(scratch + scratch_bytes(), width),
                part(scratch + scratch_bytes() + Partial::bytes(width), width);
            prepare_queries(tile, scratch);
            if (writes_out) prefetch_rows(out, tile);
            if (!tile.warm && index + 1 < std::ssize(plan.tiles)) prefetch_rows(query, plan.tiles[index + 1]);
            attend_span(index, first_span(tile), total, scratch);
            for (Index span = first_span(tile) + 1; span < end_span(tile); span++) {
                attend_span(index, span, part, scratch);
                total.absorb(isa, part, tile.rows);
            }
            write(tile, total);
        });
    }

    // For steps with too few tiles to keep every thread busy.
    void single_spans(Team& team, bool sliced, Scratch& results) const {
        std::vector<Index> starts{0};
        for (const QueryTile& tile : plan.tiles) starts.push_back(starts.back() + end_span(tile) - first_span(tile));
        const Index count = starts.back(), bytes = Partial::bytes(width);
        byte* parts = results.reserve(count * (bytes + sliced * SCORE_BYTES));
        const auto part = [&](Index task) { return Partial(parts + task * bytes, width); };
        const auto scores = [&](Index task) {
            return reinterpret_cast<float*>(parts + count * bytes + task * SCORE_BYTES);
        };
        // Cuts each span's `units` into so many runs that all threads have one.
        const auto each_span = [&](Index units, auto body) {
            const Index cuts = std::min(units, ceil_div(team.threads(), count));
            team.parallel(count * cuts, scratch_bytes(), [&](Index number, byte* scratch) {
                const Index task = number / cuts, cut = number % cuts;
                const Index index = std::ranges::upper_bound(starts, task) - starts.begin() - 1;
                const Slice slice{2 * (units * cut / cuts), 2 * (units * (cut + 1) / cuts)};
                body(index, first_span(plan.tiles[index]) + task - starts[index], task, slice, scratch);
            });
        };
        if (sliced) {
            each_span(SPAN_PAGES / 2, [&](Index index, Index span, Index task, Slice pages, byte* scratch) {
                score_slice(plan.tiles[index], span, pages, scores(task), scratch);
            });
            each_span(width / PANEL, [&](Index index, Index span, Index task, Slice columns, byte* scratch) {
                weigh_slice(plan.tiles[index], span, columns, scores(task), part(task), scratch);
            });
        } else {
            each_span(1, [&](Index index, Index span, Index task, Slice, byte* scratch) {
                prepare_queries(plan.tiles[index], scratch);
                attend_span(index, span, part(task), scratch);
            });
        }
        const int rows = std::ranges::max(plan.tiles, {}, &QueryTile::rows).rows;
        team.each_row(plan.tiles.size() * rows, starts[1] * width, [&](Index number) {
            const Index index = number / rows, row = number % rows;
            QueryTile one = plan.tiles[index];
            if (row >= std::exchange(one.rows, 1)) return;
            one.first += row;
            const Partial total = part(starts[index]).from(row);
            for (Index task = starts[index] + 1; task < starts[index + 1]; task++)
                total.absorb(isa, part(task).from(row), 1);
            write(one, total);
        });
    }

private:
    // A thread's scratch holds, in order: the queries, the scores, the weights, and copies of pages.
    Index scratch_bytes() const { return query_bytes + 2 * SCORE_BYTES + SPAN_PAGES * 2 * page_bytes; }

    // Calls body(row, token, head), with the token's place among its sequence's queries.
    template <class Body>
    void each_query(const QueryTile& tile, Body body) const {
        for (int row = 0, token = tile.first / group, member = tile.first % group; row < tile.rows; row++) {
            body(row, token, tile.kv_head * group + member);
            if (++member == group) member = 0, token++;
        }
    }

    Index slot_of(const QueryTile& tile, uint32_t position) const {
        const uint32_t size = shape.block_size;
        return plan.blocks[tile.table + position / size] * shape.block_size + position % size;
    }

    void prefetch_rows(const Rows& rows, const QueryTile& tile) const {
        each_query(tile, [&](int, Index token, Index head) {
            const float* start = rows.at(tile.first_token + token, head);
            for (Index i = 0; i < rows.width; i += LINE / sizeof(float)) __builtin_prefetch(start + i, 0, 2);
        });
    }

    void prepare_queries(const QueryTile& tile, byte* to) const {
        each_query(tile, [&](int row, Index token, Index head) {
            const float* from = query.at(tile.first_token + token, head);
            const Index stride = tile.rows * run_bytes;
            if (kernel.input != INT16)
                return isa.narrow[kernel.input]({from, 1, query.width, 0}, strips, to + row * run_bytes, stride);
            reinterpret_cast<float*>(to + strips * stride)[row] =
                isa.to_shorts(from, query.width, KEYS, to + row * run_bytes, stride);
        });
    }

    void write(const QueryTile& tile, const Partial& total) const {
        each_query(tile, [&](int row, Index token, Index head) {
            float *sums = total.sums + row * width, *to = writes_out ? out.at(tile.first_token + token, head) : sums;
            const Normalizer normalizer = total.normalizers[row];
            const float sunk =
                sinks.empty() ? 0 : std::exp2(sinks[head] * std::numbers::log2e_v<float> - normalizer.max);
            isa.scale(sums, 1 / (normalizer.sum + sunk), out.width, to);
            if (fused) fused->write({to, 1, out.width, 0}, tile.first_token + token, head * out.width / CHUNK);
        });
    }

    // The pages of a span that a tile sees.
    struct Pages {
        Index first_position;
        int count;
        Page at[SPAN_PAGES];
    };

    Pages locate(const QueryTile& tile, Index span) const {
        Pages pages;
        pages.first_position = std::max(span * SPAN, tile.begin / STRIP * STRIP);
        pages.count = ceil_div(std::min((span + 1) * SPAN, tile.end) - pages.first_position, STRIP);
        for (int i = 0; i < pages.count; i++)
            pages.at[i] = cache.page(slot_of(tile, pages.first_position + i * STRIP), tile.kv_head);
        return pages;
    }

    // Replaces pages by copies, with zeros in the lanes that may hold anything: a weight of 0 would let NaN in.
    // Scattered slots are all gathered; otherwise only the values of a page at either end need it, and only floats.
    void repair(const QueryTile& tile, Pages& pages, byte* copies) const {
        for (int i = 0; i < pages.count; i++) {
            const Index position = pages.first_position + i * STRIP;
            const int begin = std::max<Index>(tile.begin - position, 0),
                      end = std::min<Index>(tile.length - position, STRIP);
            const Page page{copies + 2 * i * page_bytes, copies + (2 * i + 1) * page_bytes};
            if (scattered) {
                std::memset(page.keys, 0, 2 * page_bytes);
                for (int lane = begin; lane < end; lane++) {
                    const Index slot = slot_of(tile, position + lane);
                    shape.layout.copy_lane(cache.page(slot, tile.kv_head), slot % STRIP, page, lane);
                }
                pages.at[i] = page;
            } else if (end - begin < STRIP && !shape.layout.scaled()) {
                shape.layout.copy_values(pages.at[i].values, begin, end, page.values);
                pages.at[i].values = page.values;
            }
        }
    }

    // Lists every other strip of the pages' keys or values, for prefetching, and repeats the last up to `size`.
    void list_ahead(const Pages& pages, byte* Page::* part, Index size, const byte** list) const {
        Index filled = 0;
        for (int i = 0; i < pages.count; i++)
            for (Index strip = 0; strip < strips; strip += 2) list[filled++] = pages.at[i].*part + strip * strip_size;
        for (; filled < size; filled++) list[filled] = list[filled - 1];
    }

    void list_queries(const QueryTile& tile, Index size, const byte** list) const {
        each_query(tile, [&](int row, Index token, Index head) {
            list[row] = reinterpret_cast<const byte*>(query.at(tile.first_token + token, head));
        });
        for (Index i = tile.rows; i < size; i++) list[i] = list[tile.rows - 1];
    }

    void multiply_keys(const Pages& pages, const byte* queries, int rows, float* scores, const byte** ahead) const {
        const byte* operands[2 * MAX_HEAD_DIM / STRIP];
        for (int i = 0; i < pages.count; i += 2) {
            for (Index strip = 0; strip < 2 * strips; strip++)
                operands[strip] = pages.at[std::min<int>(i + strip % 2, pages.count - 1)].keys + strip / 2 * strip_size;
            kernel.paged(
                {{queries, rows, int(strips), nullptr, scores + i * STRIP, SPAN}, operands, ahead + i / 2 * strips});
        }
    }

    void take_softmax(const QueryTile& tile, const Pages& pages, float* scores, byte* weights,
                      Normalizer* normalizers) const {
        Seen seen[MAX_TILE_ROWS];
        each_query(tile, [&](int row, Index token, Index) {
            const Index end = tile.first_position + token + 1 - pages.first_position;
            seen[row] = {shape.window ? int(std::max<Index>(end - shape.window, 0)) : 0, int(end)};
            if (!plan.last_visible.empty())
                seen[row].end = plan.last_visible[tile.first_token + token] + 1 - pages.first_position;
        });
        alignas(LINE) float key_scales[SPAN], value_scales[SPAN];
        for (int i = 0; shape.layout.scaled() && i < pages.count; i++) {
            std::memcpy(key_scales + i * STRIP, shape.layout.scales(pages.at[i].keys), STRIP * sizeof(float));
            std::memcpy(value_scales + i * STRIP, shape.layout.scales(pages.at[i].values), STRIP * sizeof(float));
        }
        kernel.softmax({scores, SPAN, tile.rows, pages.count * STRIP, seen, key_scales, value_scales, shape.scale,
                        shape.cap, weights, normalizers});
    }

    void multiply_values(const Pages& pages, Slice slice, const byte* weights, int rows, float* sums,
                         const byte** ahead) const {
        const byte* operands[2 * SPAN_PAGES];
        for (Index strip = slice.begin; strip < slice.end; strip += 2) {
            for (int i = 0; i < 2 * pages.count; i++)
                operands[i] = pages.at[i / 2].values + std::min(strip + i % 2, strips - 1) * strip_size;
            kernel.paged({{weights, rows, pages.count, nullptr, sums + strip * STRIP, width},
                          operands,
                          ahead + strip / 2 * pages.count});
        }
    }

    void attend_span(Index index, Index span, const Partial& result, byte* scratch) const {
        const QueryTile& tile = plan.tiles[index];
        float* scores = reinterpret_cast<float*>(scratch + query_bytes);
        byte* weights = scratch + query_bytes + SCORE_BYTES;
        const int rows = tile.rows;
        const byte* ahead[MAX_STRIPS / 2];

        // While keys are multiplied their values are prefetched, and while those are, the keys that come next.
        // A warm tile has both, and prefetches the next one's queries instead, from one list for both products.
        const QueryTile& next_tile = plan.tiles[std::min(index + 1, std::ssize(plan.tiles) - 1)];
        Pages pages = locate(tile, span);
        if (tile.warm)
            list_queries(next_tile, ceil_div(pages.count, 2) * round_up(strips, 2), ahead);
        else
            list_ahead(pages, &Page::values, ceil_div(pages.count, 2) * strips, ahead);
        if (scattered) repair(tile, pages, weights + SCORE_BYTES);
        multiply_keys(pages, scratch, rows, scores, ahead);
        take_softmax(tile, pages, scores, weights, result.normalizers);

        if (!scattered) repair(tile, pages, weights + SCORE_BYTES);  // by now the values have arrived
        if (!tile.warm) {
            const Pages next =
                span + 1 < end_span(tile) ? locate(tile, span + 1) : locate(next_tile, first_span(next_tile));
            list_ahead(next, &Page::keys, pages.count * ceil_div(strips, 2), ahead);
        }
        multiply_values(pages, {0, strips}, weights, rows, result.sums, ahead);
    }

    // The same in two passes, for several threads: first by keys, then by the values' columns. Neither cuts a sum.
    void score_slice(const QueryTile& tile, Index span, Slice slice, float* scores, byte* scratch) const {
        Pages pages = locate(tile, span);
        pages.count = std::min<Index>(slice.end, pages.count) - slice.begin;
        if (pages.count <= 0) return;
        std::shift_left(pages.at, pages.at + slice.begin + pages.count, slice.begin);
        for (int i = 0; i < pages.count; i++) prefetch_strips(pages.at[i].keys, {0, strips});
        prepare_queries(tile, scratch);
        const byte* idle[MAX_STRIPS / 2];
        std::fill_n(idle, ceil_div(pages.count, 2) * strips, scratch);
        multiply_keys(pages, scratch, tile.rows, scores + slice.begin * STRIP, idle);
    }

    // Each slice takes the softmax for itself, which costs less than another wait for all threads.
    void weigh_slice(const QueryTile& tile, Index span, Slice slice, const float* shared_scores, const Partial& result,
                     byte* scratch) const {
        float* scores = reinterpret_cast<float*>(scratch + query_bytes);
        byte* weights = scratch + query_bytes + SCORE_BYTES;
        Pages pages = locate(tile, span);
        slice.end = std::min(slice.end, strips);
        for (int i = 0; i < pages.count; i++) prefetch_strips(pages.at[i].values, slice);
        std::copy_n(shared_scores, tile.rows * SPAN, scores);
        Normalizer unused[MAX_TILE_ROWS];
        take_softmax(tile, pages, scores, weights, slice.begin == 0 ? result.normalizers : unused);
        repair(tile, pages, weights + SCORE_BYTES);
        const byte* idle[MAX_STRIPS / 2];
        std::fill_n(idle, pages.count * ceil_div(slice.end, 2), scratch);
        multiply_values(pages, slice, weights, tile.rows, result.sums, idle);
    }

    void prefetch_strips(const byte* page, Slice slice) const {
        for (Index at = slice.begin * strip_size; at < slice.end * strip_size; at += LINE)
            __builtin_prefetch(page + at, 0, 2);
    }

    static constexpr Index SCORE_BYTES = MAX_TILE_ROWS * SPAN * sizeof(float);

    const Isa& isa;
    const AttentionShape& shape;
    const DenseKernel& kernel;
    const AttentionPlan& plan;
    const KvCache& cache;
    const Rows query, out;
    const std::span<const float> sinks;
    const std::optional<FusedInput> fused;
    const bool writes_out = !fused || !fused->alone;
    const bool scattered = shape.block_size % STRIP != 0;
    const int group = shape.heads / shape.kv_heads;
    const Index strips = shape.layout.strips(), width = round_up(query.width, PANEL);
    const Index strip_size = strip_bytes(shape.layout.type), page_bytes = shape.layout.bytes();
    const Index run_bytes = STRIP * size_of(kernel.input), query_bytes = MAX_TILE_ROWS * width * sizeof(float);
};

}  // namespace

Operation attend(std::shared_ptr<const Attention> attention, std::shared_ptr<KvCache> cache, Rows query, Rows key,
                 Rows value, std::span<const float> sinks, Rows out) {
    const AttentionShape& shape = attention->shape;
    const Index tokens = query.rows, head_dim = shape.layout.head_dim;
    require(query.has_shape(tokens, shape.heads, head_dim) && out.shaped_like(query),
            "query and out must be [tokens, heads, head_dim]");
    require(key.has_shape(tokens, shape.kv_heads, head_dim) && value.shaped_like(key),
            "key and value must be [tokens, kv_heads, head_dim]");
    require(cache->layout == shape.layout && cache->heads == shape.kv_heads && cache->block_size == shape.block_size,
            "the cache was made for another shape of attention");
    require(sinks.empty() || std::ssize(sinks) == shape.heads, "sinks need one value for each head");

    const auto run = [=](Context& context) {
        Team& team = context.team;
        const auto plan = attention->planned();
        require(std::ssize(plan->slots) == tokens, "the plan is for another number of tokens");
        require(plan->highest_block < cache->blocks, "the plan names a block outside the cache");
        cache->reach(team, plan->highest_block);
        cache->write(team, attention->isa, plan->slots, key, value);

        const Run pass(*attention, *plan, *cache, query, sinks, out, context.fuse_input());
        if (const Split split = choose_split(attention->shape, *plan, team.threads()); split == Split::tiles)
            pass.whole_tiles(team);
        else
            pass.single_spans(team, split == Split::slices, context.results);
    };
    const auto history = [=] {
        const auto plan = attention->planned();
        return Lookahead{plan, {cache->memory(), plan->history.data(), std::ssize(plan->history)}};
    };
    return {.run = run, .inputs = {query, key, value, as_row(sinks)}, .output = out, .lookahead = history};
}

}  // namespace engine
