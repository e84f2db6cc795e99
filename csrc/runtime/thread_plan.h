// Where a team's threads run and whom they help. The cpu plugin makes the plan from the machine's topology.
#pragma once

#include <vector>

namespace engine {

// A few threads with neighbouring numbers, and so with neighbouring tasks.
struct Crew {
    int threads;
    int node;                // -1 if they may run on any
    std::vector<int> cpus;   // where they may run; empty leaves that to the system
    std::vector<int> order;  // the crews whose tasks they take, nearest first

    bool operator==(const Crew&) const = default;
};

struct ThreadPlan {
    ThreadPlan() = default;
    explicit ThreadPlan(std::vector<Crew> crews);

    int threads() const { return crew_starts.back(); }
    int nodes() const { return int(node_starts.size()) - 1; }

    std::vector<Crew> crews;
    // The first thread of each crew or node, and then the number of threads. A crew of no node counts with the last.
    std::vector<int> crew_starts{0}, node_starts{0};
};

// Both do nothing if the system refuses, as that costs only speed.
// Keeps the calling thread on these processors.
void bind_to(const std::vector<int>& cpus);
// Brings it there and leaves it as free as it was: the thread that leads is the user's, and its children inherit.
void move_to(const std::vector<int>& cpus);

}  // namespace engine
