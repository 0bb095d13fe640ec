/* The frame of a step with offloaded experts: promoting experts to VRAM between steps, and choosing
 * how each layer runs. */
#include "engine/offload/handoff.h"
#include "engine/offload/streaming.h"

/* ---- Promotions ----------------------------------------------------------------------------- */

/* A step never waits for a promotion: until it has arrived, the CPU computes both of its experts.
 */
static hx_status review_slots(hx_offload *offload) {
    hx_expert_cache *cache = &offload->cache;
    bool have_arrived = cache->promotion_count == 0;
    if (!have_arrived && offload->promotions_sent == cache->promotion_count) {
        HX_TRY(hx_queue_poll(offload->side, &have_arrived));
    }
    if (!have_arrived) {
        return HX_OK;
    }
    offload->slots_changed |= cache->promotion_count > 0;
    offload->promotions_sent = 0;
    hx_cache_end_promotions(cache);
    hx_cache_start_promotions(cache, cache->layers); /* one is sent after each layer */
    offload->slots_changed |= cache->promotion_count > 0;
    return HX_OK;
}

/* ---- Steps ---------------------------------------------------------------------------------- */

hx_status hx_offload_begin(hx_offload *offload, const hx_batch_shape *shape,
                           const atomic_bool *cancelled) {
    offload->shape = *shape;
    offload->cancelled = cancelled;
    offload->picks = offload->misses = 0;
    hx_reset_handoff(offload);
    HX_TRY(offload->is_fixed ? HX_OK : review_slots(offload));
    hx_cache_age(&offload->cache, shape->tokens);
    if (offload->slots_changed) {
        const int64_t count = offload->cache.layers * offload->cache.experts;
        HX_TRY(hx_copy(offload->gpu, offload->device_slots, offload->cache.slots,
                       (size_t)count * sizeof(int32_t)));
        offload->slots_changed = false;
    }
    return hx_stream_ahead(offload, 0);
}

hx_status hx_offload_run(void *context, const hx_pass *pass, const hx_moe_args *args) {
    hx_offload *offload = context;
    if (hx_queue_is_measuring(offload->gpu) || args->tokens == 0) {
        return hx_moe(offload->gpu, args); /* no part of the layer needs more than the whole */
    }
    return hx_offload_streams(offload, args->tokens)
               ? hx_stream(offload, pass->layer, *args)
               : hx_hand_off(offload, pass->layer, pass->for_graph, *args);
}

hx_status hx_offload_end(hx_offload *offload, hx_engine_info *plan) {
    plan->picks += offload->picks;
    plan->hits += offload->picks - offload->misses;
    if (hx_offload_streams(offload, offload->shape.tokens)) {
        HX_TRY(
            hx_queue_wait(offload->side)); /* after a failure, an upload may be left on its way */
    }
    return hx_check_handoffs(offload);
}
