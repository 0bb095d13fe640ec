/* What a back end provides, and the queue that holds one. */
#ifndef HX_KERNEL_BACKEND_H
#define HX_KERNEL_BACKEND_H

#include "base/arena.h"
#include "kernel/device.h"
#include "kernel/distance_bias.h"
#include "kernel/indexer.h"
#include "kernel/logits.h"
#include "kernel/message_gates.h"
#include "kernel/short_conv.h"
#include "kernel/streams.h"
#include "kernel/weight_source.h"

HX_BEGIN_C

/* How a device holds memory and orders work. kernels.h and device.h describe each function. */
typedef struct hx_device_functions {
    hx_status (*alloc)(hx_queue *queue, size_t bytes, void **memory);
    void (*free)(hx_queue *queue, void *memory);
    hx_status (*alloc_pinned)(hx_queue *queue, size_t bytes, void **memory);
    void (*free_pinned)(hx_queue *queue, void *memory);
    hx_status (*copy)(hx_queue *queue, void *target, const void *source, size_t bytes);
    hx_status (*wait)(hx_queue *queue);
    hx_status (*memory)(const hx_queue *queue, uint64_t *total, uint64_t *available);
    void (*clock_next)(hx_queue *queue, uint64_t *nanoseconds);

    /* These are NULL on the CPU. */
    void (*set_stream)(hx_queue *queue, void *stream);
    hx_status (*begin_graph)(hx_queue *queue);
    hx_status (*end_graph)(hx_queue *queue, hx_graph **graph);
    hx_status (*launch_graph)(hx_queue *queue, hx_graph *graph);
    void (*free_graph)(hx_graph *graph);
    hx_status (*begin_fusing)(hx_queue *queue, int least_operations); /* optional on a GPU too */
    hx_status (*end_fusing)(hx_queue *queue);
    hx_status (*open_side)(const hx_queue *queue, hx_queue **side);
    hx_status (*follow)(hx_queue *queue, hx_queue *other);
    hx_status (*poll)(hx_queue *queue, bool *is_idle);
    hx_status (*pin)(hx_queue *queue, void *memory, size_t bytes, void **on_device);
    void (*unpin)(hx_queue *queue, void *memory);
} hx_device_functions;

enum { HX_MATMUL_JOB_BYTES = 1024 };

/* A matmul that is ready to run. The job may point at the arguments, so a plan is never copied. */
typedef struct hx_matmul_plan {
    hx_matmul_args args;
    /* It is independent of the operation just before it, which has work to do and overlaps nothing
     * itself. So it may skip the PDL wait until it accumulates or ends. */
    bool overlaps;
    bool constant_weights;          /* the operation just before it doesn't write them */
    const hx_weight_source *source; /* optional */

    /* Optional: a matmul of the same token-expert pairs that is planned and run earlier. */
    const struct hx_matmul_plan *routed_like;
    /* Planning may set this to how much of the arena is in use once it has taken what such a later
     * matmul reads. That much must last until then. */
    size_t lasting_bytes;

    /* [tokens], optional: logits whose sigmoids multiply a dense matmul's results. They apply only
     * if planning sets `applies_gates`. */
    const float *output_gates;
    bool applies_gates;

    char job[HX_MATMUL_JOB_BYTES]; /* the back end's own struct, copied in and out */
} hx_matmul_plan;

/* An operation gets arguments that are checked, not empty, and have every "0 means ..." default
 * filled in. Those in the second group lay out their scratch memory and call hx_queue_claim before
 * they touch anything, since they are also called to measure it. */
typedef struct hx_backend {
    const hx_device_functions *device;
    void (*close)(hx_queue *queue);

    /* A matmul has two phases, so that hx_moe can claim the workspace of several before it runs
     * any. Planning takes scratch memory from `arena`, and touches none. */
    void (*plan_matmul)(const hx_queue *queue, hx_matmul_plan *plan, hx_arena *arena);
    hx_status (*run_matmul)(hx_queue *queue, const hx_matmul_plan *plan);

    /* `bias` may be NULL. */
    hx_status (*attention)(hx_queue *queue, const hx_attention_args *args,
                           const hx_distance_bias *bias);
    /* Optional, for hx_rope_and_attention. */
    hx_status (*rope_and_attention)(hx_queue *queue, const hx_rope_args *rope,
                                    const hx_attention_args *args, const hx_distance_bias *bias);
    /* NULL on a GPU. Several threads are in it at once, so it leaves the queue unchanged. */
    hx_status (*attention_on_team)(hx_queue *queue, const hx_attention_args *args,
                                   const hx_team *team);
    hx_status (*delta_net)(hx_queue *queue, const hx_delta_net_args *args);
    hx_status (*index_blocks)(hx_queue *queue, const hx_index_blocks_args *args);
    hx_status (*sample_top_p)(hx_queue *queue, const hx_sample_top_p_args *args);
    hx_status (*sample_logits)(hx_queue *queue, const hx_sample_logits_args *args);

    hx_status (*route)(hx_queue *queue, const hx_route_args *args);
    hx_status (*group_slots)(hx_queue *queue, const hx_slot_blocks_args *args);
    hx_status (*ungroup_slots)(hx_queue *queue, const hx_slot_blocks_args *args);
    hx_status (*attention_merge)(hx_queue *queue, const hx_attention_merge_args *args);
    hx_status (*rope)(hx_queue *queue, const hx_rope_args *args);
    hx_status (*gather)(hx_queue *queue, const hx_gather_args *args);
    hx_status (*add_norm)(hx_queue *queue, const hx_add_norm_args *args);
    hx_status (*elementwise)(hx_queue *queue, const hx_elementwise_args *args);
    hx_status (*depth_attention)(hx_queue *queue, const hx_depth_attention_args *args);
    hx_status (*clip_heads)(hx_queue *queue, const hx_clip_heads_args *args);
    hx_status (*blend)(hx_queue *queue, const hx_blend_args *args);
    hx_status (*gate_few_messages)(hx_queue *queue,
                                   const hx_gate_messages_args *args); /* optional */
    hx_status (*bias_logits)(hx_queue *queue, const hx_bias_logits_args *args);
    hx_status (*mask_logits)(hx_queue *queue, const hx_mask_logits_args *args);
    hx_status (*score_logits)(hx_queue *queue, const hx_score_logits_args *args);

    hx_status (*inject_streams)(hx_queue *queue, const hx_inject_streams_args *args);
    hx_status (*blend_streams)(hx_queue *queue, const hx_blend_streams_args *args);
    hx_status (*add_ngrams)(hx_queue *queue, const hx_add_ngrams_args *args);
    /* Optional: all of hx_mix_streams, for the arguments that the first accepts. */
    bool (*can_mix_streams)(const hx_mix_streams_args *args);
    hx_status (*mix_streams)(hx_queue *queue, const hx_mix_streams_args *args);

    hx_status (*read_through)(hx_queue *queue, const void *memory, size_t bytes);

    /* NULL on the CPU. */
    hx_status (*post_handoff)(hx_queue *queue, const hx_handoff *handoff);
    hx_status (*receive_fetch_ids)(hx_queue *queue, const hx_handoff *handoff);
    hx_status (*collect_handoff)(hx_queue *queue, const hx_handoff *handoff);
    hx_status (*fetch_experts)(hx_queue *queue, const hx_fetch *fetch);

    /* Optional, on the host: memcpy on all the queue's threads. */
    void (*copy_in_pieces)(hx_queue *queue, void *target, const void *source, size_t bytes);
} hx_backend;

struct hx_queue {
    const hx_backend *backend;
    void *state; /* the back end's own */
    hx_device device;
    int32_t threads;
    const char *tier;
    char name[256];
    hx_driver_memory driver_memory;
    hx_gpu_traits traits;
    int64_t fused_operations;
    char gpu_failure[512]; /* see hx_queue_info */
    char details[256];     /* of a GPU, its driver and the tier, for a report */
    bool is_untried;       /* no such card has been run, so its results are checked before use */

    hx_arena workspace; /* nothing is ever taken from this one: an operation carves up a copy */
    size_t *measured;   /* set while operations only measure */
};

/* Succeeds if an operation may now run in what it took from its copy of the workspace. While the
 * queue measures, it records the size and fails, which the caller of the back end forgives. */
hx_status hx_queue_claim(const hx_queue *queue, const hx_arena *taken);

/* Each fills in a zeroed queue, up to the workspace, or fails and leaves nothing to close. */
hx_status hx_reference_open(hx_queue *queue);
hx_status hx_cpu_open(hx_queue *queue, const hx_queue_args *args);
hx_status hx_cuda_open(hx_queue *queue, const hx_queue_args *args);

/* False where nobody would expect a GPU to open: without CUDA, a driver or a visible card. */
bool hx_cuda_is_expected(void);

/* The tiers that can run here, slowest first, then NULL. */
const char *hx_cpu_tier_name(int32_t index);
const char *hx_cuda_tier_name(int32_t index);

/* Ordinary memory and no ordering, for the back ends that run on the host. */
extern const hx_device_functions hx_host_device;

/* They share these too. The last fills one row's scores, given the log of its softmax's sum. */
hx_status hx_host_bias_logits(hx_queue *queue, const hx_bias_logits_args *args);
hx_status hx_host_mask_logits(hx_queue *queue, const hx_mask_logits_args *args);
void hx_host_score_row(const hx_score_logits_args *args, int64_t index, double log_sum_exp);

HX_END_C

#endif
