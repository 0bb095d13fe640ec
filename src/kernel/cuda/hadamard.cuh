/* The fast Walsh-Hadamard transform, across the lanes of a warp. */
#ifndef HX_KERNEL_CUDA_HADAMARD_CUH
#define HX_KERNEL_CUDA_HADAMARD_CUH

#include "kernel/cuda/values.cuh"

namespace hx {

static_assert(HX_MAX_HADAMARD <= 4 * WARP);

/* The whole warp calls this. Each run / 4 lanes hold a run, in order. */
HX_DEVICE Quad hadamard(const Quad &x, int run) {
    const float low = x.at[0] + x.at[1], low_difference = x.at[0] - x.at[1];
    const float high = x.at[2] + x.at[3], high_difference = x.at[2] - x.at[3];
    Quad y = {low + high, low_difference + high_difference, low - high,
              low_difference - high_difference};
    for (int apart = 1; apart < run / 4; apart *= 2) {
        const float sign = lane_id() & apart ? -1 : 1;
#pragma unroll
        for (float &value : y.at) {
            value = fmaf(sign, value, __shfl_xor_sync(ALL_LANES, value, apart));
        }
    }
    return y * rsqrtf((float)run);
}

} // namespace hx

#endif
