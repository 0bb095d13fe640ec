#include "engine/placement.h"

#include <inttypes.h>
#include <stdlib.h>

#include "format/format.h"
#include "kernel/device.h"

/* ---- Weights -------------------------------------------------------------------------------- */

static bool is_left_out(const hx_weight *weight, bool offload) {
    return weight->use == HX_USE_ELSEWHERE || (offload && weight->use == HX_USE_SOME_EXPERTS);
}

int64_t hx_weight_bytes(const hx_model *model, bool offload) {
    int64_t bytes = 0;
    for (const hx_weight *w = model->weights; w < model->weights + model->weight_count; w++) {
        bytes += is_left_out(w, offload) ? 0 : hx_round_up(w->bytes, HX_ALIGNMENT);
    }
    return bytes;
}

int64_t hx_layer_weight_bytes(const hx_model *model, int64_t layer) {
    int64_t bytes = 0;
    for (const hx_weight *w = model->weights; w < model->weights + model->weight_count; w++) {
        bytes += w->layer == layer ? hx_round_up(w->bytes, HX_ALIGNMENT) : 0;
    }
    return bytes;
}

bool hx_is_usable_in_file(const hx_weight *weight) {
    return !weight->recipe && weight->piece_count == 1 &&
           (uintptr_t)weight->pieces[0]->data % sizeof(float) == 0;
}

static bool usable_in_place(const hx_weight *weight, const hx_queue *queue) {
    return !hx_queue_is_gpu(queue) && weight->use != HX_USE_ELSEWHERE &&
           hx_is_usable_in_file(weight);
}

/* Each piece leaves this process's memory once it has arrived, so the model is never held twice. */
static hx_status copy_weight(const hx_model *model, hx_queue *queue, const hx_weight *weight,
                             char *target) {
    for (int64_t i = 0; i < weight->piece_count; i++) {
        const hx_gguf_tensor *piece = weight->pieces[i];
        HX_TRY(hx_copy(queue, target, piece->data, (size_t)piece->bytes));
        target += piece->bytes;
        HX_TRY(hx_queue_wait(queue));
        hx_gguf_release_pages(model->file, piece);
    }
    return HX_OK;
}

static hx_status derive_weight(const hx_model *model, hx_queue *queue, const hx_weight *weight,
                               char *target) {
    const int64_t count = weight->rows * weight->columns;
    const int64_t bytes = hx_type_bytes(weight->type, count);
    float *values = malloc((size_t)count * sizeof *values + (size_t)bytes);
    hx_status status = values ? HX_OK : HX_FAIL(HX_ERROR_MEMORY, "no memory to rearrange a weight");
    for (int64_t matrix = 0; status == HX_OK && matrix < weight->bytes / bytes; matrix++) {
        weight->recipe(model, weight, matrix, values);
        hx_encode(weight->type, values, values + count, count);
        status = hx_copy(queue, target + matrix * bytes, values + count, (size_t)bytes);
        status = status == HX_OK ? hx_queue_wait(queue) : status;
    }
    free(values);
    return status;
}

hx_status hx_upload_weight(const hx_model *model, hx_queue *queue, const hx_weight *weight,
                           void *target) {
    return (weight->recipe ? derive_weight : copy_weight)(model, queue, weight, target);
}

hx_status hx_place_weights(hx_placement *placement, const hx_model *model, hx_queue *queue,
                           bool offload) {
    placement->addresses = calloc((size_t)model->weight_count, sizeof *placement->addresses);
    if (!placement->addresses) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for the weights' addresses");
    }
    hx_arena needed = {0};
    for (int64_t i = 0; i < model->weight_count; i++) {
        if (!usable_in_place(&model->weights[i], queue) &&
            !is_left_out(&model->weights[i], offload)) {
            hx_arena_take(&needed, (size_t)model->weights[i].bytes);
        }
    }
    HX_TRY(hx_alloc(queue, needed.used, &placement->copies));

    hx_arena copies = {.base = placement->copies, .capacity = needed.used};
    for (int64_t i = 0; i < model->weight_count; i++) {
        const hx_weight *weight = &model->weights[i];
        if (usable_in_place(weight, queue)) {
            placement->addresses[i] = weight->pieces[0]->data;
        } else if (!is_left_out(weight, offload)) {
            void *target = hx_arena_take(&copies, (size_t)weight->bytes);
            placement->addresses[i] = target;
            HX_TRY(hx_upload_weight(model, queue, weight, target));
        }
    }
    return HX_OK;
}

/* ---- The cache ------------------------------------------------------------------------------ */

static hx_page_kind kind_of_keys(const hx_cache_shape *shape) {
    return shape->kind == HX_CACHE_WINDOW ? HX_PAGE_WINDOW : HX_PAGE_FULL;
}

/* Sparse attention counts in blocks of keys, so a page stays a whole number of those. */
static int64_t padded_index_bytes(const hx_cache_shape *shape, int64_t token_stride) {
    int64_t step = hx_max(shape->block_size * token_stride, 1);
    while (step % HX_ALIGNMENT != 0) {
        step *= 2;
    }
    return hx_round_up(shape->index_bytes, step);
}

/* A page is [K or V, heads, tokens, size]. One head's keys in it are adjacent, and a short sequence
 * touches a single stretch of each layer's memory. */
static hx_tensor page_layout(const hx_cache_shape *shape, hx_type type) {
    hx_tensor view = {.type = type, .token_stride = hx_type_bytes(type, shape->head_size)};
    view.head_stride = HX_PAGE_TOKENS * view.token_stride;
    view.batch_stride = (shape->kind == HX_CACHE_LATENT ? 1 : 2) * shape->heads * view.head_stride +
                        padded_index_bytes(shape, view.token_stride);
    return view;
}

static int64_t layer_page_bytes(const hx_cache_shape *shape, hx_type type, hx_page_kind kind) {
    if (kind == HX_PAGE_STATE) {
        return hx_round_up(shape->state_bytes, HX_ALIGNMENT);
    }
    return kind == kind_of_keys(shape) ? page_layout(shape, type).batch_stride : 0;
}

int64_t hx_page_bytes(const hx_model *model, hx_type type, hx_page_kind kind) {
    int64_t bytes = 0;
    for (int64_t layer = 0; layer < model->info.layers; layer++) {
        bytes += layer_page_bytes(&model->layers[layer].cache, type, kind);
    }
    return bytes;
}

static int64_t pool_bytes(const hx_model *model, int64_t layer, const hx_engine_info *plan,
                          hx_page_kind kind) {
    return hx_pool_pages(&model->info, plan, kind) *
           layer_page_bytes(&model->layers[layer].cache, plan->cache_type, kind);
}

int64_t hx_layer_cache_bytes(const hx_model *model, int64_t layer, const hx_engine_info *plan) {
    return pool_bytes(model, layer, plan, HX_PAGE_STATE) +
           pool_bytes(model, layer, plan, kind_of_keys(&model->layers[layer].cache));
}

hx_status hx_check_cache_type(const hx_model *model, hx_type type) {
    HX_REQUIRE(hx_type_is_cacheable(type), "the cache must be F16, BF16, Q8_0 or Q4_0");
    for (int64_t layer = 0; layer <= model->info.layers; layer++) {
        const bool is_layer = layer < model->info.layers;
        const int64_t size =
            is_layer ? model->layers[layer].cache.head_size : model->latent.kv_rank;
        HX_REQUIRE(hx_type_bytes(type, size) >= 0,
                   "a %s cache needs heads of a multiple of 32 values, and this model's have "
                   "%" PRId64 "; use `cache_type` f16",
                   hx_type_name(type), size);
    }
    return HX_OK;
}

/* Any recurrent states come first. */
hx_layer_cache hx_view_cache(const hx_model *model, int64_t layer, const hx_engine_info *plan,
                             void *memory) {
    const hx_cache_shape *shape = &model->layers[layer].cache;
    hx_layer_cache cache = {
        .k = page_layout(shape, plan->cache_type),
        .state = {memory, .batch_stride = layer_page_bytes(shape, HX_F32, HX_PAGE_STATE)},
    };
    if (shape->heads > 0) {
        cache.k.data = (char *)memory + pool_bytes(model, layer, plan, HX_PAGE_STATE);
    }
    if (shape->kind == HX_CACHE_FULL || shape->kind == HX_CACHE_WINDOW) {
        cache.v = cache.k;
        cache.v.data = hx_tensor_head(&cache.k, 0, 0, shape->heads);
        cache.index = hx_tensor_head(&cache.v, 0, 0, shape->heads);
    }
    return cache;
}

const hx_tensor *hx_pages_in(const hx_model *model, const hx_layer_cache *caches, int64_t layer,
                             hx_page_kind kind) {
    const hx_tensor *pages = kind == HX_PAGE_STATE ? &caches[layer].state : &caches[layer].k;
    return layer_page_bytes(&model->layers[layer].cache, pages->type, kind) > 0 ? pages : NULL;
}

hx_status hx_place_cache(hx_placement *placement, const hx_model *model, hx_queue *queue,
                         const hx_engine_info *plan) {
    placement->caches = calloc((size_t)model->info.layers, sizeof *placement->caches);
    if (!placement->caches) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for the cache's addresses");
    }
    for (int64_t layer = 0; layer < model->info.layers; layer++) {
        void *memory = NULL;
        HX_TRY(hx_alloc(queue, (size_t)hx_layer_cache_bytes(model, layer, plan), &memory));
        placement->caches[layer] = hx_view_cache(model, layer, plan, memory);
    }
    return HX_OK;
}

hx_status hx_copy_page(const hx_placement *placement, const hx_model *model, hx_queue *queue,
                       hx_page_kind kind, int32_t target, int32_t source) {
    for (int64_t layer = 0; layer < model->info.layers; layer++) {
        const hx_tensor *pages = hx_pages_in(model, placement->caches, layer, kind);
        if (pages) {
            HX_TRY(hx_copy(queue, hx_tensor_head(pages, target, 0, 0),
                           hx_tensor_head(pages, source, 0, 0), (size_t)pages->batch_stride));
        }
    }
    return HX_OK;
}

void hx_placement_free(hx_placement *placement, const hx_model *model, hx_queue *queue) {
    for (int64_t layer = 0; placement->caches && layer < model->info.layers; layer++) {
        hx_free(queue, placement->caches[layer].state.data);
    }
    hx_free(queue, placement->copies);
    free(placement->caches);
    free(placement->addresses);
}
