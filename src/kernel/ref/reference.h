/* The reference tier: each operation as its definition reads, in float64 on one thread. It is the
 * oracle of the fast tiers, so it shares no arithmetic with them. */
#ifndef HX_KERNEL_REF_REFERENCE_H
#define HX_KERNEL_REF_REFERENCE_H

#include "kernel/backend.h"
#include "kernel/shapes.h"

void hx_ref_plan_matmul(const hx_queue *queue, hx_matmul_plan *plan, hx_arena *arena);
hx_status hx_ref_run_matmul(hx_queue *queue, const hx_matmul_plan *plan);
hx_status hx_ref_route(hx_queue *queue, const hx_route_args *args);
hx_status hx_ref_group_slots(hx_queue *queue, const hx_slot_blocks_args *args);
hx_status hx_ref_ungroup_slots(hx_queue *queue, const hx_slot_blocks_args *args);
hx_status hx_ref_attention(hx_queue *queue, const hx_attention_args *args,
                           const hx_distance_bias *bias);
hx_status hx_ref_attention_on_team(hx_queue *queue, const hx_attention_args *args,
                                   const hx_team *team);
hx_status hx_ref_attention_merge(hx_queue *queue, const hx_attention_merge_args *args);
hx_status hx_ref_delta_net(hx_queue *queue, const hx_delta_net_args *args);
hx_status hx_ref_depth_attention(hx_queue *queue, const hx_depth_attention_args *args);
hx_status hx_ref_clip_heads(hx_queue *queue, const hx_clip_heads_args *args);
hx_status hx_ref_blend(hx_queue *queue, const hx_blend_args *args);
hx_status hx_ref_rope(hx_queue *queue, const hx_rope_args *args);
hx_status hx_ref_index_blocks(hx_queue *queue, const hx_index_blocks_args *args);
hx_status hx_ref_inject_streams(hx_queue *queue, const hx_inject_streams_args *args);
hx_status hx_ref_blend_streams(hx_queue *queue, const hx_blend_streams_args *args);
hx_status hx_ref_add_ngrams(hx_queue *queue, const hx_add_ngrams_args *args);
hx_status hx_ref_sample_top_p(hx_queue *queue, const hx_sample_top_p_args *args);
hx_status hx_ref_sample_logits(hx_queue *queue, const hx_sample_logits_args *args);
hx_status hx_ref_score_logits(hx_queue *queue, const hx_score_logits_args *args);
hx_status hx_ref_gather(hx_queue *queue, const hx_gather_args *args);
hx_status hx_ref_add_norm(hx_queue *queue, const hx_add_norm_args *args);
hx_status hx_ref_elementwise(hx_queue *queue, const hx_elementwise_args *args);

/* `count` values, a whole number of blocks, from any type or to a float or cacheable one. */
void hx_ref_read(hx_type type, const void *blocks, double *values, int64_t count);
void hx_ref_write(hx_type type, const double *values, void *blocks, int64_t count);

/* One value of a row in a float type. */
double hx_ref_get(hx_type type, const void *row, int64_t index);
void hx_ref_set(hx_type type, void *row, int64_t index, double value);

/* The Walsh-Hadamard transform of each `run` values. Does nothing if that is 0. */
void hx_ref_hadamard(int64_t run, double *values, int64_t count);

double hx_ref_dot(const double *a, const double *b, int64_t count);

/* One value of a matrix. */
double hx_ref_element(const hx_matrix *matrix, int64_t row, int64_t column);

/* `up` under its gate. */
double hx_ref_activate(hx_activation activation, double gate, double up);

/* RMSNorm. Does nothing if the norm is off. */
void hx_ref_normalize(const hx_norm *norm, double *values, int64_t count);

#endif
