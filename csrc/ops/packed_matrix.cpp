#include "ops/packed_matrix.h"

#include <cmath>
#include <cstring>
#include <numeric>

namespace engine {
namespace {

constexpr int BOOK_ZERO = 128;

void check(const PackedSource& source) {
    const Index outputs = source.codes.rows, groups = source.scales.columns;
    require(source.bits == 2 || source.bits == 3 || source.bits == 4 || source.bits == 8, "bits must be 2, 3, 4 or 8");
    require(source.scales.rows == outputs, "scales need a row for each output");
    require(std::ssize(source.groups) == source.codes.columns, "groups need an entry for each input");
    for (const int32_t group : source.groups) require(0 <= group && group < groups, "an input's group has no scales");
    require(source.zeros.has_value() == source.code_book.empty(), "a packed weight needs either zeros or a code book");
    if (source.zeros)
        require(source.zeros->rows == outputs && source.zeros->columns == groups, "zeros must be shaped like scales");
    else
        require(std::ssize(source.code_book) == 1 << source.bits, "a code book needs 2 ** bits entries");
    for (const float level : source.code_book) require(std::isfinite(level), "a code book must be finite");
}

int shared_value(const Grid<uint8_t>& grid) {
    for (Index row = 0; row < grid.rows; row++)
        for (Index column = 0; column < grid.columns; column++)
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

// Reads along whichever dimension is contiguous.
void gather_codes(const Grid<uint8_t> codes, Index first, int columns, const int32_t* inputs, uint8_t (*block)[CHUNK]) {
    std::memset(block, 0, PANEL * CHUNK);
    const int count = std::find(inputs, inputs + CHUNK, -1) - inputs;
    if (codes.column_stride != 1) {
        for (int i = 0; i < count; i++)
            for (int column = 0; column < columns; column++) block[column][i] = codes(first + column, inputs[i]);
    } else if (count == CHUNK && inputs[CHUNK - 1] - inputs[0] == CHUNK - 1) {
        for (int column = 0; column < columns; column++)
            std::memcpy(block[column], &codes(first + column, inputs[0]), CHUNK);
    } else {
        for (int column = 0; column < columns; column++)
            for (int i = 0; i < count; i++) block[column][i] = codes(first + column, inputs[i]);
    }
}

}  // namespace

PackedMatrix::PackedMatrix(Team& team, const Isa& isa, Arena& arena, bool exact, const PackedSource& source)
    : Matrix(isa, source.codes.rows, source.codes.columns), exact_(exact) {
    check(source);
    choose_format(source);
    const std::vector<int32_t> chunk_groups = lay_out(source);
    chunk_bytes = exact_ ? CHUNK * sizeof(float) : sizeof(QuantizedChunk);
    tile_rows = exact_ ? isa.exact[F32].rows : PACKED_TILE_ROWS;
    memory_ = arena.take(panels() * panel_bytes_);

    std::atomic<bool> fits = true;
    team.each_row(panels(), inputs, [&](Index panel) {
        if (!pack_panel(source, chunk_groups, panel)) fits = false;
    });
    require(fits, "a code does not fit in the weight's bits");
    if (std::ssize(order_) == inputs && std::ranges::is_sorted(order_)) order_ = std::vector<int32_t>();
}

void PackedMatrix::choose_format(const PackedSource& source) {
    format_.codes = source.bits == 8 ? BYTES : source.zeros ? NIBBLES : BOOK_NIBBLES;
    format_.scale_type = source.scales.type;
    format_.shared_zero = source.zeros ? shared_value(*source.zeros) : BOOK_ZERO;
    format_.unit = 1;
    if (source.zeros) return;
    code_book_.assign(source.code_book.begin(), source.code_book.end());
    format_.code_book = code_book_.data();
    if (source.bits == 8) {
        exact_ = true;  // bytes cannot tell so many levels apart
        return;
    }
    format_.unit = best_unit(code_book_);
    for (size_t i = 0; i < LINE; i++)
        format_.levels[i] = BOOK_ZERO + std::lround(code_book_[i % code_book_.size()] / format_.unit);
}

// Returns each chunk's group.
std::vector<int32_t> PackedMatrix::lay_out(const PackedSource& source) {
    std::vector<int32_t> sorted(inputs), chunk_groups;
    std::iota(sorted.begin(), sorted.end(), 0);
    std::ranges::stable_sort(sorted, {}, [&](int32_t input) { return source.groups[input]; });

    uint32_t header = 0;
    for (const int32_t input : sorted) {
        const int32_t group = source.groups[input];
        if (chunk_groups.empty() || group != chunk_groups.back()) {
            order_.resize(round_up(order_.size(), CHUNK), -1);
            header = panel_bytes_;
            panel_bytes_ += format_.header_bytes();
        }
        if (order_.size() % CHUNK == 0) {
            chunk_groups.push_back(group);
            places_.push_back({uint32_t(panel_bytes_), header});
            panel_bytes_ += PANEL * CHUNK / (format_.codes == BYTES ? 1 : 2);
        }
        order_.push_back(input);
    }
    chunks = places_.size();
    order_.resize(chunks * CHUNK, -1);
    return chunk_groups;
}

// Returns whether every code fits.
bool PackedMatrix::pack_panel(const PackedSource& source, std::span<const int32_t> chunk_groups, Index panel) {
    byte* const start = memory_.get() + panel * panel_bytes_;
    const Index first = panel * PANEL;
    const int columns = std::min<Index>(PANEL, outputs - first);
    const bool bytes = format_.codes == BYTES;
    uint32_t seen = 0;
    for (Index c = 0; c < chunks; c++) {
        if (c == 0 || chunk_groups[c] != chunk_groups[c - 1]) {
            std::memset(start + places_[c].header, 0, places_[c].codes - places_[c].header);
            with_bits(format_.scale_type, [&]<class Bits, Type> {
                Bits* scales = reinterpret_cast<Bits*>(start + places_[c].header);
                uint8_t* zeros = reinterpret_cast<uint8_t*>(scales + PANEL);
                for (int i = 0; i < columns; i++) scales[i] = source.scales.as<Bits>()(first + i, chunk_groups[c]);
                for (int i = 0; i < columns && format_.shared_zero < 0; i++)
                    zeros[i] = (*source.zeros)(first + i, chunk_groups[c]);
            });
        }
        uint32_t block[PANEL][WORDS];
        gather_codes(source.codes, first, columns, &order_[c * CHUNK], reinterpret_cast<uint8_t (*)[CHUNK]>(block));
        const auto word_at = [&](int words, int word, int column) -> uint32_t& {
            return *reinterpret_cast<uint32_t*>(start + places_[c].codes + word_offset(words, word, column));
        };
        for (int word = 0; word < WORDS / 2; word++) {
            for (int column = 0; column < PANEL; column++) {
                const uint32_t low = block[column][word], high = block[column][word + WORDS / 2];
                seen |= low | high;
                if (bytes) {
                    word_at(WORDS, word, column) = low;
                    word_at(WORDS, word + WORDS / 2, column) = high;
                } else {
                    word_at(WORDS / 2, word, column) = low | high << 4;
                }
            }
        }
    }
    return (seen & ~(0x01010101u * ((1 << source.bits) - 1))) == 0;
}

void PackedMatrix::prepare(const Patch& patch, Index first_chunk, byte* tile, int row, int rows) const {
    const auto convert = [&](const float* x, Index first, Index count, int row) {
        if (exact_) return narrow(F32, {x, 1, count * CHUNK, 0}, first, tile, row, rows);
        isa.quantize(x, count, format_, reinterpret_cast<QuantizedChunk*>(tile) + first * rows + row, rows);
    };
    for (Index r = 0; r < patch.rows; r++) {
        const float* x = patch.data + r * patch.stride;
        if (order_.empty()) {
            convert(x, first_chunk, patch.width / CHUNK, row + r);
            continue;
        }
        float gathered[SLAB_CHUNKS * CHUNK];
        for (Index first = 0; first < chunks; first += SLAB_CHUNKS) {
            const Index count = std::min<Index>(SLAB_CHUNKS, chunks - first);
            const int32_t* order = &order_[first * CHUNK];
            for (Index i = 0; i < count * CHUNK; i++) gathered[i] = order[i] < 0 ? 0 : x[order[i]];
            convert(gathered, first, count, row + r);
        }
    }
}

bool PackedMatrix::prepares_like(const Matrix& other) const {
    const auto* packed = dynamic_cast<const PackedMatrix*>(&other);
    return packed && packed->exact_ == exact_ && packed->tile_rows == tile_rows && packed->order_ == order_ &&
           packed->format_.shared_zero == format_.shared_zero && packed->format_.unit == format_.unit;
}

const byte* PackedMatrix::address(Index panel, Index chunk) const {
    return memory_.get() + panel * panel_bytes_ + places_[chunk].codes;
}

void PackedMatrix::multiply(const Pass& pass) const {
    const Slab& slab = pass.slab;
    const PackedSlab weights{&format_, memory_.get() + slab.panel * panel_bytes_, &places_[slab.first_chunk],
                             slab.chunks};
    const Prefetch prefetch = plan_prefetch(pass, address(slab.panel, slab.first_chunk),
                                            ceil_div(int(panel_bytes_), 2 * int(chunks)), pass.rows <= tile_rows);
    if (exact_) {
        isa.dequantize(weights, reinterpret_cast<float*>(pass.scratch));
        return multiply_plain(pass, isa.exact[F32], pass.scratch, prefetch);
    }
    const auto kernel = (pass.rows == 1 && isa.packed_row[format_.codes] ? isa.packed_row : isa.packed)[format_.codes];
    each_tile(pass, false, [&](const DenseTile& tile, int index) {
        kernel({reinterpret_cast<const QuantizedChunk*>(tile.x), tile.rows, weights, tile.sums, tile.resumed != nullptr,
                prefetch.ahead(index), 2 * prefetch.step_of(index)});
    });
}

}  // namespace engine
