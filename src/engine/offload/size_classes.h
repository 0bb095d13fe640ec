/* How experts lie in VRAM when only some are there. Layers whose experts have the same
 * sizes share a size class: an array of cache slots, each of which can hold any one of their
 * experts. */
#ifndef HX_ENGINE_OFFLOAD_SIZE_CLASSES_H
#define HX_ENGINE_OFFLOAD_SIZE_CLASSES_H

#include "kernel/handoff.h"
#include "model/pass.h"

enum { HX_NO_SIZE_CLASS = -1 };

/* The weights, biases and scales that hold a layer's routed experts, and one expert's share of
 * each. */
typedef struct hx_expert_parts {
    int count; /* 0 in a dense layer */
    const hx_weight *weights[HX_MOST_EXPERT_PARTS];
    int64_t bytes[HX_MOST_EXPERT_PARTS];
    int64_t total_bytes;
} hx_expert_parts;

hx_expert_parts hx_parts_of(const hx_model *model, int64_t layer);

/* A size class goes by the number of the first layer that uses it. A later visit to a layer has
 * none: its experts are the first visit's. */
int32_t hx_size_class_of(const hx_model *model, int64_t layer);

int64_t hx_layers_in_class(const hx_model *model, int32_t size_class);

/* How many slots a size class has if the GPU holds `share` of all experts. */
int64_t hx_slots_in_class(const hx_model *model, int32_t size_class, double share);

/* These take the memory, and unless `addresses` is NULL note it under each weight's index. */
void hx_lay_out_slots(const hx_expert_parts *parts, int64_t slots, hx_arena *arena,
                      const void **addresses);
void hx_lay_out_expert_cache(const hx_model *model, double share, hx_arena *arena,
                             const void **addresses);

/* Points the routed experts of `args` at a layer's, whose weights are at these addresses. */
void hx_use_experts_at(const hx_model *model, int64_t layer, const void *const *addresses,
                       hx_moe_args *args);

/* Neighbouring experts of a layer, and the neighbouring slots that they go to. */
typedef struct hx_expert_run {
    int64_t expert;
    int64_t slot;
    int64_t count;
} hx_expert_run;

#endif
