/* The indexer, which ranks a block by counting those that beat it. */
#include <math.h>

#include "kernel/ref/reference.h"

static void store_keys(hx_queue *queue, const hx_index_blocks_args *args, int32_t sequence,
                       int64_t token) {
    const int64_t size = args->rope.head_size;
    const int32_t position = args->rope.positions[token];
    double values[HX_MAX_INDEX_SIZE];
    hx_ref_read(HX_F32, hx_tensor_head(&args->rope.k, 0, token, 0), values, size);
    hx_ref_write(HX_F16, values, hx_token_key(args, sequence, position), size);
    if ((position + 1) % args->block_size != 0) {
        return;
    }
    const int32_t first = position + 1 - (int32_t)args->block_size;
    float key[HX_MAX_INDEX_SIZE];
    for (int64_t i = 0; i < size; i++) {
        double sum = 0;
        for (int32_t member = first; member <= position; member++) {
            sum += hx_ref_get(HX_F16, hx_token_key(args, sequence, member), i);
        }
        key[i] = (float)(sum / (double)args->block_size);
    }
    hx_rope_args rope = args->rope;
    rope.k = (hx_tensor){.data = key};
    rope.tokens = 1;
    rope.q_heads = 0;
    rope.positions = &first;
    hx_ref_rope(queue, &rope);
    hx_ref_read(HX_F32, key, values, size);
    hx_ref_write(HX_F16, values, hx_block_key(args, sequence, first / (int32_t)args->block_size),
                 size);
}

static double score_of(const hx_index_blocks_args *args, int64_t token, const uint16_t *stored) {
    const int64_t size = args->rope.head_size;
    double key[HX_MAX_INDEX_SIZE];
    double query[HX_MAX_INDEX_SIZE];
    double score = 0;
    hx_ref_read(HX_F16, stored, key, size);
    for (int64_t head = 0; head < args->rope.q_heads; head++) {
        hx_ref_read(HX_F32, hx_tensor_head(&args->rope.q, 0, token, head), query, size);
        score += fmax(hx_ref_dot(query, key, size), 0);
    }
    return score;
}

static void pick_blocks(const hx_index_blocks_args *args, int32_t sequence, int64_t token,
                        double *scores) {
    const int32_t blocks = hx_whole_blocks(args, token);
    int32_t *next = args->block_table + token * (args->top_blocks + 1);
    for (int32_t block = 0; block < blocks; block++) {
        scores[block] = score_of(args, token, hx_block_key(args, sequence, block));
    }
    for (int32_t block = 0; block < blocks; block++) {
        int64_t rank = 0;
        for (int32_t other = 0; other < blocks && rank < args->top_blocks; other++) {
            rank += other < block ? scores[other] >= scores[block] : scores[other] > scores[block];
        }
        if (rank < args->top_blocks) {
            *next++ = hx_block_entry(args, sequence, block);
        }
    }
    hx_finish_block_table(args, sequence, token);
}

hx_status hx_ref_index_blocks(hx_queue *queue, const hx_index_blocks_args *args) {
    hx_arena arena = queue->workspace;
    double *scores = HX_ARENA_ARRAY(&arena, double, args->max_keys / args->block_size);
    HX_TRY(hx_queue_claim(queue, &arena));
    hx_rope_args queries = args->rope;
    queries.k_heads = 0;
    HX_TRY(args->block_table ? hx_ref_rope(queue, &queries) : HX_OK);
    for (int32_t sequence = 0; sequence < args->sequences; sequence++) {
        for (int64_t token = args->query_starts[sequence]; token < args->query_starts[sequence + 1];
             token++) {
            store_keys(queue, args, sequence, token);
            if (args->block_table) {
                pick_blocks(args, sequence, token, scores);
            }
        }
    }
    return HX_OK;
}
