// Memory that is resident only once it is touched, in huge pages where it is large enough to fill them.
#pragma once

#include <memory>

#include "simd/isa.h"

namespace engine {

using Memory = std::shared_ptr<byte>;

constexpr Index HUGE_PAGE = 2 << 20;
constexpr Index CACHED_BYTES = 256 << 10;  // what can be counted on to stay in a second-level cache

// Aligned to a cache line at least. Throws std::bad_alloc.
Memory allocate(Index bytes);

// Makes part of an allocation resident without changing it, where the system can.
void populate(byte* start, Index bytes);

// Lays weights end to end, so that small ones share huge pages. A region is freed with the last weight in it.
class Arena {
public:
    Memory take(Index bytes);

private:
    Memory region_;
    Index size_ = 0, used_ = 0;
};

// A buffer that grows. What it held is lost when it does.
class Scratch {
public:
    byte* reserve(Index bytes);

private:
    Memory memory_;
    Index size_ = 0;
};

}  // namespace engine
