/* Hyper-connections and the n-gram embedding. */
#include <string.h>

#include "kernel/cpu/cpu.h"
#include "kernel/ngram_rows.h"

enum { PIECE = 512 }; /* of a row, so that threads can share one token */

static size_t bytes_of(int64_t floats) {
    return (size_t)floats * sizeof(float);
}

static float factor_of(const hx_cpu_table *table, const hx_norm *norm, const float *values,
                       int64_t count) {
    return hx_norm_factor(norm, table->sum_squares(values, count), count);
}

static void inject(const hx_cpu_table *table, const void *context, int64_t row, int32_t thread) {
    (void)thread;
    const hx_inject_streams_args *args = context;
    const int64_t token = row / args->count;
    const int64_t stream = row % args->count;
    const int64_t width = args->width;
    float *values = args->streams + row * width;
    if (args->result && args->injection) {
        const float logit = args->injection[token * args->injection_stride + stream];
        table->mix(values, 1, args->result + token * width, 2 / (1 + expf(-logit)), width);
    } else if (args->result) {
        memcpy(values, args->result + token * width, bytes_of(width));
    }
    if (args->norm.weight) {
        table->scale(args->normalized + row * width, values,
                     factor_of(table, &args->norm, values, width) / (float)args->count,
                     args->norm.weight + stream * width, width);
    }
}

hx_status hx_cpu_inject_streams(hx_queue *queue, const hx_inject_streams_args *args) {
    hx_cpu_for_rows(queue, args->tokens * args->count, args->width, inject, args);
    return HX_OK;
}

static void blend(const hx_cpu_table *table, const void *context, int64_t token, int32_t thread) {
    (void)thread;
    const hx_blend_streams_args *args = context;
    const int64_t width = args->width;
    float *gated = args->gates + token * args->count * width;
    float *output = args->output + token * width;
    table->activate(HX_ACTIVATION_SIGMOID, gated, args->normalized + token * args->count * width,
                    args->count * width);
    memcpy(output, gated, bytes_of(width));
    for (int64_t stream = 1; stream < args->count; stream++) {
        table->mix(output, 1, gated + stream * width, 1, width);
    }
    if (args->cleared) {
        memset(args->cleared + token * width, 0, bytes_of(width));
    }
}

hx_status hx_cpu_blend_streams(hx_queue *queue, const hx_blend_streams_args *args) {
    hx_cpu_for_rows(queue, args->tokens, args->count * args->width, blend, args);
    return HX_OK;
}

/* ---- N-grams -------------------------------------------------------------------------------- */

/* Leaves the convolution's input in place of the key. */
static void add_gated_value(const hx_cpu_table *table, const void *context, int64_t row,
                            int32_t thread) {
    (void)thread;
    const hx_add_ngrams_args *args = context;
    const int64_t width = args->width;
    const int64_t first = row % args->count * width;
    float *query = args->streams + row * width;
    float *key = args->projected + row / args->count * (args->count + 1) * width + first;
    const float *value = key - first + args->count * width;
    table->scale(key, key, factor_of(table, &args->key_norm, key, width),
                 args->key_norm.weight + first, width);
    table->scale(key, key, factor_of(table, &args->query_norm, query, width),
                 args->query_norm.weight + first, width);
    double product = 0;
    for (int64_t i = 0; i < width; i++) {
        product += key[i] * query[i];
    }
    table->scale(key, value, hx_ngram_gate((float)product, width), NULL, width);
    table->mix(query, 1, key, 1, width);
    table->scale(key, key, factor_of(table, &args->convolution_norm, key, width),
                 args->convolution_norm.weight + first, width);
}

static int64_t pieces_of(const hx_add_ngrams_args *args) {
    return hx_ceil_div(args->count * args->width, PIECE);
}

/* Writes a piece of the history as it stands after a token. The slot may be the sequence's own. */
static void remember(const hx_add_ngrams_args *args, int32_t sequence, int64_t token, int64_t first,
                     int32_t slot) {
    const int64_t channels = args->count * args->width;
    const size_t bytes = bytes_of(hx_min(channels - first, PIECE));
    float *target = hx_ngram_slot(args, slot) + first;
    for (int64_t back = hx_ngram_history(args->taps, args->dilation) - 1; back >= 0; back--) {
        const float *input = hx_ngram_input(args, sequence, token, back);
        input ? memcpy(target, input + first, bytes) : memset(target, 0, bytes);
        target += channels;
    }
}

static void convolve(const hx_cpu_table *table, const void *context, int64_t piece,
                     int32_t thread) {
    (void)thread;
    const hx_add_ngrams_args *args = context;
    const int64_t token = piece / pieces_of(args);
    const int64_t first = piece % pieces_of(args) * PIECE;
    const int64_t count = hx_min(args->count * args->width - first, PIECE);
    const int32_t sequence = hx_sequence_of(args->token_starts, args->sequences, token);
    float sums[PIECE] = {0};
    float activated[PIECE];
    for (int64_t tap = 0; tap < args->taps; tap++) {
        const int64_t back = (args->taps - 1 - tap) * args->dilation;
        const float *input = hx_ngram_input(args, sequence, token, back);
        for (int64_t i = 0; input && i < count; i++) {
            sums[i] += args->convolution[(first + i) * args->taps + tap] * input[first + i];
        }
    }
    memcpy(activated, sums, sizeof sums);
    table->activate(HX_ACTIVATION_SIGMOID, activated, sums, count);
    table->mix(args->streams + token * args->count * args->width + first, 1, activated, 1, count);
    if (args->checkpoint_slots && args->checkpoint_slots[token] >= 0) {
        remember(args, sequence, token, first, args->checkpoint_slots[token]);
    }
}

static void move_history_on(const hx_cpu_table *table, const void *context, int64_t piece,
                            int32_t thread) {
    (void)table;
    (void)thread;
    const hx_add_ngrams_args *args = context;
    const int32_t sequence = (int32_t)(piece / pieces_of(args));
    remember(args, sequence, args->token_starts[sequence + 1] - 1, piece % pieces_of(args) * PIECE,
             args->state_slots[sequence]);
}

hx_status hx_cpu_add_ngrams(hx_queue *queue, const hx_add_ngrams_args *args) {
    const int64_t piece_cost = PIECE * args->taps;
    hx_cpu_for_rows(queue, args->tokens * args->count, 4 * args->width, add_gated_value, args);
    hx_cpu_for_rows(queue, args->tokens * pieces_of(args), piece_cost, convolve, args);
    hx_cpu_for_rows(queue, args->sequences * pieces_of(args), piece_cost, move_history_on, args);
    return HX_OK;
}
