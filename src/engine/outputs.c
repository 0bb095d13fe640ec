#include "engine/outputs.h"

#include <math.h>
#include <string.h>

#include "text/tokenizer.h"

/* Each says of how many of a feed's last tokens something is wanted. */
typedef int64_t rows_wanted(const hx_feed *feed);

static int64_t returned_logits(const hx_feed *feed) {
    return feed->logit_rows;
}

static int64_t scored_rows(const hx_feed *feed) {
    return feed->logprob_rows;
}

static int64_t hidden_rows(const hx_feed *feed) {
    return feed->hidden_rows;
}

static int64_t biased_draws(const hx_feed *feed) {
    return feed->bias_count > 0 ? hx_draws_of(feed) : 0;
}

static int64_t masked_draws(const hx_feed *feed) {
    return feed->token_masks ? hx_draws_of(feed) : 0;
}

static int64_t penalized_draws(const hx_feed *feed) {
    const bool repeats = feed->repetition_penalty != 0 && feed->repetition_penalty != 1;
    const bool penalizes = repeats || feed->presence_penalty != 0 || feed->frequency_penalty != 0;
    return penalizes ? hx_draws_of(feed) : 0;
}

/* A row's index among those of its feed, or a negative number if it is not wanted. */
static int64_t index_in_feed(const hx_output_chunk *chunk, int64_t row, rows_wanted *wanted) {
    return wanted(chunk->outputs[row].feed) - 1 - chunk->outputs[row].from_end;
}

static bool is_wanted(const hx_output_chunk *chunk, int64_t row, rows_wanted *wanted) {
    return index_in_feed(chunk, row, wanted) >= 0;
}

/* The rows from the first that is wanted to the last. */
typedef struct span {
    int64_t first;
    int64_t count;
} span;

static span span_of(const hx_output_chunk *chunk, rows_wanted *wanted) {
    span found = {0};
    for (int64_t row = 0; row < chunk->count; row++) {
        if (is_wanted(chunk, row, wanted)) {
            found.first = found.count > 0 ? found.first : row;
            found.count = row + 1 - found.first;
        }
    }
    return found;
}

/* Neighbours go in one copy. */
static hx_status copy_rows(const hx_output_chunk *chunk, rows_wanted *wanted, float *target,
                           const float *source, int64_t columns) {
    for (int64_t first = 0, end = 0; first < chunk->count; first = end + 1) {
        for (end = first; end < chunk->count && is_wanted(chunk, end, wanted); end++) {
        }
        HX_TRY(hx_copy(chunk->stage->queue, target + first * columns, source + first * columns,
                       (size_t)((end - first) * columns) * sizeof(float)));
    }
    return HX_OK;
}

/* These copy the first `count` items of one of the exchanges' arrays. */
#define UPLOAD(stage, array, count)                                                                \
    hx_copy((stage)->queue, (stage)->device.array, (stage)->host.array,                            \
            (size_t)(count) * sizeof *(stage)->host.array)
#define DOWNLOAD(stage, array, count)                                                              \
    hx_copy((stage)->queue, (stage)->host.array, (stage)->device.array,                            \
            (size_t)(count) * sizeof *(stage)->host.array)

int64_t hx_chunk_logit_rows(const hx_output_chunk *chunk) {
    return span_of(chunk, hx_logit_rows_of).count > 0 ? chunk->count : 0;
}

/* ---- Biases and masks ----------------------------------------------------------------------- */

/* Appends a bias to the `count` that are listed, and adds up those of one token in one row. */
static int64_t list_bias(const hx_stage *stage, hx_logit_bias bias, int64_t count) {
    hx_logit_bias *listed = stage->host.biases;
    int32_t *index = &stage->bias_indices[bias.token];
    if (*index >= count || listed[*index].row != bias.row || listed[*index].token != bias.token) {
        *index = (int32_t)count++;
        listed[*index] = (hx_logit_bias){bias.row, bias.token, 0};
    }
    listed[*index].bias += bias.bias;
    return count;
}

/* The tokens that the model's file suppresses are banned in every draw. */
static rows_wanted *draws_to_bias(const hx_stage *stage) {
    const int32_t *banned = NULL;
    return hx_tokenizer_suppressed(stage->model->tokenizer, &banned) ? hx_draws_of : biased_draws;
}

static hx_status add_listed_biases(const hx_stage *stage, int64_t count) {
    const hx_bias_logits_args args = {stage->device.logits, stage->model->info.vocabulary,
                                      stage->device.biases, count};
    HX_TRY(UPLOAD(stage, biases, count));
    return count > 0 ? hx_bias_logits(stage->queue, &args) : HX_OK;
}

static hx_status add_biases(const hx_output_chunk *chunk) {
    const hx_stage *stage = chunk->stage;
    const int32_t *banned = NULL;
    const int64_t bans = hx_tokenizer_suppressed(stage->model->tokenizer, &banned);
    int64_t count = 0;
    for (int32_t row = 0; row < chunk->count; row++) {
        const hx_feed *feed = chunk->outputs[row].feed;
        if (!is_wanted(chunk, row, draws_to_bias(stage))) {
            continue;
        }
        if (count > 0 && count + feed->bias_count + bans > stage->model->info.vocabulary) {
            HX_TRY(add_listed_biases(stage, count));
            HX_TRY(hx_queue_wait(stage->queue));
            count = 0;
        }
        for (const hx_token_bias *b = feed->biases; b < feed->biases + feed->bias_count; b++) {
            count = list_bias(stage, (hx_logit_bias){row, b->token, b->bias}, count);
        }
        for (int64_t i = 0; i < bans; i++) {
            count = list_bias(stage, (hx_logit_bias){row, banned[i], -INFINITY}, count);
        }
    }
    return add_listed_biases(stage, count);
}

static hx_status apply_masks(const hx_output_chunk *chunk) {
    const hx_stage *stage = chunk->stage;
    const int64_t words = hx_mask_words(stage->model->info.vocabulary);
    hx_mask_logits_args args = {stage->device.logits, stage->model->info.vocabulary,
                                stage->device.masked_rows, stage->device.masks, 0};
    for (int32_t row = 0; row < chunk->count; row++) {
        const int64_t draw = index_in_feed(chunk, row, masked_draws);
        if (draw >= 0) {
            memcpy(stage->host.masks + args.count * words,
                   chunk->outputs[row].feed->token_masks + draw * words,
                   (size_t)words * sizeof(uint32_t));
            stage->host.masked_rows[args.count++] = row;
        }
    }
    HX_TRY(UPLOAD(stage, masked_rows, args.count));
    HX_TRY(UPLOAD(stage, masks, args.count * words));
    return args.count > 0 ? hx_mask_logits(stage->queue, &args) : HX_OK;
}

/* ---- Sampling ------------------------------------------------------------------------------- */

/* A row's history is the feed's, and then the drafts before its draw. */
static int64_t history_length(const hx_output_chunk *chunk, int64_t row) {
    const int64_t drafts = index_in_feed(chunk, row, penalized_draws);
    return drafts < 0 ? 0
                      : hx_min(chunk->outputs[row].feed->history_length + drafts, HX_MAX_HISTORY);
}

static void write_history(const hx_output_chunk *chunk, int64_t row, int32_t *history,
                          int64_t room) {
    const hx_feed *feed = chunk->outputs[row].feed;
    const int64_t length = history_length(chunk, row);
    const int64_t skipped = feed->history_length + index_in_feed(chunk, row, hx_draws_of) - length;
    const int32_t *drafts = feed->tokens + feed->count - feed->draft_count;
    for (int64_t i = 0; i < length; i++) {
        const int64_t past_history = skipped + i - feed->history_length;
        history[i] = past_history < 0 ? feed->history[skipped + i] : drafts[past_history];
    }
    memset(history + length, -1, (size_t)(room - length) * sizeof *history);
}

static hx_sample_logits_args sampling_of(const hx_output_chunk *chunk, span drawn) {
    const hx_stage *stage = chunk->stage;
    const hx_step_input input = hx_stage_input(stage, &stage->device, chunk->shape);
    const int64_t first = chunk->first + drawn.first;
    hx_sample_logits_args args = {
        .size = sizeof args,
        .logits = stage->device.logits + drawn.first * stage->model->info.vocabulary,
        .rows = drawn.count,
        .vocabulary = stage->model->info.vocabulary,
        .temperature = input.temperature + first,
        .top_k = input.top_k + first,
        .top_p = input.top_p + first,
        .min_p = input.min_p + first,
        .history = stage->device.history,
        .repetition_penalty = input.repetition_penalty + first,
        .presence_penalty = input.presence_penalty + first,
        .frequency_penalty = input.frequency_penalty + first,
        .random = {.row_seeds = input.seeds + first, .row_offsets = input.offsets + first},
        .tokens = stage->device.sampled + drawn.first,
    };
    for (int64_t row = 0; row < chunk->count; row++) {
        args.history_length = hx_max(args.history_length, history_length(chunk, row));
    }
    return args;
}

static hx_status sample(const hx_output_chunk *chunk) {
    const hx_stage *stage = chunk->stage;
    const span drawn = span_of(chunk, hx_draws_of);
    const hx_sample_logits_args args = sampling_of(chunk, drawn);
    for (int64_t i = 0; i < drawn.count; i++) {
        write_history(chunk, drawn.first + i, stage->host.history + i * args.history_length,
                      args.history_length);
    }
    HX_TRY(UPLOAD(stage, history, drawn.count * args.history_length));
    HX_TRY(hx_sample_logits(stage->queue, &args));
    return DOWNLOAD(stage, sampled, drawn.first + drawn.count);
}

hx_status hx_measure_outputs(const hx_output_chunk *chunk) {
    const hx_sample_logits_args args = sampling_of(chunk, span_of(chunk, hx_draws_of));
    return hx_sample_logits(chunk->stage->queue, &args);
}

/* ---- Log-probabilities and hidden states ---------------------------------------------------- */

_Static_assert(HX_MAX_TOP_LOGPROBS <= HX_MOST_TOP_TOKENS, "the kernel ranks enough tokens");

static hx_status score(const hx_output_chunk *chunk, const float *logits) {
    const hx_stage *stage = chunk->stage;
    hx_score_logits_args args = {logits, stage->model->info.vocabulary, stage->device.scored_rows,
                                 .sampled = stage->device.sampled, .scores = stage->device.scores};
    for (int32_t row = 0; row < chunk->count; row++) {
        const hx_feed *feed = chunk->outputs[row].feed;
        const int64_t index = index_in_feed(chunk, row, scored_rows);
        if (index >= 0) {
            const int32_t token =
                is_wanted(chunk, row, hx_draws_of) ? HX_SAMPLED_TOKEN : feed->targets[index];
            stage->host.scored_rows[args.count++] =
                (hx_scored_row){row, token, (int32_t)feed->top_logprobs};
        }
    }
    HX_TRY(UPLOAD(stage, scored_rows, args.count));
    HX_TRY(args.count > 0 ? hx_score_logits(stage->queue, &args) : HX_OK);
    return DOWNLOAD(stage, scores, args.count);
}

static hx_status return_hidden_states(const hx_output_chunk *chunk) {
    const hx_stage *stage = chunk->stage;
    if (span_of(chunk, hidden_rows).count == 0) {
        return HX_OK;
    }
    hx_pass pass = hx_stage_pass(stage, chunk->shape);
    HX_TRY(hx_model_hidden_states(&pass, chunk->first, chunk->count, stage->device.hidden_states));
    return copy_rows(chunk, hidden_rows, stage->host.hidden_states, stage->device.hidden_states,
                     stage->model->info.width);
}

/* ---- In order ------------------------------------------------------------------------------- */

/* Biases and masks change the logits in place, so whatever needs the model's own gets them first.
 */
hx_status hx_enqueue_outputs(const hx_output_chunk *chunk) {
    const hx_stage *stage = chunk->stage;
    const int64_t vocabulary = stage->model->info.vocabulary;
    const float *unchanged = stage->device.logits;
    hx_profile_mark(stage->profile, "sampling", 0);
    HX_TRY(copy_rows(chunk, returned_logits, stage->host.logits, unchanged, vocabulary));
    if (span_of(chunk, draws_to_bias(stage)).count > 0 || span_of(chunk, masked_draws).count > 0) {
        HX_TRY(copy_rows(chunk, scored_rows, stage->raw_logits, unchanged, vocabulary));
        unchanged = stage->raw_logits;
        HX_TRY(add_biases(chunk));
        HX_TRY(apply_masks(chunk));
    }
    HX_TRY(sample(chunk));
    HX_TRY(score(chunk, unchanged));
    return return_hidden_states(chunk);
}

static void deliver_logprobs(const hx_feed *feed, int64_t index, const hx_row_scores *scores) {
    hx_logprob *logprobs = feed->logprobs + index * (1 + feed->top_logprobs);
    for (int64_t i = 0; i <= feed->top_logprobs; i++) {
        logprobs[i] = (hx_logprob){scores->tokens[i], scores->logprobs[i]};
    }
}

hx_status hx_deliver_outputs(const hx_output_chunk *chunk) {
    const hx_exchange *results = &chunk->stage->host;
    const hx_model_info *info = &chunk->stage->model->info;
    const hx_row_scores *scores = results->scores;
    for (int64_t row = 0; row < chunk->count; row++) {
        const hx_feed *feed = chunk->outputs[row].feed;
        if (is_wanted(chunk, row, returned_logits)) {
            HX_TRY(feed->receive_logits(feed->receiver, results->logits + row * info->vocabulary));
        }
        if (is_wanted(chunk, row, hx_draws_of)) {
            feed->sampled[index_in_feed(chunk, row, hx_draws_of)] = results->sampled[row];
        }
        if (is_wanted(chunk, row, scored_rows)) {
            deliver_logprobs(feed, index_in_feed(chunk, row, scored_rows), scores++);
        }
        if (is_wanted(chunk, row, hidden_rows)) {
            memcpy(feed->hidden_states + index_in_feed(chunk, row, hidden_rows) * info->width,
                   results->hidden_states + row * info->width, (size_t)info->width * sizeof(float));
        }
    }
    return HX_OK;
}
