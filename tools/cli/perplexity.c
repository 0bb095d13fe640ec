/* `hexpert perplexity`: scores a text in the windows that llama.cpp uses, so that figures compare.
 */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/units.h"
#include "cli/session.h"

enum { DEFAULT_WINDOW = 512, LEAST_WINDOW = 4 };

/* The mean of some values, and how sure it is. */
typedef struct tally {
    int64_t count;
    double sum;
    double squares;
} tally;

static void add(tally *t, double value) {
    t->count++;
    t->sum += value;
    t->squares += value * value;
}

static double mean_of(const tally *t) {
    return t->sum / (double)t->count;
}

static double standard_error_of(const tally *t) {
    const double variance = fmax(t->squares / (double)t->count - mean_of(t) * mean_of(t), 0);
    return sqrt(variance / (double)hx_max(t->count - 1, 1));
}

typedef struct scoring {
    hx_session session;
    const char *path;
    int64_t most_windows;
    int32_t *tokens;
    int64_t count;
    const int32_t *targets; /* of the window's rows of logits */
    int64_t row;            /* the next of those */
    tally loss;

    /* What it is compared with, if that has a model's name. It runs each window first. */
    hx_session baseline;
    float *baseline_logits; /* [rows of a window, vocabulary] */
    tally baseline_loss;
    tally divergence;
    int64_t same_picks;
} scoring;

/* A row of logits, with what makes them log-probabilities. */
typedef struct softmax {
    const float *logits;
    int64_t best;
    double log_sum;
} softmax;

static softmax softmax_of(const float *logits, int64_t vocabulary) {
    int64_t best = 0;
    for (int64_t i = 1; i < vocabulary; i++) {
        best = logits[i] > logits[best] ? i : best;
    }
    double sum = 0;
    for (int64_t i = 0; i < vocabulary; i++) {
        sum += expf(logits[i] - logits[best]);
    }
    return (softmax){logits, best, log(sum) + logits[best]};
}

/* KL(p || q), in nats. */
static double divergence_of(softmax p, softmax q, int64_t vocabulary) {
    double sum = 0;
    for (int64_t i = 0; i < vocabulary; i++) {
        const double log_p = p.logits[i] - p.log_sum;
        const double chance = expf((float)log_p);
        sum += chance > 0 ? chance * (log_p - (q.logits[i] - q.log_sum)) : 0;
    }
    return fmax(sum, 0);
}

static hx_status add_loss(tally *losses, softmax row, int32_t target) {
    const double loss = row.log_sum - row.logits[target];
    add(losses, loss);
    return hx_check_sampled(isfinite(loss) ? 0 : -1);
}

static hx_status keep_row(void *receiver, const float *logits) {
    scoring *s = receiver;
    const int64_t vocabulary = s->session.shape.vocabulary;
    memcpy(s->baseline_logits + s->row++ * vocabulary, logits, (size_t)vocabulary * sizeof *logits);
    return HX_OK;
}

static hx_status score_row(void *receiver, const float *logits) {
    scoring *s = receiver;
    const int64_t vocabulary = s->session.shape.vocabulary;
    const int64_t row = s->row++;
    const softmax own = softmax_of(logits, vocabulary);
    if (s->baseline_logits) {
        const softmax baseline = softmax_of(s->baseline_logits + row * vocabulary, vocabulary);
        HX_TRY(add_loss(&s->baseline_loss, baseline, s->targets[row]));
        add(&s->divergence, divergence_of(baseline, own, vocabulary));
        s->same_picks += baseline.best == own.best;
    }
    return add_loss(&s->loss, own, s->targets[row]);
}

/* The first half of a window is only context, and its last token is only predicted. */
static int64_t scored_rows(int64_t window) {
    return window - 1 - window / 2;
}

static hx_status run_window(scoring *s, hx_session *session, const int32_t *tokens,
                            int64_t window) {
    s->targets = tokens + window / 2 + 1;
    s->row = 0;
    const hx_feed feed = {
        .tokens = tokens,
        .count = window - 1,
        .logit_rows = scored_rows(window),
        .receive_logits = session == &s->baseline ? keep_row : score_row,
        .receiver = s,
    };
    HX_TRY(hx_sequence_truncate(session->engine, 0, 0));
    return hx_session_feed(session, feed);
}

static bool spells_text_alike(const scoring *s) {
    bool all = s->baseline.shape.vocabulary == s->session.shape.vocabulary;
    for (int64_t i = 0; all && i < s->count; i++) {
        size_t length = 0;
        size_t other_length = 0;
        const char *own = hx_token_text(s->session.model, s->tokens[i], &length);
        const char *other = hx_token_text(s->baseline.model, s->tokens[i], &other_length);
        all = length == other_length && (length == 0 || memcmp(own, other, length) == 0);
    }
    return all;
}

static hx_status open_baseline(scoring *s, int64_t window) {
    HX_TRY(hx_session_open(&s->baseline));
    HX_REQUIRE(spells_text_alike(s),
               "%s and %s have different vocabularies, so they can't be compared",
               s->session.model_name, s->baseline.model_name);
    const int64_t bytes =
        scored_rows(window) * s->session.shape.vocabulary * (int64_t)sizeof(float);
    s->baseline_logits = malloc((size_t)bytes);
    return s->baseline_logits
               ? HX_OK
               : HX_FAIL(HX_ERROR_MEMORY,
                         "no memory for a window's %s of logits; use a smaller --ctx",
                         hx_in_units(bytes).text);
}

static void report(const scoring *s, int64_t window) {
    const double perplexity = exp(mean_of(&s->loss));
    fprintf(stderr, "scored %" PRId64 " tokens in windows of %" PRId64 "; standard error %.4f\n",
            s->loss.count, window, perplexity * standard_error_of(&s->loss));
    if (s->baseline_logits) {
        fprintf(stderr,
                "the baseline's perplexity is %.4f, and its likeliest token the same in %.1f%%; "
                "standard error of the KL divergence %.6f\n",
                exp(mean_of(&s->baseline_loss)),
                100 * (double)s->same_picks / (double)s->loss.count,
                standard_error_of(&s->divergence));
    }
    printf("%.4f\n", perplexity);
    if (s->baseline_logits) {
        printf("%.6f\n", mean_of(&s->divergence));
    }
}

static hx_status score_text(scoring *s) {
    hx_session *session = &s->session;
    hx_session *baseline = s->baseline.model_name ? &s->baseline : NULL;
    HX_TRY(hx_session_open(session));
    HX_REQUIRE(!baseline || !session->job, "--against and --against-kv don't work under mpirun");
    HX_TRY(hx_session_tokenize(session, NULL, s->path, false, &s->tokens, &s->count));
    const int64_t usual = hx_min(DEFAULT_WINDOW, session->shape.context);
    const int64_t window = hx_min(session->context ? session->context : usual, s->count);
    HX_REQUIRE(window >= LEAST_WINDOW,
               "perplexity needs a text and a context of at least %d tokens; %s has %" PRId64,
               LEAST_WINDOW, s->path, s->count);
    HX_TRY(baseline ? open_baseline(s, window) : HX_OK);
    HX_TRY(hx_session_start(session, hx_session_engine_args(session, window)));
    HX_TRY(baseline ? hx_session_start(baseline, hx_session_engine_args(baseline, window)) : HX_OK);

    const int64_t windows = hx_min(s->count / window, s->most_windows);
    for (int64_t i = 0; i < windows; i++) {
        int32_t *tokens = s->tokens + i * window;
        tokens[0] = session->shape.adds_bos ? session->shape.bos_token : tokens[0];
        HX_TRY(baseline ? run_window(s, baseline, tokens, window) : HX_OK);
        HX_TRY(run_window(s, session, tokens, window));
        fprintf(stderr, "window %" PRId64 " of %" PRId64 ": %.4f so far\n", i + 1, windows,
                exp(mean_of(&s->loss)));
    }
    report(s, window);
    return HX_OK;
}

static hx_status run(const hx_call *call) {
    scoring s = {.most_windows = INT32_MAX};
    const char *against = NULL;
    int against_cache = -1;
    const hx_option options[] = {
        hx_model_option(&s.session, true),
        {"--file", 'f', "FILE", "the text, cut into windows of --ctx tokens (default 512)",
         .required = true, .text = &s.path},
        {"--windows", .value = "N", .help = "score only the first N windows",
         .integer = &s.most_windows, .min = 1, .max = INT32_MAX},
        {"--against", .value = "MODEL", .text = &against,
         .help = "also print the KL divergence from this model"},
        {"--against-kv", .value = "f16|q8_0|q4_0", .choice = &against_cache,
         .help = "or from this cache format (default with --against: f16)"},
        {0},
    };
    hx_session_parse(&s.session, call, options);
    if (against || against_cache >= 0) {
        s.baseline = s.session;
        s.baseline.model_name = against ? against : s.session.model_name;
        s.baseline.cache = (int)hx_max(against_cache, 0);
    }
    const hx_status status = score_text(&s);
    s.baseline.job = NULL; /* these two are the session's */
    s.baseline.gpus.values = NULL;
    hx_session_close(&s.baseline);
    free(s.baseline_logits);
    hx_session_close(&s.session);
    free(s.tokens);
    return status;
}

const hx_command hx_perplexity_command = {
    .name = "perplexity",
    .summary = "Measure how well a model predicts a text",
    .example = "hexpert perplexity model.gguf -f book.txt --windows 20",
    .run = run,
};
