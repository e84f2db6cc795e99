#include "ops/kv_cache.h"

#include <bit>
#include <cmath>
#include <cstring>

namespace engine {
namespace {

constexpr Index STRIP_SIZE = STRIP * STRIP;

// Both types of bytes lie alike.
template <class Body>
void with_cache_bits(Type type, Body body) {
    if (type == INT16) return body.template operator()<uint16_t, INT16>();
    size_of(type) == 1 ? body.template operator()<uint8_t, INT8>() : with_bits(type, body);
}

uint8_t to_int8(float value) { return std::bit_cast<uint32_t>(value + 0x1.8p23f); }

uint8_t to_e4m3(float value) {
    const uint32_t bits = std::bit_cast<uint32_t>(value), size = bits & 0x7fffffff;
    const uint32_t normal = ((size + 0x7ffff + (size >> 20 & 1)) >> 20) - (120 << 3);
    return (size < (121 << 23) ? to_int8(std::abs(value) * 512) : normal) | (bits >> 24 & 0x80);
}

// Returns the scale, which is not finite if a value is not.
float round_to_bytes(Type type, const float* x, Index width, uint8_t* out) {
    int32_t peak_bits = 0;
    for (Index i = 0; i < width; i++) peak_bits = std::max(peak_bits, std::bit_cast<int32_t>(x[i]) & 0x7fffffff);
    const float peak = std::bit_cast<float>(peak_bits), largest = type == INT8 ? 127 : 448;
    const float scale = std::max(peak, 1e-30f) / largest;
    for (Index i = 0; type == INT8 && i < width; i++) out[i] = to_int8(x[i] / scale);
    for (Index i = 0; type == FP8 && i < width; i++) out[i] = to_e4m3(x[i] / scale);
    std::fill(out + width, out + round_up(width, STRIP), 0);
    return std::isfinite(scale) ? scale : NAN;
}

}  // namespace

void PageLayout::write(const Isa& isa, const float* key, const float* value, Page page, int lane) const {
    const Index count = strips();
    with_cache_bits(type, [&]<class Bits, Type TYPE> {
        Bits key_bits[MAX_HEAD_DIM], value_bits[MAX_HEAD_DIM];
        if constexpr (TYPE == INT8) {
            scales(page.keys)[lane] = round_to_bytes(type, key, head_dim, key_bits);
            scales(page.values)[lane] = round_to_bytes(type, value, head_dim, value_bits);
        } else if constexpr (TYPE == INT16) {
            const auto round = [&](const float* x, Bounds bounds, Bits* out) {
                return isa.to_shorts(x, head_dim, bounds, reinterpret_cast<byte*>(out), STRIP * sizeof(Bits));
            };
            scales(page.keys)[lane] = round(key, KEYS, key_bits);
            scales(page.values)[lane] = round(value, VALUES, value_bits);
        } else {
            isa.narrow[TYPE]({key, 1, head_dim, 0}, count, reinterpret_cast<byte*>(key_bits), STRIP * sizeof(Bits));
            isa.narrow[TYPE]({value, 1, head_dim, 0}, count, reinterpret_cast<byte*>(value_bits), STRIP * sizeof(Bits));
        }
        Bits* keys = reinterpret_cast<Bits*>(page.keys) + strip_index(TYPE, 0, lane);
        Bits* values = reinterpret_cast<Bits*>(page.values) + strip_index(TYPE, lane, 0);
        for (Index strip = 0; strip < count; strip++) {
            for (int i = 0; i < STRIP; i++)
                keys[strip * STRIP_SIZE + strip_index(TYPE, i, 0)] = key_bits[strip * STRIP + i];
            for (int i = 0; i < STRIP; i++)
                values[strip * STRIP_SIZE + strip_index(TYPE, 0, i)] = value_bits[strip * STRIP + i];
        }
    });
}

void PageLayout::copy_lane(Page from, int from_lane, Page to, int to_lane) const {
    const Index size = strips() * STRIP_SIZE;
    if (scaled()) {
        scales(to.keys)[to_lane] = scales(from.keys)[from_lane];
        scales(to.values)[to_lane] = scales(from.values)[from_lane];
    }
    with_cache_bits(type, [&]<class Bits, Type TYPE> {
        for (Index strip = 0; strip < size; strip += STRIP_SIZE) {
            const auto at = [&](byte* strips, int input, int column) -> Bits& {
                return reinterpret_cast<Bits*>(strips)[strip + strip_index(TYPE, input, column)];
            };
            for (int i = 0; i < STRIP; i++) {
                at(to.keys, i, to_lane) = at(from.keys, i, from_lane);
                at(to.values, to_lane, i) = at(from.values, from_lane, i);
            }
        }
    });
}

void PageLayout::copy_values(byte* from, int begin, int end, byte* to) const {
    const Index count = strips();
    with_bits(type, [&]<class Bits, Type TYPE> {
        const auto mask = [&](int lane) { return begin <= lane && lane < end ? ~Bits{} : Bits{}; };
        for (int lane = 0; lane < STRIP; lane += 2) {
            Bits keep[2 * STRIP];  // for a pair of lanes
            for (int i = 0; i < STRIP; i++) {
                keep[strip_index(TYPE, 0, i)] = mask(lane);
                keep[strip_index(TYPE, 1, i)] = mask(lane + 1);
            }
            for (Index strip = 0; strip < count; strip++) {
                const Index at = strip * STRIP_SIZE + lane * STRIP;
                const Bits* __restrict source = reinterpret_cast<const Bits*>(from) + at;
                Bits* __restrict target = reinterpret_cast<Bits*>(to) + at;
                for (int i = 0; i < 2 * STRIP; i++) target[i] = source[i] & keep[i];
            }
        }
    });
}

KvCache::KvCache(PageLayout layout, Index heads, Index block_size, Index blocks)
    : layout(layout), heads(heads), block_size(block_size), blocks(blocks) {
    require(blocks >= 1 && blocks <= INT32_MAX / block_size, "the cache needs between one block and 2 ** 31 slots");
    bytes_ = ceil_div(blocks * block_size, RUN * STRIP) * RUN * heads * 2 * layout.bytes();
    memory_ = allocate(bytes_);
}

void KvCache::reach(Team& team, Index block) {
    const Index first = (page(block * block_size, heads - 1).values - memory_.get()) / HUGE_PAGE;
    if (first < reached_pages_) return;
    const Index count = std::min({Index(team.threads()), first + 1, bytes_ / HUGE_PAGE - first});
    interleave(team, memory_.get(), first, count);  // any thread may read any block
    reached_pages_ = first + count;
}

void KvCache::write(Team& team, const Isa& isa, std::span<const int32_t> slots, const Rows& keys, const Rows& values) {
    const Index tokens = slots.size(), part = layout.bytes() / STRIP;
    team.each_row(tokens, 4 * heads * layout.head_dim, [&](Index token) {
        // A slot is spread over all of its page, so a prompt's tokens each prefetch a part of the next page.
        const Index slot = slots[token], later = token + STRIP < tokens ? slots[token + STRIP] : -1;
        for (Index head = 0; head < heads; head++) {
            for (Index at = 0; later >= 0 && at < part; at += LINE) {
                const Page ahead = page(later, head);
                for (const byte* half : {ahead.keys, ahead.values})
                    __builtin_prefetch(half + later % STRIP * part + at, 1, 2);
            }
            layout.write(isa, keys.at(token, head), values.at(token, head), page(slot, head), slot % STRIP);
        }
    });
}

void KvCache::copy_blocks(std::span<const int32_t> sources, std::span<const int32_t> targets) {
    require(sources.size() == targets.size(), "each source block needs a target");
    for (const auto& side : {sources, targets})
        for (const int32_t block : side) require(0 <= block && block < blocks, "a block is outside the cache");
    const bool whole_pages = block_size % STRIP == 0;
    for (size_t i = 0; i < sources.size(); i++) {
        for (Index offset = 0; offset < block_size; offset += whole_pages ? STRIP : 1) {
            const Index source = sources[i] * block_size + offset, target = targets[i] * block_size + offset;
            for (Index head = 0; head < heads; head++) {
                const Page from = page(source, head), to = page(target, head);
                if (whole_pages) {
                    std::memmove(to.keys, from.keys, layout.bytes());
                    std::memmove(to.values, from.values, layout.bytes());
                } else {
                    layout.copy_lane(from, source % STRIP, to, target % STRIP);
                }
            }
        }
    }
}

}  // namespace engine
