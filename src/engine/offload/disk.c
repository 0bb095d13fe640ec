#include "engine/offload/disk.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/huge_pages.h"
#include "engine/offload/ranking.h"
#include "engine/offload/reader.h"
#include "engine/placement.h"
#include "kernel/device.h"
#include "kernel/weight_source.h"

enum { MOST_MATRICES = 3, NO_READ = -1 };

/* What a slot holds of a layer's expert. Biases and scales are small, and stay in the mapping. */
typedef struct slot_layout {
    int count;
    struct matrix {
        const char *in_file; /* of the first expert */
        int64_t bytes;
        int64_t offset; /* in the slot */
    } matrices[MOST_MATRICES];
    int64_t bytes;
} slot_layout;

typedef struct slot {
    int64_t offset;
    int64_t owner; /* as an index of the cache's scores, or HX_ABSENT */
    int32_t size_class;
    bool is_new; /* no fetch has passed it over yet */
} slot;

struct hx_disk {
    const hx_model *model;
    hx_expert_cache cache;
    hx_reader *reader;
    void *memory;
    size_t bytes;
    bool *has_contents; /* the memory's first block, which a fork wipes with the rest */
    /* The first, one for each expert of a layer, take any size class, so every fetch finds room. */
    slot *slots;
    int64_t slot_count;
    int64_t last_layer;

    /* Of the latest fetch. */
    int64_t layer;
    slot_layout layout;
    bool *is_wanted;  /* [experts] */
    int32_t *missing; /* the wanted ones that were absent */
    int32_t *reads;   /* [experts, MOST_MATRICES]: their numbers, or NO_READ */
};

int64_t hx_least_resident_bytes(const hx_model *model) {
    int64_t bytes = 0;
    for (int64_t layer = 0; layer < model->info.layers; layer++) {
        const hx_expert_parts parts = hx_parts_of(model, layer);
        for (int i = 0; i < parts.count; i++) {
            if (!hx_is_usable_in_file(parts.weights[i])) {
                return model->info.expert_bytes;
            }
        }
        bytes = hx_max(bytes, parts.total_bytes * model->info.experts);
    }
    return bytes;
}

/* ---- Slots ---------------------------------------------------------------------------------- */

/* Its size depends on the size class alone. */
static slot_layout layout_of(const hx_model *model, int64_t layer) {
    const hx_gated_unit *unit = &model->layers[layer].feed_forward.experts;
    const hx_expert_parts parts = hx_parts_of(model, layer);
    slot_layout layout = {0};
    for (int i = 0; i < parts.count; i++) {
        const hx_weight *w = parts.weights[i];
        if (w == unit->gate.weight || w == unit->up.weight || w == unit->down.weight) {
            layout.matrices[layout.count++] =
                (struct matrix){w->pieces[0]->data, parts.bytes[i], layout.bytes};
            layout.bytes += hx_read_room(parts.bytes[i]);
        }
    }
    return layout;
}

static void add_slots(hx_disk *disk, int32_t size_class, int64_t count, int64_t bytes) {
    for (; count > 0; count--, disk->bytes += (size_t)bytes) {
        disk->slots[disk->slot_count++] = (slot){(int64_t)disk->bytes, .size_class = size_class};
    }
}

static void empty_slots(hx_disk *disk) {
    const hx_expert_cache *cache = &disk->cache;
    memset(cache->slots, HX_ABSENT, (size_t)(cache->layers * cache->experts) * sizeof(int32_t));
    for (slot *s = disk->slots; s < disk->slots + disk->slot_count; s++) {
        s->owner = HX_ABSENT;
    }
    *disk->has_contents = true;
}

/* The size classes share what the first slots leave, in proportion. */
static void lay_out_slots(hx_disk *disk, int64_t room) {
    const hx_model *model = disk->model;
    int64_t largest = 0;
    int64_t all = 0;
    for (int64_t layer = 0; layer < model->info.layers; layer++) {
        const int64_t bytes = layout_of(model, layer).bytes;
        disk->cache.size_classes[layer] = hx_size_class_of(model, layer);
        largest = hx_max(largest, bytes);
        all +=
            disk->cache.size_classes[layer] == HX_NO_SIZE_CLASS ? 0 : bytes * model->info.experts;
    }
    disk->bytes = HX_READ_BLOCK;
    add_slots(disk, HX_NO_SIZE_CLASS, model->info.experts, largest);
    const double share = fmin((double)(room - (int64_t)disk->bytes) / (double)all, 1);
    for (int32_t layer = 0; layer < model->info.layers; layer++) {
        if (disk->cache.size_classes[layer] == layer) {
            add_slots(disk, layer, hx_slots_in_class(model, layer, share),
                      layout_of(model, layer).bytes);
        }
    }
}

/* A forked child gets none of the pages. If it shared them, each read would copy its slot's, and on
 * older kernels a read under way could land in the child's copy alone. */
static hx_status map_slots(hx_disk *disk) {
    HX_TRY(hx_map_huge_pages(disk->bytes, "the resident experts", &disk->memory));
    madvise(disk->memory, disk->bytes, MADV_WIPEONFORK);
    disk->has_contents = disk->memory;
    return HX_OK;
}

hx_status hx_disk_create(const hx_model *model, int64_t disk_bytes, hx_disk **disk) {
    const size_t layers = (size_t)model->info.layers;
    const size_t experts = (size_t)model->info.experts;
    hx_disk *created = *disk = malloc(sizeof *created);
    if (created) {
        *created = (hx_disk){
            model,
            {model->info.layers, model->info.experts,
             .size_classes = calloc(layers, sizeof(int32_t)),
             .slots = calloc(layers * experts, sizeof(int32_t)),
             .scores = calloc(layers * experts, sizeof(float))},
            .slots = calloc((layers + 1) * experts, sizeof(slot)),
            .is_wanted = calloc(experts, sizeof(bool)),
            .missing = calloc(experts, sizeof(int32_t)),
            .reads = calloc(experts * MOST_MATRICES, sizeof(int32_t)),
        };
    }
    if (!created || !created->cache.size_classes || !created->cache.slots ||
        !created->cache.scores || !created->slots || !created->is_wanted || !created->missing ||
        !created->reads) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for an engine");
    }
    lay_out_slots(created, model->info.expert_bytes - disk_bytes);
    HX_TRY(hx_reader_create(model->file, (int32_t)experts * MOST_MATRICES, &created->reader));
    return map_slots(created);
}

void hx_disk_destroy(hx_disk *disk) {
    if (!disk) {
        return;
    }
    hx_reader_destroy(disk->reader);
    if (disk->memory) {
        munmap(disk->memory, disk->bytes);
    }
    free(disk->cache.size_classes);
    free(disk->cache.slots);
    free(disk->cache.scores);
    free(disk->slots);
    free(disk->is_wanted);
    free(disk->missing);
    free(disk->reads);
    free(disk);
}

/* ---- Fetching ------------------------------------------------------------------------------- */

static int32_t *slot_of(const hx_disk *disk, int64_t expert) {
    return &disk->cache.slots[disk->layer * disk->cache.experts + expert];
}

static char *room_of(const hx_disk *disk, int64_t expert, int matrix) {
    return (char *)disk->memory + disk->slots[*slot_of(disk, expert)].offset +
           disk->layout.matrices[matrix].offset;
}

static bool can_take(const hx_disk *disk, const slot *s) {
    const int64_t expert = s->owner - disk->layer * disk->cache.experts;
    const bool is_needed = expert >= 0 && expert < disk->cache.experts && disk->is_wanted[expert];
    return !is_needed && (s->size_class == HX_NO_SIZE_CLASS ||
                          s->size_class == disk->cache.size_classes[disk->layer]);
}

/* As in VRAM, an expert that has just come keeps its place only if it scores clearly higher than
 * one that has been there. So a prompt, which picks nearly all, does not flush the cache. */
static hx_ranking list_coldest(const hx_disk *disk, int64_t most, bool ends_fetch) {
    hx_ranking coldest = {.room = hx_min(most, HX_MOST_RANKED)};
    for (slot *s = disk->slots; s < disk->slots + disk->slot_count; s++) {
        if (can_take(disk, s)) {
            const float score = s->owner == HX_ABSENT ? -1 : disk->cache.scores[s->owner];
            hx_rank(&coldest, s - disk->slots, -(s->is_new || score < 0 ? score : score + HX_LEAD));
            s->is_new &= !ends_fetch;
        }
    }
    return coldest;
}

static void give_slot(hx_disk *disk, int64_t index, int64_t expert) {
    slot *taken = &disk->slots[index];
    if (taken->owner != HX_ABSENT) {
        disk->cache.slots[taken->owner] = HX_ABSENT;
    }
    taken->owner = disk->layer * disk->cache.experts + expert;
    taken->is_new = true;
    *slot_of(disk, expert) = (int32_t)index;
}

static void give_slots(hx_disk *disk, int64_t missing) {
    for (int64_t i = 0; missing > 0;) {
        const hx_ranking coldest = list_coldest(disk, missing, missing <= HX_MOST_RANKED);
        for (int64_t rank = 0; rank < coldest.count; rank++, missing--) {
            give_slot(disk, coldest.indices[rank], disk->missing[i++]);
        }
    }
}

static void add_reads(hx_disk *disk, int64_t missing, int first_matrix, int end_matrix) {
    for (const int32_t *expert = disk->missing; expert < disk->missing + missing; expert++) {
        for (int i = first_matrix; i < end_matrix; i++) {
            const struct matrix *m = &disk->layout.matrices[i];
            disk->reads[*expert * MOST_MATRICES + i] = hx_reader_add(
                disk->reader, m->in_file + *expert * m->bytes, m->bytes, room_of(disk, *expert, i));
        }
    }
}

/* Down is read last, since it is needed last. */
static void fetch_wanted(hx_disk *disk, int64_t layer) {
    hx_reader_finish(disk->reader);
    if (!*disk->has_contents) {
        empty_slots(disk);
    }
    memset(disk->reads, NO_READ, (size_t)disk->cache.experts * MOST_MATRICES * sizeof(int32_t));
    disk->layer = layer;
    disk->layout = layout_of(disk->model, layer);
    int64_t missing = 0;
    for (int32_t expert = 0; expert < disk->cache.experts; expert++) {
        if (disk->is_wanted[expert] && *slot_of(disk, expert) == HX_ABSENT) {
            disk->missing[missing++] = expert;
        }
    }
    give_slots(disk, missing);
    add_reads(disk, missing, 0, disk->layout.count - 1);
    add_reads(disk, missing, disk->layout.count - 1, disk->layout.count);
    hx_reader_start(disk->reader);
}

void hx_disk_fetch_picks(hx_disk *disk, int64_t layer, const int32_t *ids, int64_t tokens) {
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
    memset(disk->is_wanted, 0, (size_t)disk->cache.experts * sizeof(bool));
    memset(disk->is_wanted + run.expert, true, (size_t)run.count * sizeof(bool));
    fetch_wanted(disk, hx_first_visit(disk->model, layer));
}

/* ---- Using what was fetched ----------------------------------------------------------------- */

static const char *find(void *context, const char *address, bool waits) {
    const hx_disk *disk = context;
    for (int i = 0; i < disk->layout.count; i++) {
        const struct matrix *m = &disk->layout.matrices[i];
        const uintptr_t expert = ((uintptr_t)address - (uintptr_t)m->in_file) / (size_t)m->bytes;
        if (expert >= (uintptr_t)disk->cache.experts || !disk->is_wanted[expert]) {
            continue;
        }
        const int32_t read = disk->reads[expert * MOST_MATRICES + (size_t)i];
        if (read != NO_READ && !hx_reader_has(disk->reader, read)) {
            if (!waits) {
                return NULL;
            }
            hx_reader_await(disk->reader, read);
        }
        const char *start = m->in_file + (int64_t)expert * m->bytes;
        return room_of(disk, (int64_t)expert, i) + hx_read_skew(start) + (address - start);
    }
    return address;
}

const char *hx_disk_await(hx_disk *disk, const char *address) {
    return find(disk, address, true);
}

hx_status hx_disk_compute(hx_disk *disk, hx_queue *cpu, const hx_moe_args *args) {
    return hx_moe_from(cpu, args, &(hx_weight_source){find, disk});
}

hx_status hx_disk_run(void *disk, const hx_pass *pass, const hx_moe_args *args) {
    if (!hx_queue_is_measuring(pass->queue) && args->tokens > 0) {
        hx_disk_fetch_picks(disk, pass->layer, args->expert_ids, args->tokens);
    }
    return hx_disk_compute(disk, pass->queue, args);
}
