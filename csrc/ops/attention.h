// Paged attention for any mix of prefill and decode.
#pragma once

#include <mutex>

#include "ops/kv_cache.h"
#include "ops/operation.h"

namespace engine {

struct AttentionShape {
    PageLayout layout;
    Index heads, kv_heads, block_size;
    Index window;      // 0 is none
    float scale, cap;  // likewise
};

// The queries that one dense tile holds: those of one key head, token by token and within a token head by head.
struct QueryTile {
    Index first_token;     // the sequence's first row in the batch...
    Index first_position;  // ...and that row's position
    Index length, table;   // the sequence's length, and where its blocks start in the plan's
    Index kv_head;
    int first, rows;
    Index begin, end;  // the positions that any of its queries sees
    bool warm;         // the tile before has just brought the same keys and values into the cache
};

constexpr Index SPAN = 256;  // positions that share a softmax

inline Index first_span(const QueryTile& tile) { return tile.begin / SPAN; }
inline Index end_span(const QueryTile& tile) { return ceil_div(tile.end, SPAN); }

struct AttentionPlan {
    std::vector<QueryTile> tiles;
    std::vector<int32_t> blocks, slots;
    std::vector<int32_t> last_visible;  // by row; empty where attention is causal
    Index highest_block = 0;
    std::vector<uint32_t> history;  // the Pieces of the cache that earlier steps wrote, in the order of the tiles
};

// What a task takes: a whole tile, one span of it, or a slice of a span. The bits are the same.
enum class Split { tiles, spans, slices };
Split choose_split(const AttentionShape& shape, const AttentionPlan& plan, int threads);

class Attention {
public:
    Attention(const Isa& isa, const AttentionShape& shape);

    // See AttentionBatch in the contracts. Operations made earlier follow the new plan too.
    void plan(std::span<const int32_t> query_starts, std::span<const int32_t> lengths, const Grid<int32_t>& tables,
              std::span<const int32_t> slots, std::span<const int32_t> last_visible);
    std::shared_ptr<const AttentionPlan> planned() const;

    const Isa& isa;
    const AttentionShape shape;
    const DenseKernel kernel;

private:
    mutable std::mutex mutex_;
    std::shared_ptr<const AttentionPlan> plan_ = std::make_shared<AttentionPlan>();
};

Operation attend(std::shared_ptr<const Attention> attention, std::shared_ptr<KvCache> cache, Rows query, Rows key,
                 Rows value, std::span<const float> sinks, Rows out);

}  // namespace engine
