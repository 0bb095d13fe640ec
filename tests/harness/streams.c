/* The cases of hyper-connections and of the n-gram embedding. */
#include <inttypes.h>
#include <math.h>

#include "trial.h"

static float *make_floats(hx_trial *trial, const char *name, int64_t count, double spread) {
    float *values = HX_TRIAL_ARRAY(trial, name, HX_OUTPUT, float, count);
    hx_fill_normal(&trial->dice, HX_F32, values, count, spread);
    return values;
}

static hx_norm make_norm(hx_trial *trial, const char *name, int64_t count) {
    return (hx_norm){hx_trial_floats(trial, name, count, 0.5, 1.5), 0.01F};
}

static void expect_rows(hx_trial *trial, const float *values, int64_t rows, int64_t columns,
                        double share) {
    for (int64_t row = 0; row < rows; row++) {
        hx_trial_expect_relative(trial, values + row * columns, HX_F32, columns, share);
    }
}

/* ---- Mixing --------------------------------------------------------------------------------- */

enum {
    STARTS = 1 << 0,
    NO_RESULT = 1 << 1,
    MERGED = 1 << 2, /* down and inject are one matrix */
    LAST = 1 << 3,   /* no injection, and the output replaces the result */
    LARGE = 1 << 4,  /* streams beyond the range of F16 */
    EXACT = 1 << 5,
};

static const char *const OPTION_NAMES[] = {"starts", "no-result", "merged",
                                           "last",   "large",     "exact"};

typedef struct mix_case {
    int64_t tokens;
    int64_t count;
    int64_t width;
    int64_t rank;
    hx_type down, inject, up;
    unsigned options;
} mix_case;

/* A GPU fuses up to 8 tokens of up to 4 streams, whose sizes are multiples of 32. */
static const mix_case MIX_CASES[] = {
    {0, 4, 64, 32, HX_F32, HX_F32, HX_F32, 0},
    {1, 4, 2560, 320, HX_Q4_K, HX_F32, HX_Q5_0, 0},
    {1, 4, 256, 64, HX_F32, HX_F32, HX_F32, STARTS | MERGED},
    {1, 2, 96, 32, HX_F32, HX_F32, HX_F16, NO_RESULT},
    {1, 3, 3072, 32, HX_Q6_K, HX_Q6_K, HX_IQ4_NL, LAST},
    {8, 4, 2560, 320, HX_Q8_0, HX_Q8_0, HX_Q8_0, MERGED},
    {3, 4, 256, 64, HX_F32, HX_F32, HX_F32, STARTS},
    {2, 4, 256, 160, HX_F16, HX_BF16, HX_BF16, LARGE},
    {7, 2, 96, 32, HX_F32, HX_F32, HX_F16, NO_RESULT},
    {5, 3, 3072, 32, HX_Q6_K, HX_Q6_K, HX_IQ4_NL, LAST},
    {7, 2, 3072, 32, HX_Q8_0, HX_Q8_0, HX_Q8_0, 0},
    {4, 3, 160, 96, HX_F16, HX_F16, HX_F32, MERGED},
    {2, 4, 256, 32, HX_IQ3_S, HX_F16, HX_MXFP4, 0},
    {2, 4, 256, 64, HX_F32, HX_F32, HX_F32, EXACT | LARGE},
    {3, 5, 20, 7, HX_F32, HX_F32, HX_F32, STARTS},
    {9, 2, 1028, 8, HX_F32, HX_F32, HX_F32, NO_RESULT | LAST},
    {70, 4, 512, 96, HX_Q4_K, HX_Q4_K, HX_Q5_0, 0},
};

static hx_weights make_weights(hx_trial *trial, const char *name, hx_type type, int64_t rows,
                               int64_t columns, double gain) {
    void *data = hx_trial_buffer(trial, name, HX_INPUT, hx_type_bytes(type, rows * columns));
    hx_fill_weights(&trial->dice, type, data, rows * columns, gain / sqrt((double)columns));
    return (hx_weights){data, type, rows};
}

static void make_mix(hx_trial *trial, const mix_case *shape, hx_mix_streams_args *args) {
    const unsigned options = shape->options;
    const int64_t tokens = shape->tokens;
    const int64_t columns = shape->count * shape->width;
    const int64_t low_size = shape->rank + shape->count;
    float *result = make_floats(trial, "result", tokens * shape->width, 1);
    args->rank = shape->rank;
    args->exact = options & EXACT;
    args->low = make_floats(trial, "low", tokens * low_size, 1);
    args->gates = make_floats(trial, "gates", tokens * columns, 1);
    args->output = options & LAST ? result : make_floats(trial, "output", tokens * shape->width, 1);
    args->cleared = options & LAST ? NULL : result;
    args->first = (hx_inject_streams_args){
        .tokens = tokens,
        .count = shape->count,
        .width = shape->width,
        .streams = make_floats(trial, "streams", tokens * columns, options & LARGE ? 1e6 : 1),
        .result = options & NO_RESULT ? NULL : result,
        .injection = options & (STARTS | NO_RESULT) ? NULL : args->low + shape->rank,
        .injection_stride = low_size,
        .norm = make_norm(trial, "norm", columns),
        .normalized = make_floats(trial, "normalized", tokens * columns, 1),
    };
    const double gain = (double)shape->count;
    args->down[0] = make_weights(trial, "down", shape->down,
                                 options & MERGED ? low_size : shape->rank, columns, gain);
    if (!(options & (MERGED | LAST))) {
        args->down[1] = make_weights(trial, "inject", shape->inject, shape->count, columns, gain);
    }
    args->up = make_weights(trial, "up", shape->up, columns, shape->rank, 2);
}

/* What matmuls may add to results of size 1, by rounding their inputs to 8 bits or to F16. */
static double matmul_error(const hx_trial *trial, const mix_case *shape) {
    if (!hx_type_is_float(shape->down) || !hx_type_is_float(shape->up)) {
        return 0.04;
    }
    return trial->session->device == HX_DEVICE_CUDA ? 4e-3 : 1e-4;
}

static void expect_mix(hx_trial *trial, const mix_case *shape, const hx_mix_streams_args *args) {
    const int64_t values = shape->tokens * shape->count * shape->width;
    const double error = matmul_error(trial, shape);
    expect_rows(trial, args->first.streams, shape->tokens * shape->count, shape->width, 1e-5);
    expect_rows(trial, args->output, shape->tokens, shape->width, error);
    if (args->cleared) {
        expect_rows(trial, args->cleared, shape->tokens, shape->width, 0);
    }
    for (int64_t token = 0; token < shape->tokens; token++) {
        const float *low = args->low + token * args->first.injection_stride;
        hx_trial_expect_row(trial, low, HX_F32, shape->rank, INFINITY);
        hx_trial_expect_row(trial, low + shape->rank, HX_F32, shape->count, error);
        if (token == 0) {
            hx_trial_expect_row(trial, args->gates, HX_F32, values, INFINITY);
            hx_trial_expect_row(trial, args->first.normalized, HX_F32, values, INFINITY);
        }
    }
}

static void try_mix(const hx_session *session, const mix_case *shape) {
    hx_trial trial;
    if (hx_trial_begin(
            &trial, session, shape->width < 2000,
            "small/streams/mix/%" PRId64 "x%" PRId64 "x%" PRId64 "/rank=%" PRId64 "/%s+%s%s",
            shape->tokens, shape->count, shape->width, shape->rank, hx_type_name(shape->down),
            hx_type_name(shape->up), hx_option_names(shape->options, OPTION_NAMES))) {
        trial.call = (hx_call){HX_CALL_MIX_STREAMS};
        make_mix(&trial, shape, &trial.call.mix_streams);
        hx_trial_solve(&trial);
        expect_mix(&trial, shape, &trial.call.mix_streams);
        hx_trial_finish(&trial);
    }
}

/* ---- N-grams -------------------------------------------------------------------------------- */

enum { SEQUENCES = 4, CHECKPOINTS = 3, SLOTS = SEQUENCES + CHECKPOINTS, SLOT_GAP = 8 };

typedef struct ngram_case {
    int64_t count;
    int64_t width;
    int64_t taps;
    int64_t dilation;
    int32_t tokens[SEQUENCES]; /* the even ones start afresh, in slots full of NaN */
} ngram_case;

static const ngram_case NGRAM_CASES[] = {
    {4, 2560, 4, 3, {1, 1, 1, 1}},
    {4, 256, 4, 3, {30, 4, 2, 12}},
    {3, 20, 2, 2, {3, 1, 1, 2}},
    {2, 300, 1, 3, {2, 2, 1, 1}},
};

static int64_t history_size(const hx_add_ngrams_args *args) {
    return hx_ngram_history(args->taps, args->dilation) * args->count * args->width;
}

static float *slot_of(const hx_add_ngrams_args *args, int32_t slot) {
    return (float *)((char *)args->states + slot * args->state_stride);
}

/* The first token of all sequences but the last leaves a checkpoint. */
static void make_sequences(hx_trial *trial, const ngram_case *shape, hx_add_ngrams_args *args) {
    int32_t *starts = HX_TRIAL_ARRAY(trial, "token_starts", HX_INPUT, int32_t, SEQUENCES + 1);
    int32_t *lengths = HX_TRIAL_ARRAY(trial, "lengths", HX_INPUT, int32_t, SEQUENCES);
    int32_t *slots = HX_TRIAL_ARRAY(trial, "state_slots", HX_INPUT, int32_t, SLOTS);
    hx_fill_shuffled(&trial->dice, slots, SLOTS);
    args->state_stride = (history_size(args) + SLOT_GAP) * (int64_t)sizeof(float);
    args->states = hx_trial_buffer(trial, "states", HX_OUTPUT, SLOTS * args->state_stride);
    starts[0] = 0;
    for (int i = 0; i < SEQUENCES; i++) {
        starts[i + 1] = starts[i] + shape->tokens[i];
        lengths[i] = shape->tokens[i] + i % 2 * 5;
        hx_fill_normal(&trial->dice, HX_F32, slot_of(args, slots[i]), i % 2 * history_size(args),
                       1);
    }
    args->tokens = starts[SEQUENCES];
    int32_t *checkpoints = HX_TRIAL_ARRAY(trial, "checkpoints", HX_INPUT, int32_t, args->tokens);
    for (int i = 0; i < CHECKPOINTS; i++) {
        checkpoints[starts[i]] = slots[SEQUENCES + i]; /* the others keep the poison, which is -1 */
    }
    args->sequences = SEQUENCES;
    args->token_starts = starts;
    args->lengths = lengths;
    args->state_slots = slots;
    args->checkpoint_slots = checkpoints;
}

static void try_ngrams(const hx_session *session, const ngram_case *shape) {
    hx_trial trial;
    if (!hx_trial_begin(&trial, session, shape->width < 2000,
                        "small/streams/n-grams/%" PRId64 "x%" PRId64 "/taps=%" PRId64, shape->count,
                        shape->width, shape->taps)) {
        return;
    }
    const int64_t channels = shape->count * shape->width;
    hx_add_ngrams_args *args = &trial.call.add_ngrams;
    trial.call.operation = HX_CALL_ADD_NGRAMS;
    *args = (hx_add_ngrams_args){.count = shape->count, .width = shape->width};
    args->taps = shape->taps;
    args->dilation = shape->dilation;
    make_sequences(&trial, shape, args);
    const int64_t projected = args->tokens * (channels + shape->width);
    args->streams = make_floats(&trial, "streams", args->tokens * channels, 1);
    args->projected = make_floats(&trial, "projected", projected, 1);
    args->key_norm = make_norm(&trial, "key_norm", channels);
    args->query_norm = make_norm(&trial, "query_norm", channels);
    args->convolution_norm = make_norm(&trial, "convolution_norm", channels);
    args->convolution = hx_trial_floats(&trial, "convolution", channels * shape->taps, -1, 1);
    hx_trial_solve(&trial);
    expect_rows(&trial, args->streams, args->tokens * shape->count, shape->width, 2e-5);
    hx_trial_expect_row(&trial, args->projected, HX_F32, projected, INFINITY);
    for (int32_t slot = 0; slot < SLOTS && shape->taps > 1; slot++) {
        hx_trial_expect_relative(&trial, slot_of(args, slot), HX_F32, history_size(args), 2e-5);
    }
    hx_trial_finish(&trial);
}

void hx_check_streams(const hx_session *session) {
    for (size_t i = 0; i < HX_COUNT_OF(MIX_CASES); i++) {
        try_mix(session, &MIX_CASES[i]);
    }
    for (size_t i = 0; i < HX_COUNT_OF(NGRAM_CASES); i++) {
        try_ngrams(session, &NGRAM_CASES[i]);
    }
}
