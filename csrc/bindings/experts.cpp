#include "ops/experts.h"

#include "bindings/arrays.h"

namespace engine {
namespace {

using Chosen = nb::ndarray<int32_t, nb::ndim<2>, nb::device::cpu>;

Choices choices_of(const Chosen& chosen, const FloatArray& shares) {
    require(rows_of(shares).has_shape(chosen.shape(0), 1, chosen.shape(1)), "chosen and shares must have one shape");
    require(chosen.stride(1) == 1 || chosen.shape(1) == 1 || chosen.size() == 0,
            "a tensor's last dimension must be contiguous");
    return {chosen.data(), chosen.stride(0), rows_of(shares)};
}

}  // namespace

void bind_experts(nb::module_& module) {
    using namespace nb::literals;
    using Layers = std::vector<Layer>;

    nb::class_<Clamp>(module, "Clamp").def(nb::init<float, float>(), "limit"_a, "alpha"_a);
    nb::class_<Experts>(module, "Experts")
        .def(nb::init<Layers, Layers, Layers, Activation, std::optional<Clamp>>(), "gates"_a, "ups"_a, "downs"_a,
             "activation"_a, "clamp"_a = nb::none());
    module.def(
        "route",
        [](const Isa& isa, FloatArray logits, Chosen chosen, FloatArray shares, bool renormalize, bool sigmoid,
           Index groups, Index top_groups, OptionalVector bias, OptionalVector scales) {
            const Routing routing{renormalize, sigmoid, groups, top_groups, span_of(bias), span_of(scales)};
            return Recording(route(isa, rows_of(logits), routing, choices_of(chosen, shares)), logits, chosen, shares,
                             bias, scales);
        },
        "isa"_a, "logits"_a, "chosen"_a, "shares"_a, "renormalize"_a, "sigmoid"_a, "groups"_a, "top_groups"_a,
        "bias"_a.none(), "scales"_a.none());
    module.def("mixture", [](std::shared_ptr<const Experts> experts, FloatArray x, Chosen chosen, FloatArray shares,
                             FloatArray out) {
        return Recording(mix(experts, rows_of(x), choices_of(chosen, shares), rows_of(out)), x, chosen, shares, out);
    });
}

}  // namespace engine
