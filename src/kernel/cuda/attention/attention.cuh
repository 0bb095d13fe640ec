/* What the attention kernels share. */
#ifndef HX_KERNEL_CUDA_ATTENTION_ATTENTION_CUH
#define HX_KERNEL_CUDA_ATTENTION_ATTENTION_CUH

#include "kernel/cuda/launch.cuh"
#include "kernel/cuda/values.cuh"
#include "kernel/rope_speeds.h"

namespace hx {

constexpr int MOST_FUSED_ROTARY_DIM = 128;

/* In decode attention, a warp multiplies so many heads by a tile of so many keys. */
constexpr int DECODE_HEADS = 8, TILE_KEYS = 16;

/* A head of 16-bit values in shared memory. The padding keeps rows in different banks. */
__host__ __device__ constexpr int padded_head_bytes(int size) {
    return 2 * size + 16;
}

/* What RoPE does to the heads of a new token, given its angles. */
struct HeadRope {
    hx_norm q_norm, k_norm, v_norm;
    const int32_t *positions, *cache_slots;
    int rotary_dim;
    bool neox;
    hx_temperature temperature;
};

/* RoPE for a kernel to do. The decode kernel also writes each sequence's one new token to the
 * cache. */
struct FusedRope : HeadRope {
    hx_tensor k, v; /* F32, like q */
    float magnitude;
    uint64_t speeds[MOST_FUSED_ROTARY_DIM / 2];
};

struct Attention {
    hx_attention_args args;
    Divisor group; /* the GQA group: heads for each KV head */
    Divisor kv_heads;
    Divisor row_tiles;
    Divisor head_tiles; /* of one query's GQA group, in the decode kernel */
    Divisor splits;
    int page_bits;
    bool bfloat;  /* F16 can't hold every BF16 value, so a BF16 cache is multiplied as BF16 */
    bool v_is_k;  /* V is the start of K, so one copy serves as both */
    bool plain_k; /* K can be copied as it is: aligned, and of the tensor cores' type */
    bool plain_v;
    bool plain_scores;   /* a score is just a product times a positive scale */
    bool clustered;      /* the splits of a row form a cluster, and merge their own results */
    float *part_outputs; /* [splits, all queries, heads, value_size], if a merge follows */
    float *part_log_sum_exp;
    hx_distance_bias bias; /* if it has weights; only kernels that are BIASED read it */
};

/* Only a kernel that does RoPE takes the whole as its argument. */
struct RopeAttention : Attention {
    FusedRope rope;
};

/* A kernel, and what each of its blocks takes on. Three families offer one; where a family has
 * none for a job, `entry` is NULL. */
struct AttentionKernel {
    void (*entry)(Attention, uint64_t *);
    int rows; /* queries times heads */
    int keys; /* the fewest that are worth a block */
    int threads;
    int shared_bytes;
    int residents; /* how many blocks it takes to keep a multiprocessor busy */
    bool can_cluster;
    bool parts_queries; /* each query has blocks of its own */
    void (*entry_with_rope)(RopeAttention, uint64_t *);
    bool rotates_only_queries; /* in that entry, which takes whole heads of the largest size */
};

AttentionKernel decode_attention(const Attention &job);
bool can_fuse_rope(const hx_rope_args &rope, const hx_attention_args &args);
HeadRope head_rope_of(const hx_rope_args &rope);
/* Fills in the job's RoPE, if the kernel can do it. */
bool fuse_rope(RopeAttention &job, const AttentionKernel &kernel, const hx_rope_args &rope);
AttentionKernel warpgroup_attention(const Attention &job);
AttentionKernel general_attention(const Attention &job);

/* The decode kernel can merge a power of two of splits in a cluster, up to this many. */
constexpr int MOST_CLUSTER_SPLITS = 8;

/* Up to this many rows for each KV head, warps do better to divide the keys than the rows. */
inline bool has_few_rows(const Attention &job) {
    return job.args.exact || job.args.max_queries * job.group.value <= 48;
}

/* The keys of a split in an exact job. One with a window is not split. */
constexpr int EXACT_SPLIT_KEYS = 1024;

inline bool has_plain_scores(const hx_attention_args &args) {
    return args.scale > 0 && args.soft_cap == 0 && !args.alibi_slopes && !args.mask.data;
}

inline bool is_aligned(const hx_tensor &tensor, int bytes) {
    const uintptr_t placement = reinterpret_cast<uintptr_t>(tensor.data) | tensor.batch_stride |
                                tensor.token_stride | tensor.head_stride;
    return placement % bytes == 0;
}

inline bool has_aligned_quads(const hx_tensor &tensor) {
    return is_aligned(tensor, tensor.type == HX_F32 ? 16 : 8);
}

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

/* What turns values weighted by a total of `sum` into their mean, or into 0 if there were none. */
HX_DEVICE float mean_factor(float sum) {
    return sum == 0 ? 0 : __fdividef(1, sum);
}

/* A head's sink as a score in base 2. Only the first split counts it. */
template <bool BIASED>
HX_DEVICE float sink_score(const Attention &job, int split, int query, int head) {
    if constexpr (BIASED) {
        return split == 0 ? hx_bias_sink(&job.bias, query, head) * LOG2_E : -INFINITY;
    }
    return job.args.sinks && split == 0 ? job.args.sinks[head] * LOG2_E : -INFINITY;
}

/* The bias by distance is one more step of the product of queries and keys. These give a lane's two
 * registers of either operand, in F16. Both order the 16 terms in the same way, which is all that
 * the product needs. */
HX_DEVICE uint2 bias_weights(const Attention &job, int query, int head) {
    return pack_quad<false>(
        load_aligned_quad(hx_bias_weights(&job.bias, query, head), HX_F32, lane_id() % 4 * 4));
}

HX_DEVICE uint2 bias_profile(const Attention &job, int distance) {
    if ((uint32_t)distance >= (uint32_t)job.bias.extent) {
        return {};
    }
    return pack_quad<false>(
        load_aligned_quad(job.bias.profiles, HX_F32, distance * HX_BIAS_RANK + lane_id() % 4 * 4));
}

/* Where one split's result for one query and head goes: to the output, or to the merge. */
struct ResultRow {
    void *values;
    hx_type type;
    float *log_sum_exp; /* may be NULL */

    ResultRow() = default;

    /* `query` counts through all sequences. */
    HX_DEVICE ResultRow(const Attention &job, int split, int query, int head, char *output) {
        const hx_attention_args &args = job.args;
        const bool partial = job.part_outputs;
        const int64_t index =
            ((partial ? split : 0) * args.total_queries + query) * args.heads + head;
        float *log_sum_exps = partial ? job.part_log_sum_exp : args.log_sum_exp;
        values = partial ? static_cast<void *>(job.part_outputs + index * args.value_size) : output;
        type = partial ? HX_F32 : args.output.type;
        log_sum_exp = log_sum_exps ? log_sum_exps + index : nullptr;
    }

    HX_DEVICE void set_log_sum_exp(float top, float sum) const {
        if (log_sum_exp) {
            *log_sum_exp = (top + __log2f(sum)) * LN_2;
        }
    }
};

} // namespace hx

#endif
