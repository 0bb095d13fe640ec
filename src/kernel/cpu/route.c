/* Routing: a token's best experts are kept in order as its logits go by. */
#include "kernel/cpu/cpu.h"

static float logit_of(const float *logits, int64_t expert) {
    return isnan(logits[expert]) ? -INFINITY : logits[expert];
}

static void pick_best(const hx_route_args *args, const float *logits, int32_t *ids, float *best) {
    for (int32_t expert = 0; expert < args->experts; expert++) {
        const float logit = logit_of(logits, expert);
        if (expert >= args->top_k && logit <= best[args->top_k - 1]) {
            continue;
        }
        int64_t place = hx_min(expert, args->top_k - 1);
        for (; place > 0 && logit > best[place - 1]; place--) {
            best[place] = best[place - 1];
            ids[place] = ids[place - 1];
        }
        best[place] = logit;
        ids[place] = expert;
    }
}

/* Before any division by a total. In double, since renormalizing can magnify the smallest. */
static double score_of(hx_scoring scoring, float logit, float largest) {
    if (scoring == HX_SCORING_SIGMOID) {
        return 1 / (1 + exp(-(double)logit));
    }
    if (logit == largest) {
        return logit == -INFINITY ? 0 : 1;
    }
    return exp((double)logit - largest);
}

static void route_token(const hx_cpu_table *table, const void *context, int64_t token,
                        int32_t thread) {
    (void)table;
    (void)thread;
    const hx_route_args *args = context;
    const float *logits = args->logits + token * args->experts;
    float *weights = args->slot_weights + token * args->top_k;
    pick_best(args, logits, args->expert_ids + token * args->top_k, weights);

    const float largest = weights[0];
    double total = 0;
    if (args->renormalize || args->scoring == HX_SCORING_SOFTMAX) {
        const float *summed = args->renormalize ? weights : logits;
        for (int64_t i = 0; i < (args->renormalize ? args->top_k : args->experts); i++) {
            total += score_of(args->scoring, logit_of(summed, i), largest);
        }
    }
    for (int64_t slot = 0; slot < args->top_k; slot++) {
        const double score = score_of(args->scoring, weights[slot], largest);
        weights[slot] = (float)(score / (total > 0 ? total : 1) * args->weight_scale);
    }
}

hx_status hx_cpu_route(hx_queue *queue, const hx_route_args *args) {
    hx_cpu_for_rows(queue, args->tokens, 8 * args->experts, route_token, args);
    return HX_OK;
}
