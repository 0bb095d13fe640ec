#include "engine/feeds.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "engine/head.h"
#include "engine/sequences.h"
#include "engine/shapes.h"

/* ---- Checking ------------------------------------------------------------------------------- */

hx_status hx_check_tokens(const int32_t *tokens, int64_t count, int64_t vocabulary) {
    for (int64_t i = 0; i < count; i++) {
        HX_REQUIRE(tokens[i] >= 0 && tokens[i] < vocabulary,
                   "token id %d is outside the vocabulary, which runs from 0 to %" PRId64,
                   tokens[i], vocabulary - 1);
    }
    return HX_OK;
}

hx_status hx_check_draw(const hx_feed *feed, int64_t vocabulary) {
    HX_REQUIRE(feed->temperature >= 0 && feed->temperature <= 1e6F && feed->top_k >= 0,
               "temperature must be from 0 to 1e6, and top_k not negative");
    HX_REQUIRE(feed->top_p >= 0 && feed->top_p <= 1 && feed->min_p >= 0 && feed->min_p <= 1,
               "top_p and min_p must be from 0 to 1");
    HX_REQUIRE(feed->repetition_penalty >= 0 && isfinite(feed->repetition_penalty) &&
                   isfinite(feed->presence_penalty) && isfinite(feed->frequency_penalty),
               "penalties must be finite, and repetition_penalty not negative");
    HX_REQUIRE(feed->history_length == 0 || (feed->history_length > 0 && feed->history),
               "history_length is %" PRId64 ", which needs as long a history",
               feed->history_length);
    HX_REQUIRE(feed->bias_count == 0 || (feed->bias_count > 0 && feed->biases),
               "bias_count is %" PRId64 ", which needs as many biases", feed->bias_count);
    const int64_t most_top = hx_min(HX_MAX_TOP_LOGPROBS, vocabulary);
    HX_REQUIRE(feed->top_logprobs >= 0 && feed->top_logprobs <= most_top,
               "top_logprobs is %" PRId64 "; it must be from 0 to %" PRId64, feed->top_logprobs,
               most_top);
    for (int64_t i = 0; i < feed->bias_count; i++) {
        const hx_token_bias bias = feed->biases[i];
        HX_REQUIRE(bias.token >= 0 && bias.token < vocabulary,
                   "a bias names token id %d, and the vocabulary runs from 0 to %" PRId64,
                   bias.token, vocabulary - 1);
        HX_REQUIRE(bias.bias < INFINITY, "token %d has a bias of %g", bias.token, bias.bias);
    }
    return HX_OK;
}

static hx_status check_rows(const hx_feed *feed, int64_t rows, const char *name, bool has_receiver,
                            const char *receiver) {
    HX_REQUIRE(rows >= 0 && rows <= feed->count,
               "%s is %" PRId64 "; it must be from 0 to the count of tokens", name, rows);
    HX_REQUIRE(rows == 0 || has_receiver, "%s needs %s", name, receiver);
    return HX_OK;
}

static hx_status check_outputs(const hx_feed *feed, int64_t vocabulary) {
    HX_REQUIRE(feed->draft_count >= 0 && feed->draft_count < feed->count &&
                   feed->draft_count <= HX_MAX_DRAFTS,
               "draft_count is %" PRId64 "; it must be under the count of tokens, and from 0 to %d",
               feed->draft_count, HX_MAX_DRAFTS);
    HX_TRY(
        check_rows(feed, feed->logit_rows, "logit_rows", feed->receive_logits, "receive_logits"));
    HX_TRY(check_rows(feed, feed->logprob_rows, "logprob_rows", feed->logprobs, "logprobs"));
    HX_TRY(
        check_rows(feed, feed->hidden_rows, "hidden_rows", feed->hidden_states, "hidden_states"));
    const int64_t targets = feed->logprob_rows - hx_draws_of(feed);
    HX_REQUIRE(targets <= 0 || feed->targets, "logprob_rows without a draw need targets");
    HX_TRY(hx_check_tokens(feed->targets, targets, vocabulary));
    return hx_check_draw(feed, vocabulary);
}

static hx_status check_feed(const hx_engine *engine, const hx_feed *feed) {
    const int64_t vocabulary = engine->model->info.vocabulary;
    HX_TRY(hx_check_sequence(engine, feed->sequence));
    HX_REQUIRE(!engine->step.is_fed[feed->sequence],
               "sequence %" PRId64 " is fed twice in one step", feed->sequence);
    HX_REQUIRE(feed->tokens && feed->count > 0, "a feed needs at least one token");
    if (feed->count > engine->plan.context - engine->pages.lengths[feed->sequence]) {
        return HX_FAIL(HX_ERROR_FULL,
                       "%" PRId64 " tokens after %" PRId64 " don't fit the context of %" PRId64
                       "; use a larger `context`",
                       feed->count, engine->pages.lengths[feed->sequence], engine->plan.context);
    }
    HX_TRY(hx_check_tokens(feed->tokens, feed->count, vocabulary));
    return check_outputs(feed, vocabulary);
}

/* ---- Reading -------------------------------------------------------------------------------- */

static hx_status settle_shape(hx_engine *engine, int64_t count) {
    hx_step *step = &engine->step;
    hx_batch_shape *shape = &step->shape;
    int64_t drafts = 0;
    *shape = hx_shape_of_feeds(engine, count);
    for (int64_t i = 0; i < count; i++) {
        drafts += step->feeds[i].draft_count;
    }
    HX_REQUIRE(shape->tokens <= engine->plan.batch,
               "a step got %" PRId64 " tokens, and the engine's batch is %" PRId64, shape->tokens,
               engine->plan.batch);
    HX_REQUIRE(drafts <= engine->plan.draft_tokens,
               "a step got %" PRId64 " drafts, and the engine's draft_tokens is %" PRId64, drafts,
               engine->plan.draft_tokens);
    for (const hx_feed *feed = step->feeds; feed < step->feeds + count; feed++) {
        for (int64_t from_end = hx_outputs_of(feed) - 1; from_end >= 0; from_end--) {
            step->outputs[shape->outputs++] = (hx_output){feed, from_end};
        }
    }
    step->padded = hx_padded_shape(engine);
    return HX_OK;
}

/* The caller's array has the stride of the caller's version of the struct. */
hx_status hx_read_feeds(hx_engine *engine, const hx_feed *feeds, int64_t count) {
    hx_step *step = &engine->step;
    HX_REQUIRE(count >= 0 && count <= engine->plan.sequences,
               "a step got %" PRId64 " feeds; the engine has %" PRId64 " sequences", count,
               engine->plan.sequences);
    memset(step->is_fed, 0, (size_t)engine->plan.sequences * sizeof *step->is_fed);
    const char *given = (const char *)feeds;
    for (hx_feed *feed = step->feeds; feed < step->feeds + count; feed++) {
        HX_TRY(hx_read_args(feed, sizeof *feed, given, "hx_feed"));
        HX_TRY(check_feed(engine, feed));
        step->is_fed[feed->sequence] = true;
        given += feed->size;
    }
    return settle_shape(engine, count);
}

/* ---- Writing -------------------------------------------------------------------------------- */

static void write_pages(const hx_engine *engine, const hx_batch *batch, int64_t index,
                        hx_page_kind kind, const hx_page_map *map) {
    const int32_t *pages = hx_pages_of(&engine->pages, kind, engine->step.feeds[index].sequence);
    for (int64_t i = batch->query_starts[index]; i < batch->query_starts[index + 1]; i++) {
        const int32_t position = batch->positions[i];
        map->kv_positions[i] =
            pages[position / HX_PAGE_TOKENS] * HX_PAGE_TOKENS + position % HX_PAGE_TOKENS;
    }
    memcpy(map->table + index * hx_pages_for(engine->step.padded.max_keys), pages,
           (size_t)hx_pages_for(batch->key_counts[index]) * sizeof *pages);
}

/* The state is kept before each draft, since any may be the first that is wrong. */
static void write_checkpoints(hx_engine *engine, const hx_batch *batch, int64_t index) {
    const hx_feed *feed = &engine->step.feeds[index];
    const int64_t last = batch->query_starts[index + 1] - 1;
    for (int64_t i = batch->query_starts[index]; i <= last; i++) {
        batch->checkpoint_indices[i] =
            i < last && last - i <= feed->draft_count
                ? hx_pages_add_checkpoint(&engine->pages, feed->sequence, batch->positions[i] + 1)
                : -1;
    }
}

static void write_tokens(hx_engine *engine, const hx_batch *batch, int64_t index) {
    const hx_feed *feed = &engine->step.feeds[index];
    const int64_t length = engine->pages.lengths[feed->sequence];
    const int64_t start = batch->query_starts[index];
    for (int64_t i = 0; i < feed->count; i++) {
        batch->tokens[start + i] = feed->tokens[i];
        batch->positions[start + i] = (int32_t)(length - feed->count + i);
    }
    batch->query_starts[index + 1] = (int32_t)(start + feed->count);
    batch->key_counts[index] = (int32_t)length;
    write_pages(engine, batch, index, HX_PAGE_FULL, &batch->pages);
    if (batch->window_pages.table) {
        write_pages(engine, batch, index, HX_PAGE_WINDOW, &batch->window_pages);
    }
    if (batch->state_indices) {
        batch->state_indices[index] = *hx_pages_of(&engine->pages, HX_PAGE_STATE, feed->sequence);
    }
    if (batch->checkpoint_indices) {
        write_checkpoints(engine, batch, index);
    }
}

static void write_prompt_starts(const hx_sub_batch *prompts, const hx_batch *batch) {
    for (int64_t i = 0; i <= prompts->sequences; i++) {
        batch->prompt_starts[i] =
            batch->query_starts[prompts->first_sequence + i] - (int32_t)prompts->first_token;
    }
}

/* A draw's random numbers are keyed by its position, so drafts change none. */
static void write_output(const hx_step *step, const hx_step_input *input, int64_t index) {
    const hx_feed *feed = step->outputs[index].feed;
    const int32_t from_end = (int32_t)step->outputs[index].from_end;
    input->batch.output_rows[index] =
        input->batch.query_starts[feed - step->feeds + 1] - 1 - from_end;
    input->temperature[index] = from_end < hx_draws_of(feed) ? feed->temperature : 0;
    input->top_k[index] = feed->top_k;
    input->top_p[index] = feed->top_p == 0 ? 1 : feed->top_p;
    input->min_p[index] = feed->min_p;
    input->repetition_penalty[index] = feed->repetition_penalty;
    input->presence_penalty[index] = feed->presence_penalty;
    input->frequency_penalty[index] = feed->frequency_penalty;
    input->seeds[index] = feed->seed;
    input->offsets[index] = (uint64_t)(input->batch.key_counts[feed - step->feeds] - from_end);
}

void hx_write_input(hx_engine *engine, hx_microbatch *microbatch) {
    const hx_step *step = &engine->step;
    hx_arena arena = hx_input_of(microbatch);
    const hx_step_input input = hx_lay_out_input(engine->model, &step->padded, &arena);
    const char *embeddings = (const char *)input.batch.ngram_embeddings;
    memset(arena.base, 0, embeddings ? (size_t)(embeddings - arena.base) : arena.used);
    for (int64_t i = 0; i < step->shape.sequences; i++) {
        write_tokens(engine, &input.batch, i);
    }
    write_prompt_starts(&step->shape.phases[HX_PREFILL], &input.batch);
    if (embeddings) {
        hx_write_ngram_embeddings(engine, &input.batch);
    }
    for (int64_t i = 0; i < step->shape.outputs; i++) {
        write_output(step, &input, i);
    }
    if (engine->last->head.model) {
        hx_write_head_input(engine, &input.batch);
    }
    hx_write_padding(step, &input.batch);
}
