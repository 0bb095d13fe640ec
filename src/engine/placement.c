#include "engine/placement.h"

#include <stdlib.h>

#include "kernel/backend.h"

int64_t hx_weight_bytes(const hx_model *model) {
    int64_t bytes = 0;
    for (int64_t i = 0; i < model->weight_count; i++) {
        bytes += hx_round_up(model->weights[i].bytes, HX_ALIGNMENT);
    }
    return bytes;
}

static bool usable_in_place(const hx_weight *weight, const hx_queue *queue) {
    return queue->device == HX_DEVICE_CPU && weight->piece_count == 1 &&
           (uintptr_t)weight->pieces[0]->data % sizeof(float) == 0;
}

/* Each piece leaves this process's memory once it has arrived, so the model is never held twice. */
static hx_status copy_weight(const hx_model *model, hx_queue *queue, const hx_weight *weight,
                             char *target) {
    for (int64_t i = 0; i < weight->piece_count; i++) {
        const hx_gguf_tensor *piece = weight->pieces[i];
        HX_TRY(hx_copy(queue, target + i * piece->bytes, piece->data, (size_t)piece->bytes));
        HX_TRY(hx_queue_wait(queue));
        hx_gguf_release_pages(model->file, piece);
    }
    return HX_OK;
}

hx_status hx_place_weights(hx_placement *placement, const hx_model *model, hx_queue *queue) {
    placement->addresses = calloc((size_t)model->weight_count, sizeof *placement->addresses);
    if (!placement->addresses) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for the weights' addresses");
    }
    hx_arena needed = {0};
    for (int64_t i = 0; i < model->weight_count; i++) {
        if (!usable_in_place(&model->weights[i], queue)) {
            hx_arena_take(&needed, (size_t)model->weights[i].bytes);
        }
    }
    HX_TRY(hx_alloc(queue, needed.used, &placement->copies));

    hx_arena copies = {.base = placement->copies, .capacity = needed.used};
    for (int64_t i = 0; i < model->weight_count; i++) {
        const hx_weight *weight = &model->weights[i];
        placement->addresses[i] = weight->pieces[0]->data;
        if (!usable_in_place(weight, queue)) {
            char *target = hx_arena_take(&copies, (size_t)weight->bytes);
            placement->addresses[i] = target;
            HX_TRY(copy_weight(model, queue, weight, target));
        }
    }
    return HX_OK;
}

int64_t hx_cache_token_bytes(const hx_model *model, hx_type type) {
    const hx_model_info *info = &model->info;
    return info->layers * 2 * info->kv_heads * hx_type_bytes(type, info->head_size);
}

/* A layer's cache is [pages, K or V, heads, tokens, size]. One head's keys in a page are adjacent,
 * and a short sequence touches a single stretch of each layer's memory. */
hx_status hx_place_cache(hx_placement *placement, const hx_model *model, hx_queue *queue,
                         hx_type type, int64_t pages) {
    const hx_model_info *info = &model->info;
    placement->caches = calloc((size_t)info->layers, sizeof *placement->caches);
    if (!placement->caches) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for the cache's addresses");
    }
    hx_tensor view = {.type = type, .token_stride = hx_type_bytes(type, info->head_size)};
    view.head_stride = HX_PAGE_TOKENS * view.token_stride;
    view.batch_stride = 2 * info->kv_heads * view.head_stride;
    for (int64_t layer = 0; layer < info->layers; layer++) {
        HX_TRY(hx_alloc(queue, (size_t)(pages * view.batch_stride), &view.data));
        placement->caches[layer] = (hx_layer_cache){.k = view, .v = view};
        placement->caches[layer].v.data = (char *)view.data + view.batch_stride / 2;
    }
    return HX_OK;
}

void hx_placement_free(hx_placement *placement, const hx_model *model, hx_queue *queue) {
    for (int64_t layer = 0; placement->caches && layer < model->info.layers; layer++) {
        hx_free(queue, placement->caches[layer].k.data);
    }
    hx_free(queue, placement->copies);
    free(placement->caches);
    free(placement->addresses);
}
