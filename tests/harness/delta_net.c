/* The Gated DeltaNet cases. */
#include "kernel/delta_net.h"

#include <inttypes.h>
#include <string.h>

#include "kernel/ref/reference.h"
#include "trial.h"

enum {
    CYCLE = 1 << 0,
    RAGGED = 1 << 1, /* with an empty sequence, and one without a slot */
    SLOTS = 1 << 2,  /* shuffled, and spaced */
    FRESH = 1 << 3,  /* every other sequence starts afresh, in a slot full of NaN */
    NO_NORM = 1 << 4,
    EXTREME = 1 << 5, /* gates that forget all or nothing, and tokens that repeat */
    SIGMOID = 1 << 6,
    MOST_SEQUENCES = 8,
};

static const char *const OPTION_NAMES[] = {"cycle",   "ragged",  "slots",  "fresh",
                                           "no-norm", "extreme", "sigmoid"};

typedef struct delta_case {
    int64_t key_heads;
    int64_t value_heads;
    int64_t size;
    int64_t sequences;
    int64_t tokens;
    int64_t taps;
    unsigned options;
} delta_case;

/* A GPU takes up to 12 tokens in steps, and more in chunks of 16. */
static const delta_case CASES[] = {
    {1, 1, 16, 1, 0, 4, 0},
    {2, 4, 128, 1, 1, 4, CYCLE},
    {1, 3, 128, 5, 1, 4, RAGGED | SLOTS | FRESH},
    {2, 4, 128, 1, 4, 4, CYCLE | SLOTS},
    {1, 2, 128, 4, 2, 3, RAGGED | SLOTS | SIGMOID | NO_NORM},
    {3, 24, 128, 8, 1, 4, SLOTS | FRESH | EXTREME},
    {2, 6, 16, 3, 2, 4, FRESH | SIGMOID},
    {2, 4, 48, 6, 12, 3, CYCLE | RAGGED | SLOTS | FRESH | EXTREME},
    {1, 2, 64, 2, 5, 1, NO_NORM | SLOTS},
    {1, 1, 128, 1, 13, 4, 0},
    {2, 2, 32, 2, 16, 2, FRESH | NO_NORM},
    {2, 4, 16, 8, 49, 4, RAGGED | SLOTS | FRESH},
    {1, 2, 112, 7, 33, 3, CYCLE | RAGGED | FRESH | EXTREME},
    {2, 4, 80, 3, 17, 1, CYCLE | SLOTS | SIGMOID},
    {1, 2, 128, 2, 100, 4, FRESH | EXTREME},
    {1, 2, 32, 1, 3000, 4, 0},
    {16, 32, 128, 1, 1, 4, CYCLE | SLOTS},
};

static hx_matrix make_input(hx_trial *trial, const char *name, size_t variant, int64_t rows,
                            int64_t columns) {
    const hx_matrix matrix =
        hx_trial_matrix(trial, name, HX_INPUT, HX_CYCLE(hx_float_types, variant), rows, columns,
                        (hx_layout)(variant / 2 % 3));
    hx_trial_fill_matrix(trial, &matrix, rows, columns);
    return matrix;
}

static void make_sequences(hx_trial *trial, const delta_case *shape, hx_delta_net_args *args) {
    int32_t starts[MOST_SEQUENCES + 1] = {0};
    int32_t lengths[MOST_SEQUENCES];
    int32_t slots[MOST_SEQUENCES];
    hx_fill_shuffled(&trial->dice, slots, shape->sequences);
    for (int64_t i = 0; i < shape->sequences; i++) {
        const int64_t ragged[] = {shape->tokens,    1, 0, 2, (shape->tokens + 1) / 2,
                                  shape->tokens - 1};
        const int64_t tokens = shape->options & RAGGED ? HX_CYCLE(ragged, i) : shape->tokens;
        lengths[i] = (int32_t)(hx_min(tokens, shape->tokens) + i % 2);
        starts[i + 1] = starts[i] + (int32_t)hx_min(tokens, shape->tokens);
        slots[i] = shape->options & RAGGED && i == 4 ? -1 : slots[i];
    }
    const size_t bytes = sizeof(int32_t) * (size_t)shape->sequences;
    args->total_tokens = starts[shape->sequences];
    if (shape->options & RAGGED) {
        args->token_starts = hx_trial_copy(trial, "token_starts", HX_INPUT, starts, bytes + 4);
    }
    if (shape->options & SLOTS) {
        args->state_slots = hx_trial_copy(trial, "state_slots", HX_INPUT, slots, bytes);
    }
    if (shape->options & FRESH) {
        args->lengths = hx_trial_copy(trial, "lengths", HX_INPUT, lengths, bytes);
    }
}

static void make_states(hx_trial *trial, const delta_case *shape, hx_delta_net_args *args) {
    const int64_t bytes = hx_delta_net_state_bytes(args->value_heads, args->head_size);
    args->state_stride = bytes + (shape->options & SLOTS ? 48 : 0);
    args->states = hx_trial_buffer(trial, "states", HX_OUTPUT,
                                   (args->sequences - 1) * args->state_stride + bytes);
    for (int32_t sequence = 0; sequence < args->sequences; sequence++) {
        const hx_delta_run run = hx_delta_run_of(args, sequence, 0);
        if (run.memory && !run.fresh) {
            hx_fill_normal(&trial->dice, HX_F32, run.memory, bytes / 4, 0.3);
        }
    }
}

static void make_extreme(const hx_delta_net_args *args, int64_t columns) {
    static const double GATES[] = {-100, -100, 0, -100, 3000, -100, 30, -100, -100};
    for (int64_t token = 0; token < args->total_tokens; token++) {
        hx_ref_set(args->alpha.type, hx_matrix_row(&args->alpha, token), 0, HX_CYCLE(GATES, token));
        hx_ref_set(args->beta.type, hx_matrix_row(&args->beta, token), 1,
                   -HX_CYCLE(GATES, token) / 10);
        if (token % 32 > 12) {
            memcpy(hx_matrix_row(&args->qkv, token), hx_matrix_row(&args->qkv, token - 1),
                   (size_t)hx_type_bytes(args->qkv.type, columns));
        }
    }
}

static void make_args(hx_trial *trial, const delta_case *shape, size_t variant,
                      hx_delta_net_args *args) {
    const int64_t heads = shape->value_heads;
    const int64_t width = heads * shape->size;
    const int64_t columns = 2 * shape->key_heads * shape->size + width;
    *args = (hx_delta_net_args){
        .key_heads = shape->key_heads,
        .value_heads = heads,
        .head_size = shape->size,
        .key_heads_cycle = shape->options & CYCLE,
        .sequences = shape->sequences,
        .max_tokens = shape->tokens,
        .taps = shape->taps,
        .gate_activation = shape->options & SIGMOID ? HX_ACTIVATION_SIGMOID : HX_ACTIVATION_NONE,
    };
    make_sequences(trial, shape, args);
    make_states(trial, shape, args);
    const int64_t rows = args->total_tokens;
    args->qkv = make_input(trial, "qkv", variant, rows, columns);
    args->gate = make_input(trial, "gate", 2 * variant, rows, width);
    args->alpha = make_input(trial, "alpha", 4 * variant, rows, heads);
    args->beta = make_input(trial, "beta", 5 * variant, rows, heads);
    args->output =
        hx_trial_matrix(trial, "output", HX_OUTPUT, HX_CYCLE(hx_float_types, variant / 2), rows,
                        width, (hx_layout)(variant % 3));
    args->convolution = hx_trial_floats(trial, "convolution", columns * shape->taps, -1, 1);
    args->decay_biases = hx_trial_floats(trial, "decay_biases", heads, -2, 1);
    float *rates = hx_trial_floats(trial, "decay_rates", heads, -1, -0.1);
    rates[heads - 1] /= 100; /* a long memory */
    args->decay_rates = rates;
    if (!(shape->options & NO_NORM)) {
        args->norm = (hx_norm){hx_trial_floats(trial, "norm", shape->size, 0.5, 1.5), 1e-4F};
    }
    if (shape->options & EXTREME) {
        make_extreme(args, columns);
    }
}

/* Errors are float32's for a few hundred terms, and on tensor cores a few times 2^-16. */
static void expect_results(hx_trial *trial, const hx_delta_net_args *args) {
    const int64_t size = args->head_size;
    const double share = trial->session->device == HX_DEVICE_CUDA ? 2e-4 : 2e-5;
    for (int64_t token = 0; token < args->total_tokens; token++) {
        hx_trial_expect_relative(trial, hx_matrix_row(&args->output, token), args->output.type,
                                 args->value_heads * size, share);
    }
    for (int64_t i = 0; i < args->sequences * args->value_heads; i++) {
        const hx_delta_run run = hx_delta_run_of(args, (int32_t)(i / args->value_heads),
                                                 (int32_t)(i % args->value_heads));
        if (run.memory && run.tokens > 0) {
            hx_trial_expect_relative(trial, run.memory, HX_F32, size * size, share);
            hx_trial_expect_row(trial, run.history, HX_F32,
                                hx_delta_head_floats(size) - size * size, 0);
        }
    }
}

static void try_delta_net(const hx_session *session, const delta_case *shape, size_t variant) {
    hx_trial trial;
    if (!hx_trial_begin(&trial, session, shape->tokens < 50 && shape->value_heads < 8,
                        "small/delta-net/heads=%" PRId64 "+%" PRId64 "/size=%" PRId64 "/%" PRId64
                        "x%" PRId64 "/taps=%" PRId64 "/%s%s",
                        shape->key_heads, shape->value_heads, shape->size, shape->sequences,
                        shape->tokens, shape->taps, variant ? "mixed" : "F32",
                        hx_option_names(shape->options, OPTION_NAMES))) {
        return;
    }
    trial.call.operation = HX_CALL_DELTA_NET;
    make_args(&trial, shape, variant, &trial.call.delta_net);
    hx_trial_solve(&trial);
    expect_results(&trial, &trial.call.delta_net);
    hx_trial_finish(&trial);
}

void hx_check_delta_net(const hx_session *session) {
    for (size_t i = 0; i < HX_COUNT_OF(CASES); i++) {
        try_delta_net(session, &CASES[i], 0);
        if (CASES[i].tokens > 0 && CASES[i].tokens < 50) {
            try_delta_net(session, &CASES[i], i);
        }
    }
}
