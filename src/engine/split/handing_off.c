/* The host's side of hand-offs: the CPU computes a layer's absent experts while the GPU computes
 * its own. kernel/handoff.h describes the messages. */
#include <string.h>

#include "base/spin.h"
#include "engine/split/state.h"

enum { SPINS_PER_POLL = 4096 };

static int32_t turn_of(int64_t layer) {
    return (int32_t)layer + 1;
}

hx_mailbox hx_mailbox_of(const hx_split *split, int64_t layer) {
    hx_mailbox mailbox = split->mailbox;
    mailbox.expert_ids += layer * split->sizes.batch * split->model->info.experts_used;
    return mailbox;
}

static void answer(const hx_split *split, int32_t turn) {
    __atomic_store_n(&split->mailbox.answer->turn, turn, __ATOMIC_RELEASE);
}

void hx_clear_mailbox(hx_split *split) {
    memset(split->mailbox.posted, 0, (size_t)split->shape.tokens * sizeof(int32_t));
    split->mailbox.answer->gave_up = 0;
    answer(split, HX_TURN_NOT_LISTENING);
}

static bool is_posted(const hx_split *split, int64_t token, int32_t turn) {
    return __atomic_load_n(&split->mailbox.posted[token], __ATOMIC_ACQUIRE) >= turn;
}

/* A GPU that has failed posts nothing more, so the driver is asked now and then. */
static hx_status await_post(const hx_split *split, int64_t token, int32_t turn) {
    for (int64_t spins = 1; !is_posted(split, token, turn); spins++) {
        bool is_idle = false;
        if (spins % SPINS_PER_POLL == 0) {
            HX_TRY(split->gpu->backend->device->poll(split->gpu, &is_idle));
        }
        if (is_idle && !is_posted(split, token, turn)) {
            return HX_FAIL(HX_ERROR_DEVICE, "the GPU ended a step without its hand-off to the CPU");
        }
        hx_relax();
    }
    return HX_OK;
}

static hx_status serve(hx_split *split, int64_t layer) {
    const int64_t tokens = hx_feed_forward_rows(split->model, &split->shape, layer);
    const int64_t top_k = split->model->info.experts_used;
    const hx_mailbox mailbox = hx_mailbox_of(split, layer);
    HX_TRY(hx_check_cancelled(split->cancelled));
    for (int64_t token = 0; token < tokens; token++) {
        HX_TRY(await_post(split, token, turn_of(layer)));
    }
    const int64_t misses = hx_cache_note(&split->cache, layer, mailbox.expert_ids, tokens, top_k);
    split->picks += tokens * top_k;
    split->misses += misses;
    if (misses > 0) {
        const int32_t *places = hx_places_in(split, layer);
        for (int32_t *id = mailbox.expert_ids; id < mailbox.expert_ids + tokens * top_k; id++) {
            *id = places[*id] == HX_ABSENT ? *id : -1;
        }
        HX_TRY(hx_ram_compute(&split->ram, layer, tokens, &mailbox));
        answer(split, turn_of(layer));
    }
    return hx_send_a_move(split); /* now, since the CPU idles through the next attention */
}

hx_status hx_hand_off(hx_split *split, int64_t layer, bool for_graph, hx_moe_args args) {
    const hx_backend *backend = split->gpu->backend;
    hx_handoff handoff = {
        .mailbox = hx_mailbox_of(split, layer),
        .turn = turn_of(layer),
        .tokens = (int32_t)args.tokens,
        .width = (int32_t)args.width,
        .top_k = (int32_t)args.top_k,
        .expert_ids = args.expert_ids,
        .slot_weights = args.slot_weights,
        .expert_map = split->device_places + layer * args.experts,
        .input = args.input.data,
        .output = args.output.data,
    };
    HX_TRY(backend->post(split->gpu, &handoff));
    HX_TRY(hx_run_present_experts(split, layer, &args));
    handoff.output_is_unset = !args.accumulate;
    /* Outside a graph, a launch can block until earlier kernels end, so none is left to wait. */
    HX_TRY(for_graph ? HX_OK : serve(split, layer));
    return backend->collect(split->gpu, &handoff);
}

hx_status hx_split_accompany(hx_split *split) {
    hx_status status = HX_OK;
    answer(split, 0);
    for (int64_t layer = hx_next_expert_layer(split, 0);
         status == HX_OK && layer < split->cache.layers;
         layer = hx_next_expert_layer(split, layer + 1)) {
        status = serve(split, layer);
    }
    answer(split, HX_TURN_ALL);
    return status;
}
