/* `hexpert complete`: streams the continuation of a text. */
#include <inttypes.h>
#include <stdlib.h>

#include "cli/session.h"
#include "cli/utf8_stream.h"

typedef struct completion {
    hx_session session;
    const char *prompt;
    const char *prompt_file;
    bool special;
    int64_t limit;
    double temperature;
    double top_p;
    double min_p;
    int64_t top_k;
    int64_t seed;

    int32_t *tokens;
    int64_t count;
} completion;

static void parse(completion *c, const hx_call *call) {
    const hx_option options[] = {
        hx_model_option(&c->session, true),
        {"--prompt", 'p', "TEXT", "the text to continue", .text = &c->prompt},
        {"--file", 'f', "FILE", "read it from a file instead; - is stdin", .text = &c->prompt_file},
        {"--special", .flag = &c->special,
         .help = "read <|im_end|> and the like as control tokens, not as text"},
        {"--tokens", 'n', "N", "the most tokens to generate (default 128)", .integer = &c->limit,
         .max = 1 << 24},
        {"--temp", .value = "T", .real = &c->temperature, .max = 1000,
         .help = "temperature; 0 always takes the best token (default 0.8)"},
        {"--top-k", .value = "K", .integer = &c->top_k, .max = INT32_MAX,
         .help = "keep the K most likely tokens (default 0: all)"},
        {"--top-p", .value = "P", .real = &c->top_p, .max = 1,
         .help = "keep the most likely tokens, up to a total of P (default 0.95)"},
        {"--min-p", .value = "P", .real = &c->min_p, .max = 1,
         .help = "drop tokens under P times the best one's probability (default 0)"},
        {"--seed", .value = "N", .integer = &c->seed, .max = 0x1p63,
         .help = "the same seed gives the same text (default 0)"},
        {0},
    };
    hx_session_parse(&c->session, call, options);
    if (!c->prompt == !c->prompt_file) {
        hx_usage_error(call, "give the prompt with either -p TEXT or -f FILE");
    }
}

static void report_speed(const char *phase, int64_t tokens, double seconds) {
    if (tokens > 0) {
        fprintf(stderr, "%s: %" PRId64 " tokens in %.2f s, %.1f tokens/s\n", phase, tokens, seconds,
                (double)tokens / seconds);
    }
}

static hx_status generate(const completion *c, hx_feed feed) {
    const hx_session *session = &c->session;
    hx_utf8_stream output = {.file = stdout};
    const int64_t prompt_tokens = feed.count;
    const double start = hx_seconds();
    HX_TRY(hx_session_feed(session, feed));
    const double prefilled = hx_seconds();

    const int64_t limit = hx_min(c->limit, session->plan.context - prompt_tokens + 1);
    int64_t printed = 0;
    while (printed < limit && !hx_token_is_end(session->model, *feed.sampled)) {
        const int32_t token = *feed.sampled;
        HX_TRY(hx_check_sampled(token));
        size_t length = 0;
        const char *text = hx_token_text(session->model, token, &length);
        hx_utf8_write(&output, text, length);
        HX_TRY(hx_flush_output());
        if (++printed < limit) {
            hx_feed next = feed;
            next.tokens = &token;
            next.count = 1;
            HX_TRY(hx_session_feed(session, next));
        }
    }
    const double end = hx_seconds();
    hx_utf8_finish(&output);
    putchar('\n');
    HX_TRY(hx_flush_output());

    if (printed == limit && limit < c->limit) {
        fputs("stopped because the context is full; a larger --ctx goes further\n", stderr);
    }
    report_speed("prefill", prompt_tokens, prefilled - start);
    report_speed("decode", hx_sequence_length(session->engine, 0) - prompt_tokens, end - prefilled);
    return HX_OK;
}

static hx_status complete(completion *c) {
    hx_session *session = &c->session;
    HX_TRY(hx_session_open(session));
    HX_TRY(
        hx_session_tokenize(session, c->prompt, c->prompt_file, c->special, &c->tokens, &c->count));
    HX_REQUIRE(c->count > 0 || session->shape.bos_token >= 0,
               "the prompt is empty, and the model has no token to begin a text with");
    int32_t sampled = -1;
    const hx_feed feed = {
        .tokens = c->count > 0 ? c->tokens : &session->shape.bos_token,
        .count = hx_max(c->count, 1),
        .sampled = &sampled,
        .temperature = (float)c->top_p > 0 ? (float)c->temperature : 0,
        .top_k = (int32_t)c->top_k,
        .top_p = (float)c->top_p,
        .min_p = (float)c->min_p,
        .seed = (uint64_t)c->seed,
    };
    const int64_t context = hx_min(feed.count + c->limit, session->shape.context);
    HX_TRY(hx_session_start(session, hx_session_engine_args(session, context)));
    return generate(c, feed);
}

static hx_status run(const hx_call *call) {
    completion c = {.limit = 128, .temperature = 0.8, .top_p = 0.95};
    parse(&c, call);
    const hx_status status = complete(&c);
    free(c.tokens);
    hx_session_close(&c.session);
    return status;
}

const hx_command hx_complete_command = {
    .name = "complete",
    .summary = "Continue a text",
    .example = "hexpert complete HuggingFaceTB/SmolLM2-135M-Instruct -p \"Once upon a time\" -n 64",
    .run = run,
};
