/* One step, in two halves: submitting starts the model, and collecting hands back the results. */
#include "engine/feeds.h"
#include "engine/head.h"
#include "engine/sequences.h"

static hx_output_chunk chunk_from(const hx_engine *engine, int64_t first) {
    const hx_step *step = &engine->step;
    return (hx_output_chunk){engine->last, &step->padded, step->outputs + first, first,
                             hx_min(step->shape.outputs - first, engine->last->logit_rows)};
}

static hx_status enqueue_logits(const hx_output_chunk *chunk) {
    hx_pass pass = hx_stage_pass(chunk->stage, chunk->shape);
    return hx_model_logits(&pass, chunk->first, hx_chunk_logit_rows(chunk),
                           chunk->stage->device.logits);
}

/* ---- Submitting ----------------------------------------------------------------------------- */

static int64_t keys_within(const hx_engine *engine, int64_t window) {
    const hx_step *step = &engine->step;
    int64_t keys = 0;
    for (const hx_feed *feed = step->feeds; feed < step->feeds + step->shape.sequences; feed++) {
        keys += hx_min(engine->pages.lengths[feed->sequence], window + feed->count - 1);
    }
    return keys;
}

/* All of a step that its graph leaves out. */
static hx_status measure_outputs(void *context, bool for_graph) {
    (void)for_graph;
    const hx_engine *engine = context;
    for (int64_t first = 0; first < engine->step.shape.outputs; first += engine->last->logit_rows) {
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

/* The first chunk's logits go with the layers. */
static hx_status prepare(hx_engine *engine, hx_microbatch *microbatch) {
    hx_step *step = &engine->step;
    const hx_output_chunk first = chunk_from(engine, 0);
    const int64_t rows = hx_chunk_logit_rows(&first);
    const int64_t padding = step->padded.outputs - step->shape.outputs;
    *microbatch = (hx_microbatch){step->padded, .logit_rows = rows > 0 ? rows + padding : 0};
    HX_TRY(hx_launcher_fit(&engine->last->launcher, measure_outputs, engine));
    HX_TRY(hx_pipeline_prepare(&engine->pipeline));
    hx_keep_failure(&step->failure,
                    hx_grow_sequences(engine, step->feeds, step->shape.sequences, microbatch));
    if (step->failure.status != HX_OK && microbatch->copy_count > 0) {
        microbatch->shape = (hx_batch_shape){0};
        hx_pipeline_push(&engine->pipeline);
        hx_pipeline_settle(&engine->pipeline);
    }
    return hx_raise_failure(&step->failure);
}

static hx_status start(hx_engine *engine, hx_microbatch *microbatch) {
    const hx_output_chunk first = chunk_from(engine, 0);
    hx_write_input(engine, microbatch);
    if (engine->last->profile) {
        microbatch->keys = keys_within(engine, engine->plan.context);
        microbatch->window_keys = keys_within(engine, engine->model->info.window);
    }
    HX_TRY(hx_pipeline_push(&engine->pipeline));
    return has_masks(&engine->step) ? HX_OK : enqueue_outputs(&first);
}

/* All that can refuse a step comes before anything runs. */
hx_status hx_engine_submit(hx_engine *engine, const hx_feed *feeds, int64_t count) {
    HX_REQUIRE(engine, "the engine is NULL");
    HX_TRY(hx_check_no_step(engine));
    atomic_store(&engine->pipeline.cancelled, false);
    HX_TRY(hx_read_feeds(engine, feeds, count));
    HX_TRY(hx_gguf_check_unchanged(engine->model->file));
    if (count > 0) {
        hx_microbatch *microbatch = hx_next_microbatch(&engine->pipeline);
        HX_TRY(prepare(engine, microbatch));
        hx_keep_failure(&engine->step.failure, start(engine, microbatch));
    }
    engine->step.is_pending = true;
    return HX_OK;
}

/* ---- Collecting ----------------------------------------------------------------------------- */

/* It waits also after a failure: what did get enqueued may still be reading the pinned memory. */
static hx_status finish_chunk(hx_engine *engine, const hx_output_chunk *chunk, hx_status status) {
    hx_stage *stage = engine->last;
    const hx_status waited =
        chunk->first == 0 ? hx_pipeline_settle(&engine->pipeline) : hx_queue_wait(stage->queue);
    HX_TRY(hx_gguf_check_unchanged(engine->model->file));
    HX_TRY(waited);
    HX_TRY(status);
    if (stage->profile) {
        hx_profile_collect(stage->profile);
        hx_launcher_drop_graphs(&stage->launcher); /* a replay would leave no marks */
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
    const bool is_lost = engine->model->info.recurrent;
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
    if (engine->last->head.model && engine->step.shape.sequences > 0) {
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
        atomic_store(&engine->pipeline.cancelled, true);
    }
}
