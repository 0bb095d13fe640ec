/* Where a model's weights and cache live on a device. */
#ifndef HX_ENGINE_PLACEMENT_H
#define HX_ENGINE_PLACEMENT_H

#include "model/pass.h"

typedef struct hx_placement {
    const void **addresses; /* of the weights, by index */
    void *copies;           /* the weights that are not used from the mapped file */
    hx_layer_cache *caches; /* by layer */
} hx_placement;

/* The size of the weights when all are copied. */
int64_t hx_weight_bytes(const hx_model *model);

/* The size of one token's keys and values, over all layers. */
int64_t hx_cache_token_bytes(const hx_model *model, hx_type type);

/* These fill a zeroed placement. Free it also after a failure. */
hx_status hx_place_weights(hx_placement *placement, const hx_model *model, hx_queue *queue);
hx_status hx_place_cache(hx_placement *placement, const hx_model *model, hx_queue *queue,
                         hx_type type, int64_t pages);
void hx_placement_free(hx_placement *placement, const hx_model *model, hx_queue *queue);

#endif
