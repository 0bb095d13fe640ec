/* Where a model's weights and cache live on a device. */
#ifndef HX_ENGINE_PLACEMENT_H
#define HX_ENGINE_PLACEMENT_H

#include "engine/pages.h"

typedef struct hx_placement {
    const void **addresses; /* of the weights, by index */
    void *copies;           /* the weights that are not used from the mapped file */
    hx_layer_cache *caches; /* by layer */
} hx_placement;

/* The size of the weights when all are copied, or with `offload` all but the routed experts. */
int64_t hx_weight_bytes(const hx_model *model, bool offload);

/* The sizes of one layer's weights, and of its cache. */
int64_t hx_layer_weight_bytes(const hx_model *model, int64_t layer);
int64_t hx_layer_cache_bytes(const hx_model *model, int64_t layer, const hx_engine_info *plan);

/* Whether the CPU can compute with a weight where it lies. */
bool hx_is_usable_in_file(const hx_weight *weight);

/* Fills `target`, on the queue's device, and waits. */
hx_status hx_upload_weight(const hx_model *model, hx_queue *queue, const hx_weight *weight,
                           void *target);

/* The views of a layer's cache, if its pages start at `memory`. */
hx_layer_cache hx_view_cache(const hx_model *model, int64_t layer, const hx_engine_info *plan,
                             void *memory);

/* A layer's pages of one kind, or NULL if it has none. */
const hx_tensor *hx_pages_in(const hx_model *model, const hx_layer_cache *caches, int64_t layer,
                             hx_page_kind kind);

/* The size of one page of a kind, over all layers. */
int64_t hx_page_bytes(const hx_model *model, hx_type type, hx_page_kind kind);

/* Refuses a type whose blocks don't divide some layer's heads. */
hx_status hx_check_cache_type(const hx_model *model, hx_type type);

/* These fill a zeroed placement. Free it also after a failure. */
hx_status hx_place_weights(hx_placement *placement, const hx_model *model, hx_queue *queue,
                           bool offload);
hx_status hx_place_cache(hx_placement *placement, const hx_model *model, hx_queue *queue,
                         const hx_engine_info *plan);
void hx_placement_free(hx_placement *placement, const hx_model *model, hx_queue *queue);

/* Enqueues the copy in every layer of that kind. */
hx_status hx_copy_page(const hx_placement *placement, const hx_model *model, hx_queue *queue,
                       hx_page_kind kind, int32_t target, int32_t source);

#endif
