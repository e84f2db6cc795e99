#include "runtime/team.h"

#include <omp.h>

#include <exception>
#include <stdexcept>
#include <thread>
#include <utility>

namespace engine {
namespace {

constexpr int TASK_BITS = 22;  // of each count in Member::taken
constexpr Index MOST_TASKS = (1 << TASK_BITS) - 1, MOST_LOOPS = (1 << (64 - 2 * TASK_BITS)) - 1;

}  // namespace

// Returns false when there is nothing more to fetch.
bool Team::fetch_ahead(int self) {
    constexpr Index AT_ONCE = 8 * LINE, MOST = CACHED_BYTES / 2;  // of each stream
    Member& member = members_[self];
    const Streams* streams = expected_.load(std::memory_order_relaxed);
    if (std::exchange(member.fetching, streams) != streams) member.fetched = 0;
    if (!streams || member.fetched >= MOST) return false;
    for (const std::span<const byte> stream : *streams) {
        const Index start = std::ssize(stream) * self / threads() + member.fetched;
        for (Index at = start; at < std::min(start + AT_ONCE, std::ssize(stream)); at += LINE)
            __builtin_prefetch(&stream[at], 0, 2);
    }
    member.fetched += AT_ONCE;
    return true;
}

// Spins for about as long as a task takes, then offers the core to the thread that is being waited for. Yielding
// sooner would hand whole time slices to strangers.
template <class Condition>
void Team::wait_until(int self, Condition condition) {
    constexpr int SPINS = 4000;
    for (int spins = 0; !condition();) {
        if (fetch_ahead(self)) continue;
        if (spins == SPINS) {
            std::this_thread::yield();
            continue;
        }
        spins++;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("isb");
#endif
    }
}

// Returns a place in the run, or -1. A loop ends only when all its runs are taken, so a thread that comes after the
// end finds either that or a later loop's number.
Index Team::Member::claim(uint32_t loop, Index size, bool front) {
    const uint64_t untouched = uint64_t{loop} << 2 * TASK_BITS;
    uint64_t seen = taken.load(std::memory_order_relaxed);
    while (seen >> 2 * TASK_BITS <= loop) {
        const uint64_t now = std::max(seen, untouched);
        const Index fronts = now & MOST_TASKS, backs = now >> TASK_BITS & MOST_TASKS;
        if (fronts + backs == size) break;
        if (taken.compare_exchange_weak(seen, now + (front ? 1 : MOST_TASKS + 1), std::memory_order_relaxed))
            return front ? fronts : size - 1 - backs;
    }
    return -1;
}

void Team::run(const ThreadPlan& plan, bool together, const std::function<void()>& lead) {
    if (plan.crews != plan_.crews) {
        scratches_.resize(plan.threads());
        members_ = std::vector<Member>(plan.threads());
        progress_ = std::vector<Progress>(plan.crews.size());
        plan_ = plan;
    }
    expect(nullptr);
    if (together && threads() > 1)
        open(lead);
    else
        lead();
}

Index Team::by_node(Index index, Index jobs, Index tasks) const {
    if (plan_.nodes() == 1) return index;
    for (int node = 0;; node++) {
        const Index first = run_start(tasks, plan_.node_starts[node]),
                    end = run_start(tasks, plan_.node_starts[node + 1]);
        const Index place = index - jobs * first;
        if (index < jobs * end) return place / (end - first) * tasks + first + place % (end - first);
    }
}

int Team::crew_of(int thread) const {
    return std::ranges::upper_bound(plan_.crew_starts, thread) - plan_.crew_starts.begin() - 1;
}

void Team::open(const std::function<void()>& lead) {
    std::exception_ptr failure;
    for (Member& member : members_) member.taken.store(0, std::memory_order_relaxed);
    for (Progress& crew : progress_) {
        crew.finished.store(crew.posted = 0, std::memory_order_relaxed);
        crew.drained.store(0, std::memory_order_relaxed);
    }
    open_ = true;
    posted_ = OPENED;
#pragma omp parallel num_threads(threads())
    if (const int self = omp_get_thread_num()) {
        follow(self);
    } else {
        try {
            move_to(plan_.crews[0].cpus);
            lead();
        } catch (...) {
            failure = std::current_exception();
        }
        posted_ = DISMISSED;
    }
    open_ = false;
    if (failure) std::rethrow_exception(failure);
}

void Team::share(Loop loop, Index count, Index scratch_bytes) {
    const bool alone = count <= 1 || threads() == 1;
    if (!alone && !open_) return open([&] { share(loop, count, scratch_bytes); });
    if (task_counts) task_counts->push_back(count);
    if (alone) {
        byte* scratch = scratches_[0].reserve(scratch_bytes);
        for (Index index = 0; index < count; index++) loop.call(loop.task, index, scratch);
        return;
    }
    if (count > std::min<Index>(INT32_MAX, MOST_TASKS * threads()))
        throw std::length_error("too much work for one call");
    for (Scratch& scratch : scratches_) scratch.reserve(scratch_bytes);
    post(loop, count);
}

void Team::summon(Loop loop) {
    if (!open_) return open([&] { summon(loop); });
    post(loop, 0);
}

// Two pairs of release and acquire order all memory: `posted_` hands the leader's writes to the threads, and
// `finished` hands theirs back. Claims only decide who runs a task.
void Team::post(Loop loop, Index count) {
    const Posting posting{posted_.load(std::memory_order_relaxed).number + 1, uint32_t(count)};
    if (posting.number > MOST_LOOPS) throw std::length_error("too many operations for one recording");
    loop_ = loop;
    posted_.store(posting, std::memory_order_release);
    const auto tasks_before = [&](int thread) -> Index {
        return count ? run_start(count, thread) : std::min(thread, omp_get_num_threads());
    };
    for (size_t crew = 0; crew < progress_.size(); crew++)
        progress_[crew].posted += tasks_before(plan_.crew_starts[crew + 1]) - tasks_before(plan_.crew_starts[crew]);
    work(0, 0, posting);
    for (const Progress& crew : progress_)
        wait_until(0, [&] { return crew.finished.load(std::memory_order_acquire) == crew.posted; });
}

void Team::follow(int self) {
    const int crew = crew_of(self);
    bind_to(plan_.crews[crew].cpus);
    for (Posting seen = OPENED;;) {
        wait_until(self, [&] { return posted_.load(std::memory_order_relaxed) != seen; });
        seen = posted_.load(std::memory_order_acquire);
        if (seen == DISMISSED) return;
        work(self, crew, seen);
    }
}

void Team::work(int self, int crew, Posting posting) {
    if (posting.count == 0) {
        loop_.call(loop_.task, self, nullptr);
        progress_[crew].finished.fetch_add(1, std::memory_order_release);
        return;
    }
    // A thread with no run would be at other crews' tasks before their owners. The leader always has one.
    if (run_start(posting.count, self) == run_start(posting.count, self + 1)) return drain(self, crew, posting);
    for (const int other : plan_.crews[crew].order) drain(self, other, posting);
}

// A claimed task holds its loop open, so `loop_` is read only after a claim, however late this thread is.
void Team::drain(int self, int crew, Posting posting) {
    Progress& progress = progress_[crew];
    const bool has_visitors = progress_.size() > 1;
    if (has_visitors && progress.drained.load(std::memory_order_relaxed) >= posting.number) return;
    const int first = plan_.crew_starts[crew], size = plan_.crews[crew].threads;
    for (int distance = 0; distance < size; distance++) {
        const int owner = first + (self - first % size + size + distance) % size;
        const Index start = run_start(posting.count, owner), tasks = run_start(posting.count, owner + 1) - start;
        Index finished = 0;
        for (Index place; tasks && (place = members_[owner].claim(posting.number, tasks, owner == self)) >= 0;
             finished++)
            loop_.call(loop_.task, start + place, scratches_[self].data());
        if (finished) progress.finished.fetch_add(finished, std::memory_order_release);
    }
    if (has_visitors && progress.drained.load(std::memory_order_relaxed) < posting.number)
        progress.drained.store(posting.number, std::memory_order_relaxed);
}

}  // namespace engine
