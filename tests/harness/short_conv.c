/* The cases of attention over depth and of clipped heads. */
#include <inttypes.h>
#include <math.h>

#include "trial.h"

enum { MOST_SEQUENCES = 5, CHECKPOINTS = 4, LOG_FROM = 6 };

/* Float32's error for a few thousand terms, as a share of a row's largest value. */
static const double SHARE = 1e-5;

typedef struct batch_case {
    const char *name;
    int32_t tokens[MOST_SEQUENCES]; /* the sequences end at the first 0 */
    int32_t before[MOST_SEQUENCES]; /* the tokens that each has had */
    bool has_checkpoints;           /* after the first few tokens */
} batch_case;

static const batch_case BATCHES[] = {
    {"one", {1}, {100000}},
    {"decode", {1, 1, 1, 1, 1}, {0, 1, 2, 3, 9}},
    {"ragged", {2, 1, 19, 3, 4}, {5, 0, 1, 0, 70}},
    {"drafts", {3, 2}, {8, 0}, .has_checkpoints = true},
};

/* States are dealt in reverse, after those of the checkpoints. */
static hx_conv_batch make_batch(hx_trial *trial, const batch_case *shape) {
    int32_t starts[MOST_SEQUENCES + 1] = {0};
    int32_t count = 0;
    for (; count < MOST_SEQUENCES && shape->tokens[count] > 0; count++) {
        starts[count + 1] = starts[count] + shape->tokens[count];
    }
    const int32_t tokens = starts[count];
    int32_t *positions = HX_TRIAL_ARRAY(trial, "positions", HX_INPUT, int32_t, tokens);
    int32_t *checkpoints = HX_TRIAL_ARRAY(trial, "checkpoints", HX_INPUT, int32_t, tokens);
    int32_t *states = HX_TRIAL_ARRAY(trial, "state_indices", HX_INPUT, int32_t, count);
    for (int32_t i = 0; i < count; i++) {
        states[i] = CHECKPOINTS + count - 1 - i;
        for (int32_t row = starts[i]; row < starts[i + 1]; row++) {
            positions[row] = shape->before[i] + row - starts[i];
            checkpoints[row] = row < CHECKPOINTS ? row : -1;
        }
    }
    return (hx_conv_batch){
        tokens,
        count,
        hx_trial_copy(trial, "starts", HX_INPUT, starts, 4 * (size_t)(count + 1)),
        positions,
        states,
        shape->has_checkpoints ? checkpoints : NULL};
}

static float *make_states(hx_trial *trial, const hx_conv_batch *batch) {
    return HX_TRIAL_ARRAY(trial, "states", HX_OUTPUT, float,
                          (CHECKPOINTS + batch->sequences) * batch->state_stride);
}

/* Only as much of a history is filled in as its sequence has had. */
static hx_short_conv make_conv(hx_trial *trial, const hx_conv_batch *batch, int64_t columns,
                               float *history) {
    const int64_t stride = columns + 4;
    const hx_short_conv conv = {
        hx_trial_floats(trial, "input", batch->tokens * stride, -2, 2), stride, columns,
        hx_trial_floats(trial, "taps", HX_CONV_TAPS * columns, -1, 1), history};
    for (int64_t i = 0; i < batch->sequences; i++) {
        const int32_t before = batch->positions[batch->token_starts[i]];
        hx_fill_normal(&trial->dice, HX_F32,
                       hx_conv_history(batch, &conv, batch->state_indices[i], 0),
                       hx_min(before, HX_CONV_HISTORY) * columns, 1);
    }
    return conv;
}

static void expect_histories(hx_trial *trial, const hx_conv_batch *batch,
                             const hx_short_conv *conv) {
    for (int32_t state = batch->checkpoint_indices ? 0 : CHECKPOINTS;
         state < CHECKPOINTS + batch->sequences; state++) {
        hx_trial_expect_row(trial, hx_conv_history(batch, conv, state, 0), HX_F32,
                            HX_CONV_HISTORY * conv->columns, 0);
    }
}

/* ---- Attention over depth ------------------------------------------------------------------- */

typedef struct depth_case {
    int64_t width;
    int64_t sources, queries;
    int64_t other_sources, other_queries;
    bool starts_sum;
    bool repeats_query;
} depth_case;

static const depth_case DEPTHS[] = {
    {256, 3, 3, 2, 3, .repeats_query = true},
    {4, 0, 1, .starts_sum = true},
    {2304, 4, 1},
    {2304, 2, 3, 2, 3, true},
    {132, HX_MAX_DEPTH, 1, 1, 2},
    {4608, 8, 3},
    {HX_MAX_DEPTH_WIDTH, 1, 1, 2, 1},
};

/* The queries are large enough for the weights to differ by far. */
static hx_depth_mix make_mix(hx_trial *trial, int64_t tokens, int64_t width, int64_t source_count,
                             int64_t query_count) {
    hx_depth_mix mix = {.source_count = source_count, .query_count = query_count};
    if (query_count == 0) {
        return mix;
    }
    mix.output_stride = query_count * width + 8;
    float *sources = hx_trial_floats(trial, "sources", 4 + source_count * tokens * width, 0, 1);
    const float *queries = hx_trial_floats(trial, "queries", query_count * width, -3, 3);
    float *outputs = HX_TRIAL_ARRAY(trial, "outputs", HX_OUTPUT, float, tokens *mix.output_stride);
    for (int64_t i = 0; i < source_count; i++) {
        mix.sources[i] = sources + i * tokens * width;
        hx_fill_normal(&trial->dice, HX_F32, sources + i * tokens * width, tokens * width,
                       i % 2 ? 30 : 1e-3); /* the smaller is near the norm's epsilon */
    }
    for (int64_t i = 0; i < query_count; i++) {
        mix.queries[i] = queries + i * width;
        mix.outputs[i] = outputs + i * width;
    }
    return mix;
}

static void expect_mix(hx_trial *trial, const hx_depth_mix *mix, int64_t row, int64_t width) {
    for (int64_t i = 0; i < mix->query_count; i++) {
        hx_trial_expect_relative(trial, mix->outputs[i] + row * mix->output_stride, HX_F32, width,
                                 SHARE);
    }
}

static void try_depth(const hx_session *session, const batch_case *batch, const depth_case *shape) {
    const int64_t width = shape->width;
    hx_trial trial;
    if (!hx_trial_begin(&trial, session, width < 4096,
                        "small/depth/%s/width=%" PRId64 "/sources=%" PRId64 "+%" PRId64,
                        batch->name, width, shape->sources, shape->other_sources)) {
        return;
    }
    trial.call.operation = HX_CALL_DEPTH_ATTENTION;
    hx_depth_attention_args *args = &trial.call.depth_attention;
    args->batch = make_batch(&trial, batch);
    args->batch.state_stride = HX_CONV_HISTORY * width + 12;
    const int64_t tokens = args->batch.tokens;
    args->result = make_conv(&trial, &args->batch, width, make_states(&trial, &args->batch));
    args->sum = HX_TRIAL_ARRAY(&trial, "sum", HX_OUTPUT, float, tokens *width);
    args->starts_sum = shape->starts_sum;
    hx_fill_normal(&trial.dice, HX_F32, args->sum, shape->starts_sum ? 0 : tokens * width, 1);
    args->inputs = make_mix(&trial, tokens, width, shape->sources, shape->queries);
    for (int64_t i = 1; shape->repeats_query && i < shape->queries; i++) {
        args->inputs.queries[i] = args->inputs.queries[0];
    }
    args->others = make_mix(&trial, tokens, width, shape->other_sources, shape->other_queries);
    hx_trial_solve(&trial);
    for (int64_t row = 0; row < tokens; row++) {
        hx_trial_expect_relative(&trial, args->sum + row * width, HX_F32, width, SHARE);
        expect_mix(&trial, &args->inputs, row, width);
        expect_mix(&trial, &args->others, row, width);
    }
    expect_histories(&trial, &args->batch, &args->result);
    hx_trial_finish(&trial);
}

/* ---- Clipped heads -------------------------------------------------------------------------- */

/* About half of the heads with a limit are over it. */
static void make_parts(hx_trial *trial, hx_clip_heads_args *args, int64_t kv_heads, int64_t size,
                       bool has_token_taps) {
    const hx_conv_batch *batch = &args->batch;
    const int64_t heads = 3 * kv_heads, keys = kv_heads * size;
    const float longest = sqrtf((float)size);
    hx_clipped_part *parts = args->parts;
    args->stride = heads * (size + HX_BIAS_RANK) + 2 * keys + 4;
    args->batch.state_stride = 2 * HX_CONV_HISTORY * keys;
    float *states = make_states(trial, batch);
    float *values = HX_TRIAL_ARRAY(trial, "values", HX_OUTPUT, float, batch->tokens * args->stride);
    const float *weights = hx_trial_floats(trial, "weights", heads * hx_max(size, 16), 0.5, 1.5);
    const float *taps = hx_trial_floats(trial, "token_taps", batch->tokens * args->stride, -1, 1);
    parts[0] = (hx_clipped_part){
        values, heads, size, .weights = weights, .longest = longest, .log_gain = 0.1F};
    parts[1] =
        (hx_clipped_part){values + heads * size, heads,      HX_BIAS_RANK,    .weights = weights,
                          .longest = 4,          .gain = 11, .log_gain = 0.3F};
    for (int64_t i = 0; i < 2; i++) {
        parts[2 + i] =
            (hx_clipped_part){parts[1].values + heads * HX_BIAS_RANK + i * keys,
                              kv_heads,
                              size,
                              make_conv(trial, batch, keys, states + i * HX_CONV_HISTORY * keys),
                              has_token_taps ? taps + i * kv_heads * HX_CONV_TAPS : NULL,
                              .longest = i ? 0 : longest};
    }
    for (int64_t row = 0; row < batch->tokens; row++) {
        hx_fill_normal(&trial->dice, HX_F32, values + row * args->stride,
                       heads * (size + HX_BIAS_RANK), 1);
    }
}

static void try_clip(const hx_session *session, const batch_case *batch, int64_t kv_heads,
                     int64_t size, bool has_token_taps) {
    hx_trial trial;
    if (!hx_trial_begin(&trial, session, true, "small/clip/%s/heads=%" PRId64 "/size=%" PRId64 "%s",
                        batch->name, kv_heads, size, has_token_taps ? "/token-taps" : "")) {
        return;
    }
    trial.call.operation = HX_CALL_CLIP_HEADS;
    hx_clip_heads_args *args = &trial.call.clip_heads;
    *args = (hx_clip_heads_args){
        .batch = make_batch(&trial, batch), .token_tap_gain = 0.3F, .log_from = LOG_FROM};
    make_parts(&trial, args, kv_heads, size, has_token_taps);
    hx_trial_solve(&trial);
    for (const hx_clipped_part *part = args->parts; part < args->parts + HX_CLIPPED_PARTS; part++) {
        for (int64_t row = 0; row < args->batch.tokens; row++) {
            hx_trial_expect_relative(&trial, part->values + row * args->stride, HX_F32,
                                     part->heads * part->head_size, SHARE);
        }
        if (part->conv.input) {
            expect_histories(&trial, &args->batch, &part->conv);
        }
    }
    hx_trial_finish(&trial);
}

void hx_check_short_convs(const hx_session *session) {
    for (const batch_case *batch = BATCHES; batch < BATCHES + HX_COUNT_OF(BATCHES); batch++) {
        for (size_t i = 0; i < HX_COUNT_OF(DEPTHS); i++) {
            try_depth(session, batch, &DEPTHS[i]);
        }
        try_clip(session, batch, 8, 128, true);
        try_clip(session, batch, 1, 128, false);
        try_clip(session, batch, 3, 24, true);
    }
}
