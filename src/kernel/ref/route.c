/* Routing, by picking the best remaining expert again and again. */
#include <float.h>
#include <math.h>

#include "kernel/ref/reference.h"

static double logit_of(const float *logits, int64_t expert) {
    return isnan(logits[expert]) ? -INFINITY : logits[expert];
}

static bool ranks_before(const float *logits, int64_t a, int64_t b) {
    return logit_of(logits, a) > logit_of(logits, b) ||
           (logit_of(logits, a) == logit_of(logits, b) && a < b);
}

/* The expert that ranks right after `previous`, or first if that is -1. */
static int32_t next_expert(const float *logits, int64_t experts, int32_t previous) {
    int32_t next = -1;
    for (int32_t expert = 0; expert < experts; expert++) {
        if ((previous < 0 || ranks_before(logits, previous, expert)) &&
            (next < 0 || ranks_before(logits, expert, next))) {
            next = expert;
        }
    }
    return next;
}

/* A score before softmax divides it by the total. */
static double raw_score(hx_scoring scoring, double logit, double largest) {
    if (logit == -INFINITY) {
        return 0;
    }
    if (scoring == HX_SCORING_SIGMOID) {
        return 1 / (1 + exp(-logit));
    }
    return logit == largest ? 1 : exp(logit - largest);
}

/* A logit's score among some experts: those that `ids` lists, or without it the first `count`. */
static double share_among(const hx_route_args *args, const float *logits, const int32_t *ids,
                          int64_t count, double logit) {
    double largest = -INFINITY;
    for (int64_t i = 0; i < count; i++) {
        largest = fmax(largest, logit_of(logits, ids ? ids[i] : i));
    }
    double total = 0;
    for (int64_t i = 0; i < count; i++) {
        total += raw_score(args->scoring, logit_of(logits, ids ? ids[i] : i), largest);
    }
    return total > 0 ? raw_score(args->scoring, logit, largest) / total : 0;
}

static double score_of(const hx_route_args *args, const float *logits, int64_t expert) {
    const double logit = logit_of(logits, expert);
    return args->scoring == HX_SCORING_SOFTMAX
               ? share_among(args, logits, NULL, args->experts, logit)
               : raw_score(args->scoring, logit, 0);
}

/* Keys that rank by score plus bias, and are -infinity only in the groups that go unused. */
static void rank_by_score(const hx_route_args *args, const float *logits, float *keys) {
    for (int64_t expert = 0; expert < args->experts; expert++) {
        const float bias = args->selection_bias ? args->selection_bias[expert] : 0;
        keys[expert] = fmaxf((float)score_of(args, logits, expert) + bias, -FLT_MAX);
    }
    const int64_t size = args->experts / args->groups;
    float merits[HX_MAX_GROUPS];
    for (int64_t group = 0; args->groups > 1 && group < args->groups; group++) {
        const float *own = keys + group * size;
        const int32_t best = next_expert(own, size, -1);
        merits[group] =
            own[best] + (args->groups_by_best_two ? own[next_expert(own, size, best)] : 0);
    }
    for (int64_t group = 0; args->groups > 1 && group < args->groups; group++) {
        int64_t better = 0;
        for (int64_t other = 0; other < args->groups; other++) {
            better += ranks_before(merits, other, group);
        }
        for (int64_t i = 0; better >= args->groups_used && i < size; i++) {
            keys[group * size + i] = -INFINITY;
        }
    }
}

static void route_token(const hx_route_args *args, const float *logits, int32_t *ids,
                        float *weights) {
    float keys[HX_MAX_SCORED_EXPERTS] = {0};
    if (hx_ranks_by_score(args)) {
        rank_by_score(args, logits, keys);
    }
    for (int64_t rank = 0; rank < args->top_k; rank++) {
        ids[rank] = next_expert(hx_ranks_by_score(args) ? keys : logits, args->experts,
                                rank == 0 ? -1 : ids[rank - 1]);
    }
    for (int64_t rank = 0; rank < args->top_k; rank++) {
        const double score = args->renormalize ? share_among(args, logits, ids, args->top_k,
                                                             logit_of(logits, ids[rank]))
                                               : score_of(args, logits, ids[rank]);
        const double scale = args->expert_scales ? args->expert_scales[ids[rank]] : 1;
        weights[rank] = (float)(score * args->weight_scale * scale);
    }
}

hx_status hx_ref_route(hx_queue *queue, const hx_route_args *args) {
    (void)queue;
    for (int64_t token = 0; token < args->tokens; token++) {
        route_token(args, args->logits + token * args->experts,
                    args->expert_ids + token * args->top_k,
                    args->slot_weights + token * args->top_k);
    }
    return HX_OK;
}
