// OpenMP's threads, sharing out tasks. One thread leads: it runs the operations and posts their loops to the others.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <functional>
#include <span>
#include <vector>

#include "runtime/memory.h"
#include "runtime/thread_plan.h"

namespace engine {

// Up to two runs of memory that a coming loop reads side by side, each thread from the start of its share on.
using Streams = std::array<std::span<const byte>, 2>;

class Team {
public:
    // Calls `lead`, which may post loops. They share one parallel region if `together`; otherwise each opens its own,
    // and only if it has work to share.
    void run(const ThreadPlan& plan, bool together, const std::function<void()>& lead);

    const ThreadPlan& plan() const { return plan_; }
    int threads() const { return int(members_.size()); }

    // Calls task(index, scratch) for each index, on any thread, with `scratch_bytes` of that thread's own.
    // A task must not throw.
    template <class Task>
    void parallel(Index count, Index scratch_bytes, const Task& task) {
        share(Loop::of(task), count, scratch_bytes);
    }

    // Calls task(thread, nullptr) on each thread that OpenMP has granted. Unlike `parallel`, it waits for them all.
    template <class Task>
    void each_thread(const Task& task) {
        summon(Loop::of(task));
    }

    // Renumbers a loop over some jobs of `tasks` each, from job by job to node by node. So a node's threads start on
    // the same part of every job, which is the part of its weight that lies on that node.
    Index by_node(Index index, Index jobs, Index tasks) const;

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

    std::vector<Index>* task_counts = nullptr;  // if set, each loop adds its number of tasks

private:
    static constexpr Index VALUES_IN_A_TASK = 4096;

    struct Loop {
        void (*call)(const void* task, Index index, byte* scratch);
        const void* task;

        template <class Task>
        static Loop of(const Task& task) {
            return {
                [](const void* task, Index index, byte* scratch) { (*static_cast<const Task*>(task))(index, scratch); },
                &task};
        }
    };

    // All that the leader writes to start a loop, however many threads there are. Each works out its own run.
    struct alignas(8) Posting {
        uint32_t number;  // from 1 in each parallel region
        uint32_t count;   // of tasks; 0 is one for each thread

        bool operator==(const Posting&) const = default;
    };
    static constexpr Posting OPENED{0, 0}, DISMISSED{0, 1};

    // Each thread starts with a run of neighbouring tasks, so it reads memory in order. It takes them from the
    // front, and threads that have run out take them from the back: nobody waits for a thread that has no core.
    struct alignas(2 * LINE) Member {
        std::atomic<uint64_t> taken{0};  // a loop's number, and how many tasks have gone from each end in that loop
        Index claim(uint32_t loop, Index size, bool front);

        alignas(2 * LINE) const Streams* fetching = nullptr;
        Index fetched = 0;
    };

    // One for each crew, so that no cache line is written by all the threads.
    struct Progress {
        alignas(2 * LINE) std::atomic<Index> finished{0};    // tasks of its runs, in this parallel region
        alignas(2 * LINE) std::atomic<uint32_t> drained{0};  // a loop in which it is known to have none left to take
        alignas(2 * LINE) Index posted = 0;                  // what `finished` must reach; the leader's alone
    };

    Index run_start(Index count, int thread) const { return ceil_div(count * thread, threads()); }
    int crew_of(int thread) const;
    void open(const std::function<void()>& lead);
    void share(Loop loop, Index count, Index scratch_bytes);
    void summon(Loop loop);
    void post(Loop loop, Index count);
    template <class Condition>
    void wait_until(int self, Condition condition);
    bool fetch_ahead(int self);
    void follow(int self);
    void work(int self, int crew, Posting posting);
    void drain(int self, int crew, Posting posting);

    ThreadPlan plan_;
    std::vector<Member> members_;
    std::vector<Progress> progress_;
    std::vector<Scratch> scratches_;
    bool open_ = false;
    alignas(2 * LINE) std::atomic<Posting> posted_{DISMISSED};
    Loop loop_{};
    std::atomic<const Streams*> expected_{nullptr};
};

}  // namespace engine
