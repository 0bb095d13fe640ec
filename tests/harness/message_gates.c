/* The cases of message gates. */
#include <inttypes.h>
#include <math.h>

#include "trial.h"

typedef struct gates_case {
    int64_t tokens, width, rank, count;
    bool exact;
} gates_case;

/* A GPU has kernels of its own for up to 8 tokens, and a rank of up to 64. */
static const gates_case CASES[] = {
    {1, 2304, 64, 3}, {8, 260, 12, 2},       {3, 4096, 64, 1}, {9, 256, 64, 3},
    {70, 260, 8, 1},  {1, 256, 32, 2, true}, {2, 128, 96, 1},
};

static hx_weights make_weights(hx_trial *trial, const char *name, int64_t rows, int64_t columns) {
    const double most = 2 / sqrt((double)columns);
    return (hx_weights){hx_trial_floats(trial, name, rows * columns, -most, most), HX_F32, rows};
}

static void try_gates(const hx_session *session, const gates_case *shape) {
    const int64_t tokens = shape->tokens, width = shape->width, rank = shape->rank;
    hx_trial trial;
    if (!hx_trial_begin(&trial, session, width < 1000,
                        "small/gates/%" PRId64 "x%" PRId64 "/rank=%" PRId64 "/count=%" PRId64 "%s",
                        tokens, width, rank, shape->count, shape->exact ? "/exact" : "")) {
        return;
    }
    const int64_t scratch_floats = tokens * hx_gate_scratch_floats(width, rank);
    trial.call.operation = HX_CALL_GATE_MESSAGES;
    hx_gate_messages_args *args = &trial.call.gate_messages;
    *args = (hx_gate_messages_args){
        .tokens = tokens,
        .width = width,
        .rank = rank,
        .norm = {hx_trial_floats(&trial, "norm", width, 0.5, 1.5), 0.1F},
        .count = shape->count,
        .scratch = HX_TRIAL_ARRAY(&trial, "scratch", HX_OUTPUT, float, scratch_floats),
        .exact = shape->exact,
    };
    hx_fill_normal(&trial.dice, HX_F32, args->scratch, scratch_floats, 1e30);
    for (hx_message_gate *gate = args->gates; gate < args->gates + args->count; gate++) {
        float *pairs = hx_trial_floats(&trial, "pairs", 2 * tokens * width, -3, 3);
        hx_fill_normal(&trial.dice, HX_F32, pairs, width, 0.2); /* its norm is not its message's */
        gate->pairs = pairs;
        gate->down = make_weights(&trial, "down", rank, 2 * width);
        gate->forget = make_weights(&trial, "forget", width, rank);
        gate->gain = make_weights(&trial, "gain", width, rank);
        gate->output = HX_TRIAL_ARRAY(&trial, "output", HX_OUTPUT, float, tokens *width);
    }
    hx_trial_solve(&trial);
    for (int64_t i = 0; i < args->count * tokens; i++) { /* float32's error, for 8,192 terms */
        hx_trial_expect_relative(&trial, args->gates[i / tokens].output + i % tokens * width,
                                 HX_F32, width, 1e-5);
    }
    hx_trial_expect_row(&trial, args->scratch, HX_F32, scratch_floats, INFINITY);
    hx_trial_finish(&trial);
}

void hx_check_message_gates(const hx_session *session) {
    for (size_t i = 0; i < HX_COUNT_OF(CASES); i++) {
        try_gates(session, &CASES[i]);
    }
}
