/* Routing, by picking the best remaining expert again and again. */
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

static void route_token(const hx_route_args *args, const float *logits, int32_t *ids,
                        float *weights) {
    for (int64_t slot = 0; slot < args->top_k; slot++) {
        ids[slot] = next_expert(logits, args->experts, slot == 0 ? -1 : ids[slot - 1]);
    }
    const double largest = logit_of(logits, ids[0]);
    double total = 0;
    if (args->renormalize) {
        for (int64_t slot = 0; slot < args->top_k; slot++) {
            total += raw_score(args->scoring, logit_of(logits, ids[slot]), largest);
        }
    } else if (args->scoring == HX_SCORING_SOFTMAX) {
        for (int64_t expert = 0; expert < args->experts; expert++) {
            total += raw_score(args->scoring, logit_of(logits, expert), largest);
        }
    }
    for (int64_t slot = 0; slot < args->top_k; slot++) {
        const double score = raw_score(args->scoring, logit_of(logits, ids[slot]), largest);
        weights[slot] = (float)((total > 0 ? score / total : score) * args->weight_scale);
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
