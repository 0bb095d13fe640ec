/* The frame of a split's steps: moving experts between them, and choosing how each layer runs. */
#include "engine/split/state.h"

bool hx_split_streams(const hx_split *split, int64_t tokens) {
    return split->stream_from > 0 && tokens >= split->stream_from;
}

int64_t hx_next_expert_layer(const hx_split *split, int64_t layer) {
    while (layer < split->cache.layers &&
           (split->cache.shelves[layer] == HX_NO_SHELF ||
            hx_feed_forward_rows(split->model, &split->shape, layer) == 0)) {
        layer++;
    }
    return layer;
}

/* ---- Moves ---------------------------------------------------------------------------------- */

hx_status hx_send_a_move(hx_split *split) {
    if (split->moves_sent == split->cache.move_count) {
        return HX_OK;
    }
    const hx_move move = split->cache.moves[split->moves_sent];
    const hx_expert_parts parts = hx_parts_of(split->model, move.layer);
    HX_TRY(hx_copy_experts(split->side, &parts, split->addresses, split->ram.addresses,
                           (hx_expert_run){move.expert, move.place, 1}));
    split->moves_sent++;
    return HX_OK;
}

/* A step never waits for a move: until it has arrived, the CPU computes both of its experts. */
static hx_status review_places(hx_split *split) {
    hx_expert_cache *cache = &split->cache;
    bool have_arrived = cache->move_count == 0;
    if (!have_arrived && split->moves_sent == cache->move_count) {
        HX_TRY(hx_queue_poll(split->side, &have_arrived));
    }
    if (!have_arrived) {
        return HX_OK;
    }
    split->places_changed |= cache->move_count > 0;
    split->moves_sent = 0;
    hx_cache_end_moves(cache);
    if (!hx_split_streams(split, split->shape.tokens)) {
        hx_cache_start_moves(cache, cache->layers); /* one is sent after each hand-off */
    }
    split->places_changed |= cache->move_count > 0;
    return HX_OK;
}

/* ---- Steps ---------------------------------------------------------------------------------- */

hx_status hx_split_begin(hx_split *split, const hx_batch_shape *shape,
                         const atomic_bool *cancelled) {
    split->shape = *shape;
    split->cancelled = cancelled;
    split->picks = split->misses = 0;
    hx_clear_mailbox(split);
    HX_TRY(split->is_fixed ? HX_OK : review_places(split));
    hx_cache_age(&split->cache, shape->tokens);
    if (split->places_changed) {
        const int64_t count = split->cache.layers * split->cache.experts;
        HX_TRY(hx_copy(split->gpu, split->device_places, split->cache.places,
                       (size_t)count * sizeof(int32_t)));
        split->places_changed = false;
    }
    return hx_stream_ahead(split, 0);
}

hx_status hx_run_present_experts(const hx_split *split, int64_t layer, hx_moe_args *args) {
    const int64_t places = split->shelf_places[split->cache.shelves[layer]];
    if (places == 0 && args->shared.gate.rows == 0) {
        return HX_OK;
    }
    args->expert_map = split->device_places + layer * split->cache.experts;
    args->local_experts = hx_max(places, 1);
    HX_TRY(hx_moe(split->gpu, args));
    args->shared = (hx_experts){0};
    args->shared_gate = (hx_weights){0};
    args->accumulate = true;
    return HX_OK;
}

hx_status hx_split_run(void *context, const hx_pass *pass, const hx_moe_args *args) {
    hx_split *split = context;
    if (hx_queue_is_measuring(split->gpu) || args->tokens == 0) {
        return hx_moe(split->gpu, args); /* no part of the layer needs more than the whole */
    }
    return hx_split_streams(split, args->tokens)
               ? hx_stream(split, pass->layer, *args)
               : hx_hand_off(split, pass->layer, pass->for_graph, *args);
}

hx_status hx_split_end(hx_split *split, hx_engine_info *plan) {
    plan->picks += split->picks;
    plan->hits += split->picks - split->misses;
    if (hx_split_streams(split, split->shape.tokens)) {
        HX_TRY(hx_queue_wait(split->side)); /* after a failure, a wave may be left on its way */
    }
    if (split->mailbox.answer->gave_up) {
        return HX_FAIL(HX_ERROR_DEVICE,
                       "the GPU gave up waiting for the CPU's experts, as it does where a debugger "
                       "or a profiler makes launches wait; use --no-graphs there");
    }
    return HX_OK;
}
