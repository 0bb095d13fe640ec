/* `hexpert complete`: streams the continuation of a text. */
#include <stdlib.h>

#include "cli/generation.h"

typedef struct completion {
    hx_session session;
    const char *prompt;
    const char *prompt_file;
    bool special;
    int64_t limit;
    hx_sampling sampling;
    int64_t seed;

    int32_t *tokens;
    int64_t count;
    hx_reply *reply;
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
        HX_SAMPLING_OPTIONS(c->sampling),
        {"--seed", .value = "N", .integer = &c->seed, .max = 0x1p63,
         .help = "the same seed gives the same text (default 0)"},
        {0},
    };
    hx_session_parse(&c->session, call, options);
    if (!c->prompt == !c->prompt_file) {
        hx_usage_error(call, "give the prompt with either -p TEXT or -f FILE");
    }
}

static hx_status print_text(hx_reply *reply) {
    const char *text = NULL;
    size_t length = 0;
    while (hx_reply_next(reply, &text, &length) != HX_PIECE_NONE) {
        hx_print_generated(stdout, text, length);
    }
    return hx_flush_output();
}

static hx_status generate(const completion *c, hx_feed feed) {
    const hx_session *session = &c->session;
    const int64_t prompt_tokens = feed.count;
    const double start = hx_seconds();
    HX_TRY(hx_session_feed(session, feed));
    const double prefilled = hx_seconds();

    const int64_t limit = hx_min(c->limit, session->plan.context - prompt_tokens + 1);
    int64_t printed = 0;
    while (printed < limit && !hx_token_is_end(session->model, *feed.sampled)) {
        const int32_t token = *feed.sampled;
        HX_TRY(hx_check_sampled(token));
        HX_TRY(hx_reply_add(c->reply, token));
        HX_TRY(print_text(c->reply));
        if (++printed < limit) {
            hx_feed next = feed;
            next.tokens = &token;
            next.count = 1;
            HX_TRY(hx_session_feed(session, next));
        }
    }
    const double end = hx_seconds();
    HX_TRY(hx_reply_cut_off(c->reply));
    HX_TRY(print_text(c->reply));
    putchar('\n');
    HX_TRY(hx_flush_output());

    if (printed == limit && limit < c->limit) {
        fputs("stopped because the context is full; a larger --ctx goes further\n", stderr);
    }
    hx_report_speed("prefill", prompt_tokens, prefilled - start);
    hx_report_speed("decode", hx_sequence_length(session->engine, 0) - prompt_tokens,
                    end - prefilled);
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
    hx_feed feed = {
        .tokens = c->count > 0 ? c->tokens : &session->shape.bos_token,
        .count = hx_max(c->count, 1),
        .sampled = &sampled,
        .seed = (uint64_t)c->seed,
    };
    HX_TRY(hx_sampling_feed(&c->sampling, session->model, &feed));
    HX_TRY(hx_reply_create(&(hx_reply_args){sizeof(hx_reply_args), .model = session->model},
                           &c->reply));
    const int64_t context = hx_min(feed.count + c->limit, session->shape.context);
    HX_TRY(hx_session_start(session, hx_session_engine_args(session, context)));
    return generate(c, feed);
}

static hx_status run(const hx_call *call) {
    completion c = {.limit = 128, .sampling = HX_MODELS_SAMPLING};
    parse(&c, call);
    const hx_status status = complete(&c);
    free(c.tokens);
    hx_reply_destroy(c.reply);
    hx_session_close(&c.session);
    return status;
}

const hx_command hx_complete_command = {
    .name = "complete",
    .summary = "Continue a text",
    .example = "hexpert complete HuggingFaceTB/SmolLM2-135M-Instruct -p \"Once upon a time\" -n 64",
    .run = run,
};
