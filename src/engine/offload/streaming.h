/* A large step copies each layer's absent experts to the GPU, in several uploads. The first leaves
 * while the layer before still computes, so it is a guess. The others hold only what the router
 * picked, less what the CPU can compute in the same time. */
#ifndef HX_ENGINE_OFFLOAD_STREAMING_H
#define HX_ENGINE_OFFLOAD_STREAMING_H

#include "engine/offload/state.h"

/* Starts the first upload of the next layer from `layer` on, if that one streams. */
hx_status hx_stream_ahead(hx_offload *offload, int64_t layer);
hx_status hx_stream(hx_offload *offload, int64_t layer, hx_moe_args args);

#endif
