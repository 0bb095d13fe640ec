/* Short convolutions, which are causal and depthwise, and the two operations that begin with one.
 *
 * All arrays are F32, and strides count floats. On a GPU, rows keep to multiples of 16 bytes. */
#ifndef HX_KERNEL_SHORT_CONV_H
#define HX_KERNEL_SHORT_CONV_H

#include "kernel/shapes.h"

HX_BEGIN_C

enum { HX_CONV_HISTORY = 3, HX_CONV_TAPS = HX_CONV_HISTORY + 1 };

/* Sequences that stand end to end, none of them empty, and their recurrent states. */
typedef struct hx_conv_batch {
    int64_t tokens;
    int64_t sequences;
    const int32_t *token_starts;  /* [sequences + 1] */
    const int32_t *positions;     /* [tokens]; a sequence holds zeros before position 0 */
    const int32_t *state_indices; /* [sequences], all different */
    /* [tokens], optional: a state that gets the history as it stands after that token, or -1. */
    const int32_t *checkpoint_indices;
    int64_t state_stride;
} hx_conv_batch;

/* A token's result is the sum over each `lag` of taps[lag] times the input that many tokens back.
 * It is absent if it has no input. */
typedef struct hx_short_conv {
    const float *input; /* [tokens, columns] */
    int64_t stride;
    int64_t columns;
    const float *taps; /* [HX_CONV_TAPS, columns] */
    float *history;    /* in state 0: the latest [HX_CONV_HISTORY, columns] inputs, newest first */
} hx_short_conv;

/* ---- Attention over depth ------------------------------------------------------------------- */

enum { HX_MAX_DEPTH = 16, HX_DEPTH_QUERIES = 3, HX_MAX_DEPTH_WIDTH = 8192 };

#define HX_DEPTH_EPSILON 1e-6F

/* Softmax attention over some rows of one token, which after an RMSNorm without weights are both
 * keys and values. The scale is 1 / sqrt(width). */
typedef struct hx_depth_mix {
    const float *sources[HX_MAX_DEPTH]; /* each [tokens, width] */
    int64_t source_count;
    const float *queries[HX_DEPTH_QUERIES]; /* each [width] */
    float *outputs[HX_DEPTH_QUERIES];       /* each [tokens, width] */
    int64_t query_count;
    int64_t output_stride;
} hx_depth_mix;

/* Attention residuals: adds a block's convolved result to a running sum, and mixes that with
 * earlier sums to make the next block's inputs. Of all the operands, the operation ahead, and any
 * that it overlaps, may write only the result. */
typedef struct hx_depth_attention_args {
    size_t size;
    hx_conv_batch batch;
    hx_short_conv result; /* its columns are the width */
    float *sum;           /* [tokens, width] */
    bool starts_sum;      /* what `sum` held is ignored */
    hx_depth_mix inputs;  /* with the new sum as one more source */
    hx_depth_mix others;  /* without it; absent if it has no queries */
} hx_depth_attention_args;

HX_INTERNAL hx_status hx_depth_attention(hx_queue *queue, const hx_depth_attention_args *args);

/* ---- Clipped heads -------------------------------------------------------------------------- */

enum { HX_CLIPPED_PARTS = 4, HX_MAX_CLIPPED_HEAD_SIZE = 128 };

#define HX_CLIP_EPSILON 1e-6F

/* Heads that go through these steps in order, each of which is optional. */
typedef struct hx_clipped_part {
    float *values; /* [tokens, heads, head_size] */
    int64_t heads;
    int64_t head_size;
    hx_short_conv conv;      /* its results replace the values, which lie apart from its input */
    const float *token_taps; /* [tokens, heads, HX_CONV_TAPS], added to the taps of their head */
    const float *weights;    /* [heads, head_size], multipliers */
    float longest;           /* a head whose L2 norm is larger is scaled down to this */
    float gain;              /* 0 means 1 */
    float log_gain;          /* multiplies by 1 + log_gain * ln((position + 1) / log_from) */
} hx_clipped_part;

/* Readies queries, keys and values for attention. */
typedef struct hx_clip_heads_args {
    size_t size;
    hx_conv_batch batch;
    int64_t stride;       /* of all values and token taps */
    float token_tap_gain; /* multiplies them */
    int64_t log_from;     /* up to this length, log_gain does nothing */
    hx_clipped_part parts[HX_CLIPPED_PARTS];
} hx_clip_heads_args;

HX_INTERNAL hx_status hx_clip_heads(hx_queue *queue, const hx_clip_heads_args *args);

/* ---- For the back ends ---------------------------------------------------------------------- */

typedef struct hx_conv_token {
    int32_t row;
    int32_t position;
    int32_t earlier; /* tokens of its sequence in this batch */
    int32_t state;
} hx_conv_token;

HX_SHARED hx_conv_token hx_conv_token_at(const hx_conv_batch *batch, int32_t row) {
    int32_t sequence = batch->tokens == batch->sequences ? row : 0;
    int32_t end = batch->tokens == batch->sequences ? row : (int32_t)batch->sequences;
    while (end - sequence > 1) {
        const int32_t middle = (sequence + end) / 2;
        const bool is_before = batch->token_starts[middle] <= row;
        sequence = is_before ? middle : sequence;
        end = is_before ? end : middle;
    }
    const hx_conv_token token = {row, batch->positions[row], row - batch->token_starts[sequence],
                                 batch->state_indices[sequence]};
    return token;
}

HX_SHARED float *hx_conv_history(const hx_conv_batch *batch, const hx_short_conv *conv,
                                 int32_t state, int32_t lag) {
    return conv->history + state * batch->state_stride + lag * conv->columns;
}

/* The input row from `lag` tokens back, or NULL if the sequence had not begun. */
HX_SHARED const float *hx_conv_input(const hx_conv_batch *batch, const hx_short_conv *conv,
                                     hx_conv_token token, int32_t lag) {
    if (lag <= token.earlier) {
        return conv->input + (token.row - lag) * conv->stride;
    }
    return lag > token.position
               ? NULL
               : hx_conv_history(batch, conv, token.state, lag - token.earlier - 1);
}

/* Writes the histories and the checkpoints, in host memory, once all results are made. */
void hx_host_keep_history(const hx_conv_batch *batch, const hx_short_conv *conv);

HX_END_C

#endif
