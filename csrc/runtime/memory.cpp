#include "runtime/memory.h"

#include <sys/mman.h>

#include <new>

namespace engine {

Memory allocate(Index bytes) {
    if (SANITIZED || bytes <= HUGE_PAGE) {
        constexpr std::align_val_t ALIGNMENT{LINE};
        return {static_cast<byte*>(operator new(bytes, ALIGNMENT)),
                [](byte* start) { operator delete(start, ALIGNMENT); }};
    }
    return map_pages(bytes, true);
}

Memory map_pages(Index bytes, [[maybe_unused]] bool huge) {
    const Index mapped = bytes + HUGE_PAGE;
    void* mapping = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) throw std::bad_alloc();
    byte* start = reinterpret_cast<byte*>(round_up(reinterpret_cast<Index>(mapping), HUGE_PAGE));
#ifdef MADV_HUGEPAGE
    madvise(start, bytes, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
    return {start, [=](byte*) { munmap(mapping, mapped); }};
}

void populate([[maybe_unused]] byte* start, [[maybe_unused]] Index bytes) {
#ifdef MADV_POPULATE_WRITE
    madvise(start, bytes, MADV_POPULATE_WRITE);
#endif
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
