#include "runtime/thread_plan.h"

#include <sched.h>

#include <algorithm>
#include <numeric>
#include <stdexcept>

namespace engine {

ThreadPlan::ThreadPlan(std::vector<Crew> crews_) : crews(std::move(crews_)) {
    constexpr int MOST_THREADS = 1 << 16;
    if (crews.empty()) throw std::invalid_argument("there must be at least one thread");
    std::vector<int> all(crews.size());
    std::iota(all.begin(), all.end(), 0);
    int node = crews[0].node;
    for (const Crew& crew : crews) {
        if (crew.threads < 1 || crew.threads > MOST_THREADS - threads())
            throw std::invalid_argument("a crew needs at least one thread, and a plan has at most 65,536");
        if (!std::ranges::is_permutation(crew.order, all))
            throw std::invalid_argument("a crew's order must name every crew once");
        if (crew.node >= 0 && crew.node != node) {
            node = crew.node;
            node_starts.push_back(threads());
        }
        crew_starts.push_back(threads() + crew.threads);
    }
    node_starts.push_back(threads());
}

#ifdef __linux__
namespace {

struct CpuSet {
    cpu_set_t words[8]{};  // for 8,192 processors, which is the most that Linux takes

    explicit CpuSet(const std::vector<int>& cpus = {}) {
        for (const int cpu : cpus) CPU_SET_S(cpu, sizeof words, words);
    }
    bool read() { return sched_getaffinity(0, sizeof words, words) == 0; }
    bool apply() const { return sched_setaffinity(0, sizeof words, words) == 0; }
};

}  // namespace

void bind_to(const std::vector<int>& cpus) {
    thread_local std::vector<int> bound;
    if (cpus.empty() || cpus == bound) return;
    bound = cpus;
    CpuSet(cpus).apply();
}

void move_to(const std::vector<int>& cpus) {
    if (cpus.empty() || std::ranges::count(cpus, sched_getcpu())) return;
    if (CpuSet before; before.read() && CpuSet(cpus).apply()) before.apply();
}
#else
void bind_to(const std::vector<int>&) {}
void move_to(const std::vector<int>&) {}
#endif

}  // namespace engine
