/* One step, in two halves: submitting starts the model, and collecting hands back the results. */
#include "engine/feeds.h"
#include "engine/head.h"
#include "engine/sequences.h"

enum {
    MAX_GRAPH_TOKENS = 256, /* above this, launching costs little beside the work */
    LEAST_GRAPH_KEYS = 256,
};

static hx_output_chunk chunk_from(const hx_engine *engine, int64_t first) {
    const hx_step *step = &engine->step;
    return (hx_output_chunk){&engine->stage, &step->shape, step->outputs + first, first,
                             hx_min(step->shape.outputs - first, engine->stage.logit_rows)};
}

/* A head's own passes leave the experts in RAM alone. */
static hx_offload *offload_of(const hx_engine *engine) {
    return engine->step.head_pass ? NULL : engine->stage.offload;
}

static hx_status enqueue_logits(const hx_output_chunk *chunk) {
    hx_pass pass = hx_stage_pass(chunk->stage, chunk->shape);
    return hx_model_logits(&pass, chunk->first, hx_chunk_logit_rows(chunk),
                           chunk->stage->device.logits);
}

/* ---- The layers ----------------------------------------------------------------------------- */

static bool suits_graph(const hx_engine *engine) {
    return hx_queue_is_gpu(engine->stage.queue) && engine->step.shape.tokens <= MAX_GRAPH_TOKENS;
}

/* A loose bound lets many steps share a shape. It ignores `no_graphs`, so that switching graphs
 * off changes no result. */
static int64_t bound_on_keys(const hx_engine *engine) {
    int64_t bound = engine->step.shape.max_keys;
    if (suits_graph(engine)) {
        for (bound = LEAST_GRAPH_KEYS; bound < engine->step.shape.max_keys; bound *= 2) {
        }
    }
    return hx_round_up(hx_min(bound, engine->plan.context), HX_PAGE_TOKENS);
}

static int64_t keys_within(const hx_engine *engine, int64_t window) {
    const hx_step *step = &engine->step;
    int64_t keys = 0;
    for (const hx_feed *feed = step->feeds; feed < step->feeds + step->shape.sequences; feed++) {
        keys += hx_min(engine->pages.lengths[feed->sequence], window + feed->count - 1);
    }
    return keys;
}

/* With the first chunk's logits. It depends on the work's shape alone, so that a graph of it serves
 * any step of that shape. */
static hx_status enqueue_layers(void *context, bool for_graph) {
    const hx_engine *engine = context;
    const hx_stage *stage = &engine->stage;
    const hx_output_chunk first = chunk_from(engine, 0);
    hx_pass pass = hx_stage_pass(stage, &engine->step.shape);
    pass.for_graph = for_graph;
    pass.keys = stage->profile ? keys_within(engine, engine->plan.context) : 0;
    pass.window_keys = stage->profile ? keys_within(engine, stage->model->info.window) : 0;
    size_t bytes = 0;
    hx_stage_input(stage, &stage->device, &engine->step.shape, &bytes);
    HX_TRY(hx_profile_begin(stage->profile));
    HX_TRY(hx_copy(stage->queue, stage->device.input.base, stage->host.input.base, bytes));
    if (pass.trunk) {
        HX_TRY(hx_enqueue_head_pass(stage, &pass));
    } else {
        HX_TRY(hx_model_forward(&pass));
        HX_TRY(stage->head.model ? hx_enqueue_after_trunk(stage, &pass) : HX_OK);
    }
    return enqueue_logits(&first);
}

static hx_status accompany(void *context) {
    const hx_engine *engine = context;
    return offload_of(engine) ? hx_offload_accompany(engine->stage.offload) : HX_OK;
}

static hx_work work_of(hx_engine *engine) {
    const hx_batch_shape *shape = &engine->step.shape;
    const hx_output_chunk first = chunk_from(engine, 0);
    const bool streams =
        offload_of(engine) && hx_offload_streams(engine->stage.offload, shape->tokens);
    return (hx_work){{*shape, hx_chunk_logit_rows(&first)},
                     !engine->no_graphs && suits_graph(engine) && !streams,
                     enqueue_layers,
                     accompany,
                     engine};
}

/* ---- Submitting ----------------------------------------------------------------------------- */

/* All of a step that its graph leaves out. */
static hx_status measure_outputs(void *context, bool for_graph) {
    (void)for_graph;
    const hx_engine *engine = context;
    for (int64_t first = 0; first < engine->step.shape.outputs; first += engine->stage.logit_rows) {
        const hx_output_chunk chunk = chunk_from(engine, first);
        HX_TRY(first > 0 ? enqueue_logits(&chunk) : HX_OK);
        HX_TRY(hx_measure_outputs(&chunk));
    }
    return HX_OK;
}

/* Masks may be filled until the step is collected, so then the draws wait for that. */
static bool has_masks(const hx_step *step) {
    bool has = false;
    for (int64_t i = 0; i < step->shape.sequences; i++) {
        has |= step->feeds[i].token_masks != NULL;
    }
    return has;
}

static hx_status enqueue_outputs(const hx_output_chunk *chunk) {
    HX_TRY(hx_enqueue_outputs(chunk));
    return hx_profile_end(chunk->stage->profile);
}

static hx_status start(hx_engine *engine, const hx_work *work) {
    hx_stage *stage = &engine->stage;
    const hx_output_chunk first = chunk_from(engine, 0);
    hx_write_input(engine);
    HX_TRY(offload_of(engine)
               ? hx_offload_begin(stage->offload, &engine->step.shape, &stage->cancelled)
               : HX_OK);
    HX_TRY(hx_launch(&engine->launcher, work));
    return has_masks(&engine->step) ? HX_OK : enqueue_outputs(&first);
}

/* All that can refuse a step comes before anything runs. */
hx_status hx_engine_submit(hx_engine *engine, const hx_feed *feeds, int64_t count) {
    HX_REQUIRE(engine, "the engine is NULL");
    hx_step *step = &engine->step;
    HX_TRY(hx_check_no_step(engine));
    atomic_store(&engine->stage.cancelled, false);
    HX_TRY(hx_read_feeds(engine, feeds, count));
    HX_TRY(hx_gguf_check_unchanged(engine->stage.model->file));
    if (count > 0) {
        step->shape.max_keys = bound_on_keys(engine);
        const hx_work work = work_of(engine);
        HX_TRY(hx_launcher_fit(&engine->launcher, measure_outputs, engine));
        HX_TRY(hx_launcher_prepare(&engine->launcher, &work));
        HX_TRY(hx_grow_sequences(engine, step->feeds, count));
        hx_keep_failure(&step->failure, start(engine, &work));
    }
    step->is_pending = true;
    return HX_OK;
}

/* ---- Collecting ----------------------------------------------------------------------------- */

/* It waits also after a failure: what did get enqueued may still be reading the pinned memory. */
static hx_status finish_chunk(hx_engine *engine, const hx_output_chunk *chunk, hx_status status) {
    hx_stage *stage = &engine->stage;
    const hx_status waited = hx_queue_wait(stage->queue);
    HX_TRY(offload_of(engine) && chunk->first == 0 ? hx_offload_end(stage->offload, &engine->plan)
                                                   : HX_OK);
    HX_TRY(hx_gguf_check_unchanged(stage->model->file));
    HX_TRY(waited);
    HX_TRY(status);
    if (stage->profile) {
        hx_profile_collect(stage->profile);
        hx_launcher_drop_graphs(&engine->launcher); /* a replay would leave no marks */
    }
    return hx_deliver_outputs(chunk);
}

static hx_status start_later_chunk(const hx_output_chunk *chunk) {
    HX_TRY(hx_profile_begin(chunk->stage->profile));
    HX_TRY(enqueue_logits(chunk));
    return enqueue_outputs(chunk);
}

static hx_status finish(hx_engine *engine) {
    const hx_step *step = &engine->step;
    hx_output_chunk chunk = chunk_from(engine, 0);
    hx_status status = hx_raise_failure(&step->failure);
    status = status == HX_OK && has_masks(step) ? enqueue_outputs(&chunk) : status;
    HX_TRY(finish_chunk(engine, &chunk, status));
    while (chunk.first + chunk.count < step->shape.outputs) {
        chunk = chunk_from(engine, chunk.first + chunk.count);
        HX_TRY(finish_chunk(engine, &chunk, start_later_chunk(&chunk)));
    }
    return HX_OK;
}

/* A window slides only once a step has succeeded, so that a failed one can be taken back. */
static void settle_sequences(hx_engine *engine, hx_status status) {
    hx_pages *pages = &engine->pages;
    const bool is_lost = engine->stage.model->info.recurrent;
    for (int64_t i = 0; i < engine->step.shape.sequences; i++) {
        const hx_feed *feed = &engine->step.feeds[i];
        if (status == HX_OK) {
            hx_pages_slide(pages, feed->sequence);
        } else {
            const int64_t before = pages->lengths[feed->sequence] - feed->count;
            hx_pages_resize(pages, feed->sequence, is_lost ? 0 : before);
        }
    }
}

hx_status hx_engine_collect(hx_engine *engine) {
    HX_REQUIRE(engine && engine->step.is_pending, "no step has been submitted");
    const hx_status status = engine->step.shape.sequences > 0 ? finish(engine) : HX_OK;
    if (!engine->step.head_pass) {
        settle_sequences(engine, status);
    }
    if (engine->stage.head.model && engine->step.shape.sequences > 0) {
        hx_note_states(engine, status == HX_OK);
    }
    engine->step.is_pending = false;
    return status;
}

hx_status hx_engine_step(hx_engine *engine, const hx_feed *feeds, int64_t count) {
    HX_TRY(hx_engine_submit(engine, feeds, count));
    return hx_engine_collect(engine);
}

void hx_engine_cancel(hx_engine *engine) {
    if (engine) {
        atomic_store(&engine->stage.cancelled, true);
    }
}
