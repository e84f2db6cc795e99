// Somebody else's array. Strides count elements.
#pragma once

#include <span>
#include <stdexcept>

#include "simd/isa.h"

namespace engine {

inline void require(bool condition, const char* message) {
    if (!condition) throw std::invalid_argument(message);
}

// [rows, heads, width], with a contiguous last dimension. A matrix has one head.
struct Rows {
    float* data;
    Index rows, heads, width, stride, head_stride;

    float* at(Index row, Index head = 0) const { return data + row * stride + head * head_stride; }
    float* end() const { return at(rows - 1, heads - 1) + width; }  // torch has no negative strides
    bool empty() const { return rows * heads * width == 0; }
    bool has_shape(Index r, Index h, Index w) const { return rows == r && heads == h && width == w; }
    bool shaped_like(const Rows& other) const { return has_shape(other.rows, other.heads, other.width); }

    // Whether both are the same matrix, if a row's heads are taken together.
    bool same_values(const Rows& other) const {
        const auto flat = [](const Rows& rows) { return rows.heads == 1 || rows.head_stride == rows.width; };
        return data == other.data && rows == other.rows && stride == other.stride &&
               heads * width == other.heads * other.width && flat(*this) && flat(other);
    }

    bool may_overlap(const Rows& other) const {
        return !empty() && !other.empty() && data < other.end() && other.data < end();
    }
};

// For declaring a vector among an operation's inputs.
inline Rows as_row(std::span<const float> values) {
    return {const_cast<float*>(values.data()), 1, 1, std::ssize(values), 0, 0};
}

// [rows, columns] with any strides.
template <class T>
struct Grid {
    const T* data;
    Index rows, columns, row_stride, column_stride;

    const T& operator()(Index row, Index column) const { return data[row * row_stride + column * column_stride]; }
};

// The same, of any floating type.
struct FloatGrid {
    const void* data;
    Index rows, columns, row_stride, column_stride;
    Type type;

    template <class Bits>
    Grid<Bits> as() const {
        return {static_cast<const Bits*>(data), rows, columns, row_stride, column_stride};
    }
};

// Calls body.operator()<Bits, TYPE>(), for code that moves floats without reading them.
template <class Body>
void with_bits(Type type, Body body) {
    if (type == F32) body.template operator()<uint32_t, F32>();
    if (type == F16) body.template operator()<uint16_t, F16>();
    if (type == BF16) body.template operator()<uint16_t, BF16>();
}

}  // namespace engine
