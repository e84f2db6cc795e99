#include "runtime/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

namespace engine {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr bool SANITIZED = true;  // then every buffer is an allocation of its own exact size
#else
constexpr bool SANITIZED = false;
#endif

constexpr Index REGION = 256 << 20;

}  // namespace

Memory allocate(Index bytes) {
    if (SANITIZED || bytes <= HUGE_PAGE) {
        constexpr std::align_val_t ALIGNMENT{LINE};
        return {static_cast<byte*>(operator new(bytes, ALIGNMENT)),
                [](byte* start) { operator delete(start, ALIGNMENT); }};
    }
    const Index mapped = bytes + HUGE_PAGE;
    void* mapping = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) throw std::bad_alloc();
    byte* start = reinterpret_cast<byte*>(round_up(reinterpret_cast<Index>(mapping), HUGE_PAGE));
#ifdef MADV_HUGEPAGE
    madvise(start, bytes, MADV_HUGEPAGE);
#endif
    return {start, [=](byte*) { munmap(mapping, mapped); }};
}

void populate([[maybe_unused]] byte* start, [[maybe_unused]] Index bytes) {
#ifdef MADV_POPULATE_WRITE
    madvise(start, bytes, MADV_POPULATE_WRITE);
#endif
}

Memory Arena::take(Index bytes) {
    if (SANITIZED) return allocate(bytes);
    bytes = round_up(bytes, LINE);
    if (!region_ || used_ + bytes > size_) {
        const Index size = std::max(bytes, region_ ? REGION : HUGE_PAGE);  // a tiny model never leaves the first
        region_ = allocate(size);
        size_ = size;
        used_ = 0;
    }
    used_ += bytes;
    return {region_, region_.get() + used_ - bytes};
}

byte* Scratch::reserve(Index bytes) {
    if (SANITIZED || bytes > size_) {
        const Index size = SANITIZED ? bytes : bytes + bytes / 2;
        memory_ = allocate(size);
        size_ = size;
    }
    return memory_.get();
}

}  // namespace engine
