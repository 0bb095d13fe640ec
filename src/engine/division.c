#include "engine/division.h"

#include <math.h>

#include "engine/placement.h"

enum { BISECTIONS = 80 };
static const double HIGHEST_LEVEL = 0x1p40;

int64_t hx_group_layers(const hx_model *model, const hx_model *head, const hx_engine_info *sizes,
                        hx_layer_group *groups) {
    int64_t count = 0;
    for (int64_t layer = 0; layer < model->info.layers; layer++) {
        if (layer == 0 || hx_may_begin_part(model, head, layer)) {
            groups[count++] = (hx_layer_group){.layers.first = layer};
        }
        groups[count - 1].layers.end = layer + 1;
        groups[count - 1].bytes +=
            hx_layer_weight_bytes(model, layer) + hx_layer_cache_bytes(model, layer, sizes);
    }
    return count;
}

typedef struct division {
    const hx_layer_group *groups;
    int64_t group_count;
    bool gpus_overflow;
    hx_share *shares;
    int64_t count;
} division;

/* Like water: up to a level of 1 it fills the GPUs, up to 2 the CPUs, and then one kind overflows.
 */
static double limit_at(const division *d, const hx_share *share, double level) {
    const double filled = fmin(fmax(share->is_gpu ? level : level - 1, 0), 1);
    const double excess = share->is_gpu == d->gpus_overflow ? fmax(level - 2, 0) : 0;
    return (filled + excess) * (double)hx_max(share->room, 1);
}

/* Fills the stages from the last, and tells whether all layers have found room. */
static bool fill_to(const division *d, double level) {
    int64_t left = d->group_count;
    for (int64_t stage = d->count - 1; stage >= 0; stage--) {
        hx_share *share = &d->shares[stage];
        const double limit = limit_at(d, share, level);
        share->layers.end = d->groups[left - 1].layers.end;
        share->bytes = 0;
        do {
            share->bytes += d->groups[--left].bytes;
        } while (left > stage && (double)(share->bytes + d->groups[left - 1].bytes) <= limit);
        share->layers.first = stage > 0 ? d->groups[left].layers.first : 0;
    }
    return left == 0;
}

void hx_divide(const hx_layer_group *groups, int64_t group_count, bool gpus_offload,
               hx_share *shares, int64_t count) {
    int64_t gpus = 0;
    for (int64_t i = 0; i < count; i++) {
        gpus += shares[i].is_gpu;
    }
    const division d = {groups, group_count, gpus == count || (gpus > 0 && gpus_offload), shares,
                        count};
    double low = 0;
    double high = HIGHEST_LEVEL;
    for (int i = 0; i < BISECTIONS; i++) {
        const double middle = (low + high) / 2;
        *(fill_to(&d, middle) ? &high : &low) = middle;
    }
    fill_to(&d, high);
}
