/* `hexpert complete`: streams the continuation of a text. */
#include <stdlib.h>

#include "cli/generation.h"

typedef struct completion {
    hx_session session;
    const char *prompt;
    const char *prompt_file;
    const char *schema_file;
    bool special;
    int64_t limit;
    hx_sampling sampling;
    int64_t seed;

    char *schema;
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
        hx_schema_option(&c->schema_file),
        HX_SAMPLING_OPTIONS(c->sampling),
        HX_DRAFT_OPTIONS(c->session.drafts, "auto"),
        {"--repeat-penalty", .value = "R", .real = &c->sampling.repetition_penalty, .min = 0.01,
         .max = 10, .help = "penalize the tokens generated so far (default 1, for none)"},
        {"--seed", .value = "N", .integer = &c->seed, .min = -1, .max = 0x1p63,
         .help = "the same seed gives the same text; -1 takes a random one (default 0)"},
        {0},
    };
    hx_session_parse(&c->session, call, options);
    if (!c->prompt == !c->prompt_file) {
        hx_usage_error(call, "give the prompt with either -p TEXT or -f FILE");
    }
}

static hx_status complete(completion *c) {
    hx_session *session = &c->session;
    HX_TRY(hx_read_source_file(c->schema_file, &c->schema));
    HX_TRY(hx_session_open(session));
    HX_TRY(
        hx_session_tokenize(session, c->prompt, c->prompt_file, c->special, &c->tokens, &c->count));
    HX_REQUIRE(c->count > 0 || session->shape.bos_token >= 0,
               "the prompt is empty, and the model has no token to begin a text with");
    hx_request_args args = hx_sampling_request(&c->sampling);
    args.tokens = c->count > 0 ? c->tokens : &session->shape.bos_token;
    args.count = hx_max(c->count, 1);
    args.max_tokens = c->limit;
    args.no_reply = c->limit == 0;
    args.schema = c->schema;
    args.seed = c->seed >= 0 ? (const uint64_t *)&c->seed : NULL;
    hx_engine_args engine =
        hx_session_engine_args(session, hx_min(args.count + c->limit, session->shape.context));
    engine.sequences = 1;
    HX_TRY(hx_session_start_generator(session, engine, (hx_generator_args){0}));
    const int64_t room = session->plan.context + 1 - args.count; /* the last token is never fed */
    hx_reply_speed speed;
    HX_TRY(hx_print_reply(session, args, args.count, room, NULL, &speed));
    hx_report_speed(&speed);
    return HX_OK;
}

static hx_status run(const hx_call *call) {
    completion c = {.limit = 128, .sampling = HX_MODELS_SAMPLING};
    c.sampling.repetition_penalty = 1; /* a plain continuation, whatever the file advises */
    parse(&c, call);
    const hx_status status = complete(&c);
    free(c.schema);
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
