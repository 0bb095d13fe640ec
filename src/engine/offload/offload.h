/* Expert offload: runs a model's routed experts between a GPU, which caches some, and the CPU,
 * which has all in RAM. A small step hands the absent ones off to the CPU; a large one streams them
 * to the GPU over PCIe, but for those that the CPU can compute meanwhile. */
#ifndef HX_ENGINE_OFFLOAD_OFFLOAD_H
#define HX_ENGINE_OFFLOAD_OFFLOAD_H

#include "model/pass.h"

typedef struct hx_offload hx_offload;

/* How offload spends VRAM. */
typedef struct hx_offload_sizes {
    int64_t batch;
    double share;          /* of the experts, which have slots there */
    int64_t staging_bytes; /* of each of the two staging buffers; 0 for none */
} hx_offload_sizes;

/* A layer streams in at most this many uploads. */
enum { HX_MOST_UPLOADS = 32 };

/* All that it takes on the GPU. */
int64_t hx_offload_bytes(const hx_model *model, const hx_offload_sizes *sizes);

/* Making one is quick, and takes its memory on the GPU; loading it takes long. Loading also notes
 * the expert cache in `addresses`, which are the GPU's by weight, and settles `plan->stream_from`.
 */
hx_status hx_offload_create(const hx_engine_args *args, const hx_offload_sizes *sizes,
                            hx_offload **offload);
hx_status hx_offload_load(hx_offload *offload, const void **addresses, hx_engine_info *plan);
void hx_offload_destroy(hx_offload *offload);

/* Such a step waits for the GPU in every layer, so it can't be a graph. */
bool hx_offload_streams(const hx_offload *offload, int64_t tokens);

/* ---- A step, in order ----------------------------------------------------------------------- */

/* The GPU must be idle. `cancelled` is looked at in every layer. */
hx_status hx_offload_begin(hx_offload *offload, const hx_batch_shape *shape,
                           const atomic_bool *cancelled);

/* For hx_pass. While a graph is recorded, this only enqueues, and the CPU's part is left to
 * hx_offload_accompany, which must follow each launch of that graph at once. */
hx_status hx_offload_run(void *offload, const hx_pass *pass, const hx_moe_args *args);
hx_status hx_offload_accompany(hx_offload *offload);

/* After the GPU's wait, also if the step failed. Adds to the plan's picks and hits. */
hx_status hx_offload_end(hx_offload *offload, hx_engine_info *plan);

#endif
