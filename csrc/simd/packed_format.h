// How a packed panel holds its codes and scales, for those who write it and those who read it.
#pragma once

#include "simd/isa.h"

namespace engine {

constexpr int WORDS = CHUNK / 4;  // a word is four inputs of one column, a byte each

// The byte offset of a stored word in a chunk of codes, which stores as many for a column as a code has bits.
constexpr int word_offset(int bits, int stored, int column) {
    return 4 * ((column / STRIP * bits + stored) * STRIP + column % STRIP);
}

// Some bits of a word's codes: `count` from bit `to` on, kept from bit `from` on in the bytes of a stored word.
struct CodePiece {
    int stored, from, to, count;
};

// A stored byte takes as many whole codes as fit, since those are the cheapest to read. The last words of a column
// fill the bits that this leaves over.
struct CodePieces {
    static constexpr int MOST = 3;
    CodePiece of[WORDS][MOST]{};

    constexpr explicit CodePieces(int bits) {
        const int spare = 8 % bits, whole = 8 - spare;
        for (int word = 0; word < whole; word++) of[word][0] = {word % bits, word / bits * bits, 0, bits};
        for (int word = whole, at = 0; word < WORDS; word++) {
            for (int to = 0, piece = 0; to < bits; piece++) {
                const int left = spare - at % spare, count = left < bits - to ? left : bits - to;
                of[word][piece] = {at / spare, 8 - left, to, count};
                at += count, to += count;
            }
        }
    }
};

template <int BITS>
constexpr CodePieces CODE_PIECES(BITS);

struct Coding {
    int bits;
    int level_bits;  // more than `bits` if a code is looked up in a table
    int parts;       // of a chunk, each with scales of its own

    constexpr bool looks_up() const { return level_bits != bits; }
    // The zero point about which a part's products fit 16 bits, for levels that would not fit otherwise.
    constexpr int center() const { return level_bits == 5 || level_bits == 6 ? 1 << (level_bits - 1) : 0; }
    constexpr bool takes_zeros() const { return parts == 1 && !looks_up() && !center(); }
    bool operator==(const Coding&) const = default;
};

// Those that have kernels.
constexpr Coding CODINGS[] = {{2, 2, 2}, {3, 3, 2}, {4, 4, 1}, {4, 4, 2}, {5, 5, 1},
                              {6, 6, 2}, {8, 8, 1}, {4, 5, 1}, {4, 5, 2}, {4, 8, 1}};

// What a product adds to its levels: one integer, an integer for each group and column, or such a float.
enum Shift { SHARED_ZERO, ZEROS, OFFSETS };

// Scales in the low nibbles share their bytes with offsets in the high ones.
enum class Number { f32, f16, bf16, u8, i8, e4m3, e8m0, low_nibble, high_nibble };

constexpr Index size_of(Number type) { return type == Number::f32 ? 4 : type <= Number::bf16 ? 2 : 1; }

// PANEL numbers in a header.
struct Field {
    Number type = Number::u8;
    int at = -1;

    explicit operator bool() const { return at >= 0; }
    bool operator==(const Field&) const = default;
};

struct Headers {
    Field scales{}, zeros{}, offsets{};     // in a group's header
    Field super_scales{}, super_offsets{};  // in a super group's

    bool operator==(const Headers&) const = default;
};

// The headers that most files of a coding have. A tile may have a faster copy for them.
constexpr Headers usual_headers(Coding coding, Shift shift) {
    using enum Number;
    if (shift == OFFSETS) return {{u8, 0}, {}, {u8, PANEL}, {f16, 0}, {f16, 2 * PANEL}};
    if (shift == ZEROS) return {.scales = {f16, 0}, .zeros = {u8, 2 * PANEL}};
    if (coding.level_bits == 5 && coding.looks_up()) return {.scales = {e8m0, 0}};
    return coding.parts == 2 ? Headers{.scales = {i8, 0}, .super_scales = {f16, 0}} : Headers{.scales = {f16, 0}};
}

// Byte offsets in a panel.
struct GroupPlace {
    uint32_t header, super_header;
};

struct ChunkPlace {
    uint32_t codes;
    GroupPlace parts[2];
};

struct PackedFormat : Headers {
    Coding coding;
    Shift shift;
    int shared_zero;         // without `zeros`
    const float* code_book;  // or null
    uint8_t levels[LINE];    // the code book in steps of `unit` above `shared_zero`, repeated every 16
    float unit;
};

}  // namespace engine
