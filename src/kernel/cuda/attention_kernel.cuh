/* Flash attention: one kernel for prefill and decode, in shapes that suit each. */
#ifndef HX_KERNEL_CUDA_ATTENTION_KERNEL_CUH
#define HX_KERNEL_CUDA_ATTENTION_KERNEL_CUH

#include "kernel/cuda/attention_warp.cuh"

namespace hx {

template <typename Shape, bool BFLOAT, bool WARPGROUP>
HX_DEVICE void visit_keys(WarpAttention<Shape, BFLOAT> &warp, const Attention &job,
                          const AttentionBlock &block, char *shared) {
    CacheRing<Shape, BFLOAT> ring(job, block, shared + Shape::QUERY_BYTES);
    load_queries<Shape, BFLOAT>(shared, job, block);
    const auto refill = [&] { ring.refill(); };
    const auto refill_after_values = [&] {
        if (!job.v_is_k) {
            ring.refill();
        }
    };
    for (int first = block.first_key; first < block.end_key; first += Shape::KEYS) {
        const char *keys = ring.template take<WARPGROUP>();
        if constexpr (WARPGROUP) {
            warp.multiply_keys_together(shared, keys, refill);
        } else {
            refill();
            warp.multiply_keys(shared, keys);
        }
        warp.weigh(first);
        const char *values = job.v_is_k ? keys : ring.template take<WARPGROUP>();
        if constexpr (WARPGROUP) {
            warp.multiply_values_together(values, refill_after_values);
        } else {
            refill_after_values();
            warp.multiply_values(values);
        }
    }
}

template <typename Shape, bool BFLOAT, bool WARPGROUP = false>
__global__ void __launch_bounds__(ATTENTION_THREADS)
    attention_kernel(const __grid_constant__ Attention job, uint64_t *clock) {
    extern __shared__ __align__(1024) char shared[];
    AttentionBlock block(job, Shape::ROWS);
    await_inputs(job, clock);
    block.read_lengths(job);
    if (block.first_row >= block.rows) {
        return;
    }
    block.choose_keys(job, Shape::ROWS, Shape::KEYS);

    WarpAttention<Shape, BFLOAT> warp(job, block);
    if (block.first_key < block.end_key) {
        visit_keys<Shape, BFLOAT, WARPGROUP>(warp, job, block, shared);
        __syncthreads();
    }
    static_assert(sizeof(AttentionTable<Shape>) <= Shape::SHARED_BYTES);
    auto &table = *reinterpret_cast<AttentionTable<Shape> *>(shared);
    warp.tabulate(table);
    __syncthreads();
    table.write(job, block);
}

/* Launches the kernel's Hopper form, for F16. */
template <typename Shape>
hx_status attend_by_warpgroups(hx_queue *queue, const Grid &grid, const Attention &job);

} // namespace hx

#endif
