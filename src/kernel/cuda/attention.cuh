/* What the attention kernels share. */
#ifndef HX_KERNEL_CUDA_ATTENTION_CUH
#define HX_KERNEL_CUDA_ATTENTION_CUH

#include "kernel/cuda/launch.cuh"
#include "kernel/cuda/values.cuh"

namespace hx {

/* A merge whose output rows, [queries, heads], may lie in a strided tensor. */
struct Merge {
    int parts;
    int rows;
    int value_size;
    hx_matrix part_outputs;
    const float *part_log_sum_exp;
    hx_tensor output;
    int heads;
    int queries_per_batch;
    float *log_sum_exp;
};

hx_status merge_parts(hx_queue *queue, const Merge &job);

/* What to subtract from scores whose largest is `top`: never -infinity, which would give NaN. */
HX_DEVICE float softmax_base(float top) {
    return top == -INFINITY ? 0 : top;
}

} // namespace hx

#endif
