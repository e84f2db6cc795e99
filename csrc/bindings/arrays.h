// From Python's arrays to views. nanobind has checked the device and the element type; the rest is checked here.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "ops/operation.h"

namespace engine {

namespace nb = nanobind;

using FloatArray = nb::ndarray<float, nb::device::cpu>;
using AnyMatrix = nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>;
template <class T>
using MatrixOf = nb::ndarray<const T, nb::ndim<2>, nb::device::cpu>;
template <class T>
using VectorOf = nb::ndarray<const T, nb::ndim<1>, nb::device::cpu>;
using OptionalVector = std::optional<VectorOf<float>>;

inline Rows rows_of(const FloatArray& array) {
    require(array.ndim() == 2 || array.ndim() == 3, "a tensor must have two or three dimensions");
    const size_t last = array.ndim() - 1;
    require(array.stride(last) == 1 || array.shape(last) == 1 || array.size() == 0,
            "a tensor's last dimension must be contiguous");
    return {array.data(),
            Index(array.shape(0)),
            last == 2 ? Index(array.shape(1)) : 1,
            Index(array.shape(last)),
            array.stride(0),
            last == 2 ? array.stride(1) : 0};
}

template <class T>
std::span<const T> span_of(const VectorOf<T>& array) {
    require(array.size() <= 1 || array.stride(0) == 1, "a vector must be contiguous");
    return {array.data(), array.size()};
}

template <class T>
std::span<const T> span_of(const std::optional<VectorOf<T>>& array) {
    return array ? span_of(*array) : std::span<const T>{};
}

template <class T>
Grid<T> grid_of(const MatrixOf<T>& array) {
    return {array.data(), Index(array.shape(0)), Index(array.shape(1)), array.stride(0), array.stride(1)};
}

inline FloatGrid floats_of(const AnyMatrix& array) {
    const auto code = nb::dlpack::dtype_code(array.dtype().code);
    const bool ieee = code == nb::dlpack::dtype_code::Float, half = array.dtype().bits == 16;
    require(ieee ? half || array.dtype().bits == 32 : half && code == nb::dlpack::dtype_code::Bfloat,
            "weights must be float32, float16 or bfloat16");
    const Type type = !ieee ? BF16 : half ? F16 : F32;
    return {array.data(), Index(array.shape(0)), Index(array.shape(1)), array.stride(0), array.stride(1), type};
}

// Operations, and the arrays that must outlive them.
struct Recording {
    template <class... Arrays>
    explicit Recording(Operation operation, const Arrays&... held)
        : operations{std::move(operation)}, arrays{hold(held)...} {}

    std::vector<Operation> operations;
    std::vector<nb::ndarray<nb::ro>> arrays;

private:
    static nb::ndarray<nb::ro> hold(const auto& array) { return nb::ndarray<nb::ro>(array); }
    template <class Array>
    static nb::ndarray<nb::ro> hold(const std::optional<Array>& array) {
        return array ? hold(*array) : nb::ndarray<nb::ro>();
    }
};

// Runs without the GIL, on the calling thread's team.
void execute(std::span<const Operation> operations, const ThreadPlan& plan, std::vector<Index>* task_counts = nullptr);

void bind_kernels(nb::module_& module);
void bind_attention(nb::module_& module);
void bind_experts(nb::module_& module);
void bind_low_rank(nb::module_& module);
void bind_recurrent(nb::module_& module);
void bind_sampling(nb::module_& module);

}  // namespace engine
