/* `hexpert perplexity`: scores a text in the windows that llama.cpp uses, so that figures compare.
 */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "cli/session.h"

enum { DEFAULT_WINDOW = 512, LEAST_WINDOW = 4 };

typedef struct scoring {
    hx_session session;
    const char *path;
    int64_t most_windows;

    int32_t *tokens;
    int64_t count;
    const int32_t *target; /* the token that the next row of logits should predict */
    int64_t scored;
    double loss;
    double squared_loss;
} scoring;

static hx_status score_row(void *receiver, const float *logits) {
    scoring *s = receiver;
    const int64_t vocabulary = s->session.shape.vocabulary;
    float best = logits[0];
    for (int64_t i = 1; i < vocabulary; i++) {
        best = logits[i] > best ? logits[i] : best;
    }
    double sum = 0;
    for (int64_t i = 0; i < vocabulary; i++) {
        sum += expf(logits[i] - best);
    }
    const double loss = log(sum) + best - logits[*s->target++];
    s->scored++;
    s->loss += loss;
    s->squared_loss += loss * loss;
    return hx_check_sampled(isfinite(loss) ? 0 : -1);
}

/* The first half of a window is only context, and its last token is only predicted. */
static hx_status score_window(scoring *s, int32_t *tokens, int64_t window) {
    if (s->session.shape.adds_bos) {
        tokens[0] = s->session.shape.bos_token;
    }
    s->target = tokens + window / 2 + 1;
    const hx_feed feed = {
        .tokens = tokens,
        .count = window - 1,
        .logit_rows = window - 1 - window / 2,
        .receive_logits = score_row,
        .receiver = s,
    };
    HX_TRY(hx_sequence_truncate(s->session.engine, 0, 0));
    return hx_session_feed(&s->session, feed);
}

static hx_status score_text(scoring *s) {
    hx_session *session = &s->session;
    HX_TRY(hx_session_open(session));
    HX_TRY(hx_session_tokenize(session, NULL, s->path, false, &s->tokens, &s->count));
    const int64_t usual = hx_min(DEFAULT_WINDOW, session->shape.context);
    const int64_t window = hx_min(session->context ? session->context : usual, s->count);
    HX_REQUIRE(window >= LEAST_WINDOW,
               "perplexity needs a text and a context of at least %d tokens; %s has %" PRId64,
               LEAST_WINDOW, s->path, s->count);
    HX_TRY(hx_session_start(session, hx_session_engine_args(session, window)));

    const int64_t windows = hx_min(s->count / window, s->most_windows);
    for (int64_t i = 0; i < windows; i++) {
        HX_TRY(score_window(s, s->tokens + i * window, window));
        fprintf(stderr, "window %" PRId64 " of %" PRId64 ": %.4f so far\n", i + 1, windows,
                exp(s->loss / (double)s->scored));
    }
    const double mean = s->loss / (double)s->scored;
    const double variance = fmax(s->squared_loss / (double)s->scored - mean * mean, 0);
    fprintf(stderr, "scored %" PRId64 " tokens in windows of %" PRId64 "; standard error %.4f\n",
            s->scored, window, exp(mean) * sqrt(variance / (double)hx_max(s->scored - 1, 1)));
    printf("%.4f\n", exp(mean));
    return HX_OK;
}

static hx_status run(const hx_call *call) {
    scoring s = {.most_windows = INT32_MAX};
    const hx_option options[] = {
        hx_model_option(&s.session, true),
        {"--file", 'f', "FILE", "the text, cut into windows of --ctx tokens (default 512)",
         .required = true, .text = &s.path},
        {"--windows", .value = "N", .help = "score only the first N windows",
         .integer = &s.most_windows, .min = 1, .max = INT32_MAX},
        {0},
    };
    hx_session_parse(&s.session, call, options);
    const hx_status status = score_text(&s);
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
