// One layer's keys and values, as the strips that the dense tile multiplies.
#pragma once

#include <span>

#include "ops/view.h"
#include "runtime/placement.h"

namespace engine {

constexpr int MAX_HEAD_DIM = 1024;

// One head of STRIP consecutive slots, whatever the block size. In the keys' strips slots are columns, and in the
// values' they are inputs. Strips of a scaled type are followed by each slot's scale.
struct Page {
    byte *keys, *values;
};

struct PageLayout {
    Type type;
    Index head_dim;

    Index strips() const { return ceil_div(head_dim, STRIP); }
    bool scaled() const { return is_scaled(type); }
    Index bytes() const {
        return strips() * strip_bytes(type) + scaled() * STRIP * sizeof(float);
    }  // of the keys, and again of the values
    float* scales(byte* half) const { return reinterpret_cast<float*>(half + strips() * strip_bytes(type)); }

    void write(const Isa& isa, const float* key, const float* value, Page page, int lane) const;
    void copy_lane(Page from, int from_lane, Page to, int to_lane) const;
    // Copies the values of the lanes from `begin` up to `end`, and zeroes the others. Only floats need it.
    void copy_values(byte* from, int begin, int end, byte* to) const;

    bool operator==(const PageLayout&) const = default;
};

class KvCache {
public:
    KvCache(PageLayout layout, Index heads, Index block_size, Index blocks);

    // Where a page's keys and its values start, in any cache with that layout and so many heads.
    static std::array<Index, 2> offsets(const PageLayout& layout, Index heads, uint32_t slot, Index head) {
        const Index run = slot / STRIP / RUN * heads + head;
        const Index keys = (2 * run * RUN + slot / STRIP % RUN) * layout.bytes();
        return {keys, keys + RUN * layout.bytes()};
    }

    Page page(uint32_t slot, Index head) const {
        const auto [keys, values] = offsets(layout, heads, slot, head);
        return {memory() + keys, memory() + values};
    }
    byte* memory() const { return memory_.get(); }

    // Call before using a block. Clearing a fresh huge page takes milliseconds, so the threads each clear one.
    void reach(Team& team, Index block);
    void write(Team& team, const Isa& isa, std::span<const int32_t> slots, const Rows& keys, const Rows& values);
    void copy_blocks(std::span<const int32_t> sources, std::span<const int32_t> targets);

    const PageLayout layout;
    const Index heads, block_size, blocks;

private:
    // So many pages of one head's keys lie together, then their values: a prompt's blocks are read as long streams.
    static constexpr int RUN = 16;

    Index bytes_;
    Memory memory_;
    std::atomic<Index> reached_pages_ = 1;
};

}  // namespace engine
