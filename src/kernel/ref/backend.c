/* The reference tier as a back end. */
#include <stdio.h>

#include "kernel/ref/reference.h"

static hx_status read_through(hx_queue *queue, const void *memory, size_t bytes) {
    (void)queue;
    const volatile uint64_t *words = memory;
    for (size_t i = 0; i < bytes / sizeof *words; i++) {
        (void)words[i];
    }
    return HX_OK;
}

static const hx_backend REFERENCE = {
    .device = &hx_host_device,
    .plan_matmul = hx_ref_plan_matmul,
    .run_matmul = hx_ref_run_matmul,
    .attention = hx_ref_attention,
    .attention_on_team = hx_ref_attention_on_team,
    .delta_net = hx_ref_delta_net,
    .index_blocks = hx_ref_index_blocks,
    .sample_top_p = hx_ref_sample_top_p,
    .sample_logits = hx_ref_sample_logits,
    .route = hx_ref_route,
    .group_slots = hx_ref_group_slots,
    .ungroup_slots = hx_ref_ungroup_slots,
    .attention_merge = hx_ref_attention_merge,
    .depth_attention = hx_ref_depth_attention,
    .clip_heads = hx_ref_clip_heads,
    .blend = hx_ref_blend,
    .rope = hx_ref_rope,
    .gather = hx_ref_gather,
    .add_norm = hx_ref_add_norm,
    .elementwise = hx_ref_elementwise,
    .bias_logits = hx_host_bias_logits,
    .mask_logits = hx_host_mask_logits,
    .score_logits = hx_ref_score_logits,
    .inject_streams = hx_ref_inject_streams,
    .blend_streams = hx_ref_blend_streams,
    .add_ngrams = hx_ref_add_ngrams,
    .read_through = read_through,
};

hx_status hx_reference_open(hx_queue *queue) {
    queue->backend = &REFERENCE;
    queue->device = HX_DEVICE_CPU;
    queue->threads = 1;
    queue->tier = "reference";
    snprintf(queue->name, sizeof queue->name, "CPU");
    return HX_OK;
}
