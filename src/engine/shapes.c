#include "engine/shapes.h"

#include <string.h>

#include "engine/plan.h"
#include "model/head.h"

enum { LEAST_GRAPH_KEYS = 256 };

/* ---- Phases --------------------------------------------------------------------------------- */

static hx_sub_batch measure_feeds(const hx_engine *engine, int64_t first, int64_t end) {
    hx_sub_batch sub = {.first_sequence = first, .sequences = end - first};
    for (const hx_feed *feed = engine->step.feeds + first; feed < engine->step.feeds + end;
         feed++) {
        const int64_t keys = engine->pages.lengths[feed->sequence] + feed->count;
        sub.tokens += feed->count;
        sub.max_queries = hx_max(sub.max_queries, feed->count);
        sub.max_keys = hx_max(sub.max_keys, hx_round_up(keys, HX_PAGE_TOKENS));
        sub.has_drafts |= feed->draft_count > 0;
    }
    return sub;
}

static bool decodes(const hx_feed *feed) {
    return feed->count == 1 + feed->draft_count;
}

/* A step that the megakernel can take stays whole. */
hx_batch_shape hx_shape_of_feeds(const hx_engine *engine, int64_t count) {
    const hx_model *head = engine->last->head.model;
    const hx_sub_batch all = measure_feeds(engine, 0, count);
    hx_batch_shape shape = {
        .tokens = all.tokens,
        .sequences = count,
        .max_queries = all.max_queries,
        .max_keys = all.max_keys,
        .has_drafts = all.has_drafts,
        .keeps_rows = head && hx_head_has_cache(head),
        .is_for_head = engine->step.head_pass > 0,
    };
    int64_t decoding = 0;
    while (decoding < count && decodes(&engine->step.feeds[decoding])) {
        decoding++;
    }
    if (decoding > 0 && decoding < count && all.tokens > HX_MOST_FUSED_TOKENS) {
        shape.phases[HX_DECODE] = measure_feeds(engine, 0, decoding);
        shape.phases[HX_PREFILL] = measure_feeds(engine, decoding, count);
        shape.phases[HX_PREFILL].first_token = shape.phases[HX_DECODE].tokens;
    }
    return shape;
}

/* ---- Padding -------------------------------------------------------------------------------- */

static int64_t bound_on_keys(const hx_engine *engine) {
    int64_t bound = LEAST_GRAPH_KEYS;
    while (bound < engine->step.shape.max_keys) {
        bound *= 2;
    }
    return hx_min(bound, hx_round_up(engine->plan.context, HX_PAGE_TOKENS));
}

/* Padding is a copy of a real sequence's token that stores nothing, so it picks the same experts.
 * That can't be done where a token's state moves on as it is read, or its indexer caches keys. And
 * the CPU would pay for it in full. */
static bool takes_padding(const hx_engine *engine) {
    const hx_batch_shape *shape = &engine->step.shape;
    const bool only_draws = shape->max_queries == 1 && shape->outputs == shape->tokens;
    return only_draws && shape->tokens > HX_MOST_FUSED_TOKENS && !engine->model->info.recurrent &&
           engine->model->row_sizes.block_table == 0 && hx_is_all_in_vram(&engine->plan);
}

static int64_t padded_count(const hx_engine_info *plan, int64_t count) {
    const int64_t step = count <= 32 ? 4 : count <= 128 ? 8 : 16;
    return hx_min(hx_round_up(count, step), hx_min(plan->sequences, plan->batch));
}

hx_batch_shape hx_padded_shape(const hx_engine *engine) {
    hx_batch_shape shape = engine->step.shape;
    if (engine->has_gpu && hx_suits_graph(&shape)) {
        shape.max_keys = bound_on_keys(engine);
        if (takes_padding(engine)) {
            shape.tokens = shape.sequences = shape.outputs =
                padded_count(&engine->plan, shape.tokens);
        }
    }
    return shape;
}

static void copy_pages(const hx_page_map *map, int64_t pages, int64_t copy, int64_t original) {
    if (map->table) {
        map->kv_positions[copy] = -1;
        memcpy(map->table + copy * pages, map->table + original * pages,
               (size_t)pages * sizeof *map->table);
    }
}

/* Each copies another sequence, so that no expert gets many more tokens. */
void hx_write_padding(const hx_step *step, const hx_batch *batch) {
    const int64_t pages = hx_pages_for(step->padded.max_keys);
    for (int64_t i = step->shape.sequences, original = i - 1; i < step->padded.sequences;
         i++, original--) {
        batch->tokens[i] = batch->tokens[original];
        batch->positions[i] = batch->positions[original];
        batch->key_counts[i] = batch->key_counts[original];
        batch->carried_rows[i] = batch->carried_rows[original];
        batch->previous_rows[i] = batch->previous_rows[original];
        batch->query_starts[i + 1] = (int32_t)i + 1;
        batch->output_rows[i] = (int32_t)i;
        copy_pages(&batch->pages, pages, i, original);
        copy_pages(&batch->window_pages, pages, i, original);
    }
}
