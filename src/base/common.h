/* Small definitions that every layer uses, in C and in CUDA. */
#ifndef HX_BASE_COMMON_H
#define HX_BASE_COMMON_H

#include <stdint.h>

#ifdef __cplusplus
#define HX_BEGIN_C extern "C" {
#define HX_END_C }
#else
#define HX_BEGIN_C
#define HX_END_C
#endif

/* A header function that host and device code share. */
#if defined(__CUDACC__) || defined(__HIP__)
#define HX_SHARED static inline __host__ __device__
#else
#define HX_SHARED static inline
#endif

/* A private function of the kernel library that the engine calls. The shared library exports it
 * under a symbol version that only the engine of the same release asks for. */
#define HX_INTERNAL __attribute__((visibility("default")))

#define HX_COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

HX_SHARED int64_t hx_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

HX_SHARED int64_t hx_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

HX_SHARED int64_t hx_ceil_div(int64_t value, int64_t step) {
    return (value + step - 1) / step;
}

HX_SHARED int64_t hx_round_up(int64_t value, int64_t step) {
    return hx_ceil_div(value, step) * step;
}

#endif
