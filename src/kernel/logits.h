/* What the engine does to logits around sampling. Each touches only the rows that it lists, so one
 * request's settings cost the others in its batch next to nothing. Logits are packed F32 rows. The
 * arguments are trusted, not empty, and need no workspace. */
#ifndef HX_KERNEL_LOGITS_H
#define HX_KERNEL_LOGITS_H

#include "base/status.h"

HX_BEGIN_C

typedef struct hx_logit_bias {
    int32_t row;
    int32_t token;
    float bias;
} hx_logit_bias;

/* Adds biases, no two of which name the same logit. */
typedef struct hx_bias_logits_args {
    float *logits;
    int64_t vocabulary;
    const hx_logit_bias *biases; /* [count] */
    int64_t count;
} hx_bias_logits_args;

HX_INTERNAL hx_status hx_bias_logits(hx_queue *queue, const hx_bias_logits_args *args);

HX_SHARED int64_t hx_mask_words(int64_t vocabulary) {
    return hx_ceil_div(vocabulary, 32);
}

/* Sets a logit to -infinity unless bit token % 32 of word token / 32 of its row's mask is set. */
typedef struct hx_mask_logits_args {
    float *logits;
    int64_t vocabulary;
    const int32_t *rows;   /* [count] */
    const uint32_t *masks; /* [count, hx_mask_words] */
    int64_t count;
} hx_mask_logits_args;

HX_INTERNAL hx_status hx_mask_logits(hx_queue *queue, const hx_mask_logits_args *args);

enum { HX_MOST_TOP_TOKENS = 20, HX_SAMPLED_TOKEN = -1 };

typedef struct hx_scored_row {
    int32_t row;
    int32_t token; /* an id, or HX_SAMPLED_TOKEN */
    int32_t top;   /* how many of the likeliest tokens follow it; at most the vocabulary */
} hx_scored_row;

/* The chosen token, then the likeliest in order, the lower id first among equals. */
typedef struct hx_row_scores {
    int32_t tokens[1 + HX_MOST_TOP_TOKENS];
    float logprobs[1 + HX_MOST_TOP_TOKENS];
} hx_row_scores;

/* Log-softmax and top-k. A row that holds NaN gives NaN, and so does a sampled token of -1. */
typedef struct hx_score_logits_args {
    const float *logits;
    int64_t vocabulary;
    const hx_scored_row *rows; /* [count] */
    int64_t count;
    const int32_t *sampled; /* by row of the logits */
    hx_row_scores *scores;  /* out: [count] */
} hx_score_logits_args;

HX_INTERNAL hx_status hx_score_logits(hx_queue *queue, const hx_score_logits_args *args);

HX_SHARED int32_t hx_chosen_token(const hx_score_logits_args *args, hx_scored_row row) {
    return row.token == HX_SAMPLED_TOKEN ? args->sampled[row.row] : row.token;
}

HX_END_C

#endif
