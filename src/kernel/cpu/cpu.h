/* The CPU back end's drivers: they cut an operation into tasks, and know no instruction set. */
#ifndef HX_KERNEL_CPU_CPU_H
#define HX_KERNEL_CPU_CPU_H

#include <math.h>

#include "base/pool.h"
#include "kernel/backend.h"
#include "kernel/cpu/table.h"
#include "kernel/shapes.h"

/* The state of a queue. */
typedef struct hx_cpu {
    hx_cpu_table table;
    hx_pool *pool;
} hx_cpu;

void hx_cpu_plan_matmul(const hx_queue *queue, hx_matmul_plan *plan, hx_arena *arena);
hx_status hx_cpu_run_matmul(hx_queue *queue, const hx_matmul_plan *plan);
hx_status hx_cpu_route(hx_queue *queue, const hx_route_args *args);
hx_status hx_cpu_attention(hx_queue *queue, const hx_attention_args *args,
                           const hx_distance_bias *bias);
hx_status hx_cpu_attention_on_team(hx_queue *queue, const hx_attention_args *args,
                                   const hx_team *team);
hx_status hx_cpu_attention_merge(hx_queue *queue, const hx_attention_merge_args *args);
hx_status hx_cpu_delta_net(hx_queue *queue, const hx_delta_net_args *args);
hx_status hx_cpu_depth_attention(hx_queue *queue, const hx_depth_attention_args *args);
hx_status hx_cpu_clip_heads(hx_queue *queue, const hx_clip_heads_args *args);
hx_status hx_cpu_blend(hx_queue *queue, const hx_blend_args *args);
hx_status hx_cpu_rope(hx_queue *queue, const hx_rope_args *args);
hx_status hx_cpu_index_blocks(hx_queue *queue, const hx_index_blocks_args *args);
hx_status hx_cpu_inject_streams(hx_queue *queue, const hx_inject_streams_args *args);
hx_status hx_cpu_blend_streams(hx_queue *queue, const hx_blend_streams_args *args);
hx_status hx_cpu_add_ngrams(hx_queue *queue, const hx_add_ngrams_args *args);
hx_status hx_cpu_sample_top_p(hx_queue *queue, const hx_sample_top_p_args *args);
hx_status hx_cpu_sample_logits(hx_queue *queue, const hx_sample_logits_args *args);
hx_status hx_cpu_score_logits(hx_queue *queue, const hx_score_logits_args *args);
hx_status hx_cpu_gather(hx_queue *queue, const hx_gather_args *args);
hx_status hx_cpu_add_norm(hx_queue *queue, const hx_add_norm_args *args);
hx_status hx_cpu_elementwise(hx_queue *queue, const hx_elementwise_args *args);

typedef void hx_row_function(const hx_cpu_table *table, const void *context, int64_t row,
                             int32_t thread);

/* Calls `function` for every row, in tasks large enough to repay handing them out. `row_cost` is
 * about how many values a row passes over. */
void hx_cpu_for_rows(const hx_queue *queue, int64_t rows, int64_t row_cost,
                     hx_row_function *function, const void *context);

/* Scratch memory with a piece for each thread, no two of which share a cache line. */
typedef struct hx_per_thread {
    char *base;
    int64_t stride;
} hx_per_thread;

static inline hx_per_thread hx_take_per_thread(hx_arena *arena, int32_t threads, size_t bytes) {
    const int64_t stride = hx_round_up((int64_t)bytes, HX_ALIGNMENT);
    return (hx_per_thread){hx_arena_take(arena, (size_t)(stride * threads)), stride};
}

static inline void *hx_piece_of(hx_per_thread scratch, int32_t thread) {
    return scratch.base + thread * scratch.stride;
}

static inline int64_t hx_float_size(hx_type type) {
    return type == HX_F32 ? 4 : 2;
}

static inline float hx_norm_factor(const hx_norm *norm, double sum_squares, int64_t count) {
    return (float)(1 / sqrt(sum_squares / (double)count + norm->epsilon));
}

/* RMSNorm in place. Does nothing if the norm is off. */
static inline void hx_cpu_rms_norm(const hx_cpu_table *table, const hx_norm *norm, float *values,
                                   int64_t count) {
    if (norm->weight) {
        const float factor = hx_norm_factor(norm, table->sum_squares(values, count), count);
        table->scale(values, values, factor, norm->weight, count);
    }
}

#endif
