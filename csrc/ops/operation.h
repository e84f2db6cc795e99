// Operations, and what passes between those that run one after another.
#pragma once

#include "ops/matrix.h"

namespace engine {

class Context;

// A checked call with its buffers, ready to run any number of times.
struct Operation {
    std::function<void(Context&)> run;

    // If it begins by multiplying `input`: the matrix whose form of the rows is all that it reads of them.
    const Matrix* reader = nullptr;
    Rows input{};
};

// Where one thread runs its operations.
class Context {
public:
    void run(std::span<const Operation> operations, int threads);

    // If the next operation multiplies `out`, the running one must also write all of it here, while it has the values
    // in its cache. That saves a pass over memory, and a wait for every thread.
    std::optional<PreparedRows> hand_on(const Rows& out);
    // What the operation before handed on, or null.
    byte* received() const { return received_; }

    Team team;
    Scratch inputs, results;  // for the operation that is running

private:
    const Operation* next_ = nullptr;
    byte *received_ = nullptr, *handed_on_ = nullptr;
    Scratch handed_[2];
    int turn_ = 0;
};

}  // namespace engine
