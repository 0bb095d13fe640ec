/* Argument checks that several operations share. Each names the field at fault. */
#ifndef HX_KERNEL_CHECK_H
#define HX_KERNEL_CHECK_H

#include "kernel/backend.h"

/* The most of anything that kernels index with 32 bits: tokens, slots, rows, keys. */
#define HX_MAX_COUNT ((int64_t)1 << 30)

/* The longest row of weights or activations, and the most experts or heads. */
#define HX_MAX_LENGTH ((int64_t)1 << 24)

/* Starts an operation: checks the queue and reads the caller's arguments into `own`. */
hx_status hx_begin_call(const hx_queue *queue, void *own, size_t own_size, const void *given,
                        const char *name);

/* Ends an operation that claims workspace, where stopping to measure is no failure. */
hx_status hx_end_call(const hx_queue *queue, hx_status status);

hx_status hx_check_range(int64_t value, int64_t low, int64_t high, const char *name);
hx_status hx_check_page_size(int64_t page_size);
hx_status hx_check_hadamard(int64_t run, int64_t head_size);
hx_status hx_check_norm(const hx_norm *norm, const char *name);
hx_status hx_check_float_tensor(const hx_tensor *tensor, const char *name);
hx_status hx_check_cache_tensor(const hx_tensor *tensor, int64_t head_size, const char *name);

/* These two also replace a stride of 0 by the packed one. */
hx_status hx_check_matrix(hx_matrix *matrix, int64_t columns, const char *name);
hx_status hx_check_weights(const hx_queue *queue, hx_weights *weights, int64_t columns,
                           const char *name);

/* Packed floats that a GPU reads four at a time. The stride counts floats. */
hx_status hx_check_quads(const hx_queue *queue, const float *rows, int64_t stride,
                         const char *name);

hx_status hx_check_slots(int64_t tokens, int64_t top_k);
hx_status hx_check_expert_map(const int32_t *map, int64_t local_experts);

/* Checks a plan's arguments, which have tokens, fills in their defaults, and has the back end plan.
 */
hx_status hx_plan_matmul(const hx_queue *queue, hx_matmul_plan *plan, hx_arena *arena);

/* hx_matmul, with the two promises of hx_matmul_plan. */
hx_status hx_run_matmul(hx_queue *queue, const hx_matmul_args *args, bool overlaps,
                        bool constant_weights);

/* Reads, checks and completes the arguments. `tokens` becomes 0 if there is nothing to do. */
hx_status hx_read_rope(const hx_queue *queue, const hx_rope_args *given, hx_rope_args *args);

/* All but the pointers and the number of experts. It fills in the defaults. */
hx_status hx_check_route_settings(hx_route_args *args);

/* Checks that a scale is finite, and replaces 0 by `fallback`. */
hx_status hx_check_scale(float *scale, float fallback, const char *name);

#endif
