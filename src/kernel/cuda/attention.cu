/* Plans flash attention: the shape of the kernel, and how many ways to split the keys. */
#include "kernel/cuda/attention_kernel.cuh"

namespace hx {
namespace {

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
    return tiles <= 1 ? 1
                      : (int)hx_max(1, hx_min(hx_min(wanted_blocks / blocks, tiles), MAX_SPLITS));
}

Merge merge_of(const Attention &job) {
    const hx_attention_args &args = job.args;
    return {
        .parts = job.splits.value,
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
hx_status attend(hx_queue *queue, const Grid &grid, const Attention &job, bool bfloat) {
    if constexpr (Shape::ROW_WARPS == 4 && Shape::VALUE_SIZE <= 128) {
        if (gpu_of(queue).hopper && !bfloat) {
            return attend_by_warpgroups<Shape>(queue, grid, job);
        }
    }
    return launch(queue, bfloat ? attention_kernel<Shape, true> : attention_kernel<Shape, false>,
                  grid, job);
}

template <typename Shape>
hx_status run_shape(hx_queue *queue, const hx_attention_args &args) {
    /* F16 can't hold every BF16 value, so a BF16 cache is multiplied as BF16. */
    const bool bfloat = args.k.type == HX_BF16 || args.v.type == HX_BF16;
    Attention job = {args};
    job.group = Divisor::of(args.heads / args.kv_heads);
    job.kv_heads = Divisor::of(args.kv_heads);
    job.row_tiles = Divisor::of(
        hx_ceil_div(hx_min(args.max_queries, args.total_queries) * job.group.value, Shape::ROWS));
    job.page_bits = args.page_table && args.page_size ? __builtin_ctzll(args.page_size) : 0;
    job.v_is_k = is_view_of_keys(args);
    job.plain_k = is_plain(args.k, bfloat);
    job.plain_v = is_plain(args.v, bfloat);

    const int64_t blocks = args.sequences * args.kv_heads * job.row_tiles.value;

    const int splits = choose_splits(args, blocks, Shape::KEYS, 2 * gpu_of(queue).multiprocessors);
    job.splits = Divisor::of(splits);
    hx_arena arena = queue->workspace;
    if (splits > 1) {
        const int64_t part_rows = splits * args.total_queries * args.heads;
        job.part_outputs = HX_ARENA_ARRAY(&arena, float, part_rows *args.value_size);
        job.part_log_sum_exp = HX_ARENA_ARRAY(&arena, float, part_rows);
    }
    HX_TRY(hx_queue_claim(queue, &arena));

    const Grid grid = {blocks * splits, ATTENTION_THREADS, Shape::SHARED_BYTES};
    HX_TRY(attend<Shape>(queue, grid, job, bfloat));
    return splits > 1 ? merge_parts(queue, merge_of(job)) : HX_OK;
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
