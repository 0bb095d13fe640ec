#include "engine/offload/calibration.h"

#include <math.h>

#include "base/spin.h"
#include "engine/offload/handoff.h"

enum { SAMPLE_BYTES = 128 << 20, ROUNDS = 3 };

/* Some experts of a layer: the first for the CPU, and the last for copies. */
typedef struct sample {
    hx_offload *offload;
    int64_t layer;
    int64_t experts;
    int64_t group_size; /* tokens for each, on the CPU */
    int64_t uploads;    /* how many cross PCIe while the CPU works */
    bool rotates; /* to another layer each time, since a CPU's caches may hold a whole sample */
} sample;

static void rotate(sample *s) {
    const hx_expert_cache *cache = &s->offload->cache;
    const int32_t size_class = cache->size_classes[s->layer];
    do {
        s->layer = (s->layer + s->rotates) % cache->layers;
    } while (cache->size_classes[s->layer] != size_class);
}

static hx_status compute(const sample *s) {
    const hx_handoff_buffers buffers = hx_buffers_of(s->offload, s->layer);
    for (int64_t pair = 0; pair < s->experts * s->group_size; pair++) {
        buffers.expert_ids[pair] = (int32_t)(pair % s->experts);
    }
    const int64_t tokens = s->experts * s->group_size / s->offload->model->info.experts_used;
    return hx_ram_compute(&s->offload->ram, s->layer, tokens, &buffers);
}

static hx_status start_copy(const sample *s, int64_t experts) {
    hx_offload *offload = s->offload;
    const hx_expert_parts parts = hx_parts_of(offload->model, s->layer);
    hx_lay_out_staging(offload, 0, &parts, experts);
    return hx_ram_send(&offload->ram, offload->side, s->layer, offload->staging.addresses,
                       (hx_expert_run){offload->cache.experts - experts, .count = experts});
}

static hx_status copy(const sample *s) {
    HX_TRY(start_copy(s, s->experts));
    return hx_queue_wait(s->offload->side);
}

static hx_status copy_and_compute(const sample *s) {
    HX_TRY(start_copy(s, s->uploads));
    HX_TRY(compute(s));
    return hx_queue_wait(s->offload->side);
}

static hx_status fetch(const sample *s) {
    hx_offload *offload = s->offload;
    int32_t *ids = offload->buffers.fetched_ids;
    for (int32_t expert = 0; expert < s->experts; expert++) {
        ids[expert] = expert;
    }
    HX_TRY(hx_copy(offload->side, offload->fetched_ids, ids, (size_t)s->experts * sizeof *ids));
    HX_TRY(hx_fetch_on_demand(offload, offload->side, s->layer, s->experts));
    return hx_queue_wait(offload->side);
}

/* The median for one expert. */
static hx_status time_sample(sample *s, hx_status (*work)(const sample *), double *seconds) {
    double times[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        rotate(s);
        const int64_t start = hx_nanoseconds();
        HX_TRY(work(s));
        times[round] = (double)(hx_nanoseconds() - start) * 1e-9 / (double)s->experts;
    }
    *seconds = fmax(fmin(times[0], times[1]), fmin(fmax(times[0], times[1]), times[2]));
    return HX_OK;
}

/* With one token for each expert the CPU draws the most from RAM, which may leave PCIe nothing. */
static hx_status time_together(sample *s, int64_t capacity, hx_expert_costs *costs) {
    const int64_t meanwhile = llround((double)s->experts * costs->cpu[0] / costs->upload);
    s->uploads = hx_max(hx_min(hx_min(meanwhile, capacity), s->offload->cache.experts), 1);
    s->group_size = 1;
    HX_TRY(time_sample(s, copy_and_compute, &costs->together));
    costs->together *= (double)s->experts / (double)(s->experts + s->uploads);
    return HX_OK;
}

/* Experts that are paged in would time the disk, so there the sample stays where it is. */
hx_status hx_measure_costs(hx_offload *offload, bool paged) {
    const hx_model_info *info = &offload->model->info;
    sample s = {offload, .rotates = !paged};
    while (offload->cache.size_classes[s.layer] == HX_NO_SIZE_CLASS) {
        s.layer++;
    }
    const hx_expert_parts parts = hx_parts_of(offload->model, s.layer);
    const int64_t capacity = hx_staging_capacity(offload, &parts);
    const int64_t wanted = hx_min(hx_ceil_div(SAMPLE_BYTES, parts.total_bytes), info->experts);
    hx_expert_costs *costs = &offload->costs;
    s.experts = hx_min(wanted, capacity);
    HX_TRY(time_sample(&s, copy, &costs->upload));
    s.experts = hx_min(wanted, offload->most_fetched);
    HX_TRY(s.experts > 0 ? time_sample(&s, fetch, &costs->fetch) : HX_OK);

    const int64_t tokens = hx_max(hx_min(wanted / info->experts_used, offload->sizes.batch), 1);
    s.experts = tokens * info->experts_used;
    do {
        s.group_size = (int64_t)1 << costs->count;
        HX_TRY(time_sample(&s, compute, &costs->cpu[costs->count]));
    } while (costs->cpu[costs->count++] < 2 * costs->upload && costs->count < HX_MOST_CPU_COSTS &&
             tokens << costs->count <= offload->sizes.batch);
    /* A copy from memory that is not pinned keeps the calling thread. */
    HX_TRY(offload->ram.on_device && !paged ? time_together(&s, capacity, costs) : HX_OK);
    const double absent = (1 - offload->sizes.share) * (double)info->experts;
    if (offload->stream_from == 0) {
        offload->stream_from = hx_break_even(info, costs, absent, capacity, offload->sizes.batch);
    }
    return HX_OK;
}
