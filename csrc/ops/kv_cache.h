// One layer's keys and values, as the strips that the dense tile multiplies.
#pragma once

#include <span>

#include "ops/view.h"
#include "runtime/memory.h"

namespace engine {

constexpr int MAX_HEAD_DIM = 1024;

// A page holds one head of STRIP consecutive slots, whatever the block size: first the keys' strips, whose columns
// are slots, then the values' strips, whose inputs are slots.
struct PageLayout {
    Type type;
    Index head_dim;

    Index strips() const { return ceil_div(head_dim, STRIP); }
    Index half_bytes() const { return strips() * strip_bytes(type); }
    Index bytes() const { return 2 * half_bytes(); }

    void write(const Isa& isa, const float* key, const float* value, byte* page, int lane) const;
    void copy_lane(const byte* from, int from_lane, byte* to, int to_lane) const;
    // Copies the values of the lanes from `begin` up to `end`, and zeroes the others.
    void copy_values(const byte* from, int begin, int end, byte* to) const;

    bool operator==(const PageLayout&) const = default;
};

class KvCache {
public:
    KvCache(PageLayout layout, Index heads, Index block_size, Index blocks);

    byte* page(Index slot, Index head) const { return memory_.get() + (slot / STRIP * heads + head) * layout.bytes(); }
    void copy_blocks(std::span<const int32_t> sources, std::span<const int32_t> targets);

    const PageLayout layout;
    const Index heads, block_size, blocks;

private:
    Memory memory_;
};

}  // namespace engine
