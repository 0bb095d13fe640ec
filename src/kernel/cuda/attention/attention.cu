/* Plans flash attention: which kernel, and how many ways to split the keys. */
#include "kernel/cuda/attention/attention.cuh"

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

Attention describe(const hx_attention_args &args, const hx_distance_bias *bias) {
    Attention job = {args};
    job.bias = bias ? *bias : hx_distance_bias{};
    job.group = Divisor::of(args.heads / args.kv_heads);
    job.kv_heads = Divisor::of(args.kv_heads);
    job.page_bits = args.page_table && args.page_size ? __builtin_ctzll(args.page_size) : 0;
    job.bfloat = args.k.type == HX_BF16 || args.v.type == HX_BF16;
    job.v_is_k = is_view_of_keys(args);
    job.plain_k = is_plain(args.k, job.bfloat);
    job.plain_v = is_plain(args.v, job.bfloat);
    job.plain_scores = has_plain_scores(args);
    return job;
}

int64_t most_keys_seen(const hx_attention_args &args) {
    return args.window ? hx_min(args.max_keys, args.window + args.max_queries) : args.max_keys;
}

/* Flash decoding: splits the keys until there are about as many blocks as keep the card busy. A
 * cluster saves the merge's launch, which is worth more than further splits until each has many
 * keys. */
void choose_splits(Attention &job, const AttentionKernel &kernel, const Gpu &gpu, int64_t blocks) {
    constexpr int MAX_SPLITS = 128;
    constexpr int FEW_KEYS = 256, MANY_KEYS = 1024;
    const int64_t keys = most_keys_seen(job.args);
    if (job.args.exact) {
        job.splits =
            Divisor::of(job.args.window ? 1 : hx_max(hx_ceil_div(keys, EXACT_SPLIT_KEYS), 1));
        return;
    }
    const bool may_cluster = gpu.has.clusters && kernel.can_cluster;
    /* Lengths differ in a large batch, and the rest would wait for the longest. */
    const int64_t least = may_cluster && keys > MANY_KEYS ? 2 : 1;
    const int64_t room = hx_max(kernel.residents * gpu.multiprocessors / hx_max(blocks, 1), least);
    const int64_t splits = hx_min(hx_min(room, hx_ceil_div(keys, kernel.keys)), MAX_SPLITS);
    int cluster = MOST_CLUSTER_SPLITS;
    while (cluster > room) {
        cluster /= 2;
    }
    job.clustered =
        may_cluster && splits > 1 && (keys <= FEW_KEYS * cluster || 4 * cluster >= 3 * splits);
    job.splits = Divisor::of(job.clustered ? cluster : hx_max(splits, 1));
}

AttentionKernel choose_kernel(const Attention &job, const Gpu &gpu) {
    if (job.args.exact) {
        return general_attention(job);
    }
    AttentionKernel kernel = decode_attention(job);
    if (!kernel.entry && gpu.has.wgmma) {
        kernel = warpgroup_attention(job);
    }
    return kernel.entry ? kernel : general_attention(job);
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

hx_status rope_keys(hx_queue *queue, hx_rope_args args) {
    args.q_heads = 0;
    return rope(queue, &args);
}

} // namespace

/* `rope_args` may be NULL. */
hx_status rope_and_attention(hx_queue *queue, const hx_rope_args *rope_args,
                             const hx_attention_args *attention_args,
                             const hx_distance_bias *bias) {
    RopeAttention job = {describe(*attention_args, bias)};
    const hx_attention_args &args = job.args;
    const AttentionKernel kernel = choose_kernel(job, gpu_of(queue));
    const int64_t queries = hx_min(args.max_queries, args.total_queries);
    job.head_tiles = Divisor::of(hx_ceil_div(job.group.value, kernel.rows));
    job.row_tiles =
        Divisor::of(kernel.parts_queries ? queries * job.head_tiles.value
                                         : hx_ceil_div(queries * job.group.value, kernel.rows));
    const int64_t blocks = args.sequences * args.kv_heads * job.row_tiles.value;
    choose_splits(job, kernel, gpu_of(queue), blocks);
    const int splits = job.splits.value;

    hx_arena arena = queue->workspace;
    const bool needs_merge = splits > 1 && !job.clustered;
    if (needs_merge) {
        const int64_t part_rows = splits * args.total_queries * args.heads;
        job.part_outputs = HX_ARENA_ARRAY(&arena, float, part_rows *args.value_size);
        job.part_log_sum_exp = HX_ARENA_ARRAY(&arena, float, part_rows);
    }
    HX_TRY(hx_queue_claim(queue, &arena));

    const Grid grid = {blocks * splits, kernel.threads, (size_t)kernel.shared_bytes};
    const int cluster = job.clustered ? splits : 1;
    if (rope_args && fuse_rope(job, kernel, *rope_args)) {
        HX_TRY(kernel.rotates_only_queries ? rope_keys(queue, *rope_args) : HX_OK);
        HX_TRY(launch_in_clusters(queue, kernel.entry_with_rope, grid, cluster, job));
    } else {
        HX_TRY(rope_args ? rope(queue, rope_args) : HX_OK);
        HX_TRY(launch_in_clusters<Attention>(queue, kernel.entry, grid, cluster, job));
    }
    return needs_merge ? merge_parts(queue, merge_of(job)) : HX_OK;
}

hx_status attention(hx_queue *queue, const hx_attention_args *args, const hx_distance_bias *bias) {
    return rope_and_attention(queue, nullptr, args, bias);
}

} // namespace hx
