/* The memory for expert offload: allocating it, and loading the experts. */
#include <stdlib.h>
#include <string.h>

#include "engine/offload/calibration.h"

/* ---- Memory --------------------------------------------------------------------------------- */

/* The expert cache comes first, and is laid out again on loading. */
static void lay_out_device(hx_offload *offload, hx_arena *arena) {
    const hx_model_info *info = &offload->model->info;
    hx_lay_out_expert_cache(offload->model, offload->sizes.share, arena, NULL);
    offload->device_slots = HX_ARENA_ARRAY(arena, int32_t, info->layers * info->experts);
    if (offload->sizes.staging_bytes == 0) {
        return;
    }
    for (int i = 0; i < 2; i++) {
        offload->staging.buffers[i] = hx_arena_take(arena, (size_t)offload->sizes.staging_bytes);
        offload->staging.maps[i] = HX_ARENA_ARRAY(arena, int32_t, info->experts);
    }
    offload->kept_input = HX_ARENA_ARRAY(arena, float, offload->sizes.batch * info->width);
    offload->fetched_ids = HX_ARENA_ARRAY(arena, int32_t, info->experts);
    offload->fetched_slots = HX_ARENA_ARRAY(arena, int32_t, info->experts);
}

static void lay_out_pinned(hx_offload *offload, hx_arena *arena) {
    const hx_model_info *info = &offload->model->info;
    const int64_t tokens = offload->sizes.batch;
    const int64_t pairs = tokens * info->experts_used;
    offload->cache.slots = HX_ARENA_ARRAY(arena, int32_t, info->layers * info->experts);
    offload->staging.pinned_maps = HX_ARENA_ARRAY(arena, int32_t, HX_PINNED_MAPS * info->experts);
    offload->buffers.posted = HX_ARENA_ARRAY(arena, int32_t, tokens);
    offload->buffers.expert_ids = HX_ARENA_ARRAY(arena, int32_t, info->layers * pairs);
    offload->buffers.fetched_ids = HX_ARENA_ARRAY(arena, int32_t, info->experts);
    offload->buffers.slot_weights = HX_ARENA_ARRAY(arena, float, pairs);
    offload->buffers.inputs = HX_ARENA_ARRAY(arena, float, tokens * info->width);
    offload->buffers.results = HX_ARENA_ARRAY(arena, float, tokens * info->width);
    offload->buffers.answer = HX_ARENA_ARRAY(arena, hx_answer, 1);
}

static void lay_out_host(hx_offload *offload, hx_arena *arena) {
    const hx_model_info *info = &offload->model->info;
    offload->cache.size_classes = HX_ARENA_ARRAY(arena, int32_t, info->layers);
    offload->cache.scores = HX_ARENA_ARRAY(arena, float, info->layers * info->experts);
    offload->class_slots = HX_ARENA_ARRAY(arena, int64_t, info->layers);
    offload->staging.addresses = HX_ARENA_ARRAY(arena, const void *, offload->model->weight_count);
    offload->sharing.is_wanted = HX_ARENA_ARRAY(arena, bool, info->experts);
    offload->sharing.ranked = HX_ARENA_ARRAY(arena, hx_ranked_expert, info->experts);
}

typedef void layout(hx_offload *offload, hx_arena *arena);

static size_t size_of(hx_offload *offload, layout *lay_out) {
    hx_arena arena = {0};
    lay_out(offload, &arena);
    return arena.used;
}

int64_t hx_offload_bytes(const hx_model *model, const hx_offload_sizes *sizes) {
    return (int64_t)size_of(&(hx_offload){.model = model, .sizes = *sizes}, lay_out_device);
}

static hx_status allocate(hx_offload *offload) {
    const size_t device = size_of(offload, lay_out_device);
    const size_t pinned = size_of(offload, lay_out_pinned);
    const size_t host = size_of(offload, lay_out_host);
    HX_TRY(hx_alloc(offload->gpu, device, &offload->device_memory));
    HX_TRY(hx_alloc_pinned(offload->gpu, pinned, &offload->pinned_memory));
    offload->host_memory = calloc(1, host);
    if (!offload->host_memory) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for the cache of experts");
    }
    memset(offload->pinned_memory, 0, pinned);
    lay_out_device(offload, &(hx_arena){.base = offload->device_memory, .capacity = device});
    lay_out_pinned(offload, &(hx_arena){.base = offload->pinned_memory, .capacity = pinned});
    lay_out_host(offload, &(hx_arena){.base = offload->host_memory, .capacity = host});
    return hx_queue_open_side(offload->gpu, &offload->side);
}

/* ---- Life ----------------------------------------------------------------------------------- */

hx_status hx_offload_create(const hx_engine_args *args, const hx_offload_sizes *sizes,
                            hx_offload **offload) {
    hx_offload *created = calloc(1, sizeof *created);
    if (!created) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for an engine");
    }
    *created = (hx_offload){
        .model = args->model,
        .gpu = args->queue,
        .sizes = *sizes,
        .is_fixed = args->exact || sizes->share == 0,
        .ram = {.model = args->model, .gpu = args->queue, .cpu = args->cpu_queue},
        .cache = {.layers = args->model->info.layers, .experts = args->model->info.experts},
        .sharing = {.experts = args->model->info.experts, .cpu_slowdown = 1},
    };
    const hx_status status = allocate(created);
    if (status != HX_OK) {
        hx_offload_destroy(created);
        return status;
    }
    *offload = created;
    return HX_OK;
}

static void fill_cache(hx_offload *offload) {
    hx_expert_cache *cache = &offload->cache;
    memset(cache->slots, HX_ABSENT, (size_t)(cache->layers * cache->experts) * sizeof(int32_t));
    for (int64_t layer = 0; layer < cache->layers; layer++) {
        cache->size_classes[layer] = hx_size_class_of(offload->model, layer);
    }
    for (int32_t size_class = 0; size_class < cache->layers; size_class++) {
        if (cache->size_classes[size_class] == size_class) {
            offload->class_slots[size_class] =
                hx_slots_in_class(offload->model, size_class, offload->sizes.share);
            hx_cache_fill_class(cache, size_class, offload->class_slots[size_class]);
        }
    }
    offload->slots_changed = true;
}

static hx_status upload_first_experts(const hx_offload *offload) {
    for (int64_t layer = 0; layer < offload->cache.layers; layer++) {
        if (offload->cache.size_classes[layer] == HX_NO_SIZE_CLASS) {
            continue;
        }
        const int32_t *slots = hx_slots_in(offload, layer);
        hx_expert_run run = {.slot = hx_max(slots[0], 0)};
        while (run.count < offload->cache.experts && slots[run.count] != HX_ABSENT) {
            run.count++;
        }
        HX_TRY(hx_ram_send(&offload->ram, offload->side, layer, offload->addresses, run));
    }
    return hx_queue_wait(offload->side);
}

static int64_t most_fetched(const hx_offload *offload) {
    int64_t most = offload->cache.experts;
    for (int64_t layer = 0; layer < offload->cache.layers; layer++) {
        const hx_expert_parts parts = hx_parts_of(offload->model, layer);
        for (int i = 0; i < parts.count; i++) {
            const bool suits = parts.bytes[i] % 16 == 0 || parts.bytes[i] == sizeof(float);
            most = suits ? hx_min(most, hx_staging_capacity(offload, &parts)) : 0;
        }
    }
    return most;
}

hx_status hx_offload_load(hx_offload *offload, const void **addresses, hx_engine_info *plan) {
    hx_arena size_classes = {.base = offload->device_memory, .capacity = SIZE_MAX};
    hx_lay_out_expert_cache(offload->model, offload->sizes.share, &size_classes, addresses);
    offload->addresses = addresses;
    fill_cache(offload);
    HX_TRY(hx_ram_load(&offload->ram, plan));
    HX_TRY(upload_first_experts(offload));
    offload->stream_from = plan->stream_from;
    if (offload->sizes.staging_bytes > 0) {
        offload->most_fetched = offload->ram.on_device && !plan->paged ? most_fetched(offload) : 0;
        HX_TRY(hx_measure_costs(offload, plan->paged));
    }
    plan->stream_from = offload->stream_from;
    return HX_OK;
}

void hx_offload_destroy(hx_offload *offload) {
    if (!offload) {
        return;
    }
    if (offload->side) {
        hx_queue_wait(offload->side);
        hx_queue_destroy(offload->side);
    }
    hx_ram_free(&offload->ram);
    hx_free(offload->gpu, offload->device_memory);
    if (offload->pinned_memory) {
        hx_free_pinned(offload->gpu, offload->pinned_memory);
    }
    free(offload->host_memory);
    free(offload);
}
