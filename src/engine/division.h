/* Divides a model's layers over stages, by their room. This is arithmetic alone. */
#ifndef HX_ENGINE_DIVISION_H
#define HX_ENGINE_DIVISION_H

#include "model/part.h"

/* Layers that must stay together, and the bytes of their weights and cache. */
typedef struct hx_layer_group {
    hx_layer_range layers;
    int64_t bytes;
} hx_layer_group;

typedef struct hx_share {
    bool is_gpu;
    int64_t room;          /* for layers */
    hx_layer_range layers; /* out, as is the next */
    int64_t bytes;
} hx_share;

/* `groups` needs an entry for each layer. It gives how many there are. */
int64_t hx_group_layers(const hx_model *model, const hx_model *head, const hx_engine_info *sizes,
                        hx_layer_group *groups);

/* Every stage gets at least one group. GPUs are filled first, each to the same share of its room,
 * and then CPUs. What is left after that goes to the GPUs if they can offload, else to the CPUs. */
void hx_divide(const hx_layer_group *groups, int64_t group_count, bool gpus_offload,
               hx_share *shares, int64_t count);

#endif
