// Prefetching for a tile that is bound by memory. A core that reads one stream in order gets a fifth less bandwidth
// than one that reads four, if those are 16 KB or more apart. So while a tile reads a block, it fetches the four
// quarters of the next side by side.
#pragma once

namespace engine {
namespace {

// For a chunk of about BYTES. Nothing past `end` is fetched from afar.
template <int BYTES>
class StreamAhead {
public:
    INLINE StreamAhead(const byte* chunk, const byte* end) : chunk_(chunk) {
        const uintptr_t at = uintptr_t(chunk), first = (at & -BLOCK) + BLOCK + (at & (BLOCK - 1)) / STREAMS;
        UNROLLED_FOR (int i = 0; i < STREAMS; i++)
            far_[i] = reinterpret_cast<const byte*>(std::min(first + i * QUARTER, uintptr_t(end)));
    }

    // One of so many turns. A burst would fill the core's room for pending loads, and stall its arithmetic.
    INLINE void fetch(int turn, int turns) const {
        UNROLLED_FOR (int i = turn * FAR_LINES / turns; i < (turn + 1) * FAR_LINES / turns; i++)
            prefetch(far_[i % STREAMS] + i / STREAMS * LINE);
        UNROLLED_FOR (int i = turn * NEAR_LINES / turns; i < (turn + 1) * NEAR_LINES / turns; i++)
            prefetch_near(chunk_ + i * LINE);
    }

private:
    static constexpr int STREAMS = 4, NEAR_LINES = ceil_div(BYTES, LINE), FAR_LINES = round_up(NEAR_LINES, STREAMS);
    static constexpr uintptr_t QUARTER = 16 << 10, BLOCK = STREAMS * QUARTER;

    const byte *chunk_, *far_[STREAMS];
};

}  // namespace
}  // namespace engine
