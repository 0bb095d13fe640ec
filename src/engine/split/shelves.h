/* How experts lie in a GPU's memory when only some are there. Layers whose experts have the same
 * sizes share a shelf: a row of places, each of which can hold any one of their experts. */
#ifndef HX_ENGINE_SPLIT_SHELVES_H
#define HX_ENGINE_SPLIT_SHELVES_H

#include "kernel/handoff.h"
#include "model/pass.h"

enum { HX_NO_SHELF = -1 };

/* The weights and biases that hold a layer's routed experts, and one expert's share of each. */
typedef struct hx_expert_parts {
    int count; /* 0 in a dense layer */
    const hx_weight *weights[HX_MOST_EXPERT_PARTS];
    int64_t bytes[HX_MOST_EXPERT_PARTS];
    int64_t total_bytes;
} hx_expert_parts;

hx_expert_parts hx_parts_of(const hx_model *model, int64_t layer);

/* A shelf goes by the number of the first layer that uses it. */
int32_t hx_shelf_of(const hx_model *model, int64_t layer);

int64_t hx_layers_on_shelf(const hx_model *model, int32_t shelf);

/* How many places a shelf has if the GPU holds `share` of all experts. */
int64_t hx_places_on_shelf(const hx_model *model, int32_t shelf, double share);

/* These take the memory, and unless `addresses` is NULL note it under each weight's index. */
void hx_lay_out_places(const hx_expert_parts *parts, int64_t places, hx_arena *arena,
                       const void **addresses);
void hx_lay_out_shelves(const hx_model *model, double share, hx_arena *arena,
                        const void **addresses);

/* A layer's experts as the kernels take them, if their weights are at these addresses. */
hx_experts hx_experts_at(const hx_model *model, int64_t layer, const void *const *addresses);

/* Neighbouring experts of a layer, and the neighbouring places that they go to. */
typedef struct hx_expert_run {
    int64_t expert;
    int64_t place;
    int64_t count;
} hx_expert_run;

hx_status hx_copy_experts(hx_queue *queue, const hx_expert_parts *parts, const void *const *targets,
                          const void *const *sources, hx_expert_run run);

#endif
