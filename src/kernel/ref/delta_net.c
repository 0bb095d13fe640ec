/* Gated DeltaNet, a token at a time. The recurrent state is float64 until the call ends. */
#include <math.h>
#include <string.h>

#include "kernel/delta_net.h"
#include "kernel/ref/reference.h"

typedef struct head_state {
    double memory[HX_DELTA_MAX_SIZE][HX_DELTA_MAX_SIZE];             /* [value][key] */
    double inputs[HX_DELTA_TAPS][HX_DELTA_PARTS][HX_DELTA_MAX_SIZE]; /* oldest first */
} head_state;

static void exchange(double *own, float *stored, bool storing) {
    if (storing) {
        *stored = (float)*own;
    } else {
        *own = *stored;
    }
}

static void exchange_state(head_state *state, const hx_delta_run *run, int64_t size, bool storing) {
    for (int64_t i = 0; i < size * size; i++) {
        const int64_t value = i / (size * HX_DELTA_STRIP) * HX_DELTA_STRIP + i % HX_DELTA_STRIP;
        exchange(&state->memory[value][i / HX_DELTA_STRIP % size], run->memory + i, storing);
    }
    for (int64_t i = 0; i < size * HX_DELTA_HISTORY * HX_DELTA_PARTS; i++) {
        exchange(&state->inputs[1 + i / size / HX_DELTA_PARTS][i / size % HX_DELTA_PARTS][i % size],
                 run->history + i, storing);
    }
}

static void convolve(const hx_delta_net_args *args, head_state *state, int32_t head, int64_t token,
                     double mixed[HX_DELTA_PARTS][HX_DELTA_MAX_SIZE]) {
    memmove(state->inputs[0], state->inputs[1], HX_DELTA_HISTORY * sizeof state->inputs[0]);
    const int64_t ratio = args->value_heads / args->key_heads;
    const int64_t key_head = args->key_heads_cycle ? head % args->key_heads : head / ratio;
    const int64_t heads[] = {key_head, args->key_heads + key_head, 2 * args->key_heads + head};
    for (int part = 0; part < HX_DELTA_PARTS; part++) {
        for (int64_t i = 0; i < args->head_size; i++) {
            const int64_t column = heads[part] * args->head_size + i;
            state->inputs[HX_DELTA_HISTORY][part][i] = hx_ref_element(&args->qkv, token, column);
            double sum = 0;
            for (int64_t back = 0; back < args->taps; back++) {
                sum += state->inputs[HX_DELTA_HISTORY - back][part][i] *
                       args->convolution[(column + 1) * args->taps - 1 - back];
            }
            mixed[part][i] = hx_ref_activate(HX_ACTIVATION_SILU, sum, 1);
        }
    }
}

static void set_length(double *x, int64_t size, double length) {
    const double factor = length / sqrt(hx_ref_dot(x, x, size) + HX_DELTA_EPSILON);
    for (int64_t i = 0; i < size; i++) {
        x[i] *= factor;
    }
}

static void step(const hx_delta_net_args *args, head_state *state, int32_t head, int64_t token,
                 double *output) {
    const int64_t size = args->head_size;
    double mixed[HX_DELTA_PARTS][HX_DELTA_MAX_SIZE] = {{0}};
    convolve(args, state, head, token, mixed);
    const double *key = mixed[HX_DELTA_K];
    set_length(mixed[HX_DELTA_Q], size, 1 / sqrt((double)size));
    set_length(mixed[HX_DELTA_K], size, 1);
    const double drive = hx_ref_element(&args->alpha, token, head) + args->decay_biases[head];
    const double decay = exp(args->decay_rates[head] * (drive > 40 ? drive : log1p(exp(drive))));
    const double beta = 1 / (1 + exp(-hx_ref_element(&args->beta, token, head)));
    for (int64_t value = 0; value < size; value++) {
        double *column = state->memory[value];
        const double error = mixed[HX_DELTA_V][value] - decay * hx_ref_dot(key, column, size);
        for (int64_t i = 0; i < size; i++) {
            column[i] = decay * column[i] + key[i] * beta * error;
        }
        output[value] = hx_ref_dot(mixed[HX_DELTA_Q], column, size);
    }
    hx_ref_normalize(&args->norm, output, size);
    for (int64_t i = 0; i < size; i++) {
        const double gate = hx_ref_element(&args->gate, token, head * size + i);
        output[i] = hx_ref_activate(args->gate_activation, gate, output[i]);
    }
}

static void run_head(const hx_delta_net_args *args, head_state *state, int32_t sequence,
                     int32_t head) {
    const hx_delta_run run = hx_delta_run_of(args, sequence, head);
    const int64_t size = args->head_size;
    memset(state, 0, sizeof *state);
    if (run.memory && !run.fresh) {
        exchange_state(state, &run, size, false);
    }
    for (int64_t token = run.first; token < run.first + run.tokens; token++) {
        double output[HX_DELTA_MAX_SIZE] = {0};
        if (run.memory) {
            step(args, state, head, token, output);
        }
        const hx_delta_run checkpoint = hx_delta_checkpoint(args, run, token, head);
        if (run.memory && checkpoint.memory) {
            exchange_state(state, &checkpoint, size, true);
        }
        char *row = hx_matrix_row(&args->output, token);
        hx_ref_write(args->output.type, output, row + hx_type_bytes(args->output.type, head * size),
                     size);
    }
    if (run.memory && run.tokens > 0) {
        exchange_state(state, &run, size, true);
    }
}

hx_status hx_ref_delta_net(hx_queue *queue, const hx_delta_net_args *args) {
    hx_arena arena = queue->workspace;
    head_state *state = HX_ARENA_ARRAY(&arena, head_state, 1);
    HX_TRY(hx_queue_claim(queue, &arena));
    for (int32_t sequence = 0; sequence < args->sequences; sequence++) {
        for (int32_t head = 0; head < args->value_heads; head++) {
            run_head(args, state, sequence, head);
        }
    }
    return HX_OK;
}
