#include "ops/low_rank.h"

#include <numeric>

#include "bindings/arrays.h"

namespace engine {
namespace {

// Each has its slots, parts and ranks in the first dimension.
LowRankUpdates updates_of(const AnyMatrix& down, const AnyMatrix& up, const MatrixOf<int32_t>& ranks,
                          std::vector<Index> widths) {
    const FloatGrid first = floats_of(down), second = floats_of(up);
    const Index slots = ranks.shape(0), parts = ranks.shape(1);
    const auto is_contiguous = [](const FloatGrid& grid) {
        return (grid.columns == 1 || grid.column_stride == 1) && (grid.rows == 1 || grid.row_stride == grid.columns);
    };
    require(first.type == second.type && is_contiguous(first) && is_contiguous(second),
            "down and up must be contiguous and of one type");
    require(slots > 0 && second.rows % slots == 0 && first.rows == second.rows * parts && std::ssize(widths) == parts &&
                std::ranges::all_of(widths, [](Index width) { return width > 0; }) &&
                std::reduce(widths.begin(), widths.end()) == second.columns,
            "down, up, ranks and widths do not fit each other");
    return {first.type,
            static_cast<const byte*>(first.data),
            static_cast<const byte*>(second.data),
            grid_of(ranks),
            second.rows / slots,
            first.columns,
            std::move(widths)};
}

}  // namespace

void bind_low_rank(nb::module_& module) {
    module.def("add_low_rank", [](const Isa& isa, FloatArray x, VectorOf<int32_t> slots, AnyMatrix down, AnyMatrix up,
                                  MatrixOf<int32_t> ranks, std::vector<Index> widths, FloatArray out) {
        const LowRankUpdates updates = updates_of(down, up, ranks, std::move(widths));
        return Recording(add_low_rank(isa, updates, rows_of(x), {}, span_of(slots), rows_of(out)), x, slots, down, up,
                         ranks, out);
    });
    module.def("add_low_rank_rows",
               [](const Isa& isa, VectorOf<int32_t> token_ids, VectorOf<int32_t> slots, AnyMatrix down, AnyMatrix up,
                  MatrixOf<int32_t> ranks, std::vector<Index> widths, FloatArray out) {
                   const LowRankUpdates updates = updates_of(down, up, ranks, std::move(widths));
                   return Recording(add_low_rank(isa, updates, {}, span_of(token_ids), span_of(slots), rows_of(out)),
                                    token_ids, slots, down, up, ranks, out);
               });
}

}  // namespace engine
