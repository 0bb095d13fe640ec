/* Which queries and keys a block of an attention kernel takes.
 *
 * GQA packing: the queries of a GQA group form the rows of one matrix, query by query, so
 * those heads read each key once between them, in decode as in prefill. */
#ifndef HX_KERNEL_CUDA_ATTENTION_BLOCK_CUH
#define HX_KERNEL_CUDA_ATTENTION_BLOCK_CUH

#include "kernel/cuda/attention/attention.cuh"

namespace hx {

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
        sequence = blockIdx.x;
        kv_head = job.kv_heads.split_off(sequence);
        split = job.splits.split_off(sequence);
        first_row = (job.row_tiles.value - 1 - job.row_tiles.split_off(sequence)) * tile_rows;
    }

    HX_DEVICE void read_lengths(const Attention &job) {
        const hx_attention_args &args = job.args;
        const int32_t *starts = args.query_starts;
        key_count = args.key_counts ? args.key_counts[sequence] : (int)args.max_keys;
        first_query = starts ? starts[sequence] : sequence * (int)args.max_queries;
        const int queries = starts ? starts[sequence + 1] - first_query : (int)args.max_queries;
        key_count = max(min(key_count, (int)args.max_keys), 0);
        rows = queries * job.group.value;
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
        const int top_query = job.group.divide(first_row);
        const int bottom_query = job.group.divide(min(first_row + tile_rows, rows) - 1);
        const int start = first_seen(job, top_query) & (job.args.exact ? -tile_keys : -1);
        const int end = end_seen(job, bottom_query);
        const int tiles = (end - start + tile_keys - 1) / tile_keys;
        const int share = job.args.exact && !job.args.window
                              ? EXACT_SPLIT_KEYS
                              : job.splits.divide(tiles + job.splits.value - 1) * tile_keys;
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

    HX_DEVICE QueryRow(const Attention &job, const AttentionBlock &block, int row) {
        query = min(block.first_row + row, block.rows - 1);
        head = block.kv_head * job.group.value + job.group.split_off(query);
    }

    HX_DEVICE char *in(const hx_tensor &tensor, const AttentionBlock &block) const {
        return hx_tensor_head(&tensor, block.batch, block.first_token + query, head);
    }

    template <typename Shape>
    HX_DEVICE float sink(const Attention &job, const AttentionBlock &block) const {
        return sink_score<Shape::BIASED>(job, block.split, block.first_query + query, head);
    }

    HX_DEVICE ResultRow result(const Attention &job, const AttentionBlock &block) const {
        return {job, block.split, block.first_query + query, head, in(job.args.output, block)};
    }
};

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

} // namespace hx

#endif
