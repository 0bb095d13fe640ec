/* A large step copies each layer's absent experts to the GPU, in waves. The first leaves while the
 * layer before still computes, so it is a guess. The others hold only what the router picked. */
#include <string.h>

#include "engine/split/state.h"

/* An expert is guessed to be in use unless its score is far below its layer's mean. */
static const float UNLIKELY_SHARE = 0.02F;

int64_t hx_wave_capacity(const hx_split *split, const hx_expert_parts *parts) {
    return (split->sizes.wave_bytes - (int64_t)parts->count * HX_ALIGNMENT) / parts->total_bytes;
}

void hx_lay_out_wave(hx_split *split, int64_t buffer, const hx_expert_parts *parts,
                     int64_t places) {
    hx_arena arena = {split->waves.buffers[buffer], (size_t)split->sizes.wave_bytes, 0};
    hx_lay_out_places(parts, places, &arena, split->waves.addresses);
}

static int32_t *staged_map(const hx_split *split, int64_t wave) {
    return split->waves.staged_maps + wave % HX_STAGED_MAPS * split->cache.experts;
}

/* Gives the first wanted experts their places in the next wave, and returns how many. */
static int64_t fill_map(hx_split *split, int64_t capacity, int32_t *map) {
    int32_t count = 0;
    for (int64_t expert = 0; expert < split->cache.experts; expert++) {
        const bool goes = split->waves.is_wanted[expert] && count < capacity;
        map[expert] = goes ? count++ : HX_ABSENT;
        split->waves.is_wanted[expert] &= !goes;
    }
    return count;
}

/* Neighbours go in one copy, since the bus idles between two. */
static hx_status send_wave(hx_split *split, int64_t layer) {
    hx_waves *waves = &split->waves;
    const int64_t experts = split->cache.experts;
    const hx_expert_parts parts = hx_parts_of(split->model, layer);
    int32_t *map = staged_map(split, ++waves->sent);
    waves->layer = layer;
    waves->count = fill_map(split, hx_wave_capacity(split, &parts), map);
    hx_lay_out_wave(split, waves->sent % 2, &parts, waves->count);

    HX_TRY(hx_queue_follow(split->side, split->gpu));
    HX_TRY(hx_copy(split->side, waves->maps[waves->sent % 2], map, (size_t)experts * sizeof *map));
    for (int64_t first = 0, end = 0; first < experts; first = end + 1) {
        for (end = first; end < experts && map[end] != HX_ABSENT; end++) {
        }
        const hx_expert_run run = {first, hx_max(map[first], 0), end - first};
        HX_TRY(hx_copy_experts(split->side, &parts, waves->addresses, split->ram.addresses, run));
    }
    return HX_OK;
}

hx_status hx_stream_ahead(hx_split *split, int64_t layer) {
    const int64_t experts = split->cache.experts;
    layer = hx_next_expert_layer(split, layer);
    if (layer == split->cache.layers ||
        !hx_split_streams(split, hx_feed_forward_rows(split->model, &split->shape, layer))) {
        return HX_OK;
    }
    const float *scores = split->cache.scores + layer * experts;
    float mean = 0;
    for (int64_t expert = 0; expert < experts; expert++) {
        mean += scores[expert] / (float)experts;
    }
    for (int64_t expert = 0; expert < experts; expert++) {
        split->waves.is_wanted[expert] = hx_places_in(split, layer)[expert] == HX_ABSENT &&
                                         scores[expert] >= UNLIKELY_SHARE * mean;
    }
    return send_wave(split, layer);
}

/* Wants the picked experts that are neither on a shelf nor in the first wave. */
static hx_status learn_picks(hx_split *split, int64_t layer, const hx_moe_args *args) {
    const int64_t slots = args->tokens * args->top_k;
    const int32_t *first_wave = staged_map(split, split->waves.sent);
    int32_t *ids = hx_mailbox_of(split, layer).expert_ids;
    HX_TRY(hx_copy(split->gpu, ids, args->expert_ids, (size_t)slots * sizeof *ids));
    HX_TRY(hx_queue_wait(split->gpu));
    hx_cache_note(&split->cache, layer, ids, args->tokens, args->top_k);
    memset(split->waves.is_wanted, 0, (size_t)args->experts * sizeof(bool));
    for (const int32_t *id = ids; id < ids + slots; id++) {
        split->waves.is_wanted[*id] =
            hx_places_in(split, layer)[*id] == HX_ABSENT && first_wave[*id] == HX_ABSENT;
    }
    return HX_OK;
}

static hx_moe_args with_last_wave(const hx_split *split, hx_moe_args args) {
    const hx_waves *waves = &split->waves;
    args.routed = hx_experts_at(split->model, waves->layer, waves->addresses);
    args.expert_map = waves->maps[waves->sent % 2];
    args.local_experts = waves->count;
    return args;
}

hx_status hx_stream(hx_split *split, int64_t layer, hx_moe_args args) {
    hx_waves *waves = &split->waves;
    HX_TRY(hx_check_cancelled(split->cancelled));
    HX_TRY(learn_picks(split, layer, &args));
    HX_TRY(hx_copy(split->gpu, split->kept_input, args.input.data,
                   (size_t)(args.tokens * args.width) * sizeof(float)));
    args.input.data = split->kept_input;
    HX_TRY(hx_run_present_experts(split, layer, &args));
    /* A wave's copy follows the work on the wave before the last, whose buffer it takes. */
    for (bool more = true; more;) {
        const hx_moe_args wave = with_last_wave(split, args);
        HX_TRY(hx_queue_follow(split->gpu, split->side));
        more = memchr(waves->is_wanted, true, (size_t)args.experts) != NULL;
        HX_TRY(more ? send_wave(split, layer) : hx_stream_ahead(split, layer + 1));
        if (wave.local_experts > 0) {
            HX_TRY(hx_moe(split->gpu, &wave));
            args.accumulate = true;
        }
    }
    return HX_OK;
}
