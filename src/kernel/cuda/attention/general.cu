/* The attention kernel that takes any job on any card, in shapes for few rows and for many. */
#include "kernel/cuda/attention/warp.cuh"

namespace hx {
namespace {

template <typename Shape, bool BFLOAT>
HX_DEVICE void visit_keys(WarpAttention<Shape, BFLOAT> &warp, const Attention &job,
                          const AttentionBlock &block, char *shared) {
    CacheRing<Shape, BFLOAT> ring(job, block, shared + Shape::QUERY_BYTES);
    load_queries<Shape, BFLOAT>(shared, job, block);
    for (int first = block.first_key; first < block.end_key; first += Shape::KEYS) {
        const char *tile = ring.take();
        ring.refill();
        warp.multiply_keys(shared, tile);
        warp.weigh(first);
        warp.shrink_outputs();
        if (!job.v_is_k) {
            tile = ring.take();
            ring.refill();
        }
        warp.multiply_values(tile);
    }
}

template <typename Shape, bool BFLOAT>
__global__ void __launch_bounds__(ATTENTION_THREADS)
    attention_kernel(const __grid_constant__ Attention job, uint64_t *clock) {
    extern __shared__ __align__(1024) char shared[];
    AttentionBlock block(job, Shape::ROWS);
    pdl_wait(job, clock);
    block.read_lengths(job);
    if (block.first_row >= block.rows) {
        return;
    }
    block.choose_keys(job, Shape::ROWS, Shape::KEYS);

    WarpAttention<Shape, BFLOAT> warp(job, block);
    if (block.first_key < block.end_key) {
        visit_keys(warp, job, block, shared);
        __syncthreads();
    }
    static_assert(sizeof(AttentionTable<Shape>) <= Shape::SHARED_BYTES);
    auto &table = *reinterpret_cast<AttentionTable<Shape> *>(shared);
    warp.tabulate(table);
    __syncthreads();
    table.write(job, block);
}

/* Many rows make a merge costly, so their keys are split only to reach idle multiprocessors. */
template <typename Shape>
AttentionKernel offer_shape(const Attention &job) {
    static_assert(Shape::SHARED_BYTES <= PORTABLE_SHARED_BYTES);
    return {.entry = job.bfloat ? attention_kernel<Shape, true> : attention_kernel<Shape, false>,
            .rows = Shape::ROWS,
            .keys = Shape::KEYS,
            .threads = ATTENTION_THREADS,
            .shared_bytes = Shape::SHARED_BYTES,
            .residents = Shape::ROW_WARPS == 1 ? 2 : 1};
}

/* With few rows, the warps divide the keys; with many, PREFILL_ROWS at a time, the rows. */
template <int KEY_SIZE, int VALUE_SIZE, int PREFILL_ROWS, int PREFILL_KEYS>
AttentionKernel offer(const Attention &job) {
    return has_few_rows(job)
               ? offer_shape<AttentionShape<KEY_SIZE, VALUE_SIZE, 16, 64>>(job)
               : offer_shape<AttentionShape<KEY_SIZE, VALUE_SIZE, PREFILL_ROWS, PREFILL_KEYS>>(job);
}

} // namespace

AttentionKernel general_attention(const Attention &job) {
    const auto fits = [&](int key_size, int value_size) {
        return job.args.key_size <= key_size && job.args.value_size <= value_size;
    };
    if (job.bias.weights) {
        return has_few_rows(job) ? offer_shape<Biased<AttentionShape<128, 128, 16, 64>>>(job)
                                 : offer_shape<Biased<AttentionShape<128, 128, 64, 64>>>(job);
    }
    if (fits(64, 64)) {
        return offer<64, 64, 128, 64>(job);
    }
    if (fits(128, 128)) {
        return offer<128, 128, 128, 64>(job);
    }
    if (fits(192, 128)) {
        return offer<192, 128, 64, 64>(job);
    }
    if (fits(256, 256)) {
        return offer<256, 256, 64, 32>(job);
    }
    /* 512 outputs for each row are too many for one warp's registers. */
    return offer_shape<AttentionShape<HX_MAX_KEY_SIZE, HX_MAX_VALUE_SIZE, 16, 32, 2>>(job);
}

} // namespace hx
