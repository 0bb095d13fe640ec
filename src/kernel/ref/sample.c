/* Sampling, by sorting the whole vocabulary. */
#include <math.h>
#include <stdlib.h>

#include "kernel/random.h"
#include "kernel/ref/reference.h"

enum { NO_TOKEN = -1 };

typedef struct candidate {
    double value; /* a logit, and later a probability */
    int32_t token;
    int32_t occurrences; /* in the history */
} candidate;

static int by_rank(const void *first, const void *second) {
    const candidate *a = first;
    const candidate *b = second;
    if (a->value != b->value) {
        return a->value > b->value ? -1 : 1;
    }
    return a->token - b->token;
}

static double mass_of(const candidate *ranked, int64_t count) {
    double mass = 0;
    for (int64_t i = 0; i < count; i++) {
        mass += ranked[i].value;
    }
    return mass;
}

/* How many it takes for the running sum to pass `limit`; at least one, and none of probability 0.
 */
static int64_t count_past(const candidate *ranked, int64_t count, double limit) {
    int64_t taken = 1;
    double sum = ranked[0].value;
    while (taken < count && sum <= limit && ranked[taken].value > 0) {
        sum += ranked[taken++].value;
    }
    return taken;
}

static int32_t draw(const candidate *ranked, int64_t count, const hx_random *random, int64_t row) {
    const double uniform = hx_random_uniform(hx_random_row_key(random, row), 0);
    return ranked[count_past(ranked, count, uniform * mass_of(ranked, count)) - 1].token;
}

static int32_t sample_probabilities(const hx_sample_top_p_args *args, int64_t row,
                                    candidate *ranked) {
    const float *values =
        (const float *)((const char *)args->probabilities + row * args->row_stride);
    for (int32_t token = 0; token < args->vocabulary; token++) {
        if (!isfinite(values[token]) || values[token] < 0) {
            return NO_TOKEN;
        }
        ranked[token] = (candidate){.value = values[token], .token = token};
    }
    qsort(ranked, (size_t)args->vocabulary, sizeof *ranked, by_rank);
    if (ranked[0].value == 0) {
        return NO_TOKEN;
    }
    const double p = args->top_p[row];
    const int64_t kept = p >= 1 ? args->vocabulary : count_past(ranked, args->vocabulary, p);
    return draw(ranked, kept, &args->random, row);
}

static double setting(const float *values, int64_t row, double otherwise) {
    return values ? values[row] : otherwise;
}

static void penalize(const hx_sample_logits_args *args, int64_t row, candidate *candidates) {
    for (int64_t i = 0; i < args->history_length; i++) {
        const int32_t token = args->history[row * args->history_length + i];
        if (token >= 0 && token < args->vocabulary) {
            candidates[token].occurrences++;
        }
    }
    const double repetition = setting(args->repetition_penalty, row, 0);
    for (candidate *one = candidates; one < candidates + args->vocabulary; one++) {
        if (one->occurrences == 0) {
            continue;
        }
        if (repetition > 0) {
            one->value = one->value > 0 ? one->value / repetition : one->value * repetition;
        }
        one->value -= setting(args->presence_penalty, row, 0) +
                      setting(args->frequency_penalty, row, 0) * one->occurrences;
    }
}

/* Turns ranked logits into weights, the best being 1, and gives how many the filters keep. */
static int64_t filter(const hx_sample_logits_args *args, int64_t row, candidate *ranked) {
    const int64_t top_k = args->top_k ? args->top_k[row] : 0;
    int64_t kept = top_k > 0 ? hx_min(top_k, args->vocabulary) : args->vocabulary;
    const double largest = ranked[0].value;
    for (int64_t i = 0; i < kept; i++) {
        ranked[i].value = exp((ranked[i].value - largest) / setting(args->temperature, row, 1));
    }
    const double p = setting(args->top_p, row, 1);
    kept = p >= 1 ? kept : count_past(ranked, kept, p * mass_of(ranked, kept));
    while (kept > 1 && ranked[kept - 1].value < setting(args->min_p, row, 0)) {
        kept--;
    }
    return kept;
}

static int32_t sample_logits(const hx_sample_logits_args *args, int64_t row, candidate *ranked) {
    const float *logits = (const float *)((const char *)args->logits + row * args->row_stride);
    for (int32_t token = 0; token < args->vocabulary; token++) {
        if (isnan(logits[token]) || logits[token] == INFINITY) {
            return NO_TOKEN;
        }
        ranked[token] = (candidate){.value = logits[token], .token = token};
    }
    penalize(args, row, ranked);
    qsort(ranked, (size_t)args->vocabulary, sizeof *ranked, by_rank);
    if (ranked[0].value == -INFINITY) {
        return NO_TOKEN;
    }
    const bool greedy = setting(args->temperature, row, 1) <= 0;
    return greedy ? ranked[0].token : draw(ranked, filter(args, row, ranked), &args->random, row);
}

hx_status hx_ref_sample_top_p(hx_queue *queue, const hx_sample_top_p_args *args) {
    hx_arena arena = queue->workspace;
    candidate *ranked = HX_ARENA_ARRAY(&arena, candidate, args->vocabulary);
    HX_TRY(hx_queue_claim(queue, &arena));
    for (int64_t row = 0; row < args->rows; row++) {
        args->tokens[row] = sample_probabilities(args, row, ranked);
    }
    return HX_OK;
}

hx_status hx_ref_sample_logits(hx_queue *queue, const hx_sample_logits_args *args) {
    hx_arena arena = queue->workspace;
    candidate *ranked = HX_ARENA_ARRAY(&arena, candidate, args->vocabulary);
    HX_TRY(hx_queue_claim(queue, &arena));
    for (int64_t row = 0; row < args->rows; row++) {
        args->tokens[row] = sample_logits(args, row, ranked);
    }
    return HX_OK;
}

hx_status hx_ref_score_logits(hx_queue *queue, const hx_score_logits_args *args) {
    (void)queue;
    for (int64_t i = 0; i < args->count; i++) {
        const float *logits = args->logits + args->rows[i].row * args->vocabulary;
        float largest = -INFINITY;
        double sum = 0;
        for (int64_t token = 0; token < args->vocabulary; token++) {
            largest = fmaxf(largest, logits[token]);
        }
        for (int64_t token = 0; token < args->vocabulary; token++) {
            sum += exp((double)logits[token] - largest);
        }
        hx_host_score_row(args, i, largest + log(sum));
    }
    return HX_OK;
}
