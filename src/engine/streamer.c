#include "engine/streamer.h"

#include <stdlib.h>

#include "base/huge_pages.h"
#include "kernel/device.h"
#include "model/part.h"

enum { BUFFERS = 2 };

struct hx_streamer {
    const hx_model *model; /* the whole */
    int64_t cpu_layers;
    int64_t layers; /* with those of the GPU that live in the buffers */
    hx_queue *gpu;
    hx_queue *side; /* for the uploads of weights */
    int64_t stream_from;

    /* The layers' weights, end to end, and the CPU's caches. */
    char *ram;
    int64_t *offsets; /* [layers + 1] */
    bool is_pinned;
    const hx_layer_cache *ram_caches;

    /* On the GPU: the staging buffers, which the layers take in turn, and room for one's cache. */
    void *memory;
    char *buffers[BUFFERS];
    char *cache;
    const void **addresses;
    hx_layer_cache *caches;
};

/* ---- Planning ------------------------------------------------------------------------------- */

bool hx_can_stream(const hx_model *whole, const hx_model *part) {
    bool can = true;
    for (int64_t layer = 0; layer < part->layers_before; layer++) {
        can &= !whole->layers[layer].is_joined;
    }
    return can;
}

static int64_t end_of_stream(const hx_model *part) {
    return hx_min(part->layers_before + BUFFERS, hx_end_layer(part));
}

void hx_leave_to_streamer(hx_model *part) {
    for (hx_weight *w = part->weights; w < part->weights + part->weight_count; w++) {
        if (w->layer >= 0 && w->layer < end_of_stream(part)) {
            hx_leave_weight_out(w);
        }
    }
}

static hx_streamer streamer_for(const hx_model *whole, const hx_model *part) {
    return (hx_streamer){whole, part->layers_before, .layers = end_of_stream(part)};
}

static void lay_out(hx_streamer *streamer, const hx_engine_info *plan, hx_arena *arena) {
    int64_t weights[BUFFERS] = {0};
    int64_t cache = 0;
    for (int64_t layer = 0; layer < streamer->layers; layer++) {
        int64_t *most = &weights[layer % BUFFERS];
        *most = hx_max(*most, hx_layer_weight_bytes(streamer->model, layer));
    }
    for (int64_t layer = 0; layer < streamer->cpu_layers; layer++) {
        cache = hx_max(cache, hx_layer_cache_bytes(streamer->model, layer, plan));
    }
    for (int i = 0; i < BUFFERS; i++) {
        streamer->buffers[i] = hx_arena_take(arena, (size_t)weights[i]);
    }
    streamer->cache = hx_arena_take(arena, (size_t)cache);
}

int64_t hx_streamer_bytes(const hx_model *whole, const hx_model *part, const hx_engine_info *plan) {
    hx_streamer streamer = streamer_for(whole, part);
    hx_arena arena = {0};
    lay_out(&streamer, plan, &arena);
    return (int64_t)arena.used;
}

/* ---- Weights -------------------------------------------------------------------------------- */

/* It waits for the GPU's work so far, which includes the last layer to have used its buffer. */
static hx_status upload_weights(const hx_streamer *streamer, int64_t layer) {
    const int64_t *offsets = streamer->offsets;
    HX_TRY(hx_queue_follow(streamer->side, streamer->gpu));
    return hx_copy(streamer->side, streamer->buffers[layer % BUFFERS],
                   streamer->ram + offsets[layer], (size_t)(offsets[layer + 1] - offsets[layer]));
}

static hx_status upload_own_layers(const hx_streamer *streamer) {
    for (int64_t layer = streamer->cpu_layers; layer < streamer->layers; layer++) {
        HX_TRY(upload_weights(streamer, layer));
    }
    return hx_queue_follow(streamer->gpu, streamer->side);
}

/* ---- Life ----------------------------------------------------------------------------------- */

static hx_status allocate(hx_streamer *streamer, size_t bytes, const hx_engine_info *plan) {
    const hx_model *model = streamer->model;
    streamer->offsets = calloc((size_t)streamer->layers + 1, sizeof *streamer->offsets);
    streamer->caches = calloc((size_t)streamer->layers, sizeof *streamer->caches);
    streamer->addresses = calloc((size_t)model->weight_count, sizeof *streamer->addresses);
    if (!streamer->offsets || !streamer->caches || !streamer->addresses) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for an engine");
    }
    HX_TRY(hx_alloc(streamer->gpu, bytes, &streamer->memory));
    lay_out(streamer, plan, &(hx_arena){.base = streamer->memory, .capacity = bytes});
    for (int64_t layer = 0; layer < streamer->layers; layer++) {
        streamer->offsets[layer + 1] =
            streamer->offsets[layer] + hx_layer_weight_bytes(model, layer);
        streamer->caches[layer] = hx_view_cache(model, layer, plan, streamer->cache);
    }
    return hx_queue_open_side(streamer->gpu, &streamer->side);
}

hx_status hx_streamer_create(const hx_model *whole, const hx_model *part, hx_queue *gpu,
                             const hx_engine_info *plan, hx_streamer **streamer) {
    hx_streamer *created = *streamer = malloc(sizeof *created);
    if (!created) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for an engine");
    }
    *created = streamer_for(whole, part);
    created->gpu = gpu;
    created->stream_from = plan->stream_from;
    return allocate(created, (size_t)hx_streamer_bytes(whole, part, plan), plan);
}

static size_t ram_bytes(const hx_streamer *streamer) {
    return (size_t)streamer->offsets[streamer->layers];
}

static hx_status load_layer(hx_streamer *streamer, hx_queue *cpu, int64_t layer,
                            const void **in_ram) {
    const hx_model *model = streamer->model;
    int64_t offset = 0;
    for (const hx_weight *w = model->weights; w < model->weights + model->weight_count; w++) {
        if (w->layer == layer) {
            char *target = streamer->ram + streamer->offsets[layer] + offset;
            HX_TRY(hx_upload_weight(model, cpu, w, target));
            in_ram[w->index] = target;
            streamer->addresses[w->index] = streamer->buffers[layer % BUFFERS] + offset;
            offset += hx_round_up(w->bytes, HX_ALIGNMENT);
        }
    }
    return HX_OK;
}

/* Some systems limit pinning, and uploads are then only slower. */
hx_status hx_streamer_load_ram(hx_streamer *streamer, hx_queue *cpu, hx_placement *in_ram) {
    const size_t bytes = ram_bytes(streamer);
    void *memory = NULL;
    HX_TRY(hx_map_huge_pages(bytes, "the CPU's layers", &memory));
    streamer->ram = memory;
    streamer->ram_caches = in_ram->caches;
    for (int64_t layer = 0; layer < streamer->layers; layer++) {
        HX_TRY(load_layer(streamer, cpu, layer, in_ram->addresses));
    }
    streamer->is_pinned = hx_pin(streamer->gpu, memory, bytes, &memory) == HX_OK;
    return HX_OK;
}

hx_status hx_streamer_load_gpu(const hx_streamer *streamer, hx_placement *on_gpu) {
    for (int64_t i = 0; i < streamer->model->weight_count; i++) {
        on_gpu->addresses[i] =
            streamer->addresses[i] ? streamer->addresses[i] : on_gpu->addresses[i];
    }
    HX_TRY(upload_own_layers(streamer));
    return hx_queue_wait(streamer->gpu);
}

void hx_streamer_destroy(hx_streamer *streamer) {
    if (!streamer) {
        return;
    }
    if (streamer->side) {
        hx_queue_wait(streamer->side);
        hx_queue_destroy(streamer->side);
    }
    if (streamer->is_pinned) {
        hx_unpin(streamer->gpu, streamer->ram);
    }
    if (streamer->ram) {
        munmap(streamer->ram, ram_bytes(streamer));
    }
    hx_free(streamer->gpu, streamer->memory);
    free(streamer->offsets);
    free(streamer->caches);
    free(streamer->addresses);
    free(streamer);
}

/* ---- The cache ------------------------------------------------------------------------------ */

typedef enum direction { UP, DOWN } direction;

/* Neighbours go in one copy. A negative number is no page. */
static hx_status move_pages(const hx_streamer *streamer, int64_t layer, hx_page_kind kind,
                            direction way, const int32_t *pages, int64_t count) {
    const hx_tensor *in_ram = hx_pages_in(streamer->model, streamer->ram_caches, layer, kind);
    const hx_tensor *on_gpu = hx_pages_in(streamer->model, streamer->caches, layer, kind);
    for (int64_t first = 0, end = 1; in_ram && first < count; first = end++) {
        if (pages[first] < 0) {
            continue;
        }
        while (end < count && pages[end] == pages[end - 1] + 1) {
            end++;
        }
        char *host = (char *)in_ram->data + pages[first] * in_ram->batch_stride;
        char *device = (char *)on_gpu->data + pages[first] * in_ram->batch_stride;
        HX_TRY(hx_copy(streamer->gpu, way == UP ? device : host, way == UP ? host : device,
                       (size_t)((end - first) * in_ram->batch_stride)));
    }
    return HX_OK;
}

static hx_status move_cache(const hx_streamer *streamer, int64_t layer, direction way,
                            const hx_batch_shape *shape, const hx_batch *batch) {
    const bool has_window = streamer->model->layers[layer].cache.kind == HX_CACHE_WINDOW;
    const hx_page_kind kind = has_window ? HX_PAGE_WINDOW : HX_PAGE_FULL;
    HX_TRY(move_pages(streamer, layer, HX_PAGE_STATE, way, batch->state_indices, shape->sequences));
    HX_TRY(move_pages(streamer, layer, HX_PAGE_STATE, way, batch->checkpoint_indices,
                      way == DOWN && shape->has_drafts ? shape->tokens : 0));
    const int32_t *table = has_window ? batch->window_pages.table : batch->pages.table;
    for (int64_t i = 0; i < shape->sequences; i++, table += hx_pages_for(shape->max_keys)) {
        const int64_t held = batch->positions[batch->query_starts[i]];
        const int64_t oldest = has_window ? hx_max(held + 1 - streamer->model->info.window, 0) : 0;
        const int64_t first = (way == UP ? oldest : held) / HX_PAGE_TOKENS;
        const int64_t end = hx_pages_for(way == UP ? held : batch->key_counts[i]);
        HX_TRY(move_pages(streamer, layer, kind, way, table + first, end - first));
    }
    return HX_OK;
}

/* ---- Steps ---------------------------------------------------------------------------------- */

bool hx_streamer_streams(const hx_streamer *streamer, const hx_batch_shape *shape) {
    return streamer && !shape->is_for_head && shape->tokens >= streamer->stream_from;
}

static hx_status run_layers(const hx_streamer *streamer, hx_pass *pass, const hx_batch *batch) {
    HX_TRY(upload_weights(streamer, 0));
    for (int64_t layer = 0; layer < streamer->cpu_layers; layer++) {
        HX_TRY(move_cache(streamer, layer, UP, &pass->shape, batch));
        HX_TRY(hx_queue_follow(streamer->gpu, streamer->side));
        HX_TRY(layer + 1 < streamer->cpu_layers ? upload_weights(streamer, layer + 1) : HX_OK);
        HX_TRY(hx_model_layers(pass, layer, layer + 1));
        HX_TRY(move_cache(streamer, layer, DOWN, &pass->shape, batch));
    }
    return HX_OK;
}

/* The GPU gets its own layers back also if the step is cancelled. */
hx_status hx_stream_layers(const hx_streamer *streamer, const hx_pass *pass,
                           const hx_batch *batch) {
    hx_pass streamed = *pass;
    streamed.model = streamer->model;
    streamed.caches = streamer->caches;
    if (hx_queue_is_measuring(streamer->gpu)) {
        return hx_model_layers(&streamed, 0, streamer->cpu_layers);
    }
    const hx_status status = run_layers(streamer, &streamed, batch);
    HX_TRY(upload_own_layers(streamer));
    return status;
}
