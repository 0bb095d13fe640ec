#include "generate/settings.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "engine/feeds.h"

/* NULL only if there is no memory. */
static void *copy_of(const void *items, int64_t count, int64_t room, size_t item_bytes) {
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
    HX_REQUIRE(args->max_tokens >= 0 && args->read_ahead >= 0,
               "max_tokens and read_ahead must not be negative");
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
    job->allowed = args->read_ahead > 0 ? 0 : INT64_MAX;
    job->unscored = args->scored_tokens;
    job->boundary_count = hx_max(prompt.boundary_count, 1);
    job->boundaries = copy_of(prompt.boundary_count > 0 ? prompt.boundaries : &prompt.count,
                              job->boundary_count, job->boundary_count, sizeof *job->boundaries);
    job->tokens = copy_of(prompt.tokens, prompt.count, job->limit, sizeof *job->tokens);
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

hx_status hx_job_init(hx_job *job, const hx_generator *generator, const hx_request_args *args) {
    hx_feed feed;
    HX_TRY(read_prompt(job, generator, args));
    HX_TRY(read_sampling(generator->model, args, &feed));
    const int64_t rows = hx_min(job->unscored, generator->plan.batch) + 1;
    feed.biases = copy_of(feed.biases, feed.bias_count, feed.bias_count, sizeof *feed.biases);
    feed.logprobs = calloc((size_t)(rows * (1 + feed.top_logprobs)), sizeof *feed.logprobs);
    job->sampling = feed;
    return job->tokens && job->boundaries && feed.biases && feed.logprobs
               ? HX_OK
               : HX_FAIL(HX_ERROR_MEMORY, "no memory for a request");
}

void hx_job_free(hx_job *job) {
    free(job->tokens);
    free((void *)job->boundaries);
    free((void *)job->sampling.biases);
    free(job->sampling.logprobs);
}
