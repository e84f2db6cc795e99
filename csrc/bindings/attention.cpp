#include "ops/attention.h"

#include "bindings/arrays.h"

namespace engine {

void bind_attention(nb::module_& module) {
    using namespace nb::literals;
    using Indices = VectorOf<int32_t>;

    module.attr("MAX_HEAD_DIM") = MAX_HEAD_DIM;
    nb::class_<KvCache>(module, "KvCache").def("copy_blocks", [](KvCache& self, Indices sources, Indices targets) {
        self.copy_blocks(span_of(sources), span_of(targets));
    });

    nb::class_<Attention>(module, "Attention")
        .def(
            "__init__",
            [](Attention* self, const Isa& isa, Type type, Index heads, Index kv_heads, Index head_dim,
               Index block_size, Index window, float scale, float cap) {
                if (size_of(type) == 2 && isa.fast[INT16].paged) type = INT16;
                new (self) Attention(isa, {{type, head_dim}, heads, kv_heads, block_size, window, scale, cap});
            },
            "isa"_a, "type"_a, "heads"_a, "kv_heads"_a, "head_dim"_a, "block_size"_a, "window"_a, "scale"_a, "cap"_a)
        .def("bytes_per_block",
             [](const Attention& self) {
                 return 2 * self.shape.layout.bytes() / STRIP * self.shape.kv_heads * self.shape.block_size;
             })
        .def("allocate",
             [](const Attention& self, Index blocks) {
                 return std::make_shared<KvCache>(self.shape.layout, self.shape.kv_heads, self.shape.block_size,
                                                  blocks);
             })
        .def(
            "plan",
            [](Attention& self, Indices query_starts, Indices lengths, MatrixOf<int32_t> tables, Indices slots,
               std::optional<Indices> last_visible) {
                self.plan(span_of(query_starts), span_of(lengths), grid_of(tables), span_of(slots),
                          last_visible ? span_of(*last_visible) : std::span<const int32_t>());
            },
            "query_starts"_a, "lengths"_a, "tables"_a, "slots"_a, "last_visible"_a = nb::none());

    module.def(
        "attend",
        [](std::shared_ptr<const Attention> attention, std::shared_ptr<KvCache> cache, FloatArray query, FloatArray key,
           FloatArray value, FloatArray out, OptionalVector sinks) {
            return Recording(
                attend(attention, cache, rows_of(query), rows_of(key), rows_of(value), span_of(sinks), rows_of(out)),
                query, key, value, out, sinks);
        },
        "attention"_a, "cache"_a, "query"_a, "key"_a, "value"_a, "out"_a, "sinks"_a = nb::none());
}

}  // namespace engine
