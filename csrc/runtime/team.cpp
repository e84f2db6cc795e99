#include "runtime/team.h"

#include <omp.h>

#include <exception>
#include <stdexcept>
#include <thread>
#include <utility>

namespace engine {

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

Index Team::Member::claim(bool front) {
    uint64_t seen = tasks.load(std::memory_order_relaxed);
    while (true) {
        const uint32_t first = uint32_t(seen), end = uint32_t(seen >> 32);
        if (first == end) return -1;
        if (tasks.compare_exchange_weak(seen, front ? seen + 1 : seen - (uint64_t{1} << 32), std::memory_order_acquire))
            return front ? first : end - 1;
    }
}

void Team::run(int threads, bool together, const std::function<void()>& lead) {
    if (threads < 1) throw std::invalid_argument("there must be at least one thread");
    if (threads != this->threads()) {
        scratches_.resize(threads);
        members_ = std::vector<Member>(threads);
    }
    expect(nullptr);
    if (together && threads > 1)
        open(lead);
    else
        lead();
}

void Team::open(const std::function<void()>& lead) {
    std::exception_ptr failure;
    open_ = true;
    posted_ = 1;
#pragma omp parallel num_threads(threads())
    if (const int self = omp_get_thread_num()) {
        follow(self);
    } else {
        try {
            lead();
        } catch (...) {
            failure = std::current_exception();
        }
        posted_ = 0;
    }
    open_ = false;
    if (failure) std::rethrow_exception(failure);
}

void Team::share(Loop loop, Index count, Index scratch_bytes) {
    const Index size = threads();
    if (count <= 1 || size == 1) {
        byte* scratch = scratches_[0].reserve(scratch_bytes);
        for (Index index = 0; index < count; index++) loop.call(loop.task, index, scratch);
        return;
    }
    if (!open_) return open([&] { share(loop, count, scratch_bytes); });
    if (count > INT32_MAX) throw std::length_error("too much work for one call");

    for (Index i = 0; i < size; i++) members_[i].scratch = scratches_[i].reserve(scratch_bytes);
    loop_ = loop;
    unfinished_.store(count, std::memory_order_relaxed);
    for (Index i = 0; i < size; i++) {
        const uint64_t first = ceil_div(count * i, size), end = ceil_div(count * (i + 1), size);
        members_[i].tasks.store(first | end << 32, std::memory_order_release);
    }
    posted_.store(posted_.load(std::memory_order_relaxed) + 1, std::memory_order_release);
    work(0);
    wait_until(0, [&] { return unfinished_.load(std::memory_order_acquire) == 0; });
}

void Team::follow(int self) {
    for (uint64_t seen = 1;;) {
        wait_until(self, [&] { return posted_.load(std::memory_order_relaxed) != seen; });
        seen = posted_.load(std::memory_order_acquire);
        if (seen == 0) return;
        work(self);
    }
}

// A claimed task holds its loop open, so `loop_` is read only after a claim, however late this thread is.
void Team::work(int self) {
    const int size = threads();
    for (int distance = 0; distance < size; distance++) {
        Member& owner = members_[(self + distance) % size];
        Index finished = 0;
        for (Index index; (index = owner.claim(distance == 0)) >= 0; finished++)
            loop_.call(loop_.task, index, members_[self].scratch);
        if (finished && unfinished_.fetch_sub(finished, std::memory_order_release) == finished) return;
    }
}

}  // namespace engine
