/* What attention's scheduling and its arithmetic share.
 *
 * A row is one head of one query. Keys are cut into segments at fixed positions; a row's softmax
 * over each segment is taken alone, and the segments are folded together in order. So a row gets
 * the same bits whether one thread or many take its segments, and whatever rows stand beside it. */
#ifndef HX_KERNEL_CPU_ATTENTION_H
#define HX_KERNEL_CPU_ATTENTION_H

#include "kernel/cpu/cpu.h"

/* Online softmax: sums of exp(score - largest), and of the same times each value. */
typedef struct hx_average {
    float largest; /* -infinity if there were no scores, and then `sums` may hold anything */
    float total;
    _Alignas(HX_CACHE_LINE) float sums[]; /* the value size, rounded up to HX_KEY_TILE */
} hx_average;

static inline int64_t hx_average_bytes(int64_t value_size) {
    return (int64_t)sizeof(hx_average) + hx_round_up(value_size, HX_KEY_TILE) * 4;
}

/* Averages that stand `stride` bytes apart. */
typedef struct hx_averages {
    char *base;
    int64_t stride;
} hx_averages;

static inline hx_average *hx_average_at(hx_averages averages, int64_t index) {
    return (hx_average *)(averages.base + index * averages.stride);
}

/* Rows of one sequence and one GQA group. They share a KV head, so its keys and values are
 * converted once for all of them. */
typedef struct hx_query_block {
    const hx_cpu_table *table;
    const hx_attention_args *args;
    const hx_distance_bias *bias; /* or NULL */
    int64_t sequence;
    int64_t first_query; /* the sequence's, among those of the whole batch */
    int64_t queries;     /* the sequence's */
    int64_t keys;
    int64_t kv_head;
    int64_t group_size; /* the query heads in its GQA group */
    int64_t first_row;  /* counted as query * group_size + head in the group */
    int64_t rows;
} hx_query_block;

typedef struct hx_key_range {
    int64_t first;
    int64_t end;
} hx_key_range;

/* One thread's scratch memory. */
typedef struct hx_attention_scratch {
    float *q;      /* [rows, HX_QUERY_STRIDE], times the scale */
    float *scores; /* [rows, HX_SCORE_STRIDE] */
    void *tile;
} hx_attention_scratch;

static inline int64_t hx_query_of(const hx_query_block *block, int64_t row) {
    return (uint32_t)(block->first_row + row) / (uint32_t)block->group_size;
}

static inline int64_t hx_head_of(const hx_query_block *block, int64_t row) {
    return block->kv_head * block->group_size +
           (uint32_t)(block->first_row + row) % (uint32_t)block->group_size;
}

/* Where a row is in q, the output or the mask. */
static inline char *hx_row_in(const hx_tensor *tensor, const hx_query_block *block, int64_t row) {
    const int64_t query = hx_query_of(block, row);
    const int64_t head = hx_head_of(block, row);
    return block->args->query_starts ? hx_tensor_head(tensor, 0, block->first_query + query, head)
                                     : hx_tensor_head(tensor, block->sequence, query, head);
}

/* The keys that any of a query block's rows can see. */
hx_key_range hx_visible_keys(const hx_query_block *block);

/* Takes each row's average over some keys of one segment. */
void hx_attend_segment(const hx_query_block *block, hx_key_range keys,
                       const hx_attention_scratch *scratch, hx_averages results);

#endif
