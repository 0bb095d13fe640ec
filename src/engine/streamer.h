/* In a large step, a GPU runs the layers of the CPU's stage before its own. It takes their weights
 * over PCIe, one layer while it computes another. The KV cache stays in RAM, where decoding needs
 * it: a layer's pages in use go up before it runs, and those that it wrote come back. */
#ifndef HX_ENGINE_STREAMER_H
#define HX_ENGINE_STREAMER_H

#include "engine/placement.h"

/* By default. About here a CPU takes as long over a layer as PCIe does. */
enum { HX_STREAM_LAYERS_FROM = 32 };

typedef struct hx_streamer hx_streamer;

/* What it takes on the GPU for a model's first `layers`, or 0 if they can't be streamed. */
int64_t hx_streamer_bytes(const hx_model *model, int64_t layers, const hx_engine_info *plan);

/* `part` and `in_ram` are the CPU stage's. Destroy it also after a failure, which takes NULL too.
 */
hx_status hx_streamer_create(const hx_model *part, hx_placement *in_ram, hx_queue *gpu,
                             const hx_engine_info *plan, hx_streamer **streamer);
void hx_streamer_destroy(hx_streamer *streamer);

/* Moves the layers' weights, once they have been placed, to pinned memory. */
hx_status hx_streamer_load(hx_streamer *streamer, hx_queue *cpu);

/* False without a streamer. */
bool hx_streamer_streams(const hx_streamer *streamer, const hx_batch_shape *shape);

/* Enqueues those layers ahead of the GPU's pass, whose batch the host has in `batch`. */
hx_status hx_stream_layers(hx_streamer *streamer, const hx_pass *pass, const hx_batch *batch);

#endif
