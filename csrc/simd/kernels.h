// Every algorithm, over the primitives that the including file has defined.
#pragma once

#include "simd/dense.h"
#include "simd/dequantize.h"
#include "simd/low_rank.h"
#include "simd/packed.h"
#include "simd/recurrent.h"
#include "simd/rowwise.h"
#include "simd/sampling.h"

namespace engine {
namespace {

template <auto packed = packed_kernel<ShortDot>>
Isa make_isa() {
    Isa isa{};
    isa.exact[F32] = isa.fast[F32] = dense_kernel<Widened<F32>>();
    isa.exact[F16] = isa.fast[F16] = dense_kernel<Widened<F16>>();
    isa.exact[BF16] = isa.fast[BF16] = dense_kernel<Widened<BF16>>();
    isa.fast[INT8] = paged_kernel<Widened<INT8>>();
    isa.fast[FP8] = paged_kernel<Widened<FP8>>();
    isa.packed = packed;
    isa.narrow[F32] = narrow<to_float32>;
    isa.narrow[F16] = narrow<to_float16>;
    isa.narrow[BF16] = narrow<to_bfloat16>;
    isa.dequantize = dequantize;
    isa.finish = finish;
    isa.rms_norm = rms_norm;
    isa.layer_norm = layer_norm;
    isa.rotate = rotate;
    isa.gate = gate;
    isa.scale = scale;
    isa.blend = blend;
    isa.clamped_swiglu = clamped_swiglu;
    isa.soft_cap = soft_cap;
    isa.convolve = convolve;
    isa.recur = recur;
    isa.low_rank[F32] = low_rank_kernel<F32>();
    isa.low_rank[F16] = low_rank_kernel<F16>();
    isa.low_rank[BF16] = low_rank_kernel<BF16>();
    isa.sampling = {highest_logit, weigh, weigh_above, sum_above, find_between};
    return isa;
}

}  // namespace
}  // namespace engine
