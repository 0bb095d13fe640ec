/* A split's memory, and its making and loading. */
#include <stdlib.h>
#include <string.h>

#include "engine/split/state.h"

/* ---- Memory --------------------------------------------------------------------------------- */

/* The shelves come first, and are laid out again on loading. */
static void lay_out_device(hx_split *split, hx_arena *arena) {
    const hx_model_info *info = &split->model->info;
    hx_lay_out_shelves(split->model, split->sizes.share, arena, NULL);
    split->device_places = HX_ARENA_ARRAY(arena, int32_t, info->layers * info->experts);
    if (split->sizes.wave_bytes == 0) {
        return;
    }
    for (int i = 0; i < 2; i++) {
        split->waves.buffers[i] = hx_arena_take(arena, (size_t)split->sizes.wave_bytes);
        split->waves.maps[i] = HX_ARENA_ARRAY(arena, int32_t, info->experts);
    }
    split->kept_input = HX_ARENA_ARRAY(arena, float, split->sizes.batch * info->width);
    split->borrowed_ids = HX_ARENA_ARRAY(arena, int32_t, info->experts);
    split->borrowed_places = HX_ARENA_ARRAY(arena, int32_t, info->experts);
}

static void lay_out_staging(hx_split *split, hx_arena *arena) {
    const hx_model_info *info = &split->model->info;
    const int64_t tokens = split->sizes.batch;
    const int64_t slots = tokens * info->experts_used;
    split->cache.places = HX_ARENA_ARRAY(arena, int32_t, info->layers * info->experts);
    split->waves.staged_maps = HX_ARENA_ARRAY(arena, int32_t, HX_STAGED_MAPS * info->experts);
    split->mailbox.posted = HX_ARENA_ARRAY(arena, int32_t, tokens);
    split->mailbox.expert_ids = HX_ARENA_ARRAY(arena, int32_t, info->layers * slots);
    split->mailbox.borrowed_ids = HX_ARENA_ARRAY(arena, int32_t, info->experts);
    split->mailbox.slot_weights = HX_ARENA_ARRAY(arena, float, slots);
    split->mailbox.inputs = HX_ARENA_ARRAY(arena, float, tokens * info->width);
    split->mailbox.results = HX_ARENA_ARRAY(arena, float, tokens * info->width);
    split->mailbox.answer = HX_ARENA_ARRAY(arena, hx_answer, 1);
}

static void lay_out_host(hx_split *split, hx_arena *arena) {
    const hx_model_info *info = &split->model->info;
    split->cache.shelves = HX_ARENA_ARRAY(arena, int32_t, info->layers);
    split->cache.scores = HX_ARENA_ARRAY(arena, float, info->layers * info->experts);
    split->shelf_places = HX_ARENA_ARRAY(arena, int64_t, info->layers);
    split->waves.addresses = HX_ARENA_ARRAY(arena, const void *, split->model->weight_count);
    split->waves.is_wanted = HX_ARENA_ARRAY(arena, bool, info->experts);
}

typedef void layout(hx_split *split, hx_arena *arena);

static size_t size_of(hx_split *split, layout *lay_out) {
    hx_arena arena = {0};
    lay_out(split, &arena);
    return arena.used;
}

int64_t hx_split_bytes(const hx_model *model, const hx_split_sizes *sizes) {
    return (int64_t)size_of(&(hx_split){.model = model, .sizes = *sizes}, lay_out_device);
}

static hx_status allocate(hx_split *split) {
    const size_t device = size_of(split, lay_out_device);
    const size_t staging = size_of(split, lay_out_staging);
    const size_t host = size_of(split, lay_out_host);
    HX_TRY(hx_alloc(split->gpu, device, &split->device_memory));
    HX_TRY(hx_alloc_pinned(split->gpu, staging, &split->staging_memory));
    split->host_memory = calloc(1, host);
    if (!split->host_memory) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for the cache of experts");
    }
    memset(split->staging_memory, 0, staging);
    lay_out_device(split, &(hx_arena){.base = split->device_memory, .capacity = device});
    lay_out_staging(split, &(hx_arena){.base = split->staging_memory, .capacity = staging});
    lay_out_host(split, &(hx_arena){.base = split->host_memory, .capacity = host});
    return hx_queue_open_side(split->gpu, &split->side);
}

/* ---- Life ----------------------------------------------------------------------------------- */

hx_status hx_split_create(const hx_engine_args *args, const hx_split_sizes *sizes,
                          hx_split **split) {
    hx_split *created = calloc(1, sizeof *created);
    if (!created) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for an engine");
    }
    *created = (hx_split){
        .model = args->model,
        .gpu = args->queue,
        .sizes = *sizes,
        .is_fixed = args->exact || sizes->share == 0,
        .ram = {.model = args->model, .gpu = args->queue, .cpu = args->cpu_queue},
        .cache = {.layers = args->model->info.layers, .experts = args->model->info.experts},
    };
    const hx_status status = allocate(created);
    if (status != HX_OK) {
        hx_split_destroy(created);
        return status;
    }
    *split = created;
    return HX_OK;
}

static void stock_shelves(hx_split *split) {
    hx_expert_cache *cache = &split->cache;
    memset(cache->places, HX_ABSENT, (size_t)(cache->layers * cache->experts) * sizeof(int32_t));
    for (int64_t layer = 0; layer < cache->layers; layer++) {
        cache->shelves[layer] = hx_shelf_of(split->model, layer);
    }
    for (int32_t shelf = 0; shelf < cache->layers; shelf++) {
        if (cache->shelves[shelf] == shelf) {
            split->shelf_places[shelf] =
                hx_places_on_shelf(split->model, shelf, split->sizes.share);
            hx_cache_stock_shelf(cache, shelf, split->shelf_places[shelf]);
        }
    }
    split->places_changed = true;
}

static hx_status upload_first_experts(const hx_split *split) {
    for (int64_t layer = 0; layer < split->cache.layers; layer++) {
        const int32_t *places = hx_places_in(split, layer);
        const hx_expert_parts parts = hx_parts_of(split->model, layer);
        hx_expert_run run = {.place = hx_max(places[0], 0)};
        while (run.count < split->cache.experts && places[run.count] != HX_ABSENT) {
            run.count++;
        }
        HX_TRY(hx_copy_experts(split->side, &parts, split->addresses, split->ram.addresses, run));
    }
    return hx_queue_wait(split->side);
}

static int64_t most_borrowed(const hx_split *split) {
    int64_t most = split->cache.experts;
    for (int64_t layer = 0; layer < split->cache.layers; layer++) {
        const hx_expert_parts parts = hx_parts_of(split->model, layer);
        for (int i = 0; i < parts.count; i++) {
            most = parts.bytes[i] % 16 == 0 ? hx_min(most, hx_wave_capacity(split, &parts)) : 0;
        }
    }
    return most;
}

hx_status hx_split_load(hx_split *split, const void **addresses, hx_engine_info *plan) {
    hx_arena shelves = {.base = split->device_memory, .capacity = SIZE_MAX};
    hx_lay_out_shelves(split->model, split->sizes.share, &shelves, addresses);
    split->addresses = addresses;
    stock_shelves(split);
    HX_TRY(hx_ram_load(&split->ram, plan->paged));
    HX_TRY(upload_first_experts(split));
    split->stream_from = plan->stream_from;
    if (split->sizes.wave_bytes > 0) {
        split->most_borrowed = split->ram.is_pinned && !plan->paged ? most_borrowed(split) : 0;
        HX_TRY(hx_measure_costs(split, plan->paged));
    }
    plan->stream_from = split->stream_from;
    return HX_OK;
}

void hx_split_destroy(hx_split *split) {
    if (!split) {
        return;
    }
    if (split->side) {
        hx_queue_wait(split->side);
        hx_queue_destroy(split->side);
    }
    hx_ram_free(&split->ram);
    hx_free(split->gpu, split->device_memory);
    if (split->staging_memory) {
        hx_free_pinned(split->gpu, split->staging_memory);
    }
    free(split->host_memory);
    free(split);
}
