/* Times whole requests, since only the generator drafts. */
#include <stdlib.h>

#include "cli/timing.h"
#include "generate/generator.h"
#include "kernel/random.h"

typedef struct trial {
    const hx_session *session;
    const hx_timing *timing;
    int32_t *prompt;
    hx_request **requests;
} trial;

/* The runs share the tokens of the depth, which the prefix cache keeps. */
static hx_status submit(const trial *t, int64_t sequence, int64_t run, bool to_depth_alone) {
    const hx_timing *timing = t->timing;
    const int64_t count = timing->depth + (to_depth_alone   ? 0
                                           : timing->decode ? 1
                                                            : timing->tokens);
    for (int64_t i = 0; i < count; i++) {
        const uint64_t text = hx_random_mix(i == timing->depth ? (uint64_t)run : 0, sequence);
        t->prompt[i] = (int32_t)(hx_random_mix(text, i) % (uint64_t)t->session->shape.vocabulary);
    }
    const hx_request_args args = {
        sizeof args,
        .tokens = t->prompt,
        .count = count,
        .max_tokens = 1 + (timing->decode ? timing->tokens : 0),
        .no_reply = to_depth_alone,
        .ignore_end = true,
        .temperature = &(double){1},
        .top_p = &(double){0.9},
        .seed = &(uint64_t){(uint64_t)sequence},
    };
    return hx_request_submit(t->session->generator, &args, &t->requests[sequence]);
}

static hx_status submit_all(const trial *t, int64_t run, bool to_depth_alone) {
    for (int64_t i = 0; i < t->timing->sequences; i++) {
        hx_request_destroy(t->requests[i]);
        HX_TRY(submit(t, i, run, to_depth_alone));
    }
    return HX_OK;
}

/* Takes the events so far, and counts the tokens, and the requests that have some. */
static hx_status count_tokens(const trial *t, int64_t *tokens, int64_t *requests) {
    *tokens = *requests = 0;
    for (int64_t i = 0; i < t->timing->sequences; i++) {
        const int64_t before = *tokens;
        hx_event event = {.size = sizeof event};
        do {
            HX_TRY(hx_request_next(t->requests[i], &event));
            *tokens += event.kind == HX_EVENT_TOKEN;
        } while (event.kind != HX_EVENT_NONE && event.kind != HX_EVENT_DONE);
        *requests += *tokens > before;
    }
    return HX_OK;
}

static int64_t run_to_end(hx_generator *generator) {
    int64_t steps = 1;
    while (hx_generator_step(generator)) {
        steps++;
    }
    return steps;
}

static hx_status time_run(const trial *t, int64_t run, hx_timing *timing, double *rate) {
    hx_generator *generator = t->session->generator;
    int64_t tokens = 0;
    int64_t started = 0;
    HX_TRY(timing->depth > 0 ? submit_all(t, run, true) : HX_OK);
    run_to_end(generator);
    HX_TRY(submit_all(t, run, false));
    while (timing->decode && started < timing->sequences && hx_generator_step(generator)) {
        HX_TRY(count_tokens(t, &tokens, &started));
    }
    const double start = hx_seconds();
    const int64_t steps = run_to_end(generator);
    const double seconds = hx_seconds() - start;
    HX_TRY(count_tokens(t, &tokens, &started));
    *rate = (double)(timing->decode ? tokens : timing->tokens) / seconds;
    timing->tokens_per_step =
        !timing->decode ? 1 : (double)tokens / (double)(steps * timing->sequences);
    return HX_OK;
}

hx_status hx_time_requests(const hx_session *session, int64_t run, hx_timing *timing,
                           double *rate) {
    const trial t = {session, timing,
                     calloc((size_t)(timing->depth + timing->tokens), sizeof(int32_t)),
                     calloc((size_t)timing->sequences, sizeof(hx_request *))};
    session->generator->speculator.simulated_length = timing->accept_length;
    const hx_status status = t.prompt && t.requests
                                 ? time_run(&t, run, timing, rate)
                                 : HX_FAIL(HX_ERROR_MEMORY, "no memory for the benchmark's tokens");
    for (int64_t i = 0; t.requests && i < timing->sequences; i++) {
        hx_request_destroy(t.requests[i]);
    }
    free(t.requests);
    free(t.prompt);
    return status;
}
