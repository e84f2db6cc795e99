// OpenMP's threads, sharing out tasks. One thread leads: it runs the operations and posts their loops to the others.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <functional>
#include <span>
#include <vector>

#include "runtime/memory.h"

namespace engine {

// Up to two runs of memory that a coming loop reads side by side, each thread from the start of its share on.
using Streams = std::array<std::span<const byte>, 2>;

class Team {
public:
    // Calls `lead`, which may post loops. They share one parallel region if `together`; otherwise each opens its own,
    // and only if it has work to share.
    void run(int threads, bool together, const std::function<void()>& lead);

    int threads() const { return int(members_.size()); }

    // Calls task(index, scratch) for each index, on any thread, with `scratch_bytes` of that thread's own.
    // A task must not throw.
    template <class Task>
    void parallel(Index count, Index scratch_bytes, const Task& task) {
        const auto call = [](const void* task, Index index, byte* scratch) {
            (*static_cast<const Task*>(task))(index, scratch);
        };
        share({call, &task}, count, scratch_bytes);
    }

    // Calls row(index) for each of `count` rows of `width` values, in runs long enough to be worth sharing.
    template <class Row>
    void each_row(Index count, Index width, const Row& row) {
        const Index run = std::max(ceil_div(VALUES_IN_A_TASK, std::max<Index>(width, 1)), count / (8 * threads()));
        parallel(ceil_div(count, run), 0, [&](Index task, byte*) {
            for (Index index = task * run; index < std::min(count, (task + 1) * run); index++) row(index);
        });
    }

    // Threads that have to wait start to fetch these, so that memory is not idle. They must last until `run` ends.
    void expect(const Streams* streams) { expected_.store(streams, std::memory_order_relaxed); }

private:
    static constexpr Index VALUES_IN_A_TASK = 4096;

    struct Loop {
        void (*call)(const void* task, Index index, byte* scratch);
        const void* task;
    };

    // Each thread starts with a run of neighbouring tasks, so it reads memory in order. It takes them from the
    // front, and threads that have run out take them from the back: nobody waits for a thread that has no core.
    struct alignas(2 * LINE) Member {
        std::atomic<uint64_t> tasks{0};  // the first in the low half and the end in the high half
        byte* scratch = nullptr;
        Index claim(bool front);

        alignas(2 * LINE) const Streams* fetching = nullptr;
        Index fetched = 0;
    };

    void open(const std::function<void()>& lead);
    void share(Loop loop, Index count, Index scratch_bytes);
    template <class Condition>
    void wait_until(int self, Condition condition);
    bool fetch_ahead(int self);
    void follow(int self);
    void work(int self);

    std::vector<Member> members_;
    std::vector<Scratch> scratches_;
    bool open_ = false;
    alignas(2 * LINE) std::atomic<uint64_t> posted_{0};  // counts loops; 0 dismisses the followers
    Loop loop_{};
    std::atomic<const Streams*> expected_{nullptr};
    alignas(2 * LINE) std::atomic<Index> unfinished_{0};
};

}  // namespace engine
