/* Dividing a model by layers, for pipeline parallelism.
 *
 * A part is a model of its own, so the code that plans, places and offloads one needs no other
 * case. It keeps the whole's numbering: the other parts' layers are empty, and their weights have
 * no bytes.
 */
#ifndef HX_MODEL_PART_H
#define HX_MODEL_PART_H

#include "model/pass.h"

typedef struct hx_layer_range {
    int64_t first;
    int64_t end;
} hx_layer_range;

/* Whether a part may begin at this layer. The last part is the one that runs `head`, if given. */
bool hx_may_begin_part(const hx_model *model, const hx_model *head, int64_t layer);

/* The whole model must outlive the part. Freeing takes NULL too. */
hx_status hx_make_part(const hx_model *whole, hx_layer_range layers, bool has_head,
                       hx_model **part);
void hx_free_part(hx_model *part);

/* For a weight of a part. */
static inline void hx_leave_weight_out(hx_weight *weight) {
    weight->use = HX_USE_ELSEWHERE;
    weight->bytes = 0;
}

enum { HX_MOST_CROSSING_ARRAYS = 5 };

/* The activations that a layer hands to the next, and so one part to the next. Every part gets the
 * batch, with its tokens, besides. */
typedef struct hx_crossing {
    struct hx_crossing_array {
        float *values;
        int64_t count; /* 0 in an entry that the model has no use for */
    } arrays[HX_MOST_CROSSING_ARRAYS];
} hx_crossing;

hx_crossing hx_crossing_of(const hx_model *model, const hx_activations *activations,
                           int64_t tokens);

#endif
