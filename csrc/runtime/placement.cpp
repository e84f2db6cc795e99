#include "runtime/placement.h"

namespace engine {
namespace {

constexpr Index REGION = 256 << 20, SMALL_PAGE = 4096;

// A huge page lies on one node. With fewer for each node, too much of a weight would lie on the wrong side of a cut.
constexpr Index LEAST_HUGE_PAGES = 4;

// Each page is touched by the one thread whose share holds its middle.
void touch_shares(Team& team, byte* memory, Index bytes, Index page) {
    team.each_thread([&](Index thread, byte*) {
        const auto start = [&](Index of) {
            return of == team.threads() ? bytes
                                        : std::min(bytes, (bytes * of / team.threads() + page / 2) / page * page);
        };
        for (Index at = start(thread), end = start(thread + 1); at < end; at += SMALL_PAGE) memory[at] = {};
    });
}

}  // namespace

Memory Arena::take(Team& team, Index bytes) {
    const int nodes = team.plan().nodes();
    if (nodes == 1 || bytes == 0) return cut(bytes, true);
    const bool huge = bytes >= nodes * LEAST_HUGE_PAGES * HUGE_PAGE;
    const Memory memory = huge ? allocate(bytes) : cut(bytes, false);
    touch_shares(team, memory.get(), bytes, huge ? HUGE_PAGE : SMALL_PAGE);
    return memory;
}

Memory Arena::cut(Index bytes, bool huge) {
    if (SANITIZED) return allocate(bytes);
    bytes = round_up(bytes, LINE);
    if (!region_ || used_ + bytes > size_) {
        const Index size = std::max(bytes, region_ ? REGION : HUGE_PAGE);  // a tiny model never leaves the first
        region_ = huge ? allocate(size) : map_pages(size, false);
        size_ = size;
        used_ = 0;
    }
    used_ += bytes;
    return {region_, region_.get() + used_ - bytes};
}

void interleave(Team& team, byte* memory, Index first_page, Index pages) {
    const auto clear = [&](Index page) { populate(memory + page * HUGE_PAGE, HUGE_PAGE); };
    const ThreadPlan& plan = team.plan();
    if (plan.nodes() == 1) return team.parallel(pages, 0, [&](Index i, byte*) { clear(first_page + i); });
    if (pages == 0) return;
    team.each_thread([&](Index thread, byte*) {
        for (Index page = first_page; page < first_page + pages; page++) {
            const int first = plan.node_starts[page % plan.nodes()], end = plan.node_starts[page % plan.nodes() + 1];
            if (thread == first + page / plan.nodes() % (end - first)) clear(page);
        }
    });
}

}  // namespace engine
