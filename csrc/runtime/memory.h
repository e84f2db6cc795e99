// Memory that is resident only once it is touched, in huge pages where it is large enough to fill them.
#pragma once

#include <memory>

#include "simd/isa.h"

namespace engine {

using Memory = std::shared_ptr<byte>;

constexpr Index HUGE_PAGE = 2 << 20;
constexpr Index CACHED_BYTES = 256 << 10;  // what can be counted on to stay in a second-level cache

#ifdef __SANITIZE_ADDRESS__
constexpr bool SANITIZED = true;  // then every buffer is an allocation of its own exact size
#else
constexpr bool SANITIZED = false;
#endif

// Aligned to a cache line at least. Throws std::bad_alloc.
Memory allocate(Index bytes);
// The same, of pages that nothing has touched yet.
Memory map_pages(Index bytes, bool huge);

// Makes part of an allocation resident without changing it, where the system can.
void populate(byte* start, Index bytes);

// A buffer that grows. What it held is lost when it does.
class Scratch {
public:
    byte* reserve(Index bytes);
    byte* data() const { return memory_.get(); }

private:
    Memory memory_;
    Index size_ = 0;
};

}  // namespace engine
