#include <nanobind/stl/pair.h>

#include <mutex>

#include "bindings/arrays.h"
#include "ops/dense_matrix.h"
#include "ops/linear.h"
#include "ops/packed_matrix.h"
#include "ops/rowwise.h"

namespace engine {
namespace {

using namespace nb::literals;
using Bias = std::optional<VectorOf<float>>;
using Numbers = std::pair<AnyMatrix, Number>;

NumberGrid numbers_of(const Numbers& numbers) {
    const auto& [array, type] = numbers;
    require(Index(array.itemsize()) == size_of(type), "scales and offsets must be of the type that is named");
    return {static_cast<const byte*>(array.data()),
            Index(array.shape(0)),
            Index(array.shape(1)),
            array.stride(0),
            array.stride(1),
            type};
}

// Lays out one model's weights.
class Packer {
public:
    Packer(const Isa& isa, bool exact) : isa_(isa), exact_(exact) {}

    template <class Kind, class Source>
    std::shared_ptr<Kind> pack(const Source& source, const Bias& bias, const ThreadPlan& threads) {
        std::shared_ptr<Kind> matrix;
        const Operation packing{[&](Context& context) {
            const std::lock_guard lock(mutex_);
            matrix = Kind::pack(context.team, isa_, arena_, exact_, source);
        }};
        execute({&packing, 1}, threads);
        if (bias) matrix->set_bias(span_of(*bias));
        return matrix;
    }

private:
    const Isa& isa_;
    const bool exact_;
    std::mutex mutex_;
    Arena arena_;
};

void bind_weights(nb::module_& module) {
    nb::enum_<Number>(module, "Number")
        .value("float32", Number::f32)
        .value("float16", Number::f16)
        .value("bfloat16", Number::bf16)
        .value("uint8", Number::u8)
        .value("int8", Number::i8)
        .value("float8_e4m3fn", Number::e4m3)
        .value("float8_e8m0fnu", Number::e8m0)
        .value("low_nibble", Number::low_nibble)
        .value("high_nibble", Number::high_nibble);
    nb::class_<Matrix>(module, "Matrix").def_prop_ro("nbytes", &Matrix::bytes);
    nb::class_<DenseMatrix, Matrix>(module, "DenseMatrix");
    nb::class_<PackedMatrix, Matrix>(module, "PackedMatrix");
    nb::class_<Layer>(module, "Layer")
        .def(nb::init<std::shared_ptr<const Matrix>, std::shared_ptr<const Matrix>>(), "weight"_a,
             "gate"_a = nb::none());

    nb::class_<Packer>(module, "Packer")
        .def(nb::init<const Isa&, bool>())
        .def(
            "dense",
            [](Packer& self, AnyMatrix weight, Bias bias, const ThreadPlan& threads) {
                return self.pack<DenseMatrix>(floats_of(weight), bias, threads);
            },
            "weight"_a, "bias"_a.none(), "threads"_a)
        .def(
            "packed",
            [](Packer& self, MatrixOf<uint8_t> codes, int bits, VectorOf<int32_t> groups, Numbers scales,
               std::optional<MatrixOf<uint8_t>> zeros, OptionalVector code_book, bool floats,
               std::optional<Numbers> offsets, std::optional<VectorOf<int32_t>> super_groups,
               std::optional<Numbers> super_scales, std::optional<Numbers> super_offsets, Bias bias,
               const ThreadPlan& threads) {
                PackedSource source{grid_of(codes),     bits,   span_of(groups),      numbers_of(scales),
                                    span_of(code_book), floats, span_of(super_groups)};
                if (zeros) source.zeros = grid_of(*zeros);
                if (offsets) source.offsets = numbers_of(*offsets);
                if (super_scales) source.super_scales = numbers_of(*super_scales);
                if (super_offsets) source.super_offsets = numbers_of(*super_offsets);
                return self.pack<PackedMatrix>(source, bias, threads);
            },
            "codes"_a, "bits"_a, "groups"_a, "scales"_a, "zeros"_a.none(), "code_book"_a.none(), "floats"_a,
            "offsets"_a.none(), "super_groups"_a.none(), "super_scales"_a.none(), "super_offsets"_a.none(),
            "bias"_a.none(), "threads"_a);
}

}  // namespace

void bind_kernels(nb::module_& module) {
    bind_weights(module);
    module.def("linear", [](std::shared_ptr<const Layer> layer, Activation activation, FloatArray x, FloatArray out) {
        return Recording(linear(layer, activation, rows_of(x), rows_of(out)), x, out);
    });
    module.def("embed", [](std::shared_ptr<const Matrix> table, VectorOf<int32_t> token_ids, FloatArray out) {
        return Recording(embed(table, span_of(token_ids), rows_of(out)), token_ids, out);
    });
    module.def("rms_norm", [](const Isa& isa, FloatArray x, VectorOf<float> weight, float eps, FloatArray out) {
        return Recording(rms_norm(isa, rows_of(x), {}, span_of(weight), eps, rows_of(out)), x, weight, out);
    });
    module.def("add_rms_norm", [](const Isa& isa, FloatArray x, FloatArray residual, VectorOf<float> weight, float eps,
                                  FloatArray out) {
        return Recording(rms_norm(isa, rows_of(x), rows_of(residual), span_of(weight), eps, rows_of(out)), x, residual,
                         weight, out);
    });
    module.def(
        "layer_norm",
        [](const Isa& isa, FloatArray x, std::optional<FloatArray> addend, VectorOf<float> weight, VectorOf<float> bias,
           float eps, FloatArray out) {
            const auto added = addend ? std::optional(rows_of(*addend)) : std::nullopt;
            return Recording(layer_norm(isa, rows_of(x), added, span_of(weight), span_of(bias), eps, rows_of(out)), x,
                             addend, weight, bias, out);
        },
        "isa"_a, "x"_a, "addend"_a.none(), "weight"_a, "bias"_a, "eps"_a, "out"_a);
    module.def("rotary",
               [](const Isa& isa, FloatArray query, FloatArray key, VectorOf<int32_t> positions, FloatArray cos_sin) {
                   return Recording(rotary(isa, rows_of(query), rows_of(key), span_of(positions), rows_of(cos_sin)),
                                    query, key, positions, cos_sin);
               });
    module.def("gated_activation", [](const Isa& isa, FloatArray gate, FloatArray up, Activation activation,
                                      FloatArray out) {
        return Recording(gated_activation(isa, rows_of(gate), rows_of(up), activation, rows_of(out)), gate, up, out);
    });
    module.def(
        "scale_add",
        [](const Isa& isa, FloatArray x, float factor, std::optional<FloatArray> addend, FloatArray out) {
            const auto added = addend ? std::optional(rows_of(*addend)) : std::nullopt;
            return Recording(scale_add(isa, rows_of(x), factor, added, rows_of(out)), x, addend, out);
        },
        "isa"_a, "x"_a, "factor"_a, "addend"_a.none(), "out"_a);
    module.def("soft_cap",
               [](const Isa& isa, FloatArray x, float cap) { return Recording(soft_cap(isa, rows_of(x), cap), x); });
}

}  // namespace engine
