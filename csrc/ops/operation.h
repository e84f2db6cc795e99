// Operations, and what passes between those that run one after another.
#pragma once

#include "ops/matrix.h"

namespace engine {

class Context;

// Memory that an operation would wait for, and that the products before it can fetch while arithmetic limits them.
struct Lookahead {
    std::shared_ptr<const void> owner{};  // of the list
    Pieces pieces{};
    Index first = 0, count = 0;  // which of each thread's share a product is to fetch; `first` may be negative

    // The part of that for one of the product's tasks.
    Pieces of_task(int task, int tasks, int threads) const;
};

// A checked call with its buffers, ready to run any number of times.
struct Operation {
    std::function<void(Context&)> run;

    // Every array of floats that it reads. If one were left out, an earlier write to it might be skipped.
    std::vector<Rows> inputs{};
    Rows output{};  // an array that it overwrites whole, if there is one
    // Set if it reads its one input only to prepare it for this matrix, which the operation before may then do.
    const Matrix* reader = nullptr;
    Streams weights{};  // worth fetching before it starts
    Index weight_bytes = 0;
    std::function<Lookahead()> lookahead{};  // if set, what the products before it should fetch
};

// Where one thread runs its operations.
class Context {
public:
    void run(std::span<const Operation> operations, const ThreadPlan& plan);

    // If the next operation multiplies the running one's output, all of that must be written here, while it is in the
    // cache. That saves a pass over memory and a wait for every thread.
    std::optional<FusedInput> fuse_input();
    // What the operation before wrote as this one's fused input, or null.
    byte* received() const { return received_; }

    // What the running product should fetch for a later operation.
    Lookahead look_ahead() const;

    Team team;
    Scratch inputs, results;  // for the operation that is running

private:
    std::span<const Operation> coming() const;
    bool output_is_read_later() const;

    std::span<const Operation> rest_;  // from the running one on
    byte *received_ = nullptr, *fused_ = nullptr;
    Scratch fused_inputs_[2];
    int turn_ = 0;
};

}  // namespace engine
