#include "simd/avx512.h"

#include "simd/compact.h"
#include "simd/kernels.h"

engine::Isa engine::avx512_isa() {
    Isa isa = with_compact_tile<Widened<BF16>>(make_isa("avx512"));
    // The Xeons that have no later set lose more time in the products than attention wins.
    isa.fetches_history = false;
    return isa;
}
