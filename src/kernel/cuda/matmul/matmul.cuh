/* What the matmul kernels share. A "pair" is a token-expert pair: kernels.h calls it a slot. */
#ifndef HX_KERNEL_CUDA_MATMUL_MATMUL_CUH
#define HX_KERNEL_CUDA_MATMUL_MATMUL_CUH

#include <cstring>

#include "format/format.h"
#include "kernel/cuda/launch.cuh"
#include "kernel/cuda/values.cuh"

namespace hx {

/* What a plan keeps of the way that was chosen. */
struct PlannedMatmul {
    hx_status (*run)(hx_queue *queue, const PlannedMatmul &planned);
    Grid grid; /* if it is one kernel */
    char job[HX_MATMUL_JOB_BYTES - sizeof run - sizeof grid];

    template <typename Job>
    void keep(const Job &own) {
        static_assert(sizeof own <= sizeof job);
        memcpy(job, &own, sizeof own);
    }
    template <typename Job>
    Job kept() const {
        Job own;
        memcpy(&own, job, sizeof own);
        return own;
    }
};

/* Few pairs for each expert: one kernel, bound by memory. Gives false if the shape doesn't fit. */
bool plan_matvec(const Gpu &gpu, hx_matmul_plan *plan, PlannedMatmul *planned);

/* A small F32 matrix and a few dozen tokens: one kernel. It declines likewise. */
bool plan_small_matmul(const Gpu &gpu, const hx_matmul_args &args, PlannedMatmul *planned);

/* Many: groups the pairs by expert, and multiplies tiles. */
void plan_tiles(const Gpu &gpu, hx_matmul_plan &matmul, hx_arena *arena, PlannedMatmul *planned);

/* The input and the output are F32, and the input can be read in whole quads. */
inline bool has_aligned_floats(const hx_matmul_args &args) {
    const uintptr_t placement = reinterpret_cast<uintptr_t>(args.input.data) |
                                args.input.row_stride |
                                reinterpret_cast<uintptr_t>(args.input_norm.weight);
    return args.input.type == HX_F32 && args.output.type == HX_F32 && placement % 16 == 0;
}

/* Where a pair's expert stands in the weights, or `local_experts` if the pair is unused. */
HX_DEVICE int place_of(const hx_matmul_args &args, int pair) {
    return args.expert_ids ? hx_place_of(&args, args.expert_ids[pair]) : 0;
}

/* Where a part's results start when the parts stand side by side. */
HX_DEVICE int first_column_of(const hx_matmul_args &args, int part) {
    return (part > 0 ? (int)args.weights[0].rows : 0) + (part > 1 ? (int)args.weights[1].rows : 0);
}

HX_DEVICE float weight_scale_of(const hx_matmul_args &args, int part, int expert) {
    const float *scales = args.weight_scales[part];
    return scales && expert < (int)args.local_experts ? scales[expert] : 1;
}

HX_DEVICE const char *expert_weights(const hx_weights &weights, int expert) {
    return static_cast<const char *>(weights.data) + expert * weights.expert_stride;
}

} // namespace hx

#endif
