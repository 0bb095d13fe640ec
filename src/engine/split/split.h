/* Runs a model's routed experts between a GPU, which caches some, and the CPU, which has all in
 * RAM. A small step hands the absent ones off to the CPU; a large one streams them to the GPU. */
#ifndef HX_ENGINE_SPLIT_SPLIT_H
#define HX_ENGINE_SPLIT_SPLIT_H

#include "model/pass.h"

typedef struct hx_split hx_split;

/* How a split spends the GPU's memory. */
typedef struct hx_split_sizes {
    int64_t batch;
    double share;       /* of the experts, which have places there */
    int64_t wave_bytes; /* of each of the two buffers that experts stream through; 0 for none */
} hx_split_sizes;

/* A layer streams in at most this many waves. */
enum { HX_MOST_WAVES = 32 };

/* All that it takes on the GPU. */
int64_t hx_split_bytes(const hx_model *model, const hx_split_sizes *sizes);

/* Making one is quick, and takes its memory on the GPU; loading it takes long. Loading also notes
 * the shelves in `addresses`, which are the GPU's by weight, and settles `plan->stream_from`. */
hx_status hx_split_create(const hx_engine_args *args, const hx_split_sizes *sizes,
                          hx_split **split);
hx_status hx_split_load(hx_split *split, const void **addresses, hx_engine_info *plan);
void hx_split_destroy(hx_split *split);

/* Such a step waits for the GPU in every layer, so it can't be a graph. */
bool hx_split_streams(const hx_split *split, int64_t tokens);

/* ---- A step, in order ----------------------------------------------------------------------- */

/* The GPU must be idle. `cancelled` is looked at in every layer. */
hx_status hx_split_begin(hx_split *split, const hx_batch_shape *shape,
                         const atomic_bool *cancelled);

/* For hx_pass. While a graph is recorded, this only enqueues, and the CPU's part is left to
 * hx_split_accompany, which must follow each launch of that graph at once. */
hx_status hx_split_run(void *split, const hx_pass *pass, const hx_moe_args *args);
hx_status hx_split_accompany(hx_split *split);

/* After the GPU's wait, also if the step failed. Adds to the plan's picks and hits. */
hx_status hx_split_end(hx_split *split, hx_engine_info *plan);

#endif
