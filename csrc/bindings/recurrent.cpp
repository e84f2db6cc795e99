#include "ops/recurrent.h"

#include <cmath>

#include "bindings/arrays.h"

namespace engine {
namespace {

using TokenTable = MatrixOf<int32_t>;

States states_of(const FloatArray& state, const TokenTable& rows) {
    require(state.ndim() > 1, "the state must be [slots, ...]");
    Index size = 1;
    for (size_t axis = state.ndim(); axis-- > 0; size *= axis ? state.shape(axis) : 1)
        require(state.stride(axis) == size || state.shape(axis) == 1 || state.size() == 0,
                "the state must be contiguous");
    return {state.data(), Index(state.shape(0)), size, grid_of(rows)};
}

}  // namespace

void bind_recurrent(nb::module_& module) {
    using namespace nb::literals;
    using Vector = VectorOf<float>;

    module.def(
        "convolve",
        [](const Isa& isa, FloatArray x, FloatArray weight, OptionalVector bias, bool silu, FloatArray state,
           TokenTable rows, FloatArray out) {
            return Recording(
                convolve(isa, rows_of(x), rows_of(weight), span_of(bias), silu, states_of(state, rows), rows_of(out)),
                x, weight, bias, state, rows, out);
        },
        "isa"_a, "x"_a, "weight"_a, "bias"_a.none(), "silu"_a, "state"_a, "rows"_a, "out"_a);
    module.def("gated_delta_rule",
               [](const Isa& isa, FloatArray query, FloatArray key, FloatArray value, FloatArray dt, Vector dt_bias,
                  Vector rates, FloatArray beta, FloatArray state, TokenTable rows, FloatArray out) {
                   const Scan inputs{rows_of(query),
                                     rows_of(key),
                                     rows_of(value),
                                     rows_of(dt),
                                     span_of(dt_bias),
                                     span_of(rates),
                                     rows_of(beta),
                                     {},
                                     0,
                                     INFINITY};
                   return Recording(scan(isa, inputs, states_of(state, rows), rows_of(out)), query, key, value, dt,
                                    dt_bias, rates, beta, state, rows, out);
               });
    module.def("selective_scan", [](const Isa& isa, FloatArray query, FloatArray key, FloatArray value, FloatArray dt,
                                    Vector dt_bias, Vector rates, Vector skip, FloatArray state, TokenTable rows,
                                    FloatArray out, float lowest_dt, float highest_dt) {
        const Scan inputs{rows_of(query), rows_of(key), rows_of(value), rows_of(dt), span_of(dt_bias),
                          span_of(rates), {},           span_of(skip),  lowest_dt,   highest_dt};
        return Recording(scan(isa, inputs, states_of(state, rows), rows_of(out)), query, key, value, dt, dt_bias, rates,
                         skip, state, rows, out);
    });
}

}  // namespace engine
