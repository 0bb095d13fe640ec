/* Keys that rank experts and tokens: the larger value first, and the lower index among equals. */
#ifndef HX_KERNEL_CUDA_RANKING_CUH
#define HX_KERNEL_CUDA_RANKING_CUH

#include "kernel/cuda/ptx.cuh"

namespace hx {

/* An integer that orders as the value does, and is never 0. Adding 0 makes the two zeros equal. */
HX_DEVICE uint32_t ranking_order(float value) {
    const uint32_t bits = __float_as_uint(__fadd_rn(value, 0));
    return bits ^ ((int32_t)bits >> 31 | 0x80000000U);
}

HX_DEVICE float value_of_order(uint32_t order) {
    return __uint_as_float(order ^ (order >> 31 ? 0x80000000U : 0xffffffffU));
}

/* The better has the larger key. */
HX_DEVICE uint64_t key_of_order(uint32_t order, int index) {
    return (uint64_t)order << 32 | ~(uint32_t)index;
}

HX_DEVICE uint64_t ranking_key(float value, int index) {
    return key_of_order(ranking_order(value), index);
}

HX_DEVICE float value_of_key(uint64_t key) {
    return value_of_order((uint32_t)(key >> 32));
}

HX_DEVICE int index_of_key(uint64_t key) {
    return (int)~(uint32_t)key;
}

HX_DEVICE uint64_t max_key_of_warp(uint64_t key) {
    const uint32_t high = __reduce_max_sync(ALL_LANES, (uint32_t)(key >> 32));
    const uint32_t low = __reduce_max_sync(ALL_LANES, key >> 32 == high ? (uint32_t)key : 0);
    return (uint64_t)high << 32 | low;
}

} // namespace hx

#endif
