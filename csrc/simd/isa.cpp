#include "simd/isa.h"

namespace engine {
namespace {

std::vector<Isa> detect() {
    std::vector<Isa> found{portable_isa()};
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
    if (!(HAS("avx2") && HAS("fma"))) return found;
    found.push_back(avx2_isa());
    // Older cores multiply integers no faster than floats. No flag says so, but these came with ones that do.
    if (!(HAS("vpclmulqdq") || HAS("avx512f"))) return found;
    found.push_back(avx2_int16_isa());
    if (!(HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))) return found;
    found.push_back(avx512_isa());
    if (!HAS("avx512vnni")) return found;
    found.push_back(avx512_vnni_isa());
    if (HAS("avx512bf16")) found.push_back(avx512_bf16_isa());
#endif
    return found;
}

}  // namespace

const std::vector<Isa>& supported_isas() {
    static const std::vector<Isa> isas = detect();
    return isas;
}

}  // namespace engine
