/* Flash attention: one kernel for prefill and decode, in shapes that suit each. */
#include "kernel/cuda/attention_warp.cuh"

namespace hx {
namespace {

/* While one of the two buffers is multiplied, the other is being filled: V during the keys'
 * product and the next K during the values'. If V is part of K, the buffers alternate instead. */
template <typename Shape, bool BFLOAT>
HX_DEVICE void visit_keys(WarpAttention<Shape, BFLOAT> &warp, const Attention &job,
                          const AttentionBlock &block, char *shared) {
    const hx_attention_args &args = job.args;
    char *queries = shared;
    char *keys = queries + Shape::ROWS * Shape::STRIDE;
    char *spare = keys + Shape::KEYS * Shape::STRIDE;
    const auto load_keys = [&](char *tile, int first) {
        if (first < block.end_key) {
            load_cache_tile<Shape, Shape::KEY_SIZE, BFLOAT>(tile, args.k, (int)args.key_size,
                                                            job.plain_k, job, block, first);
        }
    };

    load_keys(keys, block.first_key);
    load_queries<Shape, BFLOAT>(queries, job, block);
    for (int first = block.first_key; first < block.end_key; first += Shape::KEYS) {
        await_copies();
        __syncthreads();
        if (job.v_is_k) {
            load_keys(spare, first + Shape::KEYS);
        } else {
            load_cache_tile<Shape, Shape::VALUE_SIZE, BFLOAT>(spare, args.v, (int)args.value_size,
                                                              job.plain_v, job, block, first);
        }
        warp.multiply_keys(queries, keys);
        if (job.v_is_k) {
            char *const filling = spare;
            spare = keys;
            keys = filling;
        } else {
            await_copies();
            __syncthreads();
            load_keys(keys, first + Shape::KEYS);
        }
        warp.weigh(first);
        warp.multiply_values(spare);
    }
}

template <typename Shape, bool BFLOAT>
__global__ void __launch_bounds__(ATTENTION_THREADS)
    attention_kernel(const __grid_constant__ Attention job) {
    extern __shared__ __align__(16) char shared[];
    AttentionBlock block(job, Shape::ROWS);
    await_inputs();
    block.read_lengths(job);
    if (block.first_row >= block.rows) {
        return;
    }
    block.choose_keys(job, Shape::ROWS, Shape::KEYS);

    WarpAttention<Shape, BFLOAT> warp(job, block);
    if (block.first_key < block.end_key) {
        visit_keys(warp, job, block, shared);
        if constexpr (Shape::KEY_WARPS > 1) {
            warp.join_key_warps(shared);
        }
    }
    warp.write();
}

/* ---- Planning ------------------------------------------------------------------------------- */

bool is_plain(const hx_tensor &cache, bool bfloat) {
    const uintptr_t placement = reinterpret_cast<uintptr_t>(cache.data) | cache.batch_stride |
                                cache.token_stride | cache.head_stride;
    return cache.type == (bfloat ? HX_BF16 : HX_F16) && placement % 16 == 0;
}

bool is_view_of_keys(const hx_attention_args &args) {
    const hx_tensor &k = args.k, &v = args.v;
    return v.data == k.data && v.type == k.type && v.batch_stride == k.batch_stride &&
           v.token_stride == k.token_stride && v.head_stride == k.head_stride &&
           args.value_size <= args.key_size;
}

/* Splits the keys until there are about as many blocks as the card holds at once. */
int choose_splits(const hx_attention_args &args, int64_t blocks, int tile_keys, int wanted_blocks) {
    constexpr int MAX_SPLITS = 128;
    const int64_t keys =
        args.window ? hx_min(args.max_keys, args.window + args.max_queries) : args.max_keys;
    const int64_t tiles = hx_ceil_div(keys, tile_keys);
    return tiles <= 2 ? 1
                      : (int)hx_max(1, hx_min(hx_min(wanted_blocks / blocks, tiles), MAX_SPLITS));
}

Merge merge_of(const Attention &job) {
    const hx_attention_args &args = job.args;
    return {
        .parts = job.splits,
        .rows = (int)(args.total_queries * args.heads),
        .value_size = (int)args.value_size,
        .part_outputs = {job.part_outputs, HX_F32, args.value_size * (int64_t)sizeof(float)},
        .part_log_sum_exp = job.part_log_sum_exp,
        .output = args.output,
        .heads = (int)args.heads,
        .queries_per_batch = (int)(args.query_starts ? args.total_queries : args.max_queries),
        .log_sum_exp = args.log_sum_exp,
    };
}

template <typename Shape>
hx_status run_shape(hx_queue *queue, const hx_attention_args &args) {
    /* F16 can't hold every BF16 value, so a BF16 cache is multiplied as BF16. */
    const bool bfloat = args.k.type == HX_BF16 || args.v.type == HX_BF16;
    Attention job = {args};
    job.group = (int)(args.heads / args.kv_heads);
    job.row_tiles =
        (int)hx_ceil_div(hx_min(args.max_queries, args.total_queries) * job.group, Shape::ROWS);
    job.page_bits = args.page_table && args.page_size ? __builtin_ctzll(args.page_size) : 0;
    job.v_is_k = is_view_of_keys(args);
    job.plain_k = is_plain(args.k, bfloat);
    job.plain_v = is_plain(args.v, bfloat);

    const int64_t blocks = args.sequences * args.kv_heads * job.row_tiles;
    const int resident = Shape::SHARED_BYTES <= 48 * 1024 && Shape::ROWS == 16 ? 3 : 2;
    job.splits = choose_splits(args, blocks, Shape::KEYS, resident * gpu_of(queue).multiprocessors);
    hx_arena arena = queue->workspace;
    if (job.splits > 1) {
        const int64_t part_rows = job.splits * args.total_queries * args.heads;
        job.part_outputs = HX_ARENA_ARRAY(&arena, float, part_rows *args.value_size);
        job.part_log_sum_exp = HX_ARENA_ARRAY(&arena, float, part_rows);
    }
    HX_TRY(hx_queue_claim(queue, &arena));

    HX_TRY(launch(queue, bfloat ? attention_kernel<Shape, true> : attention_kernel<Shape, false>,
                  {blocks * job.splits, ATTENTION_THREADS, Shape::SHARED_BYTES}, job));
    return job.splits > 1 ? merge_parts(queue, merge_of(job)) : HX_OK;
}

/* With few rows, the warps divide the keys; with many, PREFILL_ROWS at a time, the rows. */
template <int KEY_SIZE, int VALUE_SIZE, int PREFILL_ROWS, int PREFILL_KEYS>
hx_status run_size(hx_queue *queue, const hx_attention_args &args) {
    if (args.max_queries * (args.heads / args.kv_heads) <= 48) {
        return run_shape<AttentionShape<KEY_SIZE, VALUE_SIZE, 16, 64>>(queue, args);
    }
    return run_shape<AttentionShape<KEY_SIZE, VALUE_SIZE, PREFILL_ROWS, PREFILL_KEYS>>(queue, args);
}

} // namespace

hx_status attention(hx_queue *queue, const hx_attention_args *args) {
    const auto fits = [args](int key_size, int value_size) {
        return args->key_size <= key_size && args->value_size <= value_size;
    };
    if (fits(64, 64)) {
        return run_size<64, 64, 128, 64>(queue, *args);
    }
    if (fits(128, 128)) {
        return run_size<128, 128, 128, 64>(queue, *args);
    }
    if (fits(192, 128)) {
        return run_size<192, 128, 64, 64>(queue, *args);
    }
    if (fits(256, 256)) {
        return run_size<256, 256, 64, 32>(queue, *args);
    }
    /* 512 outputs for each row are too many for one warp's registers. */
    return run_shape<AttentionShape<HX_MAX_KEY_SIZE, HX_MAX_VALUE_SIZE, 16, 32, 2>>(queue, *args);
}

} // namespace hx
