/* Which queries and keys a block of the attention kernel takes, and how they reach shared memory.
 *
 * The queries of the heads that share a KV head form the rows of one matrix, query by query, so
 * those heads read each key once between them, in decode as in prefill. */
#ifndef HX_KERNEL_CUDA_ATTENTION_TILES_CUH
#define HX_KERNEL_CUDA_ATTENTION_TILES_CUH

#include "kernel/cuda/attention.cuh"
#include "kernel/cuda/unpack.cuh"

namespace hx {

constexpr int ATTENTION_THREADS = 4 * WARP;

struct Attention {
    hx_attention_args args;
    int group; /* heads for each KV head */
    int row_tiles;
    int splits;
    int page_bits;
    bool v_is_k;  /* V is the start of K, so one copy serves as both */
    bool plain_k; /* K can be copied as it is: aligned, and of the tensor cores' type */
    bool plain_v;
    float *part_outputs; /* [splits, all queries, heads, value_size], if keys are split */
    float *part_log_sum_exp;
};

/* The geometry of a block. Its four warps divide the rows, or else the keys and the values. Heads
 * smaller than KEY_SIZE or VALUE_SIZE are padded with zeros. */
template <int KEY_SIZE_, int VALUE_SIZE_, int ROWS_, int KEYS_, int VALUE_WARPS_ = 1>
struct AttentionShape {
    static constexpr int KEY_SIZE = KEY_SIZE_;
    static constexpr int VALUE_SIZE = VALUE_SIZE_;
    static constexpr int ROWS = ROWS_;
    static constexpr int KEYS = KEYS_;
    static constexpr int ROW_WARPS = ROWS == 16 ? 1 : 4;
    static constexpr int VALUE_WARPS = VALUE_WARPS_;
    static constexpr int KEY_WARPS = 4 / ROW_WARPS / VALUE_WARPS;
    static constexpr int WARP_ROWS = ROWS / ROW_WARPS;
    static constexpr int WARP_KEYS = KEYS / KEY_WARPS;
    static constexpr int WARP_VALUES = VALUE_SIZE / VALUE_WARPS;

    static constexpr int STRIDE =
        2 * KEY_SIZE + 16; /* bytes; the padding spreads rows over banks */
    static constexpr int SHARED_BYTES = (ROWS + 2 * KEYS) * STRIDE;
    static_assert(SHARED_BYTES <= PORTABLE_SHARED_BYTES);
};

struct AttentionBlock {
    int sequence, kv_head, split;
    int first_row, rows;    /* `rows` counts all of the sequence's */
    int batch, first_token; /* where the sequence's queries lie in q */
    int first_query;        /* its place among all queries */
    int first_position;     /* of its first query */
    int key_count;
    int first_key, end_key; /* that this block visits */
    int open_from, open_to; /* keys that each of its rows sees */

    /* Later rows see more keys, so they start first. */
    HX_DEVICE AttentionBlock(const Attention &job, int tile_rows) {
        unsigned rest = blockIdx.x;
        const auto next = [&rest](unsigned count) {
            const unsigned index = rest % count;
            rest /= count;
            return (int)index;
        };
        kv_head = next((unsigned)job.args.kv_heads);
        split = next(job.splits);
        first_row = (job.row_tiles - 1 - next(job.row_tiles)) * tile_rows;
        sequence = (int)rest;
    }

    HX_DEVICE void read_lengths(const Attention &job) {
        const hx_attention_args &args = job.args;
        const int32_t *starts = args.query_starts;
        key_count = args.key_counts ? args.key_counts[sequence] : (int)args.max_keys;
        first_query = starts ? starts[sequence] : sequence * (int)args.max_queries;
        const int queries = starts ? starts[sequence + 1] - first_query : (int)args.max_queries;
        key_count = max(min(key_count, (int)args.max_keys), 0);
        rows = queries * job.group;
        batch = starts ? 0 : sequence;
        first_token = starts ? first_query : 0;
        first_position = key_count - queries;
    }

    HX_DEVICE int first_seen(const Attention &job, int query) const {
        return job.args.window ? max(first_position + query + 1 - (int)job.args.window, 0) : 0;
    }

    HX_DEVICE int end_seen(const Attention &job, int query) const {
        return job.args.causal ? max(first_position + query + 1, 0) : key_count;
    }

    /* Shares the visible keys out among the splits, in whole tiles. */
    HX_DEVICE void choose_keys(const Attention &job, int tile_rows, int tile_keys) {
        const int top_query = first_row / job.group;
        const int bottom_query = (min(first_row + tile_rows, rows) - 1) / job.group;
        const int start = first_seen(job, top_query);
        const int end = end_seen(job, bottom_query);
        const int tiles = (end - start + tile_keys - 1) / tile_keys;
        const int share = (tiles + job.splits - 1) / job.splits * tile_keys;
        first_key = start + split * share;
        end_key = min(first_key + share, end);
        open_from = first_seen(job, bottom_query);
        open_to = end_seen(job, top_query);
    }
};

/* One row of the block's matrix. Rows past the last repeat it, and are never written. */
struct QueryRow {
    int query;
    int head;
    bool real;

    HX_DEVICE QueryRow(const Attention &job, const AttentionBlock &block, int row) {
        real = block.first_row + row < block.rows;
        const int index = min(block.first_row + row, block.rows - 1);
        query = index / job.group;
        head = block.kv_head * job.group + index - query * job.group;
    }

    HX_DEVICE char *in(const hx_tensor &tensor, const AttentionBlock &block) const {
        return hx_tensor_head(&tensor, block.batch, block.first_token + query, head);
    }
};

constexpr int ROW_LOADERS = 8; /* threads that copy one row */

template <typename Shape, bool BFLOAT>
HX_DEVICE void load_queries(char *tile, const Attention &job, const AttentionBlock &block) {
    const hx_attention_args &args = job.args;
    for (int row = threadIdx.x / ROW_LOADERS; row < Shape::ROWS;
         row += ATTENTION_THREADS / ROW_LOADERS) {
        const char *query = QueryRow(job, block, row).in(args.q, block);
        uint2 *target = reinterpret_cast<uint2 *>(tile + row * Shape::STRIDE);
        const int own = threadIdx.x % ROW_LOADERS;
        if (args.q.type == HX_F32 && args.key_size == Shape::KEY_SIZE &&
            holds_aligned_quads(query, HX_F32)) {
            /* Without branches between them, the loads are in flight together. */
#pragma unroll
            for (int i = 0; i < Shape::KEY_SIZE / 4; i += ROW_LOADERS) {
                target[own + i] =
                    pack_quad<BFLOAT>(load_aligned_quad(query, HX_F32, 4 * (own + i)));
            }
            continue;
        }
        for (int quad = own; quad < Shape::KEY_SIZE / 4; quad += ROW_LOADERS) {
            target[quad] =
                pack_quad<BFLOAT>(load_quad(query, args.q.type, 4 * quad, (int)args.key_size));
        }
    }
}

HX_DEVICE const char *cached_head(const hx_tensor &cache, const Attention &job,
                                  const AttentionBlock &block, int key) {
    const hx_attention_args &args = job.args;
    if (!args.page_table) {
        return hx_tensor_head(&cache, block.sequence, key, block.kv_head);
    }
    const int page =
        args.page_table[block.sequence * args.pages_per_sequence + (key >> job.page_bits)];
    return hx_tensor_head(&cache, page, key & ((int)args.page_size - 1), block.kv_head);
}

template <bool BFLOAT, typename Block>
HX_DEVICE void convert_block(uint4 *target, const Block &block) {
    const auto group = unpack(block, 0);
    const auto pair = [&](int i) {
        return pack_pair<BFLOAT>(group.value(2 * i), group.value(2 * i + 1));
    };
#pragma unroll
    for (int i = 0; i < 4; i++) {
        target[i] = {pair(4 * i), pair(4 * i + 1), pair(4 * i + 2), pair(4 * i + 3)};
    }
}

/* Converts 32 values of a cached head to the tensor cores' type. A NULL head gives zeros. */
template <bool BFLOAT>
HX_DEVICE void convert_group(char *target, const char *head, hx_type type, int group, int size) {
    const bool inside = head && group * GROUP < size;
    if (inside && type == HX_Q8_0) {
        convert_block<BFLOAT>(reinterpret_cast<uint4 *>(target),
                              reinterpret_cast<const hx_block_q8_0 *>(head)[group]);
    } else if (inside && type == HX_Q4_0) {
        convert_block<BFLOAT>(reinterpret_cast<uint4 *>(target),
                              reinterpret_cast<const hx_block_q4_0 *>(head)[group]);
    } else {
#pragma unroll 1
        for (int i = 0; i < GROUP / 4; i++) {
            const Quad values =
                inside ? load_quad(head, type, group * GROUP + 4 * i, size) : Quad{};
            reinterpret_cast<uint2 *>(target)[i] = pack_quad<BFLOAT>(values);
        }
    }
}

/* Starts filling a tile of K or V, SIZE wide, from `first_key` on. Whatever lies past the keys or
 * past the head becomes zeros, without being read. */
template <typename Shape, int SIZE, bool BFLOAT>
HX_DEVICE void load_cache_tile(char *tile, const hx_tensor &cache, int size, bool plain,
                               const Attention &job, const AttentionBlock &block, int first_key) {
    if (!plain) {
        constexpr int GROUPS = SIZE / GROUP;
#pragma unroll 1
        for (int i = threadIdx.x; i < Shape::KEYS * GROUPS; i += ATTENTION_THREADS) {
            const int key = first_key + i / GROUPS;
            const char *head = key < block.end_key ? cached_head(cache, job, block, key) : nullptr;
            convert_group<BFLOAT>(tile + i / GROUPS * Shape::STRIDE + i % GROUPS * 2 * GROUP, head,
                                  cache.type, i % GROUPS, size);
        }
        return;
    }
    constexpr int ROWS_AT_ONCE = ATTENTION_THREADS / ROW_LOADERS;
    const int own_row = threadIdx.x / ROW_LOADERS;
    const char *heads[Shape::KEYS / ROWS_AT_ONCE];
#pragma unroll
    for (int i = 0; i < Shape::KEYS / ROWS_AT_ONCE; i++) {
        heads[i] = cached_head(cache, job, block,
                               min(first_key + own_row + i * ROWS_AT_ONCE, block.end_key - 1));
    }
#pragma unroll
    for (int i = 0; i < Shape::KEYS / ROWS_AT_ONCE; i++) {
        const int row = own_row + i * ROWS_AT_ONCE;
        const int bytes = first_key + row < block.end_key ? 2 * size : 0;
#pragma unroll
        for (int first = 0; first < 2 * SIZE; first += 16 * ROW_LOADERS) {
            const int offset = first + 16 * (threadIdx.x % ROW_LOADERS);
            if (offset < 2 * SIZE) {
                copy_async(tile + row * Shape::STRIDE + offset,
                           heads[i] + (offset < bytes ? offset : 0), offset < bytes ? 16 : 0);
            }
        }
    }
}

} // namespace hx

#endif
