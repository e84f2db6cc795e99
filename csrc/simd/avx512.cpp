#include "simd/avx512.h"

#include "simd/compact.h"
#include "simd/kernels.h"

engine::Isa engine::avx512_isa() {
    Isa isa = with_compact_tile<Widened<BF16>>(make_isa("avx512"));
    // Skylake's tiles lose more time to those prefetches than they save.
    isa.fetches_early = false;
    return isa;
}
