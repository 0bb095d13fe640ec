/* What a back end provides, and the queue that holds one. */
#ifndef HX_KERNEL_BACKEND_H
#define HX_KERNEL_BACKEND_H

#include "base/arena.h"
#include "base/status.h"
#include "kernel/handoff.h"

HX_BEGIN_C

/* A recorded run of operations, which a device can replay with one launch. */
typedef struct hx_graph hx_graph;

/* How a device holds memory and orders work. */
typedef struct hx_device_functions {
    hx_status (*alloc)(hx_queue *queue, size_t bytes, void **memory);
    void (*free)(hx_queue *queue, void *memory);
    /* Host memory that the device copies to and from without blocking, also inside a graph. */
    hx_status (*alloc_staging)(hx_queue *queue, size_t bytes, void **memory);
    void (*free_staging)(hx_queue *queue, void *memory);
    hx_status (*copy)(hx_queue *queue, void *target, const void *source, size_t bytes);
    hx_status (*wait)(hx_queue *queue);
    hx_status (*memory)(const hx_queue *queue, uint64_t *total, uint64_t *available);
    /* Has the next operation write the time at which it starts to device memory. Unlike an event,
     * this doesn't come between two kernels, so a profile shows them as they really run. */
    void (*clock_next)(hx_queue *queue, uint64_t *nanoseconds);

    /* These are NULL on a device without streams and graphs. */
    void (*set_stream)(hx_queue *queue, void *stream);
    hx_status (*begin_graph)(hx_queue *queue);
    hx_status (*end_graph)(hx_queue *queue, hx_graph **graph); /* also after a failed operation */
    hx_status (*launch_graph)(hx_queue *queue, hx_graph *graph);
    void (*free_graph)(hx_graph *graph);
    /* Opens another queue on the same device, whose work runs beside this one's. */
    hx_status (*open_side)(const hx_queue *queue, hx_queue **side);
    /* Has the queue's later work wait for all that `other` has been given so far. */
    hx_status (*follow)(hx_queue *queue, hx_queue *other);
    /* Like `wait`, but only looks. */
    hx_status (*poll)(hx_queue *queue, bool *is_idle);
    /* Makes whole pages of the caller's memory as quick to copy from as staging memory. */
    hx_status (*pin)(hx_queue *queue, void *memory, size_t bytes);
    void (*unpin)(hx_queue *queue, void *memory);
} hx_device_functions;

/* An operation gets arguments that are checked, not empty, and have every "0 means ..." default
 * filled in. Those in the first group lay out their scratch memory and call hx_queue_claim before
 * they touch anything, since they are also called to measure it. */
typedef struct hx_backend {
    const hx_device_functions *device;
    void (*close)(hx_queue *queue);

    hx_status (*matmul)(hx_queue *queue, const hx_matmul_args *args);
    hx_status (*attention)(hx_queue *queue, const hx_attention_args *args);
    /* NULL on a GPU. Several threads are in it at once, so it leaves the queue unchanged. */
    hx_status (*attention_on_team)(hx_queue *queue, const hx_attention_args *args,
                                   const hx_team *team);
    hx_status (*delta_net)(hx_queue *queue, const hx_delta_net_args *args);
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

    /* Reads aligned memory once, as fast as the device can: the yardstick of bandwidth. */
    hx_status (*read_through)(hx_queue *queue, const void *memory, size_t bytes);

    /* The steps of a hand-off, of which the last two wait for their turn. NULL on the CPU. */
    hx_status (*post)(hx_queue *queue, const hx_handoff *handoff);
    hx_status (*borrow)(hx_queue *queue, const hx_handoff *handoff);
    hx_status (*collect)(hx_queue *queue, const hx_handoff *handoff);
    hx_status (*fetch)(hx_queue *queue, const hx_fetch *fetch);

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

    /* Estimates of what a GPU's driver takes: already, and later for code, graphs and rounding. */
    int64_t driver_bytes;
    int64_t driver_margin;

    hx_arena workspace; /* nothing is ever taken from this one: an operation carves up a copy */
    size_t *measured;   /* set while operations only measure */

    /* Has a GPU give each token the same bits in any batch, as the CPU always does. Attention then
     * reads a window's keys from the multiple of 64 before it. */
    bool exact;
    bool beside; /* during hx_matmul_beside */
};

/* hx_matmul, which a GPU may run beside the operation just before it. That one must have had work
 * to do, and not be of this kind itself. It must write nothing that this one reads as input, and
 * unless this one accumulates, touch none of its output. */
HX_INTERNAL hx_status hx_matmul_beside(hx_queue *queue, const hx_matmul_args *args);

/* Succeeds if an operation may now run in what it took from its copy of the workspace. While the
 * queue measures, it records the size and fails, which the caller of the back end forgives. */
hx_status hx_queue_claim(const hx_queue *queue, const hx_arena *taken);

/* Each fills in a zeroed queue, up to the workspace, or fails and leaves nothing to close. */
hx_status hx_reference_open(hx_queue *queue);
hx_status hx_cpu_open(hx_queue *queue, const hx_queue_args *args);
hx_status hx_cuda_open(hx_queue *queue, const hx_queue_args *args);

/* The tiers that can run here, slowest first, then NULL. */
const char *hx_cpu_tier_name(int32_t index);
const char *hx_cuda_tier_name(int32_t index);

/* Ordinary memory and no ordering, for the back ends that run on the host. */
extern const hx_device_functions hx_host_device;

HX_END_C

#endif
