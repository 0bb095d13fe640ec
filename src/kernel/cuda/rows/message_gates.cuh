/* A message gate's last step, which the megakernel shares. */
#ifndef HX_KERNEL_CUDA_ROWS_MESSAGE_GATES_CUH
#define HX_KERNEL_CUDA_ROWS_MESSAGE_GATES_CUH

#include "kernel/cuda/values.cuh"

namespace hx {

HX_DEVICE float blended(float input, float message, float forget, float gain) {
    return (1 - capped(forget, 1)) * input + capped(gain, 1) * message;
}

} // namespace hx

#endif
