/* `hexpert bench`: lists the cases, times each, and reports them as a table or as JSON. */
#include <inttypes.h>
#include <jansson.h>
#include <stdlib.h>

#include "cli/timing.h"
#include "model/pass.h"

enum { MAX_CASES = 256 };

typedef struct bench {
    hx_session session;
    hx_integers prompts, generations, depths, parallels;
    int64_t runs;
    bool json;
    bool profile;
    double accept_length;

    hx_timing cases[MAX_CASES];
    int count;
    double bandwidth;
} bench;

static bool drafts(const bench *b) {
    return hx_draft_kind_of(&b->session.drafts) != HX_DRAFT_NONE;
}

static void parse(bench *b, const hx_call *call) {
    const hx_option options[] = {
        hx_model_option(&b->session, true),
        {"--prompt", 'p', "N,...", "tokens to prefill; 0 skips prefill (default 512)",
         .integers = &b->prompts, .max = 1 << 22},
        {"--tokens", 'n', "N,...", "tokens to decode; 0 skips decode (default 128)",
         .integers = &b->generations, .max = 1 << 22},
        {"--depth", 'd', "N,...", "tokens already in each sequence (default 0)",
         .integers = &b->depths, .max = 1 << 22},
        {"--parallel", .value = "N,...", .help = "sequences that decode together (default 1)",
         .integers = &b->parallels, .min = 1, .max = 4096},
        {"--runs", 'r', "N", "timed runs of each case, after one warm-up (default 3)",
         .integer = &b->runs, .min = 1, .max = 10000},
        {"--json", .help = "print one JSON object instead of a table", .flag = &b->json},
        {"--profile", .help = "also show the time and GB/s of each stage", .flag = &b->profile},
        HX_DRAFT_OPTIONS(b->session.drafts, "none"),
        {"--accept-length", .value = "X", .real = &b->accept_length, .min = 1,
         .max = 1 + HX_MAX_DRAFTS,
         .help = "simulate drafts that make a step yield X tokens in the mean"},
        {0},
    };
    hx_session_parse(&b->session, call, options);
    if (drafts(b) ? b->profile : b->accept_length > 0) {
        hx_usage_error(call, "--accept-length needs --draft, and --profile can't be used with it");
    }
}

/* A list that was not given holds its default alone. */
static int64_t length_of(hx_integers list) {
    return hx_max(list.count, 1);
}

static int64_t entry_of(hx_integers list, int64_t index, int64_t fallback) {
    return list.count ? list.values[index] : fallback;
}

static void add_case(bench *b, const hx_call *call, hx_timing timing) {
    if (b->count == MAX_CASES) {
        hx_usage_error(call, "the lists make more than %d cases", MAX_CASES);
    }
    if (b->session.batch && timing.sequences > b->session.batch) {
        hx_usage_error(call, "--batch must be at least --parallel");
    }
    timing.profiled = b->profile;
    timing.accept_length = b->accept_length;
    if (timing.tokens > 0) {
        b->cases[b->count++] = timing;
    }
}

static void list_cases(bench *b, const hx_call *call) {
    for (int64_t d = 0; d < length_of(b->depths); d++) {
        const int64_t depth = entry_of(b->depths, d, 0);
        for (int64_t p = 0; p < length_of(b->prompts); p++) {
            add_case(b, call,
                     (hx_timing){
                         .tokens = entry_of(b->prompts, p, 512), .depth = depth, .sequences = 1});
        }
        for (int64_t s = 0; s < length_of(b->parallels); s++) {
            for (int64_t n = 0; n < length_of(b->generations); n++) {
                add_case(b, call,
                         (hx_timing){.decode = true,
                                     .tokens = entry_of(b->generations, n, 128),
                                     .depth = depth,
                                     .sequences = entry_of(b->parallels, s, 1)});
            }
        }
    }
    if (b->count == 0) {
        hx_usage_error(call, "-p 0 and -n 0 leave nothing to time");
    }
}

static hx_status start_engine(bench *b) {
    int64_t sequences = 1;
    int64_t longest = 0;
    int64_t longest_of_several = 0;
    for (const hx_timing *c = b->cases; c < b->cases + b->count; c++) {
        sequences = hx_max(sequences, c->sequences);
        longest = hx_max(longest, c->depth + c->tokens);
        longest_of_several =
            hx_max(longest_of_several, c->sequences > 1 ? c->depth + c->tokens : 0);
    }
    longest += drafts(b); /* a request needs a prompt */
    hx_engine_args args = hx_session_engine_args(&b->session, longest);
    HX_REQUIRE(args.context >= longest, "the cases need a --ctx of %" PRId64, longest);
    args.sequences = sequences;
    args.cache_tokens = longest + (sequences - 1) * hx_round_up(longest_of_several, HX_PAGE_TOKENS);
    if (!drafts(b)) {
        return hx_session_start(&b->session, args);
    }
    args.sequences = 0; /* which leaves spare ones, to keep the depth between runs */
    args.cache_tokens =
        args.context + sequences * (longest_of_several + 4 * (int64_t)HX_PAGE_TOKENS);
    return hx_session_start_generator(&b->session, args,
                                      (hx_generator_args){.parallel = sequences});
}

static double bandwidth_share(const bench *b, const hx_timing *timing) {
    return timing->rate * timing->bytes_per_token / b->bandwidth;
}

static void print_stages(const hx_profile_table *stages) {
    double total = 0;
    for (int i = 0; i < stages->count; i++) {
        total += stages->each[i].seconds;
    }
    for (const hx_profile_row *s = stages->each; s < stages->each + stages->count; s++) {
        printf("    %-12s %10.1f us a call %5.1f%%", s->name, s->seconds * 1e6 / (double)s->calls,
               100 * s->seconds / total);
        if (s->bytes > 0) {
            printf(" %8.1f GB/s", s->bytes / s->seconds / 1e9);
        }
        putchar('\n');
    }
}

static json_t *stages_json(const hx_profile_table *stages) {
    json_t *list = json_array();
    for (const hx_profile_row *s = stages->each; s < stages->each + stages->count; s++) {
        json_array_append_new(list, json_pack("{ss sI sf sf}", "name", s->name, "calls",
                                              (json_int_t)s->calls, "seconds", s->seconds, "bytes",
                                              s->bytes));
    }
    return list;
}

static void print_row(const bench *b, const hx_timing *c) {
    if (c == b->cases) {
        printf("%-8s %7s %7s %8s %11s %9s %9s %9s\n", "phase", "tokens", "depth", "parallel",
               "tokens/s", "+/-", "MB/token", "bandwidth");
    }
    printf("%-8s %7" PRId64 " %7" PRId64 " %8" PRId64 " %11.1f %9.1f %9.1f %8.1f%%\n",
           c->decode ? "decode" : "prefill", c->tokens, c->depth, c->sequences, c->rate,
           c->deviation, c->bytes_per_token / 1e6, 100 * bandwidth_share(b, c));
    if (c->picks > 0) {
        printf("    the GPU held %.1f%% of the experts picked\n",
               100 * (double)c->hits / (double)c->picks);
    }
    if (c->decode && drafts(b)) {
        printf("    %.2f tokens a step%s\n", c->tokens_per_step,
               c->accept_length > 0 ? "; the acceptance is simulated, and so is the speed" : "");
    }
    print_stages(&c->stages);
}

/* The speed of a phase's first case, or null. */
static json_t *headline(const bench *b, bool decode) {
    for (const hx_timing *c = b->cases; c < b->cases + b->count; c++) {
        if (c->decode == decode) {
            return json_real(c->rate);
        }
    }
    return json_null();
}

static hx_status print_json(const bench *b) {
    const hx_session *session = &b->session;
    json_t *cases = json_array();
    for (const hx_timing *c = b->cases; c < b->cases + b->count; c++) {
        json_array_append_new(
            cases, json_pack("{ss sI sI sI sf sf sf sf sI sI sf sb so}", "phase",
                             c->decode ? "decode" : "prefill", "tokens", (json_int_t)c->tokens,
                             "depth", (json_int_t)c->depth, "parallel", (json_int_t)c->sequences,
                             "tok_s", c->rate, "tok_s_stddev", c->deviation, "bytes_per_token",
                             c->bytes_per_token, "bandwidth_share", bandwidth_share(b, c), "picks",
                             (json_int_t)c->picks, "hits", (json_int_t)c->hits, "tokens_per_step",
                             c->tokens_per_step, "simulated", c->decode && c->accept_length > 0,
                             "stages", stages_json(&c->stages)));
    }
    json_t *report = json_pack(
        "{so so ss ss si ss sI sI sf so}", "prefill_tok_s", headline(b, false), "decode_tok_s",
        headline(b, true), "device", session->processor.name, "tier", session->processor.tier,
        "threads", session->processor.threads, "kv", hx_type_name(session->plan.cache_type),
        "batch", (json_int_t)session->plan.batch, "runs", (json_int_t)b->runs, "bandwidth_gb_s",
        b->bandwidth / 1e9, "cases", cases);
    if (!report) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for the report");
    }
    json_dumpf(report, stdout, JSON_REAL_PRECISION(7));
    putchar('\n');
    json_decref(report);
    return HX_OK;
}

static hx_status time_cases(bench *b) {
    const hx_queue_info *processor = &b->session.processor;
    HX_TRY(hx_session_open(&b->session));
    HX_TRY(hx_measure_bandwidth(&b->session, &b->bandwidth));
    fprintf(stderr, "%s, tier %s", processor->name, processor->tier);
    if (processor->device == HX_DEVICE_CPU) {
        fprintf(stderr, ", threads %d", processor->threads);
    }
    fprintf(stderr, ": reads memory at %.1f GB/s\n", b->bandwidth / 1e9);
    HX_TRY(start_engine(b));
    HX_REQUIRE(!b->profile || b->session.plan.stages == 1,
               "--profile times one device, and the model is divided over several");
    for (hx_timing *c = b->cases; c < b->cases + b->count; c++) {
        HX_TRY(hx_time_model(&b->session, b->runs, c));
        if (!b->json) {
            print_row(b, c);
            HX_TRY(hx_flush_output());
        }
    }
    return b->json ? print_json(b) : HX_OK;
}

static hx_status run(const hx_call *call) {
    bench b = {.runs = 3, .session.drafts.name = "none"};
    parse(&b, call);
    list_cases(&b, call);
    const hx_status status = time_cases(&b);
    hx_session_close(&b.session);
    free(b.prompts.values);
    free(b.generations.values);
    free(b.depths.values);
    free(b.parallels.values);
    return status;
}

const hx_command hx_bench_command = {
    .name = "bench",
    .summary = "Time prefill and decode",
    .example = "hexpert bench model.gguf -p 512 -n 128 -d 0,4096",
    .run = run,
};
