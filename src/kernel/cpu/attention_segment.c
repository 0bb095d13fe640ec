/* Attention over one segment of keys: two small matrix products with a softmax between them. */
#include <string.h>

#include "kernel/cpu/attention.h"

typedef struct segment {
    const hx_query_block *block;
    const hx_attention_scratch *scratch;
    hx_key_range keys;
    int64_t base;  /* the key of a row's first score: the start of the first tile */
    int64_t width; /* scores in a row: whole tiles */
    /* From `base` on. Keys outside the range may have no memory, so their neighbours stand in. */
    const char *k_rows[HX_SEGMENT_KEYS];
    const char *v_rows[HX_SEGMENT_KEYS];
} segment;

static int64_t position_of(const hx_query_block *block, int64_t row) {
    return block->keys - block->queries + hx_query_of(block, row);
}

static hx_key_range keys_of_row(const hx_query_block *block, int64_t row) {
    const hx_attention_args *args = block->args;
    const int64_t end = args->causal ? hx_max(position_of(block, row) + 1, 0) : block->keys;
    return (hx_key_range){args->window ? hx_max(end - args->window, 0) : 0, end};
}

hx_key_range hx_visible_keys(const hx_query_block *block) {
    return (hx_key_range){keys_of_row(block, 0).first, keys_of_row(block, block->rows - 1).end};
}

static void locate_keys(segment *work) {
    const hx_query_block *block = work->block;
    const hx_attention_args *args = block->args;
    const int page_bits = args->page_table ? __builtin_ctzll((uint64_t)args->page_size) : 0;
    for (int64_t i = 0; i < work->width; i++) {
        int64_t token = hx_min(hx_max(work->base + i, work->keys.first), work->keys.end - 1);
        int64_t batch = block->sequence;
        if (args->page_table) {
            batch = args->page_table[batch * args->pages_per_sequence + (token >> page_bits)];
            token &= args->page_size - 1;
        }
        work->k_rows[i] = hx_tensor_head(&args->k, batch, token, block->kv_head);
        work->v_rows[i] = hx_tensor_head(&args->v, batch, token, block->kv_head);
    }
}

static void add_bias(const hx_query_block *block, int64_t row, int64_t first, int64_t count,
                     float *scores) {
    const hx_distance_bias *bias = block->bias;
    const int64_t behind = position_of(block, row) - first;
    const int64_t beyond = hx_max(behind + 1 - bias->extent, 0);
    if (beyond < count) {
        const int64_t query = block->first_query + hx_query_of(block, row);
        float weights[HX_BIAS_RANK];
        block->table->scale(weights, hx_bias_weights(bias, query, hx_head_of(block, row)),
                            block->args->scale, NULL, HX_BIAS_RANK);
        block->table->add_bias(scores + beyond, weights,
                               bias->profiles + (behind - beyond) * HX_BIAS_RANK, count - beyond);
    }
}

/* Applies the options to a row's scores for `count` keys from `first`. */
static void adjust_scores(const hx_query_block *block, int64_t row, int64_t first, int32_t count,
                          float *scores) {
    const hx_attention_args *args = block->args;
    if (block->bias) {
        add_bias(block, row, first, count, scores);
    }
    if (args->soft_cap != 0) {
        block->table->soft_cap(scores, args->soft_cap, count);
    }
    if (args->alibi_slopes) {
        const float slope = args->alibi_slopes[hx_head_of(block, row)];
        const int32_t behind = (int32_t)(position_of(block, row) - first);
        for (int32_t i = 0; i < count; i++) {
            scores[i] -= slope * fabsf((float)(behind - i));
        }
    }
    if (args->mask.data) {
        const hx_half *halves = (const hx_half *)hx_row_in(&args->mask, block, row) + first;
        float mask[HX_SEGMENT_KEYS];
        block->table->decode(HX_F16, halves, mask, count);
        for (int32_t i = 0; i < count; i++) {
            scores[i] = (mask[i] == -INFINITY ? 0 : scores[i]) + mask[i];
        }
    }
}

/* Turns a row's scores into weights. */
static void weigh_row(const segment *work, int64_t row, hx_average *result) {
    const hx_query_block *block = work->block;
    float *scores = work->scratch->scores + row * HX_SCORE_STRIDE;
    const hx_key_range own = keys_of_row(block, row);
    const int64_t first = hx_max(own.first, work->keys.first) - work->base;
    const int64_t end = hx_min(own.end, work->keys.end) - work->base;
    result->largest = -INFINITY;
    if (first < end) {
        adjust_scores(block, row, work->base + first, (int32_t)(end - first), scores + first);
        for (int64_t i = 0; i < first; i++) {
            scores[i] = -INFINITY;
        }
        for (int64_t i = end; i < work->width; i++) {
            scores[i] = -INFINITY;
        }
        result->largest = block->table->range(scores, work->width).high;
    }
    if (result->largest == -INFINITY) {
        memset(scores, 0, (size_t)work->width * sizeof *scores);
    } else {
        result->total = block->table->exponentiate(scores, scores, result->largest, 1, work->width);
    }
}

static hx_cached cached(const hx_tensor *cache, int64_t size, const char *const *rows) {
    return (hx_cached){cache->type, size, hx_type_bytes(cache->type, size), rows};
}

void hx_attend_segment(const hx_query_block *block, hx_key_range keys,
                       const hx_attention_scratch *scratch, hx_averages results) {
    segment work;
    work.block = block;
    work.scratch = scratch;
    work.keys = keys;
    work.base = keys.first / HX_KEY_TILE * HX_KEY_TILE;
    work.width = hx_round_up(keys.end - work.base, HX_KEY_TILE);
    locate_keys(&work);
    const hx_attention_args *args = block->args;
    const hx_segment products = {
        .k = cached(&args->k, args->key_size, work.k_rows),
        .v = cached(&args->v, args->value_size, work.v_rows),
        .keys = work.width,
        .rows = block->rows,
        .queries = scratch->q,
        .scores = scratch->scores,
        .sums = hx_average_at(results, 0)->sums,
        .sum_stride = results.stride / (int64_t)sizeof(float),
        .scratch = scratch->tile,
    };
    block->table->score_keys(&products);
    for (int64_t row = 0; row < block->rows; row++) {
        weigh_row(&work, row, hx_average_at(results, row));
    }
    block->table->sum_values(&products);
}
