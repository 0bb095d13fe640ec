/* What hand-offs and streaming share. */
#ifndef HX_ENGINE_OFFLOAD_STATE_H
#define HX_ENGINE_OFFLOAD_STATE_H

#include "engine/offload/cache.h"
#include "engine/offload/offload.h"
#include "engine/offload/ram.h"
#include "engine/offload/sharing.h"

/* The host waits for the GPU once a layer, so no more maps than this can be on their way. */
enum { HX_PINNED_MAPS = HX_MOST_UPLOADS + 3 };

/* Experts stream through two staging buffers in turn: one fills while the other is computed. */
typedef struct hx_staging {
    char *buffers[2];
    int32_t *maps[2];       /* [experts] */
    int32_t *pinned_maps;   /* [HX_PINNED_MAPS, experts], in pinned memory */
    const void **addresses; /* by weight, within a buffer */

    int64_t sent; /* how many uploads there ever were; the last is described here */
    int64_t layer;
    int64_t count;
} hx_staging;

struct hx_offload {
    const hx_model *model;
    hx_queue *gpu;
    hx_queue *side; /* for the copies that run beside the GPU's work */
    hx_offload_sizes sizes;
    bool is_fixed;
    int64_t stream_from; /* 0 for never */
    hx_expert_costs costs;
    int64_t most_fetched; /* in a layer: they go to a staging buffer */

    void *device_memory;
    void *pinned_memory;
    void *host_memory;
    const void *const *addresses; /* the GPU's */

    hx_ram_experts ram;
    hx_expert_cache cache; /* its slots are in pinned memory, and change only between steps */
    int64_t *class_slots;  /* [layers] */
    int32_t *device_slots;
    bool slots_changed;
    int64_t promotions_sent;

    hx_handoff_buffers buffers; /* with the ids of all layers */
    int32_t *fetched_ids;       /* on the GPU, as are the next two */
    int32_t *fetched_slots;
    float *kept_input; /* a layer's, for the experts that run once results have been added to it */
    hx_staging staging;
    hx_sharing sharing; /* an expert is wanted until it has been sent */

    /* Of the step under way. */
    hx_batch_shape shape;
    const atomic_bool *cancelled;
    int64_t picks;
    int64_t misses;
};

/* The cache knows a layer that a loop runs several times by its first visit alone. */
static inline int64_t hx_cache_layer(const hx_offload *offload, int64_t layer) {
    return hx_first_visit(offload->model, layer);
}

static inline int32_t *hx_slots_in(const hx_offload *offload, int64_t layer) {
    return offload->cache.slots + hx_cache_layer(offload, layer) * offload->cache.experts;
}

/* The next layer that has experts and tokens for them in this step, or the count of layers. */
int64_t hx_next_expert_layer(const hx_offload *offload, int64_t layer);

/* Enqueues the experts that the GPU holds, and any shared one. Then `args` describes what the
 * others must add. */
hx_status hx_run_present_experts(const hx_offload *offload, int64_t layer, hx_moe_args *args);

/* Starts the copy of one expert that the cache wants moved, if there is one. */
hx_status hx_send_promotion(hx_offload *offload);

hx_handoff_buffers hx_buffers_of(const hx_offload *offload, int64_t layer);

/* How many of a layer's experts fit in a staging buffer. */
int64_t hx_staging_capacity(const hx_offload *offload, const hx_expert_parts *parts);

/* Points the staging addresses at so many slots in one of the two buffers. */
void hx_lay_out_staging(hx_offload *offload, int64_t buffer, const hx_expert_parts *parts,
                        int64_t slots);

#endif
