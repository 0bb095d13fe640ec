#include "engine/offload/handoff.h"

#include <string.h>

#include "base/spin.h"

enum { SPINS_PER_POLL = 4096 };

/* A layer is answered twice: with what the GPU may borrow, and with the CPU's results. */
static int32_t first_turn(int64_t layer) {
    return 2 * (int32_t)layer + 1;
}

static void answer(const hx_offload *offload, int32_t turn) {
    __atomic_store_n(&offload->buffers.answer->turn, turn, __ATOMIC_RELEASE);
}

/* In nanoseconds. A kernel that a watchdog ends takes the whole CUDA context with it, but one that
 * gives up first spoils only its step. */
static int64_t patience_of(const hx_queue *gpu) {
    return hx_gpu_traits_of(gpu).has_watchdog ? 1500000000 : 60000000000;
}

hx_status hx_check_handoffs(const hx_offload *offload) {
    switch (offload->buffers.answer->gave_up) {
    case HX_GAVE_UP_ON_LAUNCH:
        return HX_FAIL(HX_ERROR_DEVICE,
                       "the GPU gave up waiting for the CPU's experts, as it does where a debugger "
                       "or a profiler makes launches wait; use `no_graphs` there");
    case HX_GAVE_UP_ON_ANSWER:
        return HX_FAIL(
            HX_ERROR_DEVICE,
            "the GPU gave up after waiting %g s for the CPU's experts; if the machine is "
            "that busy or swaps, use `no_graphs`, with which it never waits",
            (double)patience_of(offload->gpu) * 1e-9);
    default:
        return HX_OK;
    }
}

void hx_reset_handoff(hx_offload *offload) {
    memset(offload->buffers.posted, 0, (size_t)offload->shape.tokens * sizeof(int32_t));
    offload->buffers.answer->gave_up = 0;
    answer(offload, HX_TURN_NOT_LISTENING);
}

static bool is_posted(const hx_offload *offload, int64_t token, int32_t turn) {
    return __atomic_load_n(&offload->buffers.posted[token], __ATOMIC_ACQUIRE) >= turn;
}

/* A GPU that has failed posts nothing more, so the driver is asked now and then. */
static hx_status await_post(const hx_offload *offload, int64_t token, int32_t turn) {
    for (int64_t spins = 1; !is_posted(offload, token, turn); spins++) {
        bool is_idle = false;
        if (spins % SPINS_PER_POLL == 0) {
            HX_TRY(hx_queue_poll(offload->gpu, &is_idle));
        }
        if (is_idle && !is_posted(offload, token, turn)) {
            return HX_FAIL(HX_ERROR_DEVICE, "the GPU ended a step without its hand-off to the CPU");
        }
        hx_relax();
    }
    return HX_OK;
}

/* It goes by the misses that a step of this size can expect, since a graph must hold for any. In
 * larger steps pairs share experts, which would be fetched once for each. */
static bool fetches(const hx_offload *offload, int64_t tokens) {
    const hx_model_info *info = &offload->model->info;
    const int64_t pairs = tokens * info->experts_used;
    return offload->most_fetched > 0 && hx_suits_fetching(info, tokens) &&
           hx_count_to_fetch(&offload->costs, (1 - offload->sizes.share) * (double)pairs) > 0;
}

static void choose_fetches(const hx_offload *offload, int32_t *ids, int64_t pairs, int64_t misses) {
    int64_t left =
        hx_min(hx_count_to_fetch(&offload->costs, (double)misses), offload->most_fetched);
    for (int64_t pair = 0; pair < pairs; pair++) {
        const bool goes = ids[pair] >= 0 && left-- > 0;
        offload->buffers.fetched_ids[pair] = goes ? ids[pair] : -1;
        ids[pair] = goes ? -1 : ids[pair];
    }
}

/* Waits for a layer's picks, and leaves in them only those that the CPU is to compute. */
static hx_status share_out(hx_offload *offload, int64_t layer, bool *has_work) {
    const int64_t tokens = hx_feed_forward_rows(offload->model, &offload->shape, layer);
    const int64_t top_k = offload->model->info.experts_used;
    const int32_t *slots = hx_slots_in(offload, layer);
    int32_t *ids = hx_buffers_of(offload, layer).expert_ids;
    HX_TRY(hx_check_cancelled(offload->cancelled));
    for (int64_t token = 0; token < tokens; token++) {
        HX_TRY(await_post(offload, token, first_turn(layer)));
    }
    const int64_t misses =
        hx_cache_note(&offload->cache, hx_cache_layer(offload, layer), ids, tokens, top_k);
    offload->picks += tokens * top_k;
    offload->misses += misses;
    *has_work = misses > 0;
    for (int64_t pair = 0; pair < tokens * top_k; pair++) {
        ids[pair] = slots[ids[pair]] == HX_ABSENT ? ids[pair] : -1;
    }
    if (misses > 0 && fetches(offload, tokens)) {
        choose_fetches(offload, ids, tokens * top_k, misses);
        answer(offload, first_turn(layer));
    }
    return HX_OK;
}

hx_status hx_compute_and_answer(hx_offload *offload, int64_t layer) {
    const int64_t tokens = hx_feed_forward_rows(offload->model, &offload->shape, layer);
    const hx_handoff_buffers buffers = hx_buffers_of(offload, layer);
    HX_TRY(hx_ram_compute(&offload->ram, layer, tokens, &buffers));
    answer(offload, first_turn(layer) + 1);
    return HX_OK;
}

static hx_status do_own_share(hx_offload *offload, int64_t layer, bool has_work) {
    HX_TRY(has_work ? hx_compute_and_answer(offload, layer) : HX_OK);
    return hx_send_promotion(offload); /* now, since the CPU idles through the next attention */
}

hx_status hx_fetch_on_demand(hx_offload *offload, hx_queue *queue, int64_t layer, int64_t pairs) {
    const hx_expert_parts parts = hx_parts_of(offload->model, layer);
    hx_lay_out_staging(offload, 0, &parts, offload->most_fetched);
    hx_fetch fetch = {
        .expert_ids = offload->fetched_ids,
        .slots = offload->fetched_slots,
        .pairs = (int32_t)pairs,
        .room = (int32_t)offload->most_fetched,
        .parts = parts.count,
    };
    for (int i = 0; i < parts.count; i++) {
        fetch.sources[i] = hx_ram_on_device(&offload->ram, parts.weights[i]);
        fetch.targets[i] = (void *)offload->staging.addresses[parts.weights[i]->index];
        fetch.bytes[i] = parts.bytes[i];
    }
    return hx_fetch_experts(queue, &fetch);
}

/* No upload is on its way: only a step's last layer can be handed off after others have streamed.
 */
static hx_status run_fetched(hx_offload *offload, int64_t layer, const hx_handoff *handoff,
                             hx_moe_args *args) {
    HX_TRY(hx_receive_fetch_ids(offload->gpu, handoff));
    HX_TRY(hx_fetch_on_demand(offload, offload->gpu, layer, args->tokens * args->top_k));
    hx_use_experts_at(offload->model, layer, offload->staging.addresses, args);
    args->input.data = handoff->kept_input;
    args->expert_ids = offload->fetched_slots;
    args->expert_map = NULL;
    args->local_experts = 0;
    HX_TRY(hx_moe(offload->gpu, args));
    args->accumulate = true;
    return HX_OK;
}

hx_handoff hx_describe_handoff(const hx_offload *offload, int64_t layer, const hx_moe_args *args) {
    return (hx_handoff){
        .buffers = hx_buffers_of(offload, layer),
        .turn = first_turn(layer),
        .tokens = (int32_t)args->tokens,
        .hidden_size = (int32_t)args->width,
        .top_k = (int32_t)args->top_k,
        .patience = patience_of(offload->gpu),
        .expert_ids = args->expert_ids,
        .slot_weights = args->slot_weights,
        .expert_map = offload->device_slots + hx_cache_layer(offload, layer) * args->experts,
        .input = args->input.data,
        .fetched_ids = offload->fetched_ids,
        .output = args->output.data,
    };
}

hx_status hx_collect_results(const hx_offload *offload, hx_handoff handoff, bool accumulate) {
    handoff.turn++;
    handoff.output_is_unset = !accumulate;
    return hx_collect_handoff(offload->gpu, &handoff);
}

/* Outside a graph, a launch can block until earlier kernels end. So there the host answers before
 * it launches a kernel that waits for the answer. */
hx_status hx_hand_off(hx_offload *offload, int64_t layer, bool for_graph, hx_moe_args args) {
    hx_handoff handoff = hx_describe_handoff(offload, layer, &args);
    handoff.kept_input = fetches(offload, args.tokens) ? offload->kept_input : NULL;
    bool has_work = false;
    HX_TRY(hx_post_handoff(offload->gpu, &handoff));
    HX_TRY(hx_run_present_experts(offload, layer, &args));
    HX_TRY(for_graph ? HX_OK : share_out(offload, layer, &has_work));
    HX_TRY(handoff.kept_input ? run_fetched(offload, layer, &handoff, &args) : HX_OK);
    HX_TRY(for_graph ? HX_OK : do_own_share(offload, layer, has_work));
    return hx_collect_results(offload, handoff, args.accumulate);
}

static hx_status serve_layers(hx_offload *offload) {
    for (int64_t layer = hx_next_expert_layer(offload, 0); layer < offload->cache.layers;
         layer = hx_next_expert_layer(offload, layer + 1)) {
        bool has_work = false;
        HX_TRY(share_out(offload, layer, &has_work));
        HX_TRY(do_own_share(offload, layer, has_work));
    }
    return HX_OK;
}

hx_status hx_offload_accompany(hx_offload *offload) {
    answer(offload, 0);
    const hx_status status = serve_layers(offload);
    answer(offload, HX_TURN_ALL);
    return status;
}
