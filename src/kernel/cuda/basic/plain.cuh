/* The basic tier's side of ptx.cuh: the same functions, in what every compiler and card has. */
#ifndef HX_KERNEL_CUDA_BASIC_PLAIN_CUH
#define HX_KERNEL_CUDA_BASIC_PLAIN_CUH

#include "kernel/cuda/runtime.cuh"

#if defined(__HIP__) || (defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700)
#undef __grid_constant__
#define __grid_constant__
#endif

/* Cards before 8.0 have no instruction that reduces a warp. */
#define HX_REDUCE(value, combined)                                                                 \
    hx::reduce_lanes(value, hx::WARP, [](auto a, auto b) { return combined; })
#define __reduce_add_sync(lanes, value) HX_REDUCE(value, a + b)
#define __reduce_or_sync(lanes, value) HX_REDUCE(value, a | b)
#define __reduce_min_sync(lanes, value) HX_REDUCE(value, a < b ? a : b)
#define __reduce_max_sync(lanes, value) HX_REDUCE(value, a > b ? a : b)

namespace hx {

/* ---- No kernel starts before the one ahead has ended ---------------------------------------- */

HX_DEVICE void launch_next() {}

template <typename Argument>
HX_DEVICE void pdl_wait(const Argument &, uint64_t *clock) {
    record_time(clock);
}

template <typename... Values>
HX_DEVICE void compute_now(Values &...) {}

HX_DEVICE void prefetch(const void *) {}

HX_DEVICE void prefetch_by_warp(const void *, int) {}

/* ---- Copies to shared memory pass through registers ----------------------------------------- */

HX_DEVICE void copy_async(void *target, const void *source) {
    *static_cast<uint4 *>(target) = *static_cast<const uint4 *>(source);
}

HX_DEVICE void await_copies() {}

/* One thread's share of a multiple of 16 aligned bytes, with several loads in flight. */
HX_DEVICE void copy_through_registers(char *target, const char *source, int bytes, int thread,
                                      int threads) {
    constexpr int BATCH = 9; /* all that a lane takes of Q4_K */
    const int step = 16 * threads;
#pragma unroll 1
    for (int first = 16 * thread; first < bytes; first += BATCH * step) {
        uint4 held[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            copy_async(&held[i], source + min(first + i * step, bytes - 16));
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            if (first + i * step < bytes) {
                copy_async(target + first + i * step, &held[i]);
            }
        }
    }
}

/* ---- Arithmetic ----------------------------------------------------------------------------- */

/* Rounds to the nearest, and to even among equals. */
HX_DEVICE uint32_t bfloat_bits(float value) {
    const uint32_t bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <bool BFLOAT>
HX_DEVICE uint32_t pack_pair(float low, float high) {
    return BFLOAT ? bfloat_bits(low) | bfloat_bits(high) << 16
                  : bit_cast<uint32_t>(__floats2half2_rn(low, high));
}

/* Here the bytes of both words are signed. */
HX_DEVICE int dot_bytes(uint32_t first, uint32_t second, int sum) {
    return __dp4a((int)first, (int)second, sum);
}

HX_DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
    return __byte_perm(low, high, selector);
}

HX_DEVICE uint32_t permute_with_signs(uint32_t low, uint32_t high, uint32_t selector) {
    const uint32_t picked = permute(low, high, selector & 0x7777);
    const uint32_t signs = (picked >> 7 & 0x01010101U) * 0xff;
    return permute(picked, signs, 0x3210 | (selector >> 1 & 0x4444));
}

HX_DEVICE float max_or_nan(float a, float b) {
    return a != a || b != b ? NAN : fmaxf(a, b);
}

HX_DEVICE float fast_exp2(float x) {
    return exp2f(x);
}

HX_DEVICE float fast_reciprocal(float x) {
    return __fdividef(1, x);
}

} // namespace hx

#endif
