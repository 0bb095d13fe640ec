/* Attention over depth, and clipped heads, a token at a time. */
#include <string.h>

#include "kernel/cpu/cpu.h"

enum { PIECE = 1024 };

/* Some columns of one token's convolution. */
typedef struct conv_piece {
    hx_conv_token token;
    int64_t first;
    int64_t count;          /* up to PIECE */
    const float *more_taps; /* or NULL */
    float gain;             /* of those */
} conv_piece;

static void add_convolved(const hx_cpu_table *table, const hx_conv_batch *batch,
                          const hx_short_conv *conv, conv_piece piece, float *sum) {
    for (int32_t lag = 0; lag < HX_CONV_TAPS && lag <= piece.token.position; lag++) {
        const float *input = hx_conv_input(batch, conv, piece.token, lag) + piece.first;
        float terms[PIECE];
        table->scale(terms, input, 1, conv->taps + lag * conv->columns + piece.first, piece.count);
        table->mix(sum, 1, terms, 1, piece.count);
        if (piece.more_taps) {
            table->mix(sum, 1, input, piece.gain * piece.more_taps[lag], piece.count);
        }
    }
}

/* ---- Attention over depth ------------------------------------------------------------------- */

typedef struct source_rows {
    const float *rows[HX_MAX_DEPTH + 1];
    float factors[HX_MAX_DEPTH + 1]; /* of their RMSNorms */
    int64_t count;
    int64_t width;
} source_rows;

static void add_source(const hx_cpu_table *table, source_rows *sources, const float *row) {
    const hx_norm norm = {.epsilon = HX_DEPTH_EPSILON};
    sources->rows[sources->count] = row;
    sources->factors[sources->count++] =
        hx_norm_factor(&norm, table->sum_squares(row, sources->width), sources->width);
}

static void attend(const hx_cpu_table *table, const source_rows *sources, const float *query,
                   float *output) {
    const int64_t width = sources->width;
    float weights[HX_MAX_DEPTH + 1];
    float largest = -INFINITY;
    for (int64_t i = 0; i < sources->count; i++) {
        weights[i] = sources->factors[i] * table->dot(query, sources->rows[i], width);
        largest = fmaxf(largest, weights[i]);
    }
    const float total =
        table->exponentiate(weights, weights, largest, 1 / sqrtf((float)width), sources->count);
    memset(output, 0, (size_t)width * sizeof *output);
    for (int64_t i = 0; i < sources->count; i++) {
        table->mix(output, 1, sources->rows[i], weights[i] * sources->factors[i] / total, width);
    }
}

/* `sum` is one more source, or NULL. */
static void mix_row(const hx_cpu_table *table, const hx_depth_mix *mix, int64_t row, int64_t width,
                    const float *sum) {
    source_rows sources = {.width = width};
    for (int64_t i = 0; i < mix->source_count; i++) {
        add_source(table, &sources, mix->sources[i] + row * width);
    }
    if (sum) {
        add_source(table, &sources, sum);
    }
    for (int64_t i = 0; i < mix->query_count; i++) {
        attend(table, &sources, mix->queries[i], mix->outputs[i] + row * mix->output_stride);
    }
}

static void attend_over_depth(const hx_cpu_table *table, const void *context, int64_t row,
                              int32_t thread) {
    (void)thread;
    const hx_depth_attention_args *args = context;
    const int64_t width = args->result.columns;
    float *sum = args->sum + row * width;
    if (args->starts_sum) {
        memset(sum, 0, (size_t)width * sizeof *sum);
    }
    conv_piece piece = {.token = hx_conv_token_at(&args->batch, (int32_t)row)};
    for (; piece.first < width; piece.first += PIECE) {
        piece.count = hx_min(width - piece.first, PIECE);
        add_convolved(table, &args->batch, &args->result, piece, sum + piece.first);
    }
    mix_row(table, &args->inputs, row, width, sum);
    if (args->others.query_count > 0) {
        mix_row(table, &args->others, row, width, NULL);
    }
}

hx_status hx_cpu_depth_attention(hx_queue *queue, const hx_depth_attention_args *args) {
    const int64_t passes = HX_CONV_TAPS + args->inputs.source_count + args->others.source_count;
    hx_cpu_for_rows(queue, args->batch.tokens, passes * args->result.columns, attend_over_depth,
                    args);
    hx_host_keep_history(&args->batch, &args->result);
    return HX_OK;
}

/* ---- Clipped heads -------------------------------------------------------------------------- */

static void clip_part(const hx_cpu_table *table, const hx_clip_heads_args *args,
                      const hx_clipped_part *part, hx_conv_token token) {
    const int64_t size = part->head_size;
    const float stretch = fmaxf(((float)token.position + 1) / (float)args->log_from, 1);
    const float gain = part->gain * (1 + part->log_gain * logf(stretch));
    const float *taps = part->token_taps ? part->token_taps + token.row * args->stride : NULL;
    for (int64_t head = 0; head < part->heads; head++) {
        float *values = part->values + token.row * args->stride + head * size;
        if (part->conv.input) {
            const conv_piece piece = {token, head * size, size,
                                      taps ? taps + head * HX_CONV_TAPS : NULL,
                                      args->token_tap_gain};
            memset(values, 0, (size_t)size * sizeof *values);
            add_convolved(table, &args->batch, &part->conv, piece, values);
        }
        if (part->weights) {
            table->scale(values, values, 1, part->weights + head * size, size);
        }
        const float length = sqrtf(table->sum_squares(values, size)) + HX_CLIP_EPSILON;
        const float clip = part->longest > 0 ? fminf(part->longest / length, 1) : 1;
        table->scale(values, values, clip * gain, NULL, size);
    }
}

static void clip_token(const hx_cpu_table *table, const void *context, int64_t row,
                       int32_t thread) {
    (void)thread;
    const hx_clip_heads_args *args = context;
    const hx_conv_token token = hx_conv_token_at(&args->batch, (int32_t)row);
    for (int i = 0; i < HX_CLIPPED_PARTS; i++) {
        clip_part(table, args, &args->parts[i], token);
    }
}

hx_status hx_cpu_clip_heads(hx_queue *queue, const hx_clip_heads_args *args) {
    hx_cpu_for_rows(queue, args->batch.tokens, hx_max(args->stride, 1), clip_token, args);
    for (int i = 0; i < HX_CLIPPED_PARTS; i++) {
        if (args->parts[i].conv.input) {
            hx_host_keep_history(&args->batch, &args->parts[i].conv);
        }
    }
    return HX_OK;
}
