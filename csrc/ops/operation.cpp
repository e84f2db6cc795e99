#include "ops/operation.h"

#include <utility>

namespace engine {

void Context::run(std::span<const Operation> operations, int threads) {
    team.run(threads, operations.size() > 1, [&] {
        handed_on_ = nullptr;
        for (const Operation& operation : operations) {
            next_ = &operation == &operations.back() ? nullptr : &operation + 1;
            received_ = std::exchange(handed_on_, nullptr);
            operation.run(*this);
        }
    });
}

std::optional<PreparedRows> Context::hand_on(const Rows& out) {
    if (!next_ || !next_->reader || !next_->reader->takes_parts()) return {};
    const Rows& input = next_->input;
    const bool heads_are_chunks = out.heads == 1 || (out.head_stride == out.width && out.width % CHUNK == 0);
    if (!heads_are_chunks || input.data != out.data || input.stride != out.stride ||
        !input.has_shape(out.rows, 1, out.heads * out.width))
        return {};
    handed_on_ = handed_[turn_ ^= 1].reserve(out.rows * next_->reader->row_bytes());
    return PreparedRows{next_->reader, handed_on_, out.rows};
}

}  // namespace engine
