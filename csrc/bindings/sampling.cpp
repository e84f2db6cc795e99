#include "ops/sampling.h"

#include "bindings/arrays.h"

namespace engine {
namespace {

using IntVector = nb::ndarray<int32_t, nb::ndim<1>, nb::device::cpu>;

Column column_of(const IntVector& array) { return {array.data(), Index(array.shape(0)), array.stride(0)}; }

}  // namespace

void bind_sampling(nb::module_& module) {
    module.def(
        "sample",
        [](const Isa& isa, FloatArray logits, std::optional<MatrixOf<float>> settings, IntVector tokens,
           IntVector finite) {
            const auto grid = settings ? std::optional(grid_of(*settings)) : std::nullopt;
            return Recording(sample(isa, rows_of(logits), grid, column_of(tokens), column_of(finite)), logits, settings,
                             tokens, finite);
        },
        nb::arg(), nb::arg().noconvert(), nb::arg().noconvert().none(), nb::arg().noconvert(), nb::arg().noconvert());
}

}  // namespace engine
