#include "simd/avx512.h"

#include "simd/compact.h"
#include "simd/kernels.h"

engine::Isa engine::avx512_isa() { return with_compact_tile<Widened<BF16>>(make_isa("avx512")); }
