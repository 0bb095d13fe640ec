/* The cases of a whole mixture-of-experts layer. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernel/ref/reference.h"
#include "trial.h"

enum {
    NORM = 1 << 0,
    BIASES = 1 << 1,
    IN_PLACE = 1 << 2,    /* the output is the input, and accumulates */
    GIVEN_IDS = 1 << 3,   /* no router; some slots are unused */
    SHARED_GATE = 1 << 4, /* only with a shared expert */
    GROUPS = 1 << 5,      /* sigmoid scores with a selection bias, in four groups */
    HALVES = 1 << 6,      /* F16 input and router, BF16 output */
    SCALES = 1 << 7,
    TIES = 1 << 8, /* the logits are 1 for as many experts as are picked, and else 0 */
};

static const char *const OPTION_NAMES[] = {
    "norm", "biases", "in-place", "given-ids", "shared-gate", "groups", "halves", "scales", "ties"};

/* Rounding to 8 bits, with a scale for each 256 values, moves a normal input by 0.7% and the
 * longer-tailed hidden values by 1.7%. Through gate, up and down, that makes 2% of the result. */
static const double NOISE = 0.02;

typedef struct layer {
    hx_type inward, outward;
    int64_t width, hidden, experts, top_k;
    int64_t tokens;
    unsigned options;
    int64_t shared_hidden; /* its gate and up have the routed experts' outward type, and so on */
    hx_activation activation;
    bool quick;
} layer;

static const layer LAYERS[] = {
    {HX_Q4_K, HX_Q6_K, 256, 256, 8, 2, 0, .quick = true},
    {HX_Q4_K, HX_Q6_K, 512, 256, 16, 4, 1, NORM | IN_PLACE, .quick = true},
    {HX_Q4_K, HX_Q6_K, 512, 256, 16, 4, 5, NORM | IN_PLACE, 256, .quick = true},
    {HX_Q5_K, HX_Q4_K, 256, 256, 8, 3, 1, NORM | IN_PLACE | SHARED_GATE, 512, .quick = true},
    {HX_Q5_K, HX_Q4_K, 256, 256, 8, 3, 40, NORM | IN_PLACE | SHARED_GATE, 512},
    {HX_Q8_0, HX_Q5_0, 96, 32, 600, 10, 1, BIASES, 0, HX_ACTIVATION_CLAMPED_SILU, .quick = true},
    {HX_Q4_0, HX_Q5_1, 352, 160, 12, 5, 1, GIVEN_IDS | BIASES, 96, HX_ACTIVATION_GELU, true},
    {HX_Q4_0, HX_Q5_1, 352, 160, 12, 5, 9, GIVEN_IDS | IN_PLACE, 0, HX_ACTIVATION_GELU},
    {HX_Q4_1, HX_Q8_0, 64, 64, 256, 8, 1, GROUPS | NORM | SHARED_GATE, 64},
    {HX_Q8_0, HX_Q8_0, 64, 32, 32, 4, 2, TIES, .quick = true},
    {HX_Q3_K, HX_Q2_K, 256, 256, 16, 4, 1, HALVES | GROUPS},
    {HX_Q8_0, HX_Q8_0, 32, 32, 40, 40, 1, GIVEN_IDS | SHARED_GATE, 32},
    {HX_F16, HX_F32, 72, 100, 6, 2, 1, NORM | BIASES, 40, .quick = true},
    {HX_NVFP4, HX_F8_E4M3, 128, 64, 8, 3, 1, SCALES | BIASES, 192, .quick = true},
    {HX_F8_E4M3, HX_NVFP4, 128, 64, 8, 3, 40, SCALES | SHARED_GATE, 64},
    /* Many tokens, for which a GPU groups the pairs once, and lays out down's input by tile. */
    {HX_Q4_K, HX_Q6_K, 256, 256, 24, 4, 40, NORM | IN_PLACE, 256},
    {HX_Q4_K, HX_Q4_K, 256, 256, 4, 2, 350, GIVEN_IDS | BIASES},
    {HX_MXFP4, HX_IQ4_NL, 96, 160, 4, 2, 110, GIVEN_IDS, 0, HX_ACTIVATION_CLAMPED_SILU},
    /* So many that the hidden values pass through BF16. */
    {HX_Q8_0, HX_Q8_0, 32, 1024, 8, 4, 1030, GIVEN_IDS | BIASES},
    /* The megakernel takes gate and up, and leaves down to tiles that lack their grouping. */
    {HX_Q4_K, HX_F16, 256, 100, 6, 4, 8, NORM, .quick = true},
    /* Few tokens, for which a GPU copies down's weights on a guess of the ids. */
    {HX_Q4_K, HX_Q6_K, 2048, 768, 16, 8, 1, NORM | IN_PLACE},
    {HX_Q4_K, HX_Q6_K, 1024, 256, 128, 8, 8, NORM | IN_PLACE},
    {HX_Q4_K, HX_Q5_K, 512, 256, 200, 8, 3, NORM | IN_PLACE | SHARED_GATE, 512, .quick = true},
    {HX_Q8_0, HX_Q8_0, 256, 96, 16, 4, 1, NORM, 0, HX_ACTIVATION_CAPPED_SILU, .quick = true},
    {HX_Q4_K, HX_Q5_0, 256, 96, 8, 2, 150, NORM, 0, HX_ACTIVATION_CAPPED_SILU},
    {HX_Q4_0, HX_Q8_0, 2080, 352, 24, 6, 2, NORM | BIASES, 2816, HX_ACTIVATION_CLAMPED_SILU},
    {HX_Q8_0, HX_Q4_1, 96, 64, 64, 4, 7, GIVEN_IDS | SHARED_GATE | IN_PLACE, 64, .quick = true},
    {HX_F16, HX_Q8_0, 128, 96, 32, 4, 4, HALVES | GROUPS | SHARED_GATE, 32},
    {HX_F32, HX_F32, 64, 32, 8, 2, 2, NORM | IN_PLACE, 64},
};

static hx_weights make_weights(hx_trial *trial, hx_type type, int64_t experts, int64_t rows,
                               int64_t columns, bool biased) {
    const int64_t values = experts * rows * columns;
    void *data = hx_trial_buffer(trial, "weights", HX_INPUT, hx_type_bytes(type, values));
    hx_fill_weights(&trial->dice, type, data, values, 1 / sqrt((double)columns));
    const float *bias = biased ? hx_trial_floats(trial, "bias", experts * rows, -1, 1) : NULL;
    return (hx_weights){.data = data, .type = type, .rows = rows, .bias = bias};
}

static hx_experts make_experts(hx_trial *trial, const layer *shape, bool shared) {
    const hx_type inward = shared ? shape->outward : shape->inward;
    const hx_type outward = shared ? shape->inward : shape->outward;
    const int64_t experts = shared ? 1 : shape->experts;
    const int64_t hidden = shared ? shape->shared_hidden : shape->hidden;
    const bool biased = shape->options & BIASES;
    hx_experts made;
    made.gate = make_weights(trial, inward, experts, hidden, shape->width, biased);
    made.up = make_weights(trial, inward, experts, hidden, shape->width, biased && !shared);
    made.down = make_weights(trial, outward, experts, shape->width, hidden, biased);
    return made;
}

static void make_routing(hx_trial *trial, const layer *shape, hx_moe_call *call) {
    hx_moe_args *args = &call->args;
    const int64_t slots = shape->tokens * shape->top_k;
    const bool given = shape->options & GIVEN_IDS;
    const hx_role role = given ? HX_INPUT : HX_OUTPUT;
    args->expert_ids = HX_TRIAL_ARRAY(trial, "expert_ids", role, int32_t, slots);
    args->slot_weights = HX_TRIAL_ARRAY(trial, "slot_weights", role, float, slots);
    for (int64_t slot = 0; given && slot < slots; slot++) {
        args->expert_ids[slot] =
            slot % 4 == 1 ? -1 : (int32_t)hx_roll_below(&trial->dice, shape->experts);
        args->slot_weights[slot] = (float)hx_roll_between(&trial->dice, 0.1, 1);
    }
    if (given) {
        return;
    }
    args->router = make_weights(trial, shape->options & HALVES ? HX_F16 : HX_F32, 1, shape->experts,
                                shape->width, shape->options & BIASES);
    if (shape->options & TIES) {
        memset((void *)args->router.data, 0,
               (size_t)(shape->experts * shape->width) * sizeof(float));
        float *logits = HX_TRIAL_ARRAY(trial, "logits", HX_INPUT, float, shape->experts);
        args->router.bias = logits;
        for (int64_t expert = 0; expert < shape->experts; expert++) {
            logits[expert] = expert < shape->top_k ? 1 : 0;
        }
    }
    call->routing.renormalize = shape->options & NORM;
    if (shape->options & GROUPS) {
        call->routing.scoring = HX_SCORING_SIGMOID;
        call->routing.selection_bias =
            hx_trial_floats(trial, "selection_bias", shape->experts, 0, 0.3);
        call->routing.groups = 4;
        call->routing.groups_used = shape->top_k < shape->experts ? 2 : 4;
    }
}

static void make_rows(hx_trial *trial, const layer *shape, hx_moe_args *args) {
    const bool halves = shape->options & HALVES;
    args->accumulate = shape->options & IN_PLACE;
    args->input = hx_trial_matrix(trial, "input", args->accumulate ? HX_OUTPUT : HX_INPUT,
                                  halves ? HX_F16 : HX_F32, shape->tokens, shape->width, HX_PADDED);
    hx_trial_fill_matrix(trial, &args->input, shape->tokens, shape->width);
    args->output = args->accumulate
                       ? args->input
                       : hx_trial_matrix(trial, "output", HX_OUTPUT, halves ? HX_BF16 : HX_F32,
                                         shape->tokens, shape->width, HX_PADDED);
    if (shape->options & NORM) {
        args->input_norm =
            (hx_norm){hx_trial_floats(trial, "input_norm", shape->width, 0.5, 1.5), 0.05F};
    }
}

/* Fills `spreads` from the size of what the layer contributes to the row. */
static void expect_row(hx_trial *trial, const hx_moe_args *args, int64_t token, float *spreads) {
    const void *row = hx_matrix_row(&args->output, token);
    double *after = hx_must_allocate(2 * sizeof *after * (size_t)args->width);
    double *before = after + args->width;
    hx_ref_read(args->output.type, hx_trial_expected(trial, row), after, args->width);
    if (args->accumulate) {
        hx_ref_read(args->output.type, row, before, args->width);
    }
    double squares = 0;
    for (int64_t i = 0; i < args->width; i++) {
        squares += (after[i] - before[i]) * (after[i] - before[i]);
    }
    for (int64_t i = 0; i < args->width; i++) {
        spreads[i] = (float)(NOISE * sqrt(squares / (double)args->width));
    }
    hx_trial_expect(trial,
                    (hx_expectation){row, args->output.type, args->width, .spreads = spreads});
    free(after);
}

static void try_layer(const hx_session *session, const layer *shape) {
    hx_trial trial;
    if (!hx_trial_begin(&trial, session, shape->quick,
                        "moe/%s+%s/%" PRId64 "of%" PRId64 "/tokens=%" PRId64 "/%" PRId64 "+%" PRId64
                        "x%" PRId64 "%s",
                        hx_type_name(shape->inward), hx_type_name(shape->outward), shape->top_k,
                        shape->experts, shape->tokens, shape->hidden, shape->shared_hidden,
                        shape->width, hx_option_names(shape->options, OPTION_NAMES))) {
        return;
    }
    trial.call.operation = HX_CALL_MOE;
    hx_moe_args *args = &trial.call.moe.args;
    *args = (hx_moe_args){.tokens = shape->tokens,
                          .width = shape->width,
                          .experts = shape->experts,
                          .top_k = shape->top_k,
                          .activation = shape->activation,
                          .routed = make_experts(&trial, shape, false),
                          .output_scale = shape->options & BIASES ? -0.5F : 0};
    if (shape->shared_hidden > 0) {
        args->shared = make_experts(&trial, shape, true);
    }
    for (int i = 0; shape->options & SCALES && i < 3; i++) {
        args->routed_scales[i] = hx_trial_floats(&trial, "scales", shape->experts, 0.5, 1.5);
        args->shared_scales[i] = hx_trial_floats(&trial, "shared_scale", 1, 0.5, 1.5);
    }
    if (shape->options & SHARED_GATE) {
        args->shared_gate = make_weights(&trial, HX_F32, 1, 1, shape->width, false);
    }
    make_routing(&trial, shape, &trial.call.moe);
    make_rows(&trial, shape, args);
    hx_trial_solve(&trial);
    float *spreads = hx_must_allocate(sizeof *spreads * (size_t)(shape->tokens * shape->width));
    for (int64_t token = 0; token < shape->tokens; token++) {
        expect_row(&trial, args, token, spreads + token * shape->width);
    }
    const int64_t slots = shape->tokens * shape->top_k;
    if (args->router.rows > 0 && slots > 0) {
        hx_trial_expect(&trial,
                        (hx_expectation){args->expert_ids, HX_F32, slots, .integers = true});
        hx_trial_expect_row(&trial, args->slot_weights, HX_F32, slots, 1e-4);
    }
    hx_trial_finish(&trial);
    free(spreads);
}

void hx_check_moe(const hx_session *session) {
    for (size_t i = 0; i < HX_COUNT_OF(LAYERS); i++) {
        try_layer(session, &LAYERS[i]);
    }
}
