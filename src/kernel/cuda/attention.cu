/* Plans flash attention: which kernel, and how many ways to split the keys. */
#include "kernel/cuda/attention.cuh"

namespace hx {
namespace {

bool is_plain(const hx_tensor &cache, bool bfloat) {
    return cache.type == (bfloat ? HX_BF16 : HX_F16) && is_aligned(cache, 16);
}

bool is_view_of_keys(const hx_attention_args &args) {
    const hx_tensor &k = args.k, &v = args.v;
    return v.data == k.data && v.type == k.type && v.batch_stride == k.batch_stride &&
           v.token_stride == k.token_stride && v.head_stride == k.head_stride &&
           args.value_size <= args.key_size;
}

Attention describe(const hx_attention_args &args) {
    Attention job = {args};
    job.group = Divisor::of(args.heads / args.kv_heads);
    job.kv_heads = Divisor::of(args.kv_heads);
    job.page_bits = args.page_table && args.page_size ? __builtin_ctzll(args.page_size) : 0;
    job.bfloat = args.k.type == HX_BF16 || args.v.type == HX_BF16;
    job.v_is_k = is_view_of_keys(args);
    job.plain_k = is_plain(args.k, job.bfloat);
    job.plain_v = is_plain(args.v, job.bfloat);
    job.plain_scores =
        args.scale > 0 && args.soft_cap == 0 && !args.alibi_slopes && !args.mask.data;
    return job;
}

int64_t most_keys_seen(const hx_attention_args &args) {
    return args.window ? hx_min(args.max_keys, args.window + args.max_queries) : args.max_keys;
}

/* Splits the keys until there are about as many blocks as keep the card busy. */
int choose_splits(const Gpu &gpu, const AttentionKernel &kernel, int64_t blocks, int64_t keys) {
    constexpr int MAX_SPLITS = 128;
    const int64_t room = kernel.residents * gpu.multiprocessors / hx_max(blocks, 1);
    return (int)hx_max(1, hx_min(hx_min(room, hx_ceil_div(keys, kernel.keys)), MAX_SPLITS));
}

/* A cluster saves the merge's launch, which is worth more than further splits until the keys are
 * many. */
bool suits_clusters(const Gpu &gpu, int64_t blocks, int64_t keys, int splits) {
    constexpr int MOST_KEYS = 2048;
    return gpu.hopper && splits > 1 && blocks * CLUSTER_SPLITS <= 2 * gpu.multiprocessors &&
           (keys <= MOST_KEYS || splits <= CLUSTER_SPLITS);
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

} // namespace

hx_status attention(hx_queue *queue, const hx_attention_args *args) {
    const Gpu &gpu = gpu_of(queue);
    Attention job = describe(*args);
    AttentionKernel kernel = decode_attention(job);
    const bool can_cluster = kernel.entry;
    if (!kernel.entry && gpu.hopper) {
        kernel = warpgroup_attention(job);
    }
    if (!kernel.entry) {
        kernel = general_attention(job);
    }

    const int64_t rows = hx_min(args->max_queries, args->total_queries) * job.group.value;
    job.row_tiles = Divisor::of(hx_ceil_div(rows, kernel.rows));
    const int64_t blocks = args->sequences * args->kv_heads * job.row_tiles.value;
    const int64_t keys = most_keys_seen(*args);
    const int splits = choose_splits(gpu, kernel, blocks, keys);
    job.clustered = can_cluster && suits_clusters(gpu, blocks, keys, splits);
    job.splits = Divisor::of(job.clustered ? CLUSTER_SPLITS : splits);

    hx_arena arena = queue->workspace;
    const bool needs_merge = splits > 1 && !job.clustered;
    if (needs_merge) {
        const int64_t part_rows = splits * args->total_queries * args->heads;
        job.part_outputs = HX_ARENA_ARRAY(&arena, float, part_rows * args->value_size);
        job.part_log_sum_exp = HX_ARENA_ARRAY(&arena, float, part_rows);
    }
    HX_TRY(hx_queue_claim(queue, &arena));

    const Grid grid = {blocks * job.splits.value, kernel.threads, (size_t)kernel.shared_bytes};
    HX_TRY(launch_in_clusters(queue, kernel.entry, grid, job.clustered ? CLUSTER_SPLITS : 1, job));
    return needs_merge ? merge_parts(queue, merge_of(job)) : HX_OK;
}

} // namespace hx
