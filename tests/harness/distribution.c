/* The exact distribution of a row, and a chi-square test against it. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "sampling.h"

/* How far float32 sums and exponentials may move a cut, relative to it. */
static const double CUT_ERROR = 1e-4;

/* A correct sampler fails one test in ten million, and since seeds are fixed, always the same. */
static const double NORMAL_QUANTILE = 5.2;

static int heaviest_first(const void *first, const void *second) {
    const hx_outcome *a = first;
    const hx_outcome *b = second;
    const int order = (a->weight < b->weight) - (a->weight > b->weight);
    return order != 0 ? order : a->token - b->token;
}

static void apply_penalties(hx_outcome *outcomes, int64_t vocabulary, const int32_t *history,
                            const hx_recipe *recipe) {
    for (int i = 0; i < HX_HISTORY_LENGTH; i++) {
        if (history[i] < 0 || history[i] >= vocabulary) {
            continue;
        }
        bool first = true;
        for (int earlier = 0; earlier < i; earlier++) {
            first &= history[earlier] != history[i];
        }
        double *logit = &outcomes[history[i]].weight;
        if (first && recipe->repetition > 0) {
            *logit *= *logit > 0 ? 1.0 / recipe->repetition : recipe->repetition;
        }
        *logit -= (first ? recipe->presence : 0) + recipe->frequency;
    }
}

/* Turns ranked logits into probabilities, with top-k applied. */
static void apply_softmax(hx_outcome *ranked, int64_t vocabulary, const hx_recipe *recipe) {
    const int64_t kept = recipe->temperature <= 0 ? 1
                         : recipe->top_k > 0      ? recipe->top_k
                                                  : vocabulary;
    double total = 1;
    for (int64_t i = 1; i < vocabulary; i++) {
        ranked[i].weight =
            i < kept ? exp((ranked[i].weight - ranked[0].weight) / recipe->temperature) : 0;
        total += ranked[i].weight;
    }
    ranked[0].weight = 1;
    for (int64_t i = 0; i < vocabulary; i++) {
        ranked[i].weight /= total;
    }
}

static void centre_cut(const hx_outcome *ranked, int64_t vocabulary, hx_recipe *recipe) {
    double before = 0;
    for (int64_t i = 0; i < vocabulary; before += ranked[i++].weight) {
        if (before + ranked[i].weight > recipe->top_p) {
            recipe->top_p = (float)(before + ranked[i].weight / 2);
            return;
        }
    }
}

static void apply_cuts(hx_outcome *ranked, int64_t vocabulary, const hx_recipe *recipe) {
    const double p = recipe->top_p >= 1 ? INFINITY : fmax(recipe->top_p, 0);
    const double least = recipe->min_p * ranked[0].weight;
    double before = 0;
    double kept = 0;
    for (int64_t i = 0; i < vocabulary; before += ranked[i++].weight) {
        const double weight = ranked[i].weight;
        ranked[i].chance = i == 0 || (before <= p && weight >= least) ? weight : 0;
        ranked[i].allowed = i == 0 || (weight > 0 && before <= p * (1 + CUT_ERROR) &&
                                       weight >= least * (1 - CUT_ERROR));
        kept += ranked[i].chance;
    }
    for (int64_t i = 0; i < vocabulary; i++) {
        ranked[i].chance /= kept;
    }
}

hx_distribution hx_distribution_of(const float *row, int64_t vocabulary, const int32_t *history,
                                   hx_recipe *recipe) {
    if (recipe->kind >= HX_IMPOSSIBLE) {
        return (hx_distribution){.vocabulary = vocabulary};
    }
    hx_outcome *ranked = hx_must_allocate(sizeof *ranked * (size_t)vocabulary);
    for (int32_t token = 0; token < vocabulary; token++) {
        ranked[token] = (hx_outcome){.weight = row[token], .token = token};
    }
    if (history) {
        apply_penalties(ranked, vocabulary, history, recipe);
    }
    qsort(ranked, (size_t)vocabulary, sizeof *ranked, heaviest_first);
    if (history) {
        apply_softmax(ranked, vocabulary, recipe);
    }
    const bool exact_sums = recipe->kind == HX_TIED && !history;
    if (!exact_sums && recipe->top_p > 1e-6 && recipe->top_p < 1) {
        centre_cut(ranked, vocabulary, recipe);
    }
    apply_cuts(ranked, vocabulary, recipe);
    return (hx_distribution){vocabulary, ranked};
}

typedef struct cell {
    double expected;
    double seen;
} cell;

/* Joins neighbouring cells until each expects enough draws for the test to hold. */
static void test_counts(const cell *cells, int64_t count, double draws, const char *order,
                        int64_t recipe) {
    const double least = fmax(25, draws / 400);
    double statistic = 0;
    double remaining = draws;
    int64_t bins = 0;
    cell bin = {0};
    for (int64_t i = 0; i < count; i++) {
        bin.expected += cells[i].expected;
        bin.seen += cells[i].seen;
        if (i == count - 1 || (bin.expected >= least && remaining - bin.expected >= least)) {
            statistic += (bin.seen - bin.expected) * (bin.seen - bin.expected) / bin.expected;
            remaining -= bin.expected;
            bins++;
            bin = (cell){0};
        }
    }
    /* The quantile of chi-square, by the approximation of Wilson and Hilferty. */
    const double freedom = (double)hx_max(bins - 1, 1);
    const double ninth = 2 / (9 * freedom);
    const double limit = freedom * pow(1 - ninth + NORMAL_QUANTILE * sqrt(ninth), 3);
    if (!(statistic <= limit)) {
        hx_complain("recipe %" PRId64 ": chi-square of %.0f draws in %" PRId64
                    " bins by %s is %.1f, tolerance %.1f",
                    recipe, draws, bins, order, statistic, limit);
    }
}

static void test_distribution(const hx_distribution *exact, const int32_t *ranks,
                              const int32_t *tokens, int64_t count, int64_t recipe) {
    cell *by_rank = hx_must_allocate(2 * sizeof *by_rank * (size_t)exact->vocabulary);
    cell *by_id = by_rank + exact->vocabulary;
    for (int64_t rank = 0; rank < exact->vocabulary; rank++) {
        by_rank[rank].expected = exact->ranked[rank].chance * (double)count;
        by_id[exact->ranked[rank].token].expected = by_rank[rank].expected;
    }
    for (int64_t i = 0; i < count; i++) {
        by_rank[ranks[tokens[i]]].seen++;
        by_id[tokens[i]].seen++;
    }
    test_counts(by_rank, exact->vocabulary, (double)count, "rank", recipe);
    test_counts(by_id, exact->vocabulary, (double)count, "id", recipe);
    free(by_rank);
}

static bool is_possible(const hx_distribution *exact, const int32_t *ranks, int32_t token) {
    if (!exact->ranked) {
        return token == -1;
    }
    return token >= 0 && token < exact->vocabulary && exact->ranked[ranks[token]].allowed;
}

void hx_distribution_judge(const hx_distribution *exact, const int32_t *tokens, int64_t count,
                           bool independent, int64_t recipe) {
    int32_t *ranks = hx_must_allocate(sizeof *ranks * (size_t)exact->vocabulary);
    for (int32_t rank = 0; exact->ranked && rank < exact->vocabulary; rank++) {
        ranks[exact->ranked[rank].token] = rank;
    }
    int64_t good = 0;
    while (good < count && is_possible(exact, ranks, tokens[good])) {
        good++;
    }
    if (good < count) {
        const int32_t token = tokens[good];
        const bool ranked = exact->ranked && token >= 0 && token < exact->vocabulary;
        hx_complain("recipe %" PRId64 ": draw %" PRId64 " is token %d (rank %d), %s", recipe, good,
                    token, ranked ? ranks[token] : -1,
                    exact->ranked ? "which is not kept" : "but the row must give -1");
    } else if (exact->ranked && independent && count > 0) {
        test_distribution(exact, ranks, tokens, count, recipe);
    }
    free(ranks);
}
