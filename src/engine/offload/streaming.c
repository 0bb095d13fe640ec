#include "engine/offload/streaming.h"

#include <string.h>

#include "engine/offload/handoff.h"

/* An expert is guessed to be in use unless its score is far below its layer's mean. */
static const float UNLIKELY_SHARE = 0.02F;

static int32_t *pinned_map(const hx_offload *offload, int64_t upload) {
    return offload->staging.pinned_maps + upload % HX_PINNED_MAPS * offload->cache.experts;
}

/* Gives the first wanted experts their slots in the next upload, and returns how many. */
static int64_t fill_map(hx_offload *offload, int64_t capacity, int32_t *map) {
    int32_t count = 0;
    for (int64_t expert = 0; expert < offload->cache.experts; expert++) {
        const bool goes = offload->sharing.is_wanted[expert] && count < capacity;
        map[expert] = goes ? count++ : HX_ABSENT;
        offload->sharing.is_wanted[expert] &= !goes;
    }
    return count;
}

/* Neighbours go in one copy, since PCIe idles between two. */
static hx_status send_upload(hx_offload *offload, int64_t layer) {
    hx_staging *staging = &offload->staging;
    const int64_t experts = offload->cache.experts;
    const hx_expert_parts parts = hx_parts_of(offload->model, layer);
    int32_t *map = pinned_map(offload, ++staging->sent);
    staging->layer = layer;
    staging->count = fill_map(offload, hx_staging_capacity(offload, &parts), map);
    hx_lay_out_staging(offload, staging->sent % 2, &parts, staging->count);

    HX_TRY(hx_queue_follow(offload->side, offload->gpu));
    HX_TRY(hx_copy(offload->side, staging->maps[staging->sent % 2], map,
                   (size_t)experts * sizeof *map));
    for (int64_t first = 0, end = 0; first < experts; first = end + 1) {
        for (end = first; end < experts && map[end] != HX_ABSENT; end++) {
        }
        const hx_expert_run run = {first, hx_max(map[first], 0), end - first};
        HX_TRY(hx_ram_send(&offload->ram, offload->side, layer, staging->addresses, run));
    }
    return HX_OK;
}

static double cpu_share_of(const hx_offload *offload, int64_t tokens) {
    return hx_cpu_share(&offload->model->info, &offload->costs, tokens);
}

hx_status hx_stream_ahead(hx_offload *offload, int64_t layer) {
    const int64_t experts = offload->cache.experts;
    layer = hx_next_expert_layer(offload, layer);
    const int64_t tokens = layer < offload->cache.layers
                               ? hx_feed_forward_rows(offload->model, &offload->shape, layer)
                               : 0;
    if (!hx_offload_streams(offload, tokens)) {
        return HX_OK;
    }
    const float *scores = offload->cache.scores + hx_cache_layer(offload, layer) * experts;
    float mean = 0;
    for (int64_t expert = 0; expert < experts; expert++) {
        mean += scores[expert] / (float)experts;
    }
    for (int64_t expert = 0; expert < experts; expert++) {
        offload->sharing.is_wanted[expert] = hx_slots_in(offload, layer)[expert] == HX_ABSENT &&
                                             scores[expert] >= UNLIKELY_SHARE * mean;
    }
    const double cpu_share = cpu_share_of(offload, tokens);
    if (cpu_share > 0) {
        const double uploaded = hx_expert_share(&offload->model->info, tokens) * (1 - cpu_share);
        hx_want_likeliest(&offload->sharing, scores, uploaded * HX_GUESSED_SHARE);
    }
    return send_upload(offload, layer);
}

/* Wants the picked experts that are neither in the expert cache nor in the first upload. A post
 * also brings the inputs that the CPU needs for a share. */
static hx_status learn_picks(hx_offload *offload, int64_t layer, const hx_moe_args *args,
                             bool shares) {
    const int64_t pairs = args->tokens * args->top_k;
    const int32_t *first_upload = pinned_map(offload, offload->staging.sent);
    const hx_handoff handoff = hx_describe_handoff(offload, layer, args);
    int32_t *ids = handoff.buffers.expert_ids;
    HX_TRY(shares ? hx_post_handoff(offload->gpu, &handoff)
                  : hx_copy(offload->gpu, ids, args->expert_ids, (size_t)pairs * sizeof *ids));
    HX_TRY(hx_queue_wait(offload->gpu));
    hx_cache_note(&offload->cache, hx_cache_layer(offload, layer), ids, args->tokens, args->top_k);
    memset(offload->sharing.is_wanted, 0, (size_t)args->experts * sizeof(bool));
    for (const int32_t *id = ids; id < ids + pairs; id++) {
        offload->sharing.is_wanted[*id] =
            hx_slots_in(offload, layer)[*id] == HX_ABSENT && first_upload[*id] == HX_ABSENT;
    }
    return HX_OK;
}

static hx_moe_args with_last_upload(const hx_offload *offload, hx_moe_args args) {
    const hx_staging *staging = &offload->staging;
    hx_use_experts_at(offload->model, staging->layer, staging->addresses, &args);
    args.expert_map = staging->maps[staging->sent % 2];
    args.local_experts = staging->count;
    return args;
}

/* An upload's copy follows the work on the upload before the last, whose buffer it takes. */
static hx_status enqueue_uploads(hx_offload *offload, int64_t layer, hx_moe_args *args) {
    for (bool more = true; more;) {
        const hx_moe_args upload = with_last_upload(offload, *args);
        HX_TRY(hx_queue_follow(offload->gpu, offload->side));
        more = memchr(offload->sharing.is_wanted, true, (size_t)args->experts) != NULL;
        HX_TRY(more ? send_upload(offload, layer) : hx_stream_ahead(offload, layer + 1));
        if (upload.local_experts > 0) {
            HX_TRY(hx_moe(offload->gpu, &upload));
            args->accumulate = true;
        }
    }
    return HX_OK;
}

static hx_status do_cpu_share(hx_offload *offload, int64_t layer, const hx_moe_args *args) {
    bool is_pcie_idle = false;
    HX_TRY(hx_compute_and_answer(offload, layer));
    HX_TRY(hx_queue_poll(offload->side, &is_pcie_idle));
    hx_note_outcome(&offload->sharing, is_pcie_idle);
    return hx_collect_results(offload, hx_describe_handoff(offload, layer, args), args->accumulate);
}

/* All of the GPU's work is enqueued before the CPU starts on its own. The next layer's guess, which
 * PCIe carries meanwhile, is taken to be as large as this one's. */
hx_status hx_stream(hx_offload *offload, int64_t layer, hx_moe_args args) {
    const bool shares = cpu_share_of(offload, args.tokens) > 0;
    HX_TRY(hx_check_cancelled(offload->cancelled));
    HX_TRY(learn_picks(offload, layer, &args, shares));
    const bool cpu_has_work =
        shares &&
        hx_take_cpu_share(&offload->sharing, &offload->costs, offload->staging.count,
                          hx_buffers_of(offload, layer).expert_ids, args.tokens * args.top_k);
    HX_TRY(hx_copy(offload->gpu, offload->kept_input, args.input.data,
                   (size_t)(args.tokens * args.width) * sizeof(float)));
    args.input.data = offload->kept_input;
    HX_TRY(hx_run_present_experts(offload, layer, &args));
    HX_TRY(enqueue_uploads(offload, layer, &args));
    HX_TRY(cpu_has_work ? do_cpu_share(offload, layer, &args) : HX_OK);
    return hx_send_promotion(offload);
}
