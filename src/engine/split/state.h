/* The inside of a split. */
#ifndef HX_ENGINE_SPLIT_STATE_H
#define HX_ENGINE_SPLIT_STATE_H

#include "engine/split/cache.h"
#include "engine/split/costs.h"
#include "engine/split/ram.h"
#include "engine/split/split.h"

/* The host waits for the GPU once a layer, so no more maps than this can be on their way. */
enum { HX_STAGED_MAPS = HX_MOST_WAVES + 3 };

/* Experts stream in waves, through two buffers in turn: one fills while the other is computed. */
typedef struct hx_waves {
    char *buffers[2];
    int32_t *maps[2];       /* [experts] */
    int32_t *staged_maps;   /* [HX_STAGED_MAPS, experts], in staging memory */
    const void **addresses; /* by weight, within a buffer */
    bool *is_wanted;        /* [experts], and not yet sent */

    int64_t sent; /* how many waves ever were; the last is described here */
    int64_t layer;
    int64_t count;
} hx_waves;

struct hx_split {
    const hx_model *model;
    hx_queue *gpu;
    hx_queue *side; /* for the copies that run beside the GPU's work */
    hx_split_sizes sizes;
    bool is_fixed;
    int64_t stream_from; /* 0 for never */
    hx_expert_costs costs;
    int64_t most_borrowed; /* in a layer: they go to a wave's buffer */

    void *device_memory;
    void *staging_memory;
    void *host_memory;
    const void *const *addresses; /* the GPU's */

    hx_ram_experts ram;
    hx_expert_cache cache; /* its places are in staging memory, and change only between steps */
    int64_t *shelf_places; /* [layers] */
    int32_t *device_places;
    bool places_changed;
    int64_t moves_sent;

    hx_mailbox mailbox;    /* with the ids of all layers */
    int32_t *borrowed_ids; /* on the GPU, as are the next two */
    int32_t *borrowed_places;
    float *kept_input; /* a layer's, for the experts that run once results have been added to it */
    hx_waves waves;

    /* Of the step under way. */
    hx_batch_shape shape;
    const atomic_bool *cancelled;
    int64_t picks;
    int64_t misses;
};

static inline int32_t *hx_places_in(const hx_split *split, int64_t layer) {
    return split->cache.places + layer * split->cache.experts;
}

/* The next layer that has experts and tokens for them in this step, or the count of layers. */
int64_t hx_next_expert_layer(const hx_split *split, int64_t layer);

/* Enqueues the experts that the GPU holds, and any shared one. Then `args` describes what the
 * others must add. */
hx_status hx_run_present_experts(const hx_split *split, int64_t layer, hx_moe_args *args);

/* Starts the copy of one expert that the cache wants moved, if there is one. */
hx_status hx_send_a_move(hx_split *split);

/* ---- handing_off.c -------------------------------------------------------------------------- */

hx_mailbox hx_mailbox_of(const hx_split *split, int64_t layer);

/* Has a queue fetch the experts of `borrowed_ids`, and notes where in the waves' addresses. */
hx_status hx_fetch_borrowed(hx_split *split, hx_queue *queue, int64_t layer, int64_t slots);

void hx_clear_mailbox(hx_split *split);
hx_status hx_hand_off(hx_split *split, int64_t layer, bool for_graph, hx_moe_args args);

/* ---- streaming.c ---------------------------------------------------------------------------- */

/* How many of a layer's experts fit in a wave. */
int64_t hx_wave_capacity(const hx_split *split, const hx_expert_parts *parts);

/* Points the waves' addresses at so many places in one of the two buffers. */
void hx_lay_out_wave(hx_split *split, int64_t buffer, const hx_expert_parts *parts, int64_t places);

/* Sends the first wave of the next layer from `layer` on, if that one streams. */
hx_status hx_stream_ahead(hx_split *split, int64_t layer);
hx_status hx_stream(hx_split *split, int64_t layer, hx_moe_args args);

/* ---- measuring.c ---------------------------------------------------------------------------- */

/* Fills `costs`, and `stream_from` unless it is set. It needs the waves' buffers. */
hx_status hx_measure_costs(hx_split *split, bool paged);

#endif
