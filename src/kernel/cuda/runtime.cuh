/* The compiler's runtime, and what kernels can do on any GPU: warps and their reductions. */
#ifndef HX_KERNEL_CUDA_RUNTIME_CUH
#define HX_KERNEL_CUDA_RUNTIME_CUH

#include <stdint.h>

#ifdef __HIP__
#include "kernel/cuda/basic/hip.cuh"
#define HX_RUNTIME "ROCm"
#else
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#define HX_RUNTIME "CUDA"
#endif

#define HX_DEVICE __device__ __forceinline__

namespace hx {

/* The files that need no tensor cores are compiled a second time, as the basic tier. */
#ifdef HX_BASIC
constexpr bool IS_BASIC = true;
#else
constexpr bool IS_BASIC = false;
#endif

/* A warp is a group of lanes that shuffle together. A wavefront of 64 holds two. */
constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffU;
constexpr float LOG2_E = 1.44269504088896341F;
constexpr float LN_2 = 0.69314718055994531F;

HX_DEVICE int lane_id() {
    return threadIdx.x % WARP;
}

HX_DEVICE int warp_id() {
    return threadIdx.x / WARP;
}

/* The same clock on all multiprocessors, for which CUDA has no function. */
HX_DEVICE uint64_t nanoseconds() {
#ifdef __HIP__
    return wall_clock_nanoseconds();
#else
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
#endif
}

/* `clock`, if given, receives the time. */
HX_DEVICE void record_time(uint64_t *clock) {
    if (clock && blockIdx.x == 0 && threadIdx.x == 0) {
        *clock = nanoseconds();
    }
}

/* Fills 16 bytes at the very end of a buffer, where only the first `bytes` exist. */
HX_DEVICE void copy_last_bytes(void *target, const void *source, int bytes) {
#pragma unroll 1
    for (int i = 0; i < 16; i++) {
        static_cast<char *>(target)[i] = i < bytes ? static_cast<const char *>(source)[i] : 0;
    }
}

template <typename To, typename From>
HX_DEVICE To bit_cast(const From &from) {
    static_assert(sizeof(To) == sizeof(From));
    return reinterpret_cast<const To &>(from);
}

template <bool BFLOAT>
HX_DEVICE float2 unpack_pair(uint32_t pair) {
    return BFLOAT ? make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U))
                  : __half22float2(bit_cast<__half2>(pair));
}

/* ---- Reductions: every thread of the run gets the same bits --------------------------------- */

template <typename T, typename Combine>
HX_DEVICE T reduce_lanes(T value, int lanes, Combine combine) {
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        if (distance < lanes) {
            value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
        }
    }
    return value;
}

template <typename T>
HX_DEVICE T sum_lanes(T value, int lanes = WARP) {
    return reduce_lanes(value, lanes, [](T a, T b) { return a + b; });
}

/* With the warp as rows of LANES lanes, this sums each column. */
template <int LANES>
HX_DEVICE float sum_rows(float value) {
#pragma unroll
    for (int distance = LANES; distance < WARP; distance *= 2) {
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    }
    return value;
}

HX_DEVICE float max_lanes(float value, int lanes = WARP) {
    return reduce_lanes(value, lanes, [](float a, float b) { return fmaxf(a, b); });
}

} // namespace hx

#endif
