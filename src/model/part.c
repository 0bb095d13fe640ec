#include "model/part.h"

#include <stdlib.h>
#include <string.h>

#include "model/head.h"

hx_crossing hx_crossing_of(const hx_model *model, const hx_activations *activations,
                           int64_t tokens) {
    return (hx_crossing){{
        {activations->residual, tokens * model->info.width},
        {activations->layer_inputs, tokens * model->info.layers * model->layer_embedding.size},
        {activations->streams, tokens * model->streams.count * model->info.width},
        {activations->low, tokens * hx_low_size(model)},
        {activations->depth_sums, tokens * model->row_sizes.depth_sums},
    }};
}

/* An assistant reads the trunk's last caches. */
bool hx_may_begin_part(const hx_model *model, const hx_model *head, int64_t layer) {
    bool may = !model->layers[layer].is_joined;
    for (size_t i = 0; head && !hx_head_has_cache(head) && i < HX_COUNT_OF(model->kv_owners); i++) {
        may &= model->kv_owners[i] < 0 || layer <= model->kv_owners[i];
    }
    return may;
}

/* Every part holds a weight outside the layers that belongs to neither end. */
static bool is_read(const hx_model *part, bool has_head, const hx_weight *weight) {
    if (weight->layer >= 0) {
        return weight->layer >= part->layers_before && weight->layer < hx_end_layer(part);
    }
    const hx_layer_embedding *inputs = &part->layer_embedding;
    const bool starts = weight == part->embedding || weight == inputs->table ||
                        weight == inputs->projection.weight || weight == inputs->norm;
    const bool ends = weight == part->output.weight || weight == part->output.bias ||
                      weight == part->output_norm || (has_head && weight == part->embedding);
    return (starts && part->layers_before == 0) || (ends && part->layers_after == 0) ||
           (!starts && !ends);
}

static void keep_own_weights(hx_model *part, const hx_model *whole, bool has_head) {
    part->info.expert_bytes = 0;
    for (int64_t i = 0; i < whole->weight_count; i++) {
        hx_weight *own = &part->weights[i];
        *own = whole->weights[i];
        if (!is_read(part, has_head, &whole->weights[i])) {
            hx_leave_weight_out(own);
        }
        part->info.expert_bytes += own->use == HX_USE_SOME_EXPERTS ? own->bytes : 0;
    }
}

hx_status hx_make_part(const hx_model *whole, hx_layer_range layers, bool has_head,
                       hx_model **part) {
    hx_model *made = malloc(sizeof *made);
    if (made) {
        *made = *whole;
        made->layers = calloc((size_t)whole->info.layers, sizeof *made->layers);
        made->weights = calloc((size_t)whole->weight_count, sizeof *made->weights);
    }
    if (!made || !made->layers || !made->weights) {
        hx_free_part(made);
        return HX_FAIL(HX_ERROR_MEMORY, "no memory to divide the model");
    }
    made->layers_before = layers.first;
    made->layers_after = whole->info.layers - layers.end;
    memcpy(made->layers + layers.first, whole->layers + layers.first,
           (size_t)(layers.end - layers.first) * sizeof *made->layers);
    keep_own_weights(made, whole, has_head);
    *part = made;
    return HX_OK;
}

void hx_free_part(hx_model *part) {
    if (part) {
        free(part->layers);
        free(part->weights);
    }
    free(part);
}
