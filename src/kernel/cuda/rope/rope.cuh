/* What the two RoPE kernels share. */
#ifndef HX_KERNEL_CUDA_ROPE_ROPE_CUH
#define HX_KERNEL_CUDA_ROPE_ROPE_CUH

#include "kernel/cuda/launch.cuh"
#include "kernel/rope_speeds.h"

namespace hx {

/* The cosine and sine of a pair's angle, times the magnitude. */
HX_DEVICE float2 turn_of(uint64_t speed, int64_t position, float magnitude) {
    float sine, cosine;
    sincospif(2 * hx_rope_turns(speed, position), &sine, &cosine);
    return {cosine * magnitude, sine * magnitude};
}

/* The order of rounding is spelled out, so that every instance of a kernel gives the same bits. */
HX_DEVICE void rotate_pair(float &x, float &y, float2 turn) {
    const float turned_x = fmaf(x, turn.x, -y * turn.y);
    y = fmaf(x, turn.y, y * turn.x);
    x = turned_x;
}

/* The fast kernel takes aligned heads of one type that turn whole and in place, whose size is a
 * power of two from 8 to 256, and caches of floats. */
bool suits_registers(const hx_rope_args &args);
hx_status rope_in_registers(hx_queue *queue, const hx_rope_args &args);

} // namespace hx

#endif
