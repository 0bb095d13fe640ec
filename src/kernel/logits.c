/* The entry points of logits.h, and what the back ends on the host share of them. */
#include "kernel/logits.h"

#include <math.h>

#include "kernel/backend.h"

hx_status hx_bias_logits(hx_queue *queue, const hx_bias_logits_args *args) {
    return queue->measured ? HX_OK : queue->backend->bias_logits(queue, args);
}

hx_status hx_mask_logits(hx_queue *queue, const hx_mask_logits_args *args) {
    return queue->measured ? HX_OK : queue->backend->mask_logits(queue, args);
}

hx_status hx_score_logits(hx_queue *queue, const hx_score_logits_args *args) {
    return queue->measured ? HX_OK : queue->backend->score_logits(queue, args);
}

hx_status hx_host_bias_logits(hx_queue *queue, const hx_bias_logits_args *args) {
    (void)queue;
    for (const hx_logit_bias *b = args->biases; b < args->biases + args->count; b++) {
        args->logits[b->row * args->vocabulary + b->token] += b->bias;
    }
    return HX_OK;
}

hx_status hx_host_mask_logits(hx_queue *queue, const hx_mask_logits_args *args) {
    (void)queue;
    for (int64_t i = 0; i < args->count; i++) {
        float *logits = args->logits + args->rows[i] * args->vocabulary;
        const uint32_t *mask = args->masks + i * hx_mask_words(args->vocabulary);
        for (int64_t token = 0; token < args->vocabulary; token++) {
            logits[token] = mask[token / 32] >> token % 32 & 1 ? logits[token] : -INFINITY;
        }
    }
    return HX_OK;
}

/* An insertion sort, which few tokens get far in. */
static void rank_tokens(const float *logits, int32_t vocabulary, int32_t top, int32_t *ranked) {
    for (int32_t token = 0; top > 0 && token < vocabulary; token++) {
        if (token >= top && !(logits[token] > logits[ranked[top - 1]])) {
            continue;
        }
        int32_t at = token < top ? token : top - 1;
        for (; at > 0 && logits[token] > logits[ranked[at - 1]]; at--) {
            ranked[at] = ranked[at - 1];
        }
        ranked[at] = token;
    }
}

void hx_host_score_row(const hx_score_logits_args *args, int64_t index, double log_sum_exp) {
    const hx_scored_row row = args->rows[index];
    const float *logits = args->logits + row.row * args->vocabulary;
    hx_row_scores *scores = &args->scores[index];
    scores->tokens[0] = hx_chosen_token(args, row);
    rank_tokens(logits, (int32_t)args->vocabulary, row.top, scores->tokens + 1);
    for (int32_t i = 0; i <= row.top; i++) {
        const int32_t token = scores->tokens[i];
        scores->logprobs[i] = token < 0 ? NAN : (float)(logits[token] - log_sum_exp);
    }
}
