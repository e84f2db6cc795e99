#include <cmath>

#include "ops/attention.h"

namespace engine {
namespace {

// Tiles go by token, so that a thread meets the rows it has just computed, but so many in turn share a head's keys.
constexpr Index TILES_OF_A_HEAD = 16;

// The products of a small step have no time to fetch the history, and scattered slots do not fill whole pieces.
void list_history(const AttentionShape& shape, AttentionPlan& plan) {
    if (std::ssize(plan.slots) <= MAX_TILE_ROWS || shape.block_size % STRIP != 0) return;
    const uint32_t size = shape.block_size;
    for (const QueryTile& tile : plan.tiles) {
        if (tile.first > 0) continue;
        for (uint32_t at = tile.begin / STRIP * STRIP; at < tile.first_position; at += STRIP) {
            const uint32_t slot = plan.blocks[tile.table + at / size] * size + at % size;
            for (const Index offset : KvCache::offsets(shape.layout, shape.kv_heads, slot, tile.kv_head))
                for (Index piece = offset / Pieces::BYTES; piece * Pieces::BYTES < offset + shape.layout.bytes();
                     piece++)
                    plan.history.push_back(piece);
        }
    }
}

}  // namespace

// Each finer split costs one more wait for all threads, so it is taken only if many would otherwise be idle.
Split choose_split(const AttentionShape& shape, const AttentionPlan& plan, int threads) {
    Index spans = 0, most_spans = 0, longest = 0;
    for (const QueryTile& tile : plan.tiles) {
        spans += end_span(tile) - first_span(tile);
        most_spans = std::max(most_spans, end_span(tile) - first_span(tile));
        longest = std::max(longest, tile.end - tile.begin);
    }
    if (threads == 1 || 4 * threads * most_spans <= spans) return Split::tiles;  // each is a small part of a share
    // Every slice would have to gather scattered slots for itself.
    if (2 * spans <= threads && longest >= SPAN && shape.block_size % STRIP == 0) return Split::slices;
    return most_spans > 1 ? Split::spans : Split::tiles;
}

Attention::Attention(const Isa& isa, const AttentionShape& shape)
    : isa(isa), shape(shape), kernel(isa.fast[shape.layout.type]) {
    require(1 <= shape.layout.head_dim && shape.layout.head_dim <= MAX_HEAD_DIM, "head_dim must be between 1 and 1024");
    require(1 <= shape.kv_heads && shape.kv_heads <= shape.heads && shape.heads <= 1 << 16 &&
                shape.heads % shape.kv_heads == 0,
            "the query heads must be a multiple of the key heads");
    require(1 <= shape.block_size && shape.block_size <= INT32_MAX, "a block must hold at least one token");
    require(shape.window >= 0 && shape.cap >= 0, "a window or a soft cap cannot be negative");
}

void Attention::plan(std::span<const int32_t> query_starts, std::span<const int32_t> lengths,
                     const Grid<int32_t>& tables, std::span<const int32_t> slots,
                     std::span<const int32_t> last_visible) {
    const Index sequences = lengths.size(), group = shape.heads / shape.kv_heads;
    require(std::ssize(query_starts) == sequences + 1 && tables.rows == sequences,
            "each sequence needs a length, a block table and a start");
    require(
        query_starts.front() == 0 && query_starts.back() == std::ssize(slots) && std::ranges::is_sorted(query_starts),
        "query_starts must rise from 0 to the number of slots");
    require(last_visible.empty() || last_visible.size() == slots.size(), "last_visible needs a position for each row");

    auto plan = std::make_shared<AttentionPlan>();
    const auto use = [&](Index block) { plan->highest_block = std::max(plan->highest_block, block); };
    plan->slots.assign(slots.begin(), slots.end());
    plan->last_visible.assign(last_visible.begin(), last_visible.end());
    for (const int32_t slot : slots) {
        require(slot >= 0, "a slot cannot be negative");
        use(slot / shape.block_size);
    }
    for (Index i = 0; i < sequences; i++) {
        const Index tokens = query_starts[i + 1] - query_starts[i], length = lengths[i], table = plan->blocks.size();
        const Index blocks = ceil_div(length, shape.block_size), first_position = length - tokens;
        require(tokens * group <= INT32_MAX, "a sequence has too many queries");
        require(tokens <= length, "a sequence cannot be shorter than its queries");
        require(blocks <= tables.columns, "a sequence is longer than its block table");
        const auto reach = last_visible.empty() ? last_visible : last_visible.subspan(query_starts[i], tokens);
        for (Index token = 0, least = 0; token < std::ssize(reach); least = reach[token++])
            require(std::max(least, first_position + token) <= reach[token] && reach[token] < length,
                    "last_visible must not fall, and must lie between a row's position and its sequence's end");
        for (Index column = 0; column < blocks; column++) {
            require(tables(i, column) >= 0, "a block cannot be negative");
            use(plan->blocks.emplace_back(tables(i, column)));
        }
        const Index queries = tokens * group, step = tokens ? ceil_div(queries, ceil_div(queries, kernel.rows)) : 1;
        const auto add_tile = [&](Index head, Index first, bool follows) {
            const Index rows = std::min(step, queries - first);
            const Index begin =
                shape.window ? std::max<Index>(0, first_position + first / group + 1 - shape.window) : 0;
            const Index last = (first + rows - 1) / group;
            const Index end = (reach.empty() ? first_position + last : reach[last]) + 1;
            const bool warm = follows && (end - begin) * 2 * shape.layout.bytes() / STRIP <= CACHED_BYTES;
            plan->tiles.push_back(
                {query_starts[i], first_position, length, table, head, int(first), int(rows), begin, end, warm});
        };
        for (Index start = 0; start < queries; start += TILES_OF_A_HEAD * step)
            for (Index head = 0; head < shape.kv_heads; head++)
                for (Index first = start; first < std::min(queries, start + TILES_OF_A_HEAD * step); first += step)
                    add_tile(head, first, first > start);
    }
    if (isa.fetches_early) list_history(shape, *plan);
    const std::lock_guard lock(mutex_);
    plan_ = std::move(plan);
}

std::shared_ptr<const AttentionPlan> Attention::planned() const {
    const std::lock_guard lock(mutex_);
    return plan_;
}

}  // namespace engine
