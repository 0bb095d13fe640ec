/* In a large step, a GPU runs the layers of the CPU's stage before its own. It takes their weights
 * over PCIe, one layer while it computes another. The KV cache stays in RAM, where decoding needs
 * it: a layer's pages in use go up before it runs, and those that it wrote come back.
 *
 * The two staging buffers cost next to no VRAM. Between such steps they hold the GPU's own first
 * two layers, which are uploaded again at the end of the stream. */
#ifndef HX_ENGINE_STREAMER_H
#define HX_ENGINE_STREAMER_H

#include "engine/placement.h"

/* By default. About here a CPU takes as long over a layer as PCIe does. */
enum { HX_STREAM_LAYERS_FROM = 32 };

typedef struct hx_streamer hx_streamer;

/* Whether the layers before the GPU's `part` can be streamed. */
bool hx_can_stream(const hx_model *whole, const hx_model *part);

/* Takes the weights out of that part which the streamer holds for it. */
void hx_leave_to_streamer(hx_model *part);

/* All that it takes on the GPU. */
int64_t hx_streamer_bytes(const hx_model *whole, const hx_model *part, const hx_engine_info *plan);

/* Destroy it also after a failure. That takes NULL too. */
hx_status hx_streamer_create(const hx_model *whole, const hx_model *part, hx_queue *gpu,
                             const hx_engine_info *plan, hx_streamer **streamer);
void hx_streamer_destroy(hx_streamer *streamer);

/* Each follows the placing of one stage's weights, the CPU's first. The first moves the layers to
 * pinned memory, and the second fills the buffers. */
hx_status hx_streamer_load_ram(hx_streamer *streamer, hx_queue *cpu, hx_placement *in_ram);
hx_status hx_streamer_load_gpu(const hx_streamer *streamer, hx_placement *on_gpu);

/* False without a streamer. */
bool hx_streamer_streams(const hx_streamer *streamer, const hx_batch_shape *shape);

/* Enqueues those layers ahead of the GPU's pass, whose batch the host has in `batch`. */
hx_status hx_stream_layers(const hx_streamer *streamer, const hx_pass *pass, const hx_batch *batch);

#endif
