/* Attention with a relative position bias that depends on the query, as Inkling has it. */
#ifndef HX_KERNEL_DISTANCE_BIAS_H
#define HX_KERNEL_DISTANCE_BIAS_H

#include "kernel/shapes.h"

HX_BEGIN_C

enum { HX_BIAS_RANK = 16, HX_MAX_BIASED_HEAD_SIZE = 128 };

/* For a key `distance` positions before its query, q.k gains weights . profiles[distance], which is
 * then scaled with it. Each query also has its own sinks. On a GPU, `weights`, `profiles` and the
 * stride keep to multiples of 16 bytes. */
typedef struct hx_distance_bias {
    const float *weights;  /* [all queries, heads, HX_BIAS_RANK] */
    const float *sinks;    /* [all queries, heads] */
    const float *profiles; /* [extent, HX_BIAS_RANK] */
    int32_t stride;        /* from one query to the next in the first two, in floats */
    int32_t extent;        /* from this distance on, there is no bias */
} hx_distance_bias;

HX_SHARED const float *hx_bias_weights(const hx_distance_bias *bias, int64_t query, int64_t head) {
    return bias->weights + query * bias->stride + head * HX_BIAS_RANK;
}

HX_SHARED float hx_bias_sink(const hx_distance_bias *bias, int64_t query, int64_t head) {
    return bias->sinks[query * bias->stride + head];
}

/* hx_rope_and_attention, or without `rope` hx_attention. With `bias`, it must be causal and have no
 * sinks of its own. The operation ahead may also write the bias's weights and sinks. */
HX_INTERNAL hx_status hx_biased_attention(hx_queue *queue, const hx_rope_args *rope,
                                          const hx_attention_args *attention,
                                          const hx_distance_bias *bias);

HX_END_C

#endif
