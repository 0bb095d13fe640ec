/* Cutting and copying sequences, and making room for them to grow. */
#include "engine/sequences.h"

#include <inttypes.h>

hx_status hx_check_sequence(const hx_engine *engine, int64_t sequence) {
    HX_REQUIRE(engine, "the engine is NULL");
    HX_REQUIRE(sequence >= 0 && sequence < engine->plan.sequences,
               "there is no sequence %" PRId64 "; the engine has %" PRId64, sequence,
               engine->plan.sequences);
    return HX_OK;
}

hx_status hx_check_no_step(const hx_engine *engine) {
    HX_REQUIRE(!engine->step.is_pending, "a step is under way; call hx_engine_collect first");
    return HX_OK;
}

int64_t hx_sequence_length(const hx_engine *engine, int64_t sequence) {
    return hx_check_sequence(engine, sequence) == HX_OK ? engine->pages.lengths[sequence] : -1;
}

int64_t hx_sequence_reusable(const hx_engine *engine, int64_t sequence, int64_t length) {
    return hx_check_sequence(engine, sequence) == HX_OK
               ? hx_pages_reusable(&engine->pages, sequence, length)
               : -1;
}

hx_status hx_sequence_copy(hx_engine *engine, int64_t target, int64_t source, int64_t length) {
    HX_TRY(hx_check_sequence(engine, target));
    HX_TRY(hx_check_sequence(engine, source));
    HX_TRY(hx_check_no_step(engine));
    const int64_t held = engine->pages.lengths[source];
    HX_REQUIRE(hx_pages_reusable(&engine->pages, source, length) == length,
               "sequence %" PRId64 " has %" PRId64 " tokens, and can't be cut to %" PRId64 "%s",
               source, held, length,
               length > 0 && length < held ? ", since its state or window has moved on" : "");
    hx_pages_share(&engine->pages, target, source, length);
    hx_state_rows *states = engine->step.states;
    states[target] = states[source];
    states[target].end_position = hx_min(states[target].end_position, length);
    return HX_OK;
}

hx_status hx_sequence_truncate(hx_engine *engine, int64_t sequence, int64_t length) {
    return hx_sequence_copy(engine, sequence, sequence, length);
}

/* ---- Room ----------------------------------------------------------------------------------- */

int64_t hx_cache_room(const hx_engine *engine) {
    return engine ? engine->pages.pools[HX_PAGE_FULL].free_count * HX_PAGE_TOKENS : 0;
}

int64_t hx_sequence_cost(const hx_engine *engine, int64_t sequence, int64_t count) {
    const int64_t length = hx_sequence_length(engine, sequence);
    if (length < 0 || count <= 0) {
        return length < 0 ? -1 : 0;
    }
    const int64_t added = hx_pages_for(length + hx_min(count, INT32_MAX)) - hx_pages_for(length);
    const bool is_shared = hx_pages_shared_end(&engine->pages, HX_PAGE_FULL, sequence) >= 0;
    return (added + is_shared) * HX_PAGE_TOKENS;
}

static hx_status check_room(const hx_engine *engine, int64_t cost) {
    if (cost > hx_cache_room(engine)) {
        return HX_FAIL(HX_ERROR_FULL,
                       "the step needs %" PRId64 " more pages of the cache, and %" PRId64
                       " are free; truncate a sequence",
                       hx_pages_for(cost), hx_pages_for(hx_cache_room(engine)));
    }
    return HX_OK;
}

static hx_status copy_on_write(hx_engine *engine, int64_t sequence, hx_microbatch *microbatch) {
    hx_pages *pages = &engine->pages;
    for (hx_page_kind kind = 0; kind < HX_PAGE_KINDS; kind++) {
        const hx_page_pool *pool = &pages->pools[kind];
        const int32_t shared = hx_pages_shared_end(pages, kind, sequence);
        if (shared >= 0) {
            HX_TRY(check_room(engine, kind == HX_PAGE_FULL ? HX_PAGE_TOKENS : 0));
            const int32_t fresh = pool->free_pages[pool->free_count - 1];
            microbatch->copies[microbatch->copy_count++] = (hx_page_copy){kind, fresh, shared};
            hx_pages_own_end(pages, kind, sequence);
        }
    }
    return HX_OK;
}

hx_status hx_grow_sequences(hx_engine *engine, const hx_feed *feeds, int64_t count,
                            hx_microbatch *microbatch) {
    int64_t cost = 0;
    for (const hx_feed *feed = feeds; feed < feeds + count; feed++) {
        HX_TRY(copy_on_write(engine, feed->sequence, microbatch));
        cost += hx_sequence_cost(engine, feed->sequence, feed->count);
    }
    HX_TRY(check_room(engine, cost));
    hx_pages_clear_checkpoints(&engine->pages);
    for (const hx_feed *feed = feeds; feed < feeds + count; feed++) {
        hx_pages_resize(&engine->pages, feed->sequence,
                        engine->pages.lengths[feed->sequence] + feed->count);
    }
    return HX_OK;
}
