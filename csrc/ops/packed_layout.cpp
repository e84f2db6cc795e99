#include "ops/packed_layout.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace engine {
namespace {

void check(const PackedSource& source) {
    const Index outputs = source.codes.rows, groups = source.scales.columns;
    const auto is_grid = [&](const auto& grid, Index columns) {
        return !grid || (grid->rows == outputs && grid->columns == columns);
    };
    const auto all_below = [](std::span<const int32_t> indices, Index limit) {
        return std::ranges::all_of(indices, [=](int32_t index) { return 0 <= index && index < limit; });
    };
    require(2 <= source.bits && source.bits <= 8 && source.bits != 7, "bits must be 2, 3, 4, 5, 6 or 8");
    require(source.scales.rows == outputs, "scales need a row for each output");
    require(std::ssize(source.groups) == source.codes.columns, "groups need an entry for each input");
    require(all_below(source.groups, groups), "an input's group has no scales");
    const bool book = !source.code_book.empty();
    require(book ? !source.zeros : source.zeros || source.offsets,
            "a packed weight needs either zeros or a code book, or else offsets");
    require(is_grid(source.zeros, groups) && is_grid(source.offsets, groups),
            "zeros and offsets must be shaped like scales");
    require(!book || std::ssize(source.code_book) == 1 << source.bits, "a code book needs 2 ** bits entries");
    for (const float level : source.code_book) require(std::isfinite(level), "a code book must be finite");

    const Index supers = source.super_scales ? source.super_scales->columns : 0;
    require(std::ssize(source.super_groups) == (supers ? groups : 0) && all_below(source.super_groups, supers) &&
                !supers == !source.super_scales,
            "each group needs a super group that has scales, or none does");
    require(source.super_offsets.has_value() == (supers && source.offsets),
            "super offsets go with offsets and super scales");
    require(is_grid(source.super_scales, supers) && is_grid(source.super_offsets, supers),
            "super scales and super offsets must be [outputs, super groups]");
}

// Or -1.
int shared_value(const Grid<uint8_t>& grid) {
    for (Index row = 0; row < (grid.row_stride ? grid.rows : 1); row++)
        for (Index column = 0; column < (grid.column_stride ? grid.columns : 1); column++)
            if (grid(row, column) != grid(0, 0)) return -1;
    return grid(0, 0);
}

// The step in which signed bytes come closest to a code book.
float best_unit(std::span<const float> book) {
    float peak = 1e-30f, best = 0, least = INFINITY;
    for (const float level : book) peak = std::max(peak, std::abs(level));
    for (int steps = 127; steps > 64; steps--) {
        float error = 0;
        for (const float level : book) error += std::pow(std::remainder(level / peak * steps, 1.f) / steps, 2.f);
        if (error < least) least = error, best = peak / steps;
    }
    return best;
}

bool halves_save_padding(const PackedSource& source) {
    std::vector<int> sizes(source.scales.columns);
    for (const int32_t group : source.groups) sizes[group]++;
    Index whole = 0, halves = 0;
    for (const int size : sizes) whole += round_up(size, CHUNK), halves += round_up(size, CHUNK / 2);
    return round_up(halves, CHUNK) < whole;
}

}  // namespace

PackedLayout::PackedLayout(const PackedSource& source, bool wants_exact) {
    check(source);
    const bool wide_book = !source.code_book.empty() && source.bits > 4;
    rounds_floats = !wants_exact && wide_book && source.floats && !source.offsets && !source.super_scales;
    exact = wants_exact || (wide_book && !rounds_floats);  // bytes cannot tell so many levels apart
    choose_coding(source);
    choose_levels(source);
    place(source);
}

void PackedLayout::choose_coding(const PackedSource& source) {
    const int bits = source.bits;
    // A weight that needs none of the contract's optional features has no halves, and at least four bits a code.
    const bool basic = !source.floats && !source.offsets && !source.super_scales && size_of(source.scales.type) > 1;
    const int parts = !basic && halves_save_padding(source) ? 2 : 1;
    if (bits > 4)
        format.coding = {bits, bits, bits == 6 ? 2 : 1};
    else if (source.floats)
        format.coding = {4, 5, parts};
    else if (!source.code_book.empty())
        format.coding = {4, 8, 1};
    else
        format.coding = basic || bits == 4 ? Coding{4, 4, parts} : Coding{bits, bits, 2};
}

void PackedLayout::choose_levels(const PackedSource& source) {
    const Coding coding = format.coding;
    format.unit = 1;
    format.shared_zero = source.zeros               ? shared_value(*source.zeros)
                         : source.code_book.empty() ? 0
                                                    : 1 << (coding.level_bits - 1);
    const bool shared = format.shared_zero >= 0 && (!coding.center() || format.shared_zero == coding.center());
    format.shift = source.offsets ? OFFSETS : shared ? SHARED_ZERO : coding.takes_zeros() ? ZEROS : OFFSETS;
    if (source.code_book.empty() || rounds_floats) return;
    code_book_.assign(source.code_book.begin(), source.code_book.end());
    format.code_book = code_book_.data();
    if (!coding.looks_up()) return;
    format.unit = source.floats ? 0.5f : best_unit(code_book_);  // e2m1 is whole halves, up to 12 of them
    for (size_t i = 0; i < LINE; i++)
        format.levels[i] = format.shared_zero + std::lround(code_book_[i % code_book_.size()] / format.unit);
}

void PackedLayout::place(const PackedSource& source) {
    int header_bytes = 0, super_bytes = 0;
    const auto field = [](Number type, int& bytes) {
        return Field{type, std::exchange(bytes, bytes + PANEL * size_of(type))};
    };
    format.scales = field(rounds_floats ? Number::e8m0 : source.scales.type, header_bytes);
    if (format.shared_zero < 0) format.zeros = field(Number::u8, header_bytes);
    if (const auto& offsets = source.offsets)
        format.offsets =
            offsets->type == Number::high_nibble ? Field{offsets->type, 0} : field(offsets->type, header_bytes);
    if (rounds_floats) format.super_scales = field(source.scales.type, super_bytes);
    if (source.super_scales) format.super_scales = field(source.super_scales->type, super_bytes);
    if (source.super_offsets) format.super_offsets = field(source.super_offsets->type, super_bytes);

    const Index inputs = source.codes.columns, part_size = CHUNK / format.coding.parts;
    std::vector<int32_t> sorted(inputs);
    std::iota(sorted.begin(), sorted.end(), 0);
    std::ranges::stable_sort(sorted, {}, [&](int32_t input) { return source.groups[input]; });
    for (const int32_t input : sorted) {
        if (!order.empty() && source.groups[input] != source.groups[order.back()])
            order.resize(round_up(order.size(), part_size), -1);
        order.push_back(input);
    }
    order.resize(round_up(order.size(), CHUNK), -1);

    const auto take = [&](int bytes) { return uint32_t(std::exchange(panel_bytes, panel_bytes + bytes)); };
    places.resize(order.size() / CHUNK);
    GroupPlace current{};
    for (int32_t at = 0, last_group = -1, last_super = -1; ChunkPlace& chunk : places) {
        for (int part = 0; part < format.coding.parts; part++, at += part_size) {
            const int32_t group = order[at] < 0 ? last_group : source.groups[order[at]];
            const int32_t super = source.super_scales ? source.super_groups[group] : group;
            if (super != std::exchange(last_super, super)) current.super_header = take(super_bytes);
            if (group != std::exchange(last_group, group) || rounds_floats) current.header = take(header_bytes);
            chunk.parts[part] = current;
        }
        chunk.codes = take(PANEL * CHUNK / 8 * format.coding.bits);
    }
    require(panel_bytes <= INT32_MAX, "a weight is too large");
    if (std::ssize(order) == inputs && std::ranges::is_sorted(order)) order = std::vector<int32_t>();
}

}  // namespace engine
