#include "simd/avx512.h"

#include "simd/compact.h"
#include "simd/kernels.h"

namespace engine {
namespace {

BASELINE bool runs_here() {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

Isa kernels() {
    Isa isa = with_compact_tile<Widened<BF16>>(make_isa());
    // Skylake's tiles lose more time to those prefetches than they save.
    isa.fetches_early = false;
    return isa;
}

}  // namespace

extern constinit const InstructionSet avx512{"avx512", 30, runs_here, kernels};

}  // namespace engine
