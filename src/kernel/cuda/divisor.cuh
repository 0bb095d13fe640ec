/* Division by a number that the host knows, as a multiplication: a real one costs a GPU some twenty
 * dependent instructions, which short kernels and inner loops can't afford. */
#ifndef HX_KERNEL_CUDA_DIVISOR_CUH
#define HX_KERNEL_CUDA_DIVISOR_CUH

#include "kernel/cuda/ptx.cuh"
#include "kernel/shapes.h"

namespace hx {

struct Divisor {
    int value;
    uint32_t multiplier;
    int shift;

    /* Exact for any dividend from 0 to INT32_MAX. */
    static Divisor of(int64_t value) {
        int shift = 31;
        while ((int64_t)1 << (shift - 31) < value) {
            shift++;
        }
        return {(int)value, (uint32_t)hx_ceil_div((int64_t)1 << shift, value), shift};
    }

    HX_DEVICE int divide(int dividend) const {
        return (int)((uint64_t)(uint32_t)dividend * multiplier >> shift);
    }

    /* Divides in place, and gives the remainder. */
    HX_DEVICE int split_off(int &dividend) const {
        const int whole = dividend;
        dividend = divide(whole);
        return whole - dividend * value;
    }
};

} // namespace hx

#endif
