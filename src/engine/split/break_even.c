/* From how many tokens on it is quicker to copy experts to the GPU than to have the CPU compute
 * them. Both rates differ tenfold between machines, so they are measured. */
#include <math.h>

#include "base/spin.h"
#include "engine/split/state.h"

enum {
    SAMPLE_BYTES = 256 << 20, /* more than a CPU's caches hold */
    CROWD = 16,               /* tokens for each expert, in the second sample */
    ROUNDS = 3,
};

/* A streamed layer has a wait, and launches that no graph makes. */
static const double LAYER_SECONDS = 150e-6;

int64_t hx_break_even(const hx_model_info *model, const hx_expert_costs *costs, double absent,
                      int64_t capacity, int64_t batch) {
    const double guessed = fmin(absent, (double)capacity);
    for (int64_t tokens = 2; tokens <= batch; tokens++) {
        const double used = hx_expert_share(model, tokens);
        const double picks = (double)(tokens * model->experts_used) / (double)model->experts;
        const double cpu =
            absent * (used * costs->first_token + (picks - used) * costs->next_token);
        if (cpu > (guessed + (absent - guessed) * used) * costs->copy + LAYER_SECONDS) {
            return tokens;
        }
    }
    return 0;
}

static void keep_shorter(double *seconds, int64_t start) {
    *seconds = fmin(*seconds, (double)(hx_nanoseconds() - start) * 1e-9);
}

/* The tokens' picks go round the first `experts`. */
static hx_status time_cpu(hx_split *split, int64_t layer, int64_t experts, int64_t tokens,
                          double *seconds) {
    const hx_mailbox mailbox = hx_mailbox_of(split, layer);
    for (int64_t slot = 0; slot < tokens * split->model->info.experts_used; slot++) {
        mailbox.expert_ids[slot] = (int32_t)(slot % experts);
    }
    const int64_t start = hx_nanoseconds();
    HX_TRY(hx_ram_compute(&split->ram, layer, tokens, &mailbox));
    keep_shorter(seconds, start);
    return HX_OK;
}

static hx_status time_bus(hx_split *split, const hx_expert_parts *parts, int64_t experts,
                          double *seconds) {
    hx_arena buffer = {split->waves.buffers[0], (size_t)split->sizes.wave_bytes, 0};
    hx_lay_out_places(parts, experts, &buffer, split->waves.addresses);
    const int64_t start = hx_nanoseconds();
    HX_TRY(hx_copy_experts(split->side, parts, split->waves.addresses, split->ram.addresses,
                           (hx_expert_run){.count = experts}));
    HX_TRY(hx_queue_wait(split->side));
    keep_shorter(seconds, start);
    return HX_OK;
}

hx_status hx_measure_break_even(hx_split *split) {
    const hx_model_info *info = &split->model->info;
    int64_t layer = 0;
    while (split->cache.shelves[layer] == HX_NO_SHELF) {
        layer++;
    }
    const hx_expert_parts parts = hx_parts_of(split->model, layer);
    const int64_t capacity = hx_wave_capacity(split, &parts);
    const int64_t sample = hx_min(hx_ceil_div(SAMPLE_BYTES, parts.total_bytes), info->experts);
    const int64_t few = hx_max(hx_min(sample / info->experts_used, split->sizes.batch / 2), 1);
    const int64_t many = hx_min(few * CROWD, split->sizes.batch);
    const int64_t experts = few * info->experts_used;
    const int64_t copied = hx_min(experts, capacity);

    double alone = INFINITY;
    double crowded = INFINITY;
    double copying = INFINITY;
    for (int round = 0; round < ROUNDS; round++) {
        HX_TRY(time_cpu(split, layer, experts, many, &crowded));
        HX_TRY(time_cpu(split, layer, experts, few, &alone));
        HX_TRY(time_bus(split, &parts, copied, &copying));
    }
    const hx_expert_costs costs = {
        .first_token = alone / (double)experts,
        .next_token =
            fmax(crowded - alone, 0) / (double)hx_max((many - few) * info->experts_used, 1),
        .copy = copying / (double)copied,
    };
    const double absent = (1 - split->sizes.share) * (double)info->experts;
    split->stream_from = hx_break_even(info, &costs, absent, capacity, split->sizes.batch);
    return HX_OK;
}
