/* What the matmul kernels share. A "slot" here is a (token, slot) pair, numbered through the batch.
 */
#ifndef HX_KERNEL_CUDA_MATMUL_MATMUL_CUH
#define HX_KERNEL_CUDA_MATMUL_MATMUL_CUH

#include "format/format.h"
#include "kernel/cuda/launch.cuh"
#include "kernel/cuda/values.cuh"

namespace hx {

/* Few slots for each expert: one kernel, bound by memory. Gives false, and launches nothing, if
 * the shape doesn't fit it. */
bool try_matvec(hx_queue *queue, const hx_matmul_args &args, hx_status *status);

/* A small F32 matrix and a few dozen tokens: one kernel. It declines likewise. */
bool try_small_matmul(hx_queue *queue, const hx_matmul_args &args, hx_status *status);

/* Many: groups the slots by expert, and multiplies tiles. */
hx_status matmul_by_tiles(hx_queue *queue, const hx_matmul_args &args);

/* The input and the output are F32, and the input can be read in whole quads. */
inline bool has_aligned_floats(const hx_matmul_args &args) {
    const uintptr_t placement = reinterpret_cast<uintptr_t>(args.input.data) |
                                args.input.row_stride |
                                reinterpret_cast<uintptr_t>(args.input_norm.weight);
    return args.input.type == HX_F32 && args.output.type == HX_F32 && placement % 16 == 0;
}

/* Where a slot's expert stands in the weights, or `local_experts` if the slot is unused. */
HX_DEVICE int place_of(const hx_matmul_args &args, int slot) {
    return args.expert_ids ? hx_place_of(&args, args.expert_ids[slot]) : 0;
}

/* Where a part's results start when the parts stand side by side. */
HX_DEVICE int first_column_of(const hx_matmul_args &args, int part) {
    return (part > 0 ? (int)args.weights[0].rows : 0) + (part > 1 ? (int)args.weights[1].rows : 0);
}

HX_DEVICE const char *expert_weights(const hx_weights &weights, int expert) {
    return static_cast<const char *>(weights.data) + expert * weights.expert_stride;
}

} // namespace hx

#endif
