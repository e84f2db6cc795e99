// NEON with one instruction for eight bytes of two columns times eight of two rows.
#include "simd/neon.h"

#include "simd/packed_signed.h"

namespace engine {

extern const InstructionSet neon_dotprod;

namespace {

// The instruction's result is a square: one column with both rows, then the next. Sums stay so through a slab.
constexpr int SQUARES = PANEL / 2, HELD_SQUARES = 2 * HELD_VECTORS;

// The first half of two vectors' lanes in turns, or the second half.
template <class Vector>
INLINE Vector zip(int half, Vector a, Vector b) {
    return Vector(half ? vzip2q_s32(Ints(a), Ints(b)) : vzip1q_s32(Ints(a), Ints(b)));
}

// A chunk of two rows.
template <class S>
struct RowPair {
    Ints inputs[WORDS / 2], offsets[S::PARTS];
    Floats scales, sums[S::PARTS];

    INLINE void set(const S::Inputs& top, const S::Inputs& bottom) {
        UNROLLED_FOR (int word = 0; word < WORDS; word += 4) {
            const auto first = int64x2_t(S::four_words(top, word)), second = int64x2_t(S::four_words(bottom, word));
            inputs[word / 2] = Ints(vzip1q_s64(first, second));
            inputs[word / 2 + 1] = Ints(vzip2q_s64(first, second));
        }
        scales = zip(0, splat(top.scale), splat(bottom.scale));
        UNROLLED_FOR (int part = 0; part < S::PARTS; part++) {
            offsets[part] = zip(0, top.parts[part].offset + Ints{}, bottom.parts[part].offset + Ints{});
            if (S::OFFSET) sums[part] = zip(0, splat(top.parts[part].sum), splat(bottom.parts[part].sum));
        }
    }
};

// A part of a chunk of some columns, held in registers while the pairs of rows pass by.
template <class S>
struct HeldSquares {
    static constexpr int STEPS = S::PART_WORDS / 2;
    Ints weights[STEPS][HELD_SQUARES], zeros[HELD_SQUARES];
    Floats scales[HELD_SQUARES], offsets[HELD_SQUARES];

    INLINE void set(int v, const PackedFormat& format, const byte* codes, int part, Ints zero, Floats scale,
                    Floats offset) {
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            const int square = 2 * v + half;
            UNROLLED_FOR (int step = 0, word = part * S::PART_WORDS; step < STEPS; step++, word += 2)
                weights[step][square] = zip(half, S::signed_levels(format, codes, word, v * LANES),
                                            S::signed_levels(format, codes, word + 1, v * LANES));
            zeros[square] = zip(half, zero, zero);
            scales[square] = zip(half, scale, scale);
            offsets[square] = zip(half, offset, offset);
        }
    }

    // Ends with the arithmetic of S::finish.
    INLINE void multiply(const RowPair<S>& x, int part, Floats* totals) const {
        Ints sums[HELD_SQUARES];
        UNROLLED_FOR (int i = 0; i < HELD_SQUARES; i++) sums[i] = S::start(zeros[i], x.offsets[part]);
        UNROLLED_FOR (int step = 0; step < STEPS; step++)
            UNROLLED_FOR (int i = 0; i < HELD_SQUARES; i++)
                asm volatile("smmla %0.4s, %1.16b, %2.16b"
                             : "+w"(sums[i])
                             : "w"(weights[step][i]), "w"(x.inputs[part * STEPS + step]));
        UNROLLED_FOR (int i = 0; i < HELD_SQUARES; i++) {
            const Floats total = fma(to_floats(sums[i]), scales[i] * x.scales, totals[i]);
            totals[i] = S::OFFSET ? fma(offsets[i], x.sums[part], total) : total;
        }
    }
};

// A last odd row is paired with itself.
template <class S>
void paired_tile(const PackedTile& shared_tile) {
    const PackedTile tile = shared_tile;  // copies, which the stores below cannot be taken to change
    const PackedFormat format = *tile.weights.format;
    FactorReader reader(format, tile.weights.panel);
    const int pairs = ceil_div(tile.rows, 2);
    const auto row = [&](int pair, int second) { return std::min(2 * pair + second, tile.rows - 1); };
    const auto sums = [&](int pair, int second, int v) { return tile.sums + row(pair, second) * PANEL + v * LANES; };

    Floats totals[PACKED_TILE_ROWS / 2][SQUARES];
    for (int pair = 0; pair < pairs; pair++)
        UNROLLED_FOR (int i = 0; i < SQUARES; i++)
            totals[pair][i] = tile.resume
                                  ? zip(i % 2, load<Floats>(sums(pair, 0, i / 2)), load<Floats>(sums(pair, 1, i / 2)))
                                  : Floats{};
    for (int c = 0; c < tile.weights.chunks; c++) {
        for (int at = 0; at < tile.step; at += LINE) prefetch(tile.ahead + c * tile.step + at);
        const ChunkPlace place = tile.weights.places[c];
        const byte* codes = tile.weights.panel + place.codes;
        for (int at = 0; tile.rows <= MAX_TILE_ROWS && at < tile.step; at += LINE) prefetch_near(codes + at);
        const auto* rows = reinterpret_cast<const S::Inputs*>(tile.x) + c * tile.rows;
        RowPair<S> x[PACKED_TILE_ROWS / 2];
        ROLLED_FOR (int pair = 0; pair < pairs; pair++) x[pair].set(rows[row(pair, 0)], rows[row(pair, 1)]);
        UNROLLED_FOR (int part = 0; part < S::PARTS; part++) {
            Factors factors;
            read_factors<S::OFFSET>(reader, place.parts[part], S::CENTER, factors);
            ROLLED_FOR (int first = 0; first < PANEL_VECTORS; first += HELD_VECTORS) {
                HeldSquares<S> held;
                UNROLLED_FOR (int v = 0; v < HELD_VECTORS; v++)
                    held.set(v, format, S::from_vector(codes, first), part, S::zeros(reader, place.parts[0], first + v),
                             factors.scales[first + v], S::OFFSET ? factors.offsets[first + v] : Floats{});
                ROLLED_FOR (int pair = 0; pair < pairs; pair++) held.multiply(x[pair], part, &totals[pair][2 * first]);
            }
        }
    }
    for (int pair = 0; pair < pairs; pair++)
        UNROLLED_FOR (int v = 0; v < PANEL_VECTORS; v++) {
            store(sums(pair, 0, v), vuzp1q_f32(totals[pair][2 * v], totals[pair][2 * v + 1]));
            store(sums(pair, 1, v), vuzp2q_f32(totals[pair][2 * v], totals[pair][2 * v + 1]));
        }
}

// With fewer rows, arranging the weights takes more instructions than it saves.
constexpr int FEWEST_ROWS = 6;

PackedKernel dot_kernel(const PackedFormat& format) {
    static const auto packed = neon_dotprod.kernels().packed;
    return packed(format);
}

PackedKernel matrix_kernel(const PackedFormat& format) {
    PackedKernel kernel = dot_kernel(format);
    with_scheme<WholeSums<2>>(format, [&]<class Unsigned> {
        kernel.tile = [](const PackedTile& tile) {
            static const auto dot_tile = dot_kernel(*tile.weights.format).tile;  // one for all formats of a scheme
            tile.rows < FEWEST_ROWS ? dot_tile(tile) : paired_tile<SignedScheme<Unsigned>>(tile);
        };
    });
    return kernel;
}

BASELINE bool runs_here() {
    return neon_dotprod.runs_here() && Extension{HWCAP2, 13, "hw.optional.arm.FEAT_I8MM"}.present();
}

Isa kernels() {
    Isa isa = neon_dotprod.kernels();
    isa.packed = matrix_kernel;
    return isa;
}

}  // namespace

extern constinit const InstructionSet neon_i8mm{"neon_i8mm", 30, runs_here, kernels};

}  // namespace engine
