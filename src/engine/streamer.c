#include "engine/streamer.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "kernel/device.h"

struct hx_streamer {
    const hx_model *part;
    hx_placement *in_ram;
    hx_queue *gpu;
    hx_queue *side; /* for the uploads of weights */
    int64_t stream_from;

    /* The layers' weights, end to end. */
    char *ram;
    int64_t *offsets; /* [layers + 1] */
    bool is_pinned;

    /* On the GPU: two staging buffers that the layers take in turn, and room for one's cache. */
    void *memory;
    char *buffers[2];
    char *cache;
    const void **addresses;
    hx_layer_cache *caches;
};

/* ---- Life ----------------------------------------------------------------------------------- */

static void lay_out(hx_streamer *streamer, int64_t layers, const hx_engine_info *plan,
                    hx_arena *arena) {
    int64_t weights = 0;
    int64_t cache = 0;
    for (int64_t layer = 0; layer < layers; layer++) {
        weights = hx_max(weights, hx_layer_weight_bytes(streamer->part, layer));
        cache = hx_max(cache, hx_layer_cache_bytes(streamer->part, layer, plan));
    }
    streamer->buffers[0] = hx_arena_take(arena, (size_t)weights);
    streamer->buffers[1] = hx_arena_take(arena, (size_t)weights);
    streamer->cache = hx_arena_take(arena, (size_t)cache);
}

int64_t hx_streamer_bytes(const hx_model *model, int64_t layers, const hx_engine_info *plan) {
    for (int64_t layer = 0; layer < layers; layer++) {
        if (model->layers[layer].is_joined) {
            return 0;
        }
    }
    hx_arena arena = {0};
    lay_out(&(hx_streamer){.part = model}, layers, plan, &arena);
    return (int64_t)arena.used;
}

static hx_status allocate(hx_streamer *streamer, const hx_engine_info *plan) {
    const hx_model *part = streamer->part;
    const int64_t layers = hx_end_layer(part);
    const size_t bytes = (size_t)hx_streamer_bytes(part, layers, plan);
    streamer->offsets = calloc((size_t)layers + 1, sizeof *streamer->offsets);
    streamer->caches = calloc((size_t)layers, sizeof *streamer->caches);
    streamer->addresses = calloc((size_t)part->weight_count, sizeof *streamer->addresses);
    if (!streamer->offsets || !streamer->caches || !streamer->addresses) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for an engine");
    }
    HX_TRY(hx_alloc(streamer->gpu, bytes, &streamer->memory));
    lay_out(streamer, layers, plan, &(hx_arena){.base = streamer->memory, .capacity = bytes});
    for (int64_t layer = 0; layer < layers; layer++) {
        streamer->offsets[layer + 1] =
            streamer->offsets[layer] + hx_layer_weight_bytes(part, layer);
        streamer->caches[layer] =
            hx_view_cache(&part->layers[layer].cache, plan->cache_type, streamer->cache);
    }
    return hx_queue_open_side(streamer->gpu, &streamer->side);
}

hx_status hx_streamer_create(const hx_model *part, hx_placement *in_ram, hx_queue *gpu,
                             const hx_engine_info *plan, hx_streamer **streamer) {
    *streamer = malloc(sizeof **streamer);
    if (!*streamer) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for an engine");
    }
    **streamer = (hx_streamer){part, in_ram, gpu, .stream_from = plan->stream_from};
    return allocate(*streamer, plan);
}

static size_t ram_bytes(const hx_streamer *streamer) {
    return (size_t)streamer->offsets[hx_end_layer(streamer->part)];
}

static hx_status load_layer(hx_streamer *streamer, hx_queue *cpu, int64_t layer) {
    const hx_model *part = streamer->part;
    int64_t offset = 0;
    for (const hx_weight *w = part->weights; w < part->weights + part->weight_count; w++) {
        if (w->layer == layer) {
            char *target = streamer->ram + streamer->offsets[layer] + offset;
            HX_TRY(hx_upload_weight(part, cpu, w, target));
            streamer->in_ram->addresses[w->index] = target;
            streamer->addresses[w->index] = streamer->buffers[layer % 2] + offset;
            offset += hx_round_up(w->bytes, HX_ALIGNMENT);
        }
    }
    return HX_OK;
}

/* Some systems limit pinning, and uploads are then only slower. */
hx_status hx_streamer_load(hx_streamer *streamer, hx_queue *cpu) {
    const size_t bytes = ram_bytes(streamer);
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) {
        return HX_FAIL(HX_ERROR_MEMORY,
                       "the CPU's layers need %zu MiB of RAM, which the system refused; use a "
                       "smaller quantization",
                       bytes >> 20);
    }
    madvise(memory, bytes, MADV_HUGEPAGE);
    streamer->ram = memory;
    for (int64_t layer = 0; layer < hx_end_layer(streamer->part); layer++) {
        HX_TRY(load_layer(streamer, cpu, layer));
    }
    streamer->is_pinned = hx_pin(streamer->gpu, memory, bytes, &memory) == HX_OK;
    return HX_OK;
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
static hx_status move_pages(const hx_streamer *streamer, int64_t layer, direction way,
                            const int32_t *pages, int64_t count) {
    const hx_tensor *in_ram = &streamer->in_ram->caches[layer].k;
    for (int64_t first = 0, end = 1; first < count; first = end++) {
        if (pages[first] < 0) {
            continue;
        }
        while (end < count && pages[end] == pages[end - 1] + 1) {
            end++;
        }
        char *host = (char *)in_ram->data + pages[first] * in_ram->batch_stride;
        char *device = streamer->cache + pages[first] * in_ram->batch_stride;
        HX_TRY(hx_copy(streamer->gpu, way == UP ? device : host, way == UP ? host : device,
                       (size_t)((end - first) * in_ram->batch_stride)));
    }
    return HX_OK;
}

static hx_status move_cache(const hx_streamer *streamer, int64_t layer, direction way,
                            const hx_batch_shape *shape, const hx_batch *batch) {
    const hx_page_kind kind = hx_page_kind_of(&streamer->part->layers[layer].cache);
    if (kind == HX_PAGE_STATE) {
        HX_TRY(move_pages(streamer, layer, way, batch->state_indices, shape->sequences));
        return move_pages(streamer, layer, way, batch->checkpoint_indices,
                          way == DOWN && shape->has_drafts ? shape->tokens : 0);
    }
    const bool has_window = kind == HX_PAGE_WINDOW;
    const int32_t *table = has_window ? batch->window_pages.table : batch->pages.table;
    for (int64_t i = 0; i < shape->sequences; i++, table += hx_pages_for(shape->max_keys)) {
        const int64_t held = batch->positions[batch->query_starts[i]];
        const int64_t oldest = has_window ? hx_max(held + 1 - streamer->part->info.window, 0) : 0;
        const int64_t first = (way == UP ? oldest : held) / HX_PAGE_TOKENS;
        const int64_t end = hx_pages_for(way == UP ? held : batch->key_counts[i]);
        HX_TRY(move_pages(streamer, layer, way, table + first, end - first));
    }
    return HX_OK;
}

/* ---- Steps ---------------------------------------------------------------------------------- */

bool hx_streamer_streams(const hx_streamer *streamer, const hx_batch_shape *shape) {
    return streamer && !shape->is_for_head && shape->tokens >= streamer->stream_from;
}

/* It waits for the GPU's work so far, which includes the last layer to have used its buffer. */
static hx_status upload_weights(const hx_streamer *streamer, int64_t layer) {
    const int64_t *offsets = streamer->offsets;
    HX_TRY(hx_queue_follow(streamer->side, streamer->gpu));
    return hx_copy(streamer->side, streamer->buffers[layer % 2], streamer->ram + offsets[layer],
                   (size_t)(offsets[layer + 1] - offsets[layer]));
}

hx_status hx_stream_layers(hx_streamer *streamer, const hx_pass *pass, const hx_batch *batch) {
    const hx_model *part = streamer->part;
    const int64_t layers = hx_end_layer(part);
    for (const hx_weight *w = part->weights; w < part->weights + part->weight_count; w++) {
        streamer->addresses[w->index] =
            (w->layer < 0 ? pass->addresses : streamer->addresses)[w->index];
    }
    hx_pass streamed = *pass;
    streamed.model = part;
    streamed.addresses = streamer->addresses;
    streamed.caches = streamer->caches;
    if (hx_queue_is_measuring(streamer->gpu)) {
        return hx_model_layers(&streamed, 0, layers);
    }
    HX_TRY(upload_weights(streamer, 0));
    for (int64_t layer = 0; layer < layers; layer++) {
        HX_TRY(move_cache(streamer, layer, UP, &pass->shape, batch));
        HX_TRY(hx_queue_follow(streamer->gpu, streamer->side));
        HX_TRY(layer + 1 < layers ? upload_weights(streamer, layer + 1) : HX_OK);
        HX_TRY(hx_model_layers(&streamed, layer, layer + 1));
        HX_TRY(move_cache(streamer, layer, DOWN, &pass->shape, batch));
    }
    return HX_OK;
}
