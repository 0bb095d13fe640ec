/* Four sums over a block, for little more than the shuffles of one. */
#ifndef HX_KERNEL_CUDA_BLOCK_SUMS_CUH
#define HX_KERNEL_CUDA_BLOCK_SUMS_CUH

#include "kernel/cuda/values.cuh"

namespace hx {

/* The sum over the lanes that are a multiple of four apart. */
HX_DEVICE float sum_fourth_lanes(float value) {
#pragma unroll
    for (int distance = 4; distance < WARP; distance *= 2) {
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    }
    return value;
}

/* Leaves four sums for each warp. */
HX_DEVICE void leave_warp_sums(const Quad &terms, float *partials) {
    /* Neighbours trade terms, until lane i holds only term i % 4. */
    const auto trade = [](float first, float second, int distance) {
        const bool is_upper = lane_id() & distance;
        return (is_upper ? second : first) +
               __shfl_xor_sync(ALL_LANES, is_upper ? first : second, distance);
    };
    const float low = trade(terms.at[0], terms.at[1], 1), high = trade(terms.at[2], terms.at[3], 1);
    const float own = sum_fourth_lanes(trade(low, high, 2));
    if (lane_id() < 4) {
        partials[4 * warp_id() + lane_id()] = own;
    }
}

HX_DEVICE Quad collect_warp_sums(const float *partials, int warps) {
    float sum = 0;
#pragma unroll
    for (int first = 0; first < 4 * WARP; first += WARP) {
        sum += first + lane_id() < 4 * warps ? partials[first + lane_id()] : 0;
    }
    sum = sum_fourth_lanes(sum);
    const auto term = [=](int i) { return __shfl_sync(ALL_LANES, sum, i); };
    return {term(0), term(1), term(2), term(3)};
}

/* Every thread gets the same bits. A call that follows another needs other `partials`. */
HX_DEVICE Quad sum_over_block(const Quad &terms, float (&partials)[4 * WARP]) {
    leave_warp_sums(terms, partials);
    __syncthreads();
    return collect_warp_sums(partials, blockDim.x / WARP);
}

} // namespace hx

#endif
