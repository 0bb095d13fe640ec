/* Draws a token for each output of a launch, under its feed's settings. */
#include <inttypes.h>
#include <math.h>

#include "engine/state.h"

enum { LEAST_HISTORY = 64 };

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
    for (int64_t i = 0; i < feed->bias_count; i++) {
        const hx_token_bias bias = feed->biases[i];
        HX_REQUIRE(bias.token >= 0 && bias.token < vocabulary,
                   "a bias names token id %d, and the vocabulary runs from 0 to %" PRId64,
                   bias.token, vocabulary - 1);
        HX_REQUIRE(bias.bias < INFINITY, "token %d has a bias of %g", bias.token, bias.bias);
    }
    return HX_OK;
}

static int64_t penalized_length(const hx_feed *feed) {
    const bool repeats = feed->repetition_penalty != 0 && feed->repetition_penalty != 1;
    const bool penalizes = repeats || feed->presence_penalty != 0 || feed->frequency_penalty != 0;
    return feed->sampled && penalizes ? hx_min(feed->history_length, HX_MAX_HISTORY) : 0;
}

void hx_shape_draw(const hx_feed *feed, hx_work_shape *shape) {
    shape->samples |= feed->sampled != NULL;
    shape->has_biases |= feed->sampled && feed->bias_count > 0;
    while (shape->history < penalized_length(feed)) {
        shape->history = (int32_t)hx_max(2 * (int64_t)shape->history, LEAST_HISTORY);
    }
}

void hx_write_draw(const hx_output *output, uint64_t position, const hx_step_input *input,
                   int64_t index) {
    const hx_feed *feed = output->feed;
    input->temperature[index] = output->sampled ? feed->temperature : 0;
    input->top_k[index] = feed->top_k;
    input->top_p[index] = feed->top_p == 0 ? 1 : feed->top_p;
    input->min_p[index] = feed->min_p;
    input->repetition_penalty[index] = feed->repetition_penalty;
    input->presence_penalty[index] = feed->presence_penalty;
    input->frequency_penalty[index] = feed->frequency_penalty;
    input->seeds[index] = feed->seed;
    input->offsets[index] = position;
}

void hx_write_draw_rows(const hx_engine *engine, const hx_work_shape *shape, int64_t rows) {
    const int64_t vocabulary = engine->model->info.vocabulary;
    if (shape->has_biases) {
        memset(engine->host.biases, 0, (size_t)hx_padded_logits(rows, vocabulary) * sizeof(float));
    }
    memset(engine->host.history, -1, (size_t)(rows * shape->history) * sizeof(int32_t));
    for (int64_t row = 0; row < rows; row++) {
        const hx_output *output = &engine->outputs[shape->first_output + row];
        const hx_feed *feed = output->feed;
        const int64_t length = penalized_length(feed);
        for (int64_t i = 0; output->sampled && i < length; i++) {
            engine->host.history[row * shape->history + i] =
                feed->history[feed->history_length - length + i];
        }
        for (int64_t i = 0; output->sampled && i < feed->bias_count; i++) {
            engine->host.biases[row * vocabulary + feed->biases[i].token] += feed->biases[i].bias;
        }
    }
}

static hx_status enqueue_biases(const hx_engine *engine, int64_t rows) {
    const int64_t count = hx_padded_logits(rows, engine->model->info.vocabulary);
    const hx_add_norm_args args = {
        .size = sizeof args,
        .rows = count / HX_LOGIT_PIECE,
        .columns = HX_LOGIT_PIECE,
        .input = {.data = engine->device.logits, .type = HX_F32},
        .addend = {.data = engine->device.biases, .type = HX_F32},
    };
    HX_TRY(hx_copy(engine->queue, engine->device.biases, engine->host.biases,
                   (size_t)count * sizeof(float)));
    return hx_add_norm(engine->queue, &args);
}

hx_status hx_enqueue_draws(const hx_engine *engine, const hx_work_shape *shape,
                           const hx_step_input *input, int64_t rows) {
    const int64_t first = shape->first_output;
    hx_sample_logits_args args = {
        .size = sizeof args,
        .logits = engine->device.logits,
        .rows = rows,
        .vocabulary = engine->model->info.vocabulary,
        .temperature = input->temperature + first,
        .top_k = input->top_k + first,
        .top_p = input->top_p + first,
        .min_p = input->min_p + first,
        .random = {.row_seeds = input->seeds + first, .row_offsets = input->offsets + first},
        .tokens = engine->device.sampled,
    };
    hx_profile_mark(engine->profile, "sampling", 0);
    if (shape->has_biases) {
        HX_TRY(enqueue_biases(engine, rows));
    }
    if (shape->history > 0) {
        args.history = engine->device.history;
        args.history_length = shape->history;
        args.repetition_penalty = input->repetition_penalty + first;
        args.presence_penalty = input->presence_penalty + first;
        args.frequency_penalty = input->frequency_penalty + first;
        HX_TRY(hx_copy(engine->queue, engine->device.history, engine->host.history,
                       (size_t)(rows * shape->history) * sizeof(int32_t)));
    }
    HX_TRY(hx_sample_logits(engine->queue, &args));
    return hx_copy(engine->queue, engine->host.sampled, engine->device.sampled,
                   (size_t)rows * sizeof(int32_t));
}
