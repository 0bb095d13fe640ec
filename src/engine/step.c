/* One step: checks the feeds, describes them to the device, runs the model and hands back results.
 */
#include <inttypes.h>

#include "engine/profiling.h"
#include "engine/state.h"

enum {
    MAX_GRAPH_TOKENS = 256, /* above this, launching costs little beside the work */
    LEAST_GRAPH_KEYS = 256,
};

typedef struct step {
    hx_engine *engine;
    hx_work_shape shape;
} step;

void hx_engine_set_profile(hx_engine *engine, hx_profile *profile) {
    engine->profile = profile;
    hx_launcher_drop_graphs(&engine->launcher);
}

/* ---- Checking ------------------------------------------------------------------------------- */

static hx_status check_feed(const hx_engine *engine, const hx_feed *feed) {
    const int64_t vocabulary = engine->model->info.vocabulary;
    HX_TRY(hx_check_sequence(engine, feed->sequence));
    HX_REQUIRE(!engine->is_fed[feed->sequence], "sequence %" PRId64 " is fed twice in one step",
               feed->sequence);
    HX_REQUIRE(feed->tokens && feed->count > 0, "a feed needs at least one token");
    if (feed->count > engine->plan.context - engine->pages.lengths[feed->sequence]) {
        return HX_FAIL(HX_ERROR_FULL,
                       "%" PRId64 " tokens after %" PRId64 " don't fit the context of %" PRId64
                       "; use a larger --ctx",
                       feed->count, engine->pages.lengths[feed->sequence], engine->plan.context);
    }
    for (int64_t i = 0; i < feed->count; i++) {
        HX_REQUIRE(feed->tokens[i] >= 0 && feed->tokens[i] < vocabulary,
                   "token id %d is outside the vocabulary, which runs from 0 to %" PRId64,
                   feed->tokens[i], vocabulary - 1);
    }
    HX_REQUIRE(feed->logit_rows >= 0 && feed->logit_rows <= feed->count,
               "logit_rows is %" PRId64 "; it must be from 0 to the count of tokens",
               feed->logit_rows);
    HX_REQUIRE(feed->logit_rows == 0 || feed->receive_logits, "logit_rows needs receive_logits");
    return hx_check_draw(feed, vocabulary);
}

/* The caller's array has the stride of the caller's version of the struct. */
static hx_status read_feeds(hx_engine *engine, const hx_feed *feeds, int64_t count) {
    HX_REQUIRE(count > 0 && count <= engine->plan.sequences,
               "a step got %" PRId64 " feeds; the engine has %" PRId64 " sequences", count,
               engine->plan.sequences);
    memset(engine->is_fed, 0, (size_t)engine->plan.sequences * sizeof *engine->is_fed);
    const char *given = (const char *)feeds;
    for (int64_t i = 0; i < count; i++) {
        hx_feed *feed = &engine->feeds[i];
        HX_TRY(hx_read_args(feed, sizeof *feed, given, "hx_feed"));
        HX_TRY(check_feed(engine, feed));
        engine->is_fed[feed->sequence] = true;
        given += feed->size;
    }
    return HX_OK;
}

/* ---- Shape ---------------------------------------------------------------------------------- */

static int64_t outputs_of(const hx_feed *feed) {
    return hx_max(feed->logit_rows, feed->sampled != NULL);
}

static bool suits_graph(const hx_engine *engine, const hx_batch_shape *shape) {
    return hx_queue_is_gpu(engine->queue) && shape->tokens <= MAX_GRAPH_TOKENS;
}

/* A loose bound lets many steps share a shape. It ignores `no_graphs`, so that switching graphs
 * off changes no result. */
static int64_t bound_on_keys(const hx_engine *engine, const hx_batch_shape *shape) {
    int64_t bound = shape->max_keys;
    if (suits_graph(engine, shape)) {
        for (bound = LEAST_GRAPH_KEYS; bound < shape->max_keys; bound *= 2) {
        }
    }
    return hx_round_up(hx_min(bound, engine->plan.context), HX_PAGE_TOKENS);
}

static hx_work_shape shape_of_feeds(const hx_engine *engine, int64_t count) {
    hx_work_shape shape = {.batch.sequences = count};
    hx_batch_shape *batch = &shape.batch;
    for (const hx_feed *feed = engine->feeds; feed < engine->feeds + count; feed++) {
        const int64_t keys = engine->pages.lengths[feed->sequence] + feed->count;
        batch->tokens += feed->count;
        batch->max_queries = hx_max(batch->max_queries, feed->count);
        batch->max_keys = hx_max(batch->max_keys, keys);
        batch->outputs += outputs_of(feed);
        hx_shape_draw(feed, &shape);
        shape.returns_logits |= feed->logit_rows > 0;
    }
    batch->max_keys = bound_on_keys(engine, batch);
    return shape;
}

/* ---- Input ---------------------------------------------------------------------------------- */

static void write_pages(const step *s, const hx_batch *batch, int64_t index, hx_page_kind kind,
                        const hx_page_map *map) {
    const int32_t *pages = hx_pages_of(&s->engine->pages, kind, s->engine->feeds[index].sequence);
    for (int64_t i = batch->query_starts[index]; i < batch->query_starts[index + 1]; i++) {
        const int32_t position = batch->positions[i];
        map->kv_positions[i] =
            pages[position / HX_PAGE_TOKENS] * HX_PAGE_TOKENS + position % HX_PAGE_TOKENS;
    }
    memcpy(map->table + index * hx_pages_for(s->shape.batch.max_keys), pages,
           (size_t)hx_pages_for(batch->key_counts[index]) * sizeof *pages);
}

/* The sequence has already grown by the feed's tokens. */
static void write_tokens(const step *s, const hx_batch *batch, int64_t index) {
    const hx_feed *feed = &s->engine->feeds[index];
    const int64_t length = s->engine->pages.lengths[feed->sequence];
    const int64_t start = batch->query_starts[index];
    for (int64_t i = 0; i < feed->count; i++) {
        batch->tokens[start + i] = feed->tokens[i];
        batch->positions[start + i] = (int32_t)(length - feed->count + i);
    }
    batch->query_starts[index + 1] = (int32_t)(start + feed->count);
    batch->key_counts[index] = (int32_t)length;
    write_pages(s, batch, index, HX_PAGE_FULL, &batch->pages);
    if (batch->window_pages.table) {
        write_pages(s, batch, index, HX_PAGE_WINDOW, &batch->window_pages);
    }
    if (batch->state_indices) {
        batch->state_indices[index] =
            *hx_pages_of(&s->engine->pages, HX_PAGE_STATE, feed->sequence);
    }
}

static void write_outputs(const step *s, const hx_step_input *input, int64_t index, int64_t first) {
    const hx_feed *feed = &s->engine->feeds[index];
    const int64_t end = first + outputs_of(feed);
    for (int64_t i = first; i < end; i++) {
        const bool sampled = feed->sampled && i == end - 1;
        s->engine->outputs[i] = (hx_output){feed, sampled, feed->logit_rows > 0};
        input->batch.output_rows[i] = input->batch.query_starts[index + 1] - (int32_t)(end - i);
        hx_write_draw(&s->engine->outputs[i], (uint64_t)input->batch.key_counts[index], input, i);
    }
}

static void write_input(const step *s) {
    hx_arena arena = s->engine->host.input;
    const hx_step_input input = hx_lay_out_input(s->engine->model, &s->shape.batch, &arena);
    memset(arena.base, 0, arena.used);
    int64_t outputs = 0;
    for (int64_t i = 0; i < s->shape.batch.sequences; i++) {
        write_tokens(s, &input.batch, i);
        write_outputs(s, &input, i, outputs);
        outputs += outputs_of(&s->engine->feeds[i]);
    }
}

/* ---- Running -------------------------------------------------------------------------------- */

static int64_t outputs_in_launch(const step *s) {
    return hx_min(s->shape.batch.outputs - s->shape.first_output, s->engine->logit_rows);
}

static int64_t keys_within(const step *s, int64_t window) {
    const hx_engine *engine = s->engine;
    int64_t keys = 0;
    for (const hx_feed *feed = engine->feeds; feed < engine->feeds + s->shape.batch.sequences;
         feed++) {
        keys += hx_min(engine->pages.lengths[feed->sequence], window + feed->count - 1);
    }
    return keys;
}

/* Depends on the step's shape alone, so that a graph of it serves any step of that shape. */
static hx_status enqueue(void *context, bool for_graph) {
    const step *s = context;
    const hx_engine *engine = s->engine;
    hx_arena arena = engine->device.input;
    const hx_step_input input = hx_lay_out_input(s->engine->model, &s->shape.batch, &arena);
    hx_pass pass = {
        .model = engine->model,
        .queue = engine->queue,
        .addresses = engine->placement.addresses,
        .caches = engine->placement.caches,
        .cache_pages = engine->pages.pools[HX_PAGE_FULL].count,
        .activations = engine->activations,
        .shape = s->shape.batch,
        .batch = input.batch,
        .exact = engine->exact,
        .for_graph = for_graph,
        .cancelled = &engine->cancelled,
        .run_experts = hx_offload_run,
        .offload = engine->offload,
        .profile = engine->profile,
        .keys = engine->profile ? keys_within(s, engine->plan.context) : 0,
        .window_keys = engine->profile ? keys_within(s, engine->model->info.window) : 0,
    };
    HX_TRY(hx_profile_begin(engine->profile));
    if (s->shape.first_output == 0) {
        HX_TRY(hx_copy(engine->queue, arena.base, engine->host.input.base, arena.used));
        HX_TRY(hx_model_forward(&pass));
    }
    const int64_t rows = outputs_in_launch(s);
    HX_TRY(hx_model_logits(&pass, s->shape.first_output, rows, engine->device.logits));
    if (s->shape.returns_logits) { /* before the biases go in */
        HX_TRY(hx_copy(engine->queue, engine->host.logits, engine->device.logits,
                       (size_t)(rows * engine->model->info.vocabulary) * sizeof(float)));
    }
    if (s->shape.samples) {
        HX_TRY(hx_enqueue_draws(engine, &s->shape, &input, rows));
    }
    return hx_profile_end(engine->profile);
}

hx_status hx_measure_step(hx_engine *engine, const hx_work_shape *shape) {
    return enqueue(&(step){engine, *shape}, false);
}

static hx_status accompany(void *context) {
    const step *s = context;
    hx_offload *offload = s->engine->offload;
    return offload && s->shape.first_output == 0 ? hx_offload_accompany(offload) : HX_OK;
}

/* Only a step's first launch runs the layers. */
static hx_status launch(step *s) {
    hx_engine *engine = s->engine;
    const hx_batch_shape *batch = &s->shape.batch;
    hx_work work = {s->shape, !engine->no_graphs && suits_graph(engine, batch), enqueue, accompany,
                    s};
    if (!engine->offload || s->shape.first_output > 0) {
        return hx_launch(&engine->launcher, &work);
    }
    work.wants_graph &= !hx_offload_streams(engine->offload, batch->tokens);
    hx_status status = hx_offload_begin(engine->offload, batch, &engine->cancelled);
    status = status == HX_OK ? hx_launch(&engine->launcher, &work) : status;
    const hx_status ended = hx_offload_end(engine->offload, &engine->plan);
    return ended != HX_OK ? ended : status;
}

static hx_status deliver(const step *s) {
    const hx_engine *engine = s->engine;
    for (int64_t row = 0; row < outputs_in_launch(s); row++) {
        const hx_output *output = &engine->outputs[s->shape.first_output + row];
        if (output->returns_logits) {
            const float *logits = engine->host.logits + row * engine->model->info.vocabulary;
            HX_TRY(output->feed->receive_logits(output->feed->receiver, logits));
        }
        if (output->sampled) {
            *output->feed->sampled = engine->host.sampled[row];
        }
    }
    return HX_OK;
}

static hx_status run(step *s) {
    hx_engine *engine = s->engine;
    write_input(s);
    do {
        hx_write_draw_rows(engine, &s->shape, outputs_in_launch(s));
        HX_TRY(launch(s));
        if (engine->profile) {
            hx_profile_collect(engine->profile);
            hx_launcher_drop_graphs(&engine->launcher); /* a replay would leave no marks */
        }
        HX_TRY(deliver(s));
        s->shape.first_output += engine->logit_rows;
    } while (s->shape.first_output < s->shape.batch.outputs);
    return HX_OK;
}

/* A window slides only once a step has succeeded, so that a failed one can be taken back. */
static void settle_sequences(const step *s, hx_status status) {
    hx_pages *pages = &s->engine->pages;
    const bool is_lost = s->engine->model->info.recurrent;
    for (int64_t i = 0; i < s->shape.batch.sequences; i++) {
        const hx_feed *feed = &s->engine->feeds[i];
        if (status == HX_OK) {
            hx_pages_slide(pages, feed->sequence);
        } else {
            const int64_t before = pages->lengths[feed->sequence] - feed->count;
            hx_pages_resize(pages, feed->sequence, is_lost ? 0 : before);
        }
    }
}

hx_status hx_engine_step(hx_engine *engine, const hx_feed *feeds, int64_t count) {
    HX_REQUIRE(engine, "the engine is NULL");
    if (count == 0) {
        return HX_OK;
    }
    atomic_store(&engine->cancelled, false);
    HX_TRY(read_feeds(engine, feeds, count));
    step s = {engine, shape_of_feeds(engine, count)};
    HX_REQUIRE(s.shape.batch.tokens <= engine->plan.batch,
               "a step got %" PRId64 " tokens, and the engine's batch is %" PRId64,
               s.shape.batch.tokens, engine->plan.batch);
    HX_TRY(hx_grow_sequences(engine, engine->feeds, count));
    const hx_status status = run(&s);
    settle_sequences(&s, status);
    return status;
}

void hx_engine_cancel(hx_engine *engine) {
    if (engine) {
        atomic_store(&engine->cancelled, true);
    }
}
