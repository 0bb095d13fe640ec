/* Prefix sums over a block. */
#ifndef HX_KERNEL_CUDA_BLOCK_SCAN_CUH
#define HX_KERNEL_CUDA_BLOCK_SCAN_CUH

#include "kernel/cuda/ptx.cuh"

namespace hx {

template <typename T>
struct Scanned {
    T before; /* the sum over lower threads */
    T total;
};

template <typename T>
HX_DEVICE Scanned<T> scan_warp(T value) {
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const T lower = __shfl_up_sync(ALL_LANES, value, distance);
        value += lane_id() >= distance ? lower : 0;
    }
    const T before = __shfl_up_sync(ALL_LANES, value, 1);
    return {lane_id() > 0 ? before : 0, __shfl_sync(ALL_LANES, value, WARP - 1)};
}

/* All threads call this together; it is also a barrier. */
template <typename T>
HX_DEVICE Scanned<T> scan_block(T value) {
    __shared__ T warp_totals[WARP];
    const Scanned<T> own = scan_warp(value);
    __syncthreads();
    if (lane_id() == 0) {
        warp_totals[warp_id()] = own.total;
    }
    __syncthreads();
    const Scanned<T> warps = scan_warp(lane_id() < blockDim.x / WARP ? warp_totals[lane_id()] : 0);
    return {__shfl_sync(ALL_LANES, warps.before, warp_id()) + own.before, warps.total};
}

} // namespace hx

#endif
