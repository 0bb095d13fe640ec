/* The host's side of hand-offs: the CPU computes a layer's absent experts while the GPU computes
 * its own. kernel/handoff.h describes the messages. */
#include <string.h>

#include "base/spin.h"
#include "engine/split/state.h"

enum { SPINS_PER_POLL = 4096 };

/* A layer is answered twice: with what the GPU may borrow, and with the CPU's results. */
static int32_t first_turn(int64_t layer) {
    return 2 * (int32_t)layer + 1;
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
            HX_TRY(hx_queue_poll(split->gpu, &is_idle));
        }
        if (is_idle && !is_posted(split, token, turn)) {
            return HX_FAIL(HX_ERROR_DEVICE, "the GPU ended a step without its hand-off to the CPU");
        }
        hx_relax();
    }
    return HX_OK;
}

/* It goes by the misses that a step of this size can expect, since a graph must hold for any. In
 * larger steps slots share experts, which would be fetched once for each. */
static bool borrows(const hx_split *split, int64_t tokens) {
    const hx_model_info *info = &split->model->info;
    const int64_t slots = tokens * info->experts_used;
    return split->most_borrowed > 0 && (tokens == 1 || 2 * slots <= info->experts) &&
           hx_count_to_borrow(&split->costs, (1 - split->sizes.share) * (double)slots) > 0;
}

static void lend(const hx_split *split, int32_t *ids, int64_t slots, int64_t misses) {
    int64_t left = hx_min(hx_count_to_borrow(&split->costs, (double)misses), split->most_borrowed);
    for (int64_t slot = 0; slot < slots; slot++) {
        const bool goes = ids[slot] >= 0 && left-- > 0;
        split->mailbox.borrowed_ids[slot] = goes ? ids[slot] : -1;
        ids[slot] = goes ? -1 : ids[slot];
    }
}

/* Waits for a layer's picks, and leaves in them only those that the CPU is to compute. */
static hx_status share_out(hx_split *split, int64_t layer, bool *has_work) {
    const int64_t tokens = hx_feed_forward_rows(split->model, &split->shape, layer);
    const int64_t top_k = split->model->info.experts_used;
    const int32_t *places = hx_places_in(split, layer);
    int32_t *ids = hx_mailbox_of(split, layer).expert_ids;
    HX_TRY(hx_check_cancelled(split->cancelled));
    for (int64_t token = 0; token < tokens; token++) {
        HX_TRY(await_post(split, token, first_turn(layer)));
    }
    const int64_t misses = hx_cache_note(&split->cache, layer, ids, tokens, top_k);
    split->picks += tokens * top_k;
    split->misses += misses;
    *has_work = misses > 0;
    for (int64_t slot = 0; slot < tokens * top_k; slot++) {
        ids[slot] = places[ids[slot]] == HX_ABSENT ? ids[slot] : -1;
    }
    if (misses > 0 && borrows(split, tokens)) {
        lend(split, ids, tokens * top_k, misses);
        answer(split, first_turn(layer));
    }
    return HX_OK;
}

static hx_status do_own_share(hx_split *split, int64_t layer, bool has_work) {
    if (has_work) {
        const int64_t tokens = hx_feed_forward_rows(split->model, &split->shape, layer);
        const hx_mailbox mailbox = hx_mailbox_of(split, layer);
        HX_TRY(hx_ram_compute(&split->ram, layer, tokens, &mailbox));
        answer(split, first_turn(layer) + 1);
    }
    return hx_send_a_move(split); /* now, since the CPU idles through the next attention */
}

hx_status hx_fetch_borrowed(hx_split *split, hx_queue *queue, int64_t layer, int64_t slots) {
    const hx_expert_parts parts = hx_parts_of(split->model, layer);
    hx_lay_out_wave(split, 0, &parts, split->most_borrowed);
    hx_fetch fetch = {
        .expert_ids = split->borrowed_ids,
        .places = split->borrowed_places,
        .slots = (int32_t)slots,
        .room = (int32_t)split->most_borrowed,
        .parts = parts.count,
    };
    for (int i = 0; i < parts.count; i++) {
        fetch.sources[i] = split->ram.addresses[parts.weights[i]->index];
        fetch.targets[i] = (void *)split->waves.addresses[parts.weights[i]->index];
        fetch.bytes[i] = parts.bytes[i];
    }
    return hx_fetch_experts(queue, &fetch);
}

/* No wave is on its way: only a step's last layer can be handed off after others have streamed. */
static hx_status run_borrowed(hx_split *split, int64_t layer, const hx_handoff *handoff,
                              hx_moe_args *args) {
    HX_TRY(hx_receive_fetch_ids(split->gpu, handoff));
    HX_TRY(hx_fetch_borrowed(split, split->gpu, layer, args->tokens * args->top_k));
    args->routed = hx_experts_at(split->model, layer, split->waves.addresses);
    args->input.data = handoff->kept_input;
    args->expert_ids = split->borrowed_places;
    args->expert_map = NULL;
    args->local_experts = 0;
    HX_TRY(hx_moe(split->gpu, args));
    args->accumulate = true;
    return HX_OK;
}

/* Outside a graph, a launch can block until earlier kernels end. So there the host answers before
 * it launches a kernel that waits for the answer. */
hx_status hx_hand_off(hx_split *split, int64_t layer, bool for_graph, hx_moe_args args) {
    hx_handoff handoff = {
        .mailbox = hx_mailbox_of(split, layer),
        .turn = first_turn(layer),
        .tokens = (int32_t)args.tokens,
        .width = (int32_t)args.width,
        .top_k = (int32_t)args.top_k,
        .expert_ids = args.expert_ids,
        .slot_weights = args.slot_weights,
        .expert_map = split->device_places + layer * args.experts,
        .input = args.input.data,
        .kept_input = borrows(split, args.tokens) ? split->kept_input : NULL,
        .borrowed_ids = split->borrowed_ids,
        .output = args.output.data,
    };
    bool has_work = false;
    HX_TRY(hx_post_handoff(split->gpu, &handoff));
    HX_TRY(hx_run_present_experts(split, layer, &args));
    HX_TRY(for_graph ? HX_OK : share_out(split, layer, &has_work));
    HX_TRY(handoff.kept_input ? run_borrowed(split, layer, &handoff, &args) : HX_OK);
    HX_TRY(for_graph ? HX_OK : do_own_share(split, layer, has_work));
    handoff.turn++;
    handoff.output_is_unset = !args.accumulate;
    return hx_collect_handoff(split->gpu, &handoff);
}

static hx_status serve_layers(hx_split *split) {
    for (int64_t layer = hx_next_expert_layer(split, 0); layer < split->cache.layers;
         layer = hx_next_expert_layer(split, layer + 1)) {
        bool has_work = false;
        HX_TRY(share_out(split, layer, &has_work));
        HX_TRY(do_own_share(split, layer, has_work));
    }
    return HX_OK;
}

hx_status hx_split_accompany(hx_split *split) {
    answer(split, 0);
    const hx_status status = serve_layers(split);
    answer(split, HX_TURN_ALL);
    return status;
}
