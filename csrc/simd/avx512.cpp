#include "simd/avx512.h"

#include "simd/kernels.h"

engine::Isa engine::avx512_isa() { return make_isa("avx512"); }
