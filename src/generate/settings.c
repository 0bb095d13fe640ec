#include "generate/settings.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "engine/feeds.h"

void *hx_copy_of(const void *items, int64_t count, int64_t room, size_t item_bytes) {
    void *copy = malloc((size_t)hx_max(room, 1) * item_bytes);
    return copy && count > 0 ? memcpy(copy, items, (size_t)count * item_bytes) : copy;
}

static hx_status check_lengths(const hx_request_args *args, int64_t count, int64_t context) {
    HX_REQUIRE(count > 0, "the prompt is empty");
    if (count > context) {
        return HX_FAIL(HX_ERROR_FULL,
                       "%" PRId64 " tokens don't fit the context of %" PRId64
                       "; use a larger `context`",
                       count, context);
    }
    HX_REQUIRE(args->max_tokens >= 0 && args->min_tokens >= 0 && args->read_ahead >= 0,
               "max_tokens, min_tokens and read_ahead must not be negative");
    HX_REQUIRE(args->scored_tokens >= 0 && args->scored_tokens < count,
               "scored_tokens is %" PRId64 "; it must be from 0 to %" PRId64
               ", since nothing predicts the prompt's first token",
               args->scored_tokens, count - 1);
    return HX_OK;
}

static hx_status read_prompt(hx_job *job, const hx_generator *generator,
                             const hx_request_args *args) {
    /* Plain text has one boundary, at its end. */
    hx_prompt_info prompt = {sizeof prompt, args->tokens, args->count, &args->count, 1};
    HX_REQUIRE(!args->prompt != !args->tokens, "a request needs either a prompt or tokens");
    HX_TRY(args->prompt ? hx_prompt_describe(args->prompt, &prompt) : HX_OK);
    HX_TRY(check_lengths(args, prompt.count, generator->plan.context));
    HX_TRY(hx_check_tokens(prompt.tokens, prompt.count, generator->model->info.vocabulary));

    const int64_t room = generator->plan.context + 1 - prompt.count; /* the last is never fed */
    const int64_t most = args->max_tokens > 0 ? hx_min(args->max_tokens, room) : room;
    job->prompt_length = prompt.count;
    job->limit = prompt.count + (args->no_reply ? 0 : most);
    job->min_length = prompt.count + hx_min(args->min_tokens, room);
    job->pause_length = args->read_ahead > 0 ? 0 : INT64_MAX;
    job->unscored = args->scored_tokens;
    job->boundary_count = hx_max(prompt.boundary_count, 1);
    job->boundaries = hx_copy_of(prompt.boundary_count > 0 ? prompt.boundaries : &prompt.count,
                                 job->boundary_count, job->boundary_count, sizeof *job->boundaries);
    job->tokens = hx_copy_of(prompt.tokens, prompt.count, job->limit, sizeof *job->tokens);
    return HX_OK;
}

static float given_or(const double *given, float advised) {
    return given ? (float)*given : advised;
}

static hx_status read_sampling(const hx_model *model, const hx_request_args *args, hx_feed *feed) {
    hx_sampling_info advised = {.size = sizeof advised};
    HX_TRY(hx_model_sampling(model, &advised));
    *feed = (hx_feed){
        .temperature = given_or(args->temperature, advised.temperature),
        .top_k = args->top_k ? (int32_t)hx_min(hx_max(*args->top_k, -1), INT32_MAX) : advised.top_k,
        .top_p = given_or(args->top_p, advised.top_p),
        .min_p = given_or(args->min_p, advised.min_p),
        .repetition_penalty = given_or(args->repetition_penalty, advised.repetition_penalty),
        .presence_penalty = (float)args->presence_penalty,
        .frequency_penalty = (float)args->frequency_penalty,
        .seed = args->seed ? *args->seed : 0,
        .biases = args->biases,
        .bias_count = args->bias_count,
        .logprob_rows = args->logprobs,
        .top_logprobs = args->top_logprobs,
    };
    HX_TRY(hx_check_draw(feed, model->info.vocabulary));
    feed->temperature = feed->top_p == 0 ? 0 : feed->temperature; /* to the engine it means none */
    if (!args->seed && getrandom(&feed->seed, sizeof feed->seed, 0) < 0) {
        return HX_FAIL(HX_ERROR_IO, "the system gave no random seed; set `seed`");
    }
    return HX_OK;
}

/* Lists bans of all that would end the reply, unless `bans` is NULL, and counts them. */
static int64_t ban_endings(const hx_model *model, const hx_request_args *args,
                           hx_token_bias *bans) {
    int64_t count = 0;
    for (int64_t i = 0; args->min_tokens > 0 && i < model->info.vocabulary + args->stop_token_count;
         i++) {
        const bool is_given = i >= model->info.vocabulary;
        const int32_t token = is_given ? args->stop_tokens[i - model->info.vocabulary] : (int32_t)i;
        if (bans && (is_given || hx_token_is_end(model, token))) {
            bans[count] = (hx_token_bias){token, -INFINITY};
        }
        count += is_given || hx_token_is_end(model, token);
    }
    return count;
}

static hx_status read_biases(hx_job *job, const hx_model *model, const hx_request_args *args) {
    HX_REQUIRE(args->stop_token_count == 0 || (args->stop_token_count > 0 && args->stop_tokens),
               "stop_token_count is %" PRId64 ", which needs as many stop_tokens",
               args->stop_token_count);
    HX_TRY(hx_check_tokens(args->stop_tokens, args->stop_token_count, model->info.vocabulary));
    hx_token_bias *biases =
        hx_copy_of(args->biases, args->bias_count,
                   args->bias_count + ban_endings(model, args, NULL), sizeof *biases);
    job->sampling.biases = biases;
    job->early_bias_count = biases ? ban_endings(model, args, biases + args->bias_count) : 0;
    return HX_OK;
}

hx_status hx_job_init(hx_job *job, const hx_generator *generator, const hx_request_args *args) {
    hx_feed feed;
    HX_TRY(read_prompt(job, generator, args));
    HX_TRY(read_sampling(generator->model, args, &feed));
    const int64_t rows =
        1 + hx_max(hx_min(job->unscored, generator->plan.batch), generator->speculator.plan.most);
    feed.biases = NULL;
    feed.logprobs = calloc((size_t)(rows * (1 + feed.top_logprobs)), sizeof *feed.logprobs);
    job->sampling = feed;
    HX_TRY(read_biases(job, generator->model, args));
    return job->tokens && job->boundaries && job->sampling.biases && feed.logprobs
               ? HX_OK
               : HX_FAIL(HX_ERROR_MEMORY, "no memory for a request");
}

void hx_job_free(hx_job *job) {
    free(job->tokens);
    hx_lookup_free(&job->lookup);
    free((void *)job->boundaries);
    free((void *)job->sampling.biases);
    free(job->sampling.logprobs);
}
