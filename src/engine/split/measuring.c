/* Times the CPU and the bus on some experts. Both rates differ tenfold between machines. */
#include <math.h>

#include "base/spin.h"
#include "engine/split/state.h"

enum { SAMPLE_BYTES = 128 << 20, ROUNDS = 3 };

/* The first experts of a layer. */
typedef struct sample {
    hx_split *split;
    int64_t layer;
    int64_t experts;
    int64_t crowd; /* tokens for each, on the CPU */
    bool moves_on; /* to another layer each time, since a CPU's caches may hold a whole sample */
} sample;

static void move_on(sample *s) {
    const hx_expert_cache *cache = &s->split->cache;
    const int32_t shelf = cache->shelves[s->layer];
    do {
        s->layer = (s->layer + s->moves_on) % cache->layers;
    } while (cache->shelves[s->layer] != shelf);
}

static hx_status compute(const sample *s) {
    const hx_mailbox mailbox = hx_mailbox_of(s->split, s->layer);
    for (int64_t slot = 0; slot < s->experts * s->crowd; slot++) {
        mailbox.expert_ids[slot] = (int32_t)(slot % s->experts);
    }
    const int64_t tokens = s->experts * s->crowd / s->split->model->info.experts_used;
    return hx_ram_compute(&s->split->ram, s->layer, tokens, &mailbox);
}

static hx_status copy(const sample *s) {
    hx_split *split = s->split;
    const hx_expert_parts parts = hx_parts_of(split->model, s->layer);
    hx_lay_out_wave(split, 0, &parts, s->experts);
    HX_TRY(hx_copy_experts(split->side, &parts, split->waves.addresses, split->ram.addresses,
                           (hx_expert_run){.count = s->experts}));
    return hx_queue_wait(split->side);
}

static hx_status fetch(const sample *s) {
    hx_split *split = s->split;
    int32_t *ids = split->mailbox.borrowed_ids;
    for (int32_t expert = 0; expert < s->experts; expert++) {
        ids[expert] = expert;
    }
    HX_TRY(hx_copy(split->side, split->borrowed_ids, ids, (size_t)s->experts * sizeof *ids));
    HX_TRY(hx_fetch_borrowed(split, split->side, s->layer, s->experts));
    return hx_queue_wait(split->side);
}

/* The median for one expert. */
static hx_status time_sample(sample *s, hx_status (*work)(const sample *), double *seconds) {
    double times[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        move_on(s);
        const int64_t start = hx_nanoseconds();
        HX_TRY(work(s));
        times[round] = (double)(hx_nanoseconds() - start) * 1e-9 / (double)s->experts;
    }
    *seconds = fmax(fmin(times[0], times[1]), fmin(fmax(times[0], times[1]), times[2]));
    return HX_OK;
}

/* Experts that are paged in would time the disk, so there the sample stays where it is. */
hx_status hx_measure_costs(hx_split *split, bool paged) {
    const hx_model_info *info = &split->model->info;
    sample s = {split, .moves_on = !paged};
    while (split->cache.shelves[s.layer] == HX_NO_SHELF) {
        s.layer++;
    }
    const hx_expert_parts parts = hx_parts_of(split->model, s.layer);
    const int64_t capacity = hx_wave_capacity(split, &parts);
    const int64_t wanted = hx_min(hx_ceil_div(SAMPLE_BYTES, parts.total_bytes), info->experts);
    hx_expert_costs *costs = &split->costs;
    s.experts = hx_min(wanted, capacity);
    HX_TRY(time_sample(&s, copy, &costs->bus));
    s.experts = hx_min(wanted, split->most_borrowed);
    HX_TRY(s.experts > 0 ? time_sample(&s, fetch, &costs->fetch) : HX_OK);

    const int64_t tokens = hx_max(hx_min(wanted / info->experts_used, split->sizes.batch), 1);
    s.experts = tokens * info->experts_used;
    do {
        s.crowd = (int64_t)1 << costs->count;
        HX_TRY(time_sample(&s, compute, &costs->cpu[costs->count]));
    } while (costs->cpu[costs->count++] < 2 * costs->bus && costs->count < HX_MOST_CROWDS &&
             tokens << costs->count <= split->sizes.batch);
    const double absent = (1 - split->sizes.share) * (double)info->experts;
    if (split->stream_from == 0) {
        split->stream_from = hx_break_even(info, costs, absent, capacity, split->sizes.batch);
    }
    return HX_OK;
}
