/* Top-k routing: one pass over a token's experts keeps the best in order, by insertion. */
#include <float.h>

#include "kernel/cpu/cpu.h"

static float logit_of(const float *logits, int64_t expert) {
    return isnan(logits[expert]) ? -INFINITY : logits[expert];
}

/* The `wanted` largest of `count` keys, best first, and where they stand. */
static void pick_best(const float *keys, int64_t count, int64_t wanted, int32_t *ids, float *best) {
    for (int32_t id = 0; id < count; id++) {
        const float key = logit_of(keys, id);
        if (id >= wanted && key <= best[wanted - 1]) {
            continue;
        }
        int64_t place = hx_min(id, wanted - 1);
        for (; place > 0 && key > best[place - 1]; place--) {
            best[place] = best[place - 1];
            ids[place] = ids[place - 1];
        }
        best[place] = key;
        ids[place] = id;
    }
}

/* A score before normalization. In double, since renormalizing can magnify the smallest. */
static double score_of(hx_scoring scoring, float logit, float largest) {
    if (scoring == HX_SCORING_SIGMOID) {
        return 1 / (1 + exp(-(double)logit));
    }
    if (logit == largest) {
        return logit == -INFINITY ? 0 : 1;
    }
    return exp((double)logit - largest);
}

/* Turns logits into scores that share `total`. */
typedef struct scorer {
    float largest;
    double total;
} scorer;

static scorer scorer_of(hx_scoring scoring, const float *logits, int64_t count, bool sums_to_one) {
    scorer found = {-INFINITY, 0};
    for (int64_t i = 0; sums_to_one && i < count; i++) {
        found.largest = logits[i] > found.largest ? logits[i] : found.largest;
    }
    for (int64_t i = 0; sums_to_one && i < count; i++) {
        found.total += score_of(scoring, logit_of(logits, i), found.largest);
    }
    found.total = found.total > 0 ? found.total : 1;
    return found;
}

static scorer scorer_of_all(const hx_route_args *args, const float *logits) {
    return scorer_of(args->scoring, logits, args->experts, args->scoring == HX_SCORING_SOFTMAX);
}

static void drop_worse_groups(const hx_route_args *args, float *keys) {
    const int64_t size = args->experts / args->groups;
    float merits[HX_MAX_GROUPS] = {0};
    int32_t ids[HX_MAX_GROUPS] = {0};
    float best[HX_MAX_GROUPS] = {0};
    for (int64_t group = 0; group < args->groups; group++) {
        pick_best(keys + group * size, size, args->groups_by_best_two ? 2 : 1, ids, best);
        merits[group] = args->groups_by_best_two ? best[0] + best[1] : best[0];
    }
    pick_best(merits, args->groups, args->groups, ids, best);
    for (int64_t rank = args->groups_used; rank < args->groups; rank++) {
        for (int64_t i = 0; i < size; i++) {
            keys[ids[rank] * size + i] = -INFINITY;
        }
    }
}

/* Every key starts above -infinity, which is kept for the experts of dropped groups. */
static void pick_by_score(const hx_route_args *args, const float *logits, int32_t *ids,
                          float *best) {
    float keys[HX_MAX_SCORED_EXPERTS] = {0};
    const scorer all = scorer_of_all(args, logits);
    for (int64_t expert = 0; expert < args->experts; expert++) {
        const double score = score_of(args->scoring, logit_of(logits, expert), all.largest);
        const float bias = args->selection_bias ? args->selection_bias[expert] : 0;
        keys[expert] = fmaxf((float)(score / all.total) + bias, -FLT_MAX);
    }
    if (args->groups > 1) {
        drop_worse_groups(args, keys);
    }
    pick_best(keys, args->experts, args->top_k, ids, best);
}

static void route_token(const hx_cpu_table *table, const void *context, int64_t token,
                        int32_t thread) {
    (void)table;
    (void)thread;
    const hx_route_args *args = context;
    const float *logits = args->logits + token * args->experts;
    int32_t *ids = args->expert_ids + token * args->top_k;
    float *weights = args->slot_weights + token * args->top_k;
    if (hx_ranks_by_score(args)) {
        pick_by_score(args, logits, ids, weights);
    } else {
        pick_best(logits, args->experts, args->top_k, ids, weights);
    }

    for (int64_t rank = 0; rank < args->top_k; rank++) {
        weights[rank] = logit_of(logits, ids[rank]);
    }
    const scorer shares = args->renormalize ? scorer_of(args->scoring, weights, args->top_k, true)
                                            : scorer_of_all(args, logits);
    for (int64_t rank = 0; rank < args->top_k; rank++) {
        const double score = score_of(args->scoring, weights[rank], shares.largest);
        const double scale = args->expert_scales ? args->expert_scales[ids[rank]] : 1;
        weights[rank] = (float)(score / shares.total * args->weight_scale * scale);
    }
}

hx_status hx_cpu_route(hx_queue *queue, const hx_route_args *args) {
    hx_cpu_for_rows(queue, args->tokens, 8 * args->experts, route_token, args);
    return HX_OK;
}
