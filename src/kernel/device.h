/* What the engine needs of a queue beyond kernels.h. Outside src/kernel, a queue is opaque. */
#ifndef HX_KERNEL_DEVICE_H
#define HX_KERNEL_DEVICE_H

#include "base/status.h"
#include "kernel/handoff.h"

HX_BEGIN_C

HX_INTERNAL bool hx_queue_is_gpu(const hx_queue *queue);

/* Whether operations only measure, as hx_queue_measure has them do. */
HX_INTERNAL bool hx_queue_is_measuring(const hx_queue *queue);

/* Estimates of the VRAM that a GPU's driver takes. Both are 0 on the CPU. */
typedef struct hx_driver_memory {
    int64_t taken;  /* already */
    int64_t margin; /* later, for code, graphs and rounding */
} hx_driver_memory;

HX_INTERNAL hx_driver_memory hx_driver_memory_of(const hx_queue *queue);

/* What sets some GPUs apart. All are 0 on the CPU. */
typedef struct hx_gpu_traits {
    bool is_integrated; /* its memory is the system's RAM */
    bool has_watchdog;  /* it drives a display, so the driver may end a kernel after two seconds */
    int32_t index;      /* queues with the same one share a card */
} hx_gpu_traits;

HX_INTERNAL hx_gpu_traits hx_gpu_traits_of(const hx_queue *queue);

/* Pinned host memory, which the device copies to and from without blocking, also inside a graph.
 * Freeing takes NULL too. */
HX_INTERNAL hx_status hx_alloc_pinned(hx_queue *queue, size_t bytes, void **memory);
HX_INTERNAL void hx_free_pinned(hx_queue *queue, void *memory);

/* Has the next operation write the time at which it starts to device memory. Unlike an event, this
 * doesn't come between two kernels, so a profile shows them as they really run. */
HX_INTERNAL void hx_clock_next(hx_queue *queue, uint64_t *nanoseconds);

/* Reads aligned memory once, as fast as the device can: the yardstick of bandwidth. */
HX_INTERNAL hx_status hx_read_through(hx_queue *queue, const void *memory, size_t bytes);

/* ---- Overlap -------------------------------------------------------------------------------- */

/* hx_matmul with weights and biases that no queued operation writes, as a model's. A GPU loads them
 * while the operation ahead still runs. */
HX_INTERNAL hx_status hx_matmul_of_constants(hx_queue *queue, const hx_matmul_args *args);

/* hx_rope, which stores each sequence's last keys and values, and then hx_attention of its queries
 * over that cache. A GPU may do both in one kernel, which leaves q, k and any q_output as they
 * were. Of all the operands, the operation ahead, and any that it overlaps, may write only q, k and
 * v. */
hx_status hx_rope_and_attention(hx_queue *queue, const hx_rope_args *rope,
                                const hx_attention_args *attention);

/* One of these. */
typedef struct hx_leading_operation {
    const hx_matmul_args *matmul;
    const hx_route_args *route;
    const hx_rope_args *rope;
} hx_leading_operation;

/* Runs two operations, with the results that they give in this order. If their activations are
 * independent, a GPU starts the second while the first still runs. Neither may write the other's
 * weights, and a KV cache is no operand of the second. */
HX_INTERNAL hx_status hx_run_overlapped(hx_queue *queue, hx_leading_operation first,
                                        const hx_matmul_args *second);

/* ---- Fusion --------------------------------------------------------------------------------- */

enum {
    HX_MOST_FUSED_TOKENS = 8,
    /* A shorter run is quicker as ordinary kernels, which overlap their neighbours. */
    HX_LEAST_WORTH_FUSING = 4,
};

/* Between these, a GPU may hold operations back, and launch each run of at least
 * `least_operations`, which is at most HX_LEAST_WORTH_FUSING, as one kernel. A run of one token
 * needs twice as many, less one. No operation there may write another's weights, norms, positions,
 * lengths or page tables, and the host memory that their arguments name must last until the end,
 * which is due after a failure too. The first beginning allocates memory, so it can't be inside a
 * graph. */
HX_INTERNAL hx_status hx_begin_fusing(hx_queue *queue, int least_operations);
HX_INTERNAL hx_status hx_end_fusing(hx_queue *queue);

/* How many operations the queue has ever fused. */
int64_t hx_fused_operations(const hx_queue *queue);

/* ---- Only on a GPU -------------------------------------------------------------------------- */

/* A CUDA graph: a recorded run of operations, which one launch replays. */
typedef struct hx_graph hx_graph;

HX_INTERNAL hx_status hx_begin_graph(hx_queue *queue);
HX_INTERNAL hx_status hx_end_graph(hx_queue *queue, hx_graph **graph); /* also after a failure */
HX_INTERNAL hx_status hx_launch_graph(hx_queue *queue, hx_graph *graph);
HX_INTERNAL void hx_free_graph(hx_queue *queue, hx_graph *graph); /* takes NULL too */

/* Opens another queue on the same device, with a stream of its own. */
HX_INTERNAL hx_status hx_queue_open_side(const hx_queue *queue, hx_queue **side);

/* Has the queue's later work wait for all that `other`, on any GPU, has been given so far. */
HX_INTERNAL hx_status hx_queue_follow(hx_queue *queue, hx_queue *other);

/* Like hx_queue_wait, but doesn't block. */
HX_INTERNAL hx_status hx_queue_poll(hx_queue *queue, bool *is_idle);

/* Pins whole pages of the caller's memory. Kernels must read it at `on_device`, which is another
 * address under WSL2. Copies take the host's. */
HX_INTERNAL hx_status hx_pin(hx_queue *queue, void *memory, size_t bytes, void **on_device);
HX_INTERNAL void hx_unpin(hx_queue *queue, void *memory);

/* The GPU's steps of a hand-off, of which the last two wait for their turn. */
HX_INTERNAL hx_status hx_post_handoff(hx_queue *queue, const hx_handoff *handoff);
HX_INTERNAL hx_status hx_receive_fetch_ids(hx_queue *queue, const hx_handoff *handoff);
HX_INTERNAL hx_status hx_collect_handoff(hx_queue *queue, const hx_handoff *handoff);

HX_INTERNAL hx_status hx_fetch_experts(hx_queue *queue, const hx_fetch *fetch);

HX_END_C

#endif
