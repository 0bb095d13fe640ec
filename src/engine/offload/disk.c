#include "engine/offload/disk.h"

#include <stdlib.h>
#include <string.h>

#include "engine/offload/ranking.h"
#include "engine/placement.h"
#include "kernel/device.h"

struct hx_disk {
    const hx_model *model;
    int64_t room;          /* bytes that are left for resident experts */
    hx_expert_cache cache; /* a resident expert's slot is the number of the fetch that read it */
    hx_page_advice eviction;
    int32_t fetches;
    int64_t last_layer;
    bool *is_wanted; /* [experts], by the fetch under way */
};

int64_t hx_least_resident_bytes(const hx_model *model) {
    int64_t bytes = 0;
    for (int64_t layer = 0; layer < model->info.layers; layer++) {
        bytes = hx_max(bytes, hx_parts_of(model, layer).total_bytes * model->info.experts);
    }
    return bytes;
}

/* What earlier runs left in the page cache may lie in huge pages, which can't be held to a cap
 * expert by expert. */
static void evict_all_experts(const hx_model *model) {
    for (const hx_weight *w = model->weights; w < model->weights + model->weight_count; w++) {
        if (w->use == HX_USE_SOME_EXPERTS && hx_is_usable_in_file(w)) {
            hx_gguf_advise(model->file, w->pieces[0]->data, w->bytes, HX_PAGES_EVICT);
        }
    }
}

hx_status hx_disk_create(const hx_model *model, int64_t disk_bytes, bool is_capped,
                         hx_disk **disk) {
    const size_t count = (size_t)(model->info.layers * model->info.experts);
    hx_disk *created = malloc(sizeof *created);
    if (created) {
        *created = (hx_disk){
            model,
            model->info.expert_bytes - disk_bytes,
            {model->info.layers, model->info.experts, .slots = malloc(count * sizeof(int32_t)),
             .scores = calloc(count, sizeof(float))},
            .eviction = is_capped ? HX_PAGES_EVICT : HX_PAGES_UNMAP,
            .is_wanted = calloc((size_t)model->info.experts, sizeof(bool)),
        };
    }
    if (!created || !created->cache.slots || !created->cache.scores || !created->is_wanted) {
        hx_disk_destroy(created);
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for an engine");
    }
    memset(created->cache.slots, HX_ABSENT, count * sizeof(int32_t));
    if (is_capped) {
        evict_all_experts(model);
    }
    *disk = created;
    return HX_OK;
}

void hx_disk_destroy(hx_disk *disk) {
    if (disk) {
        free(disk->cache.slots);
        free(disk->cache.scores);
        free(disk->is_wanted);
        free(disk);
    }
}

/* ---- Fetching ------------------------------------------------------------------------------- */

static void advise(const hx_disk *disk, const hx_expert_parts *parts, int part, int64_t expert,
                   hx_page_advice advice) {
    const hx_weight *weight = parts->weights[part];
    if (hx_is_usable_in_file(weight)) {
        const char *start = (const char *)weight->pieces[0]->data + expert * parts->bytes[part];
        hx_gguf_advise(disk->model->file, start, parts->bytes[part], advice);
    }
}

/* As in VRAM, an expert that has just come keeps its place only if it scores clearly higher than
 * one that has been there. So a prompt, which picks nearly all, does not flush the cache. */
static hx_ranking list_coldest(const hx_disk *disk, int64_t wanting_layer, int64_t most) {
    const hx_expert_cache *cache = &disk->cache;
    hx_ranking coldest = {.room = hx_min(most, HX_MOST_RANKED)};
    for (int64_t layer = 0, i = 0; layer < cache->layers; layer++) {
        for (int64_t expert = 0; expert < cache->experts; expert++, i++) {
            const float lead = cache->slots[i] == disk->fetches ? 0 : HX_LEAD;
            const bool is_needed = layer == wanting_layer && disk->is_wanted[expert];
            if (cache->slots[i] != HX_ABSENT && !is_needed) {
                hx_rank(&coldest, i, -(cache->scores[i] + lead));
            }
        }
    }
    return coldest;
}

static void evict(hx_disk *disk, int64_t index) {
    const hx_expert_parts parts = hx_parts_of(disk->model, index / disk->cache.experts);
    for (int part = 0; part < parts.count; part++) {
        advise(disk, &parts, part, index % disk->cache.experts, disk->eviction);
    }
    disk->cache.slots[index] = HX_ABSENT;
    disk->room += parts.total_bytes;
}

/* For so many of a layer's experts. Layers may differ in size, so listing one more often saves a
 * second pass. */
static void make_room(hx_disk *disk, int64_t layer, int64_t experts) {
    const int64_t bytes = experts * hx_parts_of(disk->model, layer).total_bytes;
    for (bool has_victims = true; has_victims && disk->room < bytes;) {
        const hx_ranking coldest = list_coldest(disk, layer, experts + 1);
        for (int64_t i = 0; i < coldest.count && disk->room < bytes; i++) {
            evict(disk, coldest.indices[i]);
        }
        has_victims = coldest.count > 0;
    }
}

/* Gate and up are read first, since they are needed first. Evicting takes over half as long as
 * starting a read, so the room for the next layer's picks is made while the disk is busy. */
static void fetch_wanted(hx_disk *disk, int64_t layer) {
    const int64_t experts = disk->cache.experts;
    const hx_expert_parts parts = hx_parts_of(disk->model, layer);
    int32_t *slots = disk->cache.slots + layer * experts;
    int64_t missing = 0;
    for (int64_t expert = 0; expert < experts; expert++) {
        missing += disk->is_wanted[expert] && slots[expert] == HX_ABSENT;
    }
    if (missing == 0) {
        return;
    }
    make_room(disk, layer, missing);
    disk->room -= missing * parts.total_bytes;
    const int32_t fetch = disk->fetches % INT32_MAX + 1;
    for (int part = 0; part < parts.count; part++) {
        for (int64_t expert = 0; expert < experts; expert++) {
            if (disk->is_wanted[expert] && slots[expert] == HX_ABSENT) {
                advise(disk, &parts, part, expert, HX_PAGES_READ);
                slots[expert] = part == parts.count - 1 ? fetch : HX_ABSENT;
            }
        }
    }
    make_room(disk, layer, disk->model->info.experts_used);
    disk->fetches = fetch;
}

void hx_disk_fetch_picks(hx_disk *disk, int64_t layer, const int32_t *ids, int64_t tokens) {
    if (!disk) {
        return;
    }
    const int64_t top_k = disk->model->info.experts_used;
    if (layer <= disk->last_layer) { /* a new step has begun */
        hx_cache_age(&disk->cache, tokens);
    }
    disk->last_layer = layer;
    layer = hx_first_visit(disk->model, layer);
    hx_cache_note(&disk->cache, layer, ids, tokens, top_k);
    memset(disk->is_wanted, 0, (size_t)disk->cache.experts * sizeof(bool));
    for (const int32_t *id = ids; id < ids + tokens * top_k; id++) {
        if (*id >= 0) {
            disk->is_wanted[*id] = true;
        }
    }
    fetch_wanted(disk, layer);
}

void hx_disk_fetch_run(hx_disk *disk, int64_t layer, hx_expert_run run) {
    if (disk) {
        memset(disk->is_wanted, 0, (size_t)disk->cache.experts * sizeof(bool));
        memset(disk->is_wanted + run.expert, true, (size_t)run.count * sizeof(bool));
        fetch_wanted(disk, hx_first_visit(disk->model, layer));
    }
}

hx_status hx_disk_run(void *disk, const hx_pass *pass, const hx_moe_args *args) {
    if (!hx_queue_is_measuring(pass->queue) && args->tokens > 0) {
        hx_disk_fetch_picks(disk, pass->layer, args->expert_ids, args->tokens);
    }
    return hx_moe(pass->queue, args);
}
