/* Matmul, one column of the output at a time, so that each row of weights is decoded once. */
#include <math.h>
#include <string.h>

#include "kernel/ref/reference.h"

enum { NO_SLOT = -1 };

typedef struct matmul {
    const hx_matmul_args *args;
    int64_t slots;
    int64_t *first_slot; /* [experts]: where the chain of an expert's slots starts */
    int64_t *next_slot;  /* [slots] */
    double *inputs;      /* [input rows, columns], normalized */
    double *weight_row;  /* [columns] */
    double *results;     /* [slots] */
    double *up_results;  /* [slots] */
} matmul;

static int64_t expert_of(const hx_matmul_args *args, int64_t slot) {
    return args->expert_ids ? args->expert_ids[slot] : 0;
}

static int64_t place_of(const hx_matmul_args *args, int64_t expert) {
    return args->expert_map ? args->expert_map[expert] : expert;
}

static bool is_used(const hx_matmul_args *args, int64_t slot) {
    const int64_t expert = expert_of(args, slot);
    return expert >= 0 && expert < args->experts && place_of(args, expert) >= 0 &&
           place_of(args, expert) < args->local_experts;
}

static int64_t input_row_of(const hx_matmul_args *args, int64_t slot) {
    return args->input_per_slot ? slot : slot / args->top_k;
}

static void chain_slots(const matmul *job) {
    for (int64_t expert = 0; expert < job->args->experts; expert++) {
        job->first_slot[expert] = NO_SLOT;
    }
    for (int64_t slot = 0; slot < job->slots; slot++) {
        if (is_used(job->args, slot)) {
            job->next_slot[slot] = job->first_slot[expert_of(job->args, slot)];
            job->first_slot[expert_of(job->args, slot)] = slot;
        }
    }
}

/* One row of a part, for every slot. */
static void multiply(const matmul *job, const hx_weights *weights, int64_t row, double *results) {
    const hx_matmul_args *args = job->args;
    const char *data =
        (const char *)weights->data + row * hx_type_bytes(weights->type, args->columns);
    for (int64_t slot = 0; slot < job->slots; slot++) {
        results[slot] = 0;
    }
    for (int64_t expert = 0; expert < args->experts; expert++) {
        if (job->first_slot[expert] == NO_SLOT) {
            continue;
        }
        const int64_t place = place_of(args, expert);
        hx_ref_read(weights->type, data + place * weights->expert_stride, job->weight_row,
                    args->columns);
        const double bias = weights->bias ? weights->bias[place * weights->rows + row] : 0;
        for (int64_t slot = job->first_slot[expert]; slot != NO_SLOT; slot = job->next_slot[slot]) {
            const double *input = job->inputs + input_row_of(args, slot) * args->columns;
            results[slot] = hx_ref_dot(job->weight_row, input, args->columns) + bias;
        }
    }
}

static double weighted_sum(const matmul *job, int64_t token) {
    const hx_matmul_args *args = job->args;
    double sum = 0;
    for (int64_t slot = token * args->top_k; slot < (token + 1) * args->top_k; slot++) {
        sum += is_used(args, slot) ? args->slot_weights[slot] * job->results[slot] : 0;
    }
    return sum;
}

static void write_column(const matmul *job, int64_t column) {
    const hx_matmul_args *args = job->args;
    const int64_t rows = args->slot_weights ? args->tokens : job->slots;
    for (int64_t row = 0; row < rows; row++) {
        char *output = hx_matrix_row(&args->output, row);
        const double result = args->slot_weights ? weighted_sum(job, row) : job->results[row];
        const double before = args->accumulate ? hx_ref_get(args->output.type, output, column) : 0;
        hx_ref_set(args->output.type, output, column, before + args->output_scale * result);
    }
}

static void run_gated(const matmul *job) {
    const hx_matmul_args *args = job->args;
    for (int64_t row = 0; row < args->weights[0].rows; row++) {
        multiply(job, &args->weights[0], row, job->results);
        multiply(job, &args->weights[1], row, job->up_results);
        for (int64_t slot = 0; slot < job->slots; slot++) {
            job->results[slot] =
                hx_ref_activate(args->activation, job->results[slot], job->up_results[slot]);
        }
        write_column(job, row);
    }
}

static void run_side_by_side(const matmul *job) {
    int64_t column = 0;
    for (int part = 0; part < hx_matmul_parts(job->args); part++) {
        const hx_weights *weights = &job->args->weights[part];
        for (int64_t row = 0; row < weights->rows; row++) {
            multiply(job, weights, row, job->results);
            write_column(job, column++);
        }
    }
}

static int64_t input_rows_of(const matmul *job) {
    return job->args->input_per_slot ? job->slots : job->args->tokens;
}

void hx_ref_plan_matmul(const hx_queue *queue, hx_matmul_plan *plan, hx_arena *arena) {
    (void)queue;
    const hx_matmul_args *args = &plan->args;
    matmul job = {.args = args, .slots = args->tokens * args->top_k};
    job.first_slot = HX_ARENA_ARRAY(arena, int64_t, args->experts);
    job.next_slot = HX_ARENA_ARRAY(arena, int64_t, job.slots);
    job.inputs = HX_ARENA_ARRAY(arena, double, (input_rows_of(&job) * args->columns));
    job.weight_row = HX_ARENA_ARRAY(arena, double, args->columns);
    job.results = HX_ARENA_ARRAY(arena, double, job.slots);
    job.up_results = HX_ARENA_ARRAY(arena, double, job.slots);
    memcpy(plan->job, &job, sizeof job);
}

hx_status hx_ref_run_matmul(hx_queue *queue, const hx_matmul_plan *plan) {
    (void)queue;
    const hx_matmul_args *args = &plan->args;
    matmul job;
    memcpy(&job, plan->job, sizeof job);
    chain_slots(&job);
    for (int64_t row = 0; row < input_rows_of(&job); row++) {
        double *input = job.inputs + row * args->columns;
        hx_ref_read(args->input.type, hx_matrix_row(&args->input, row), input, args->columns);
        hx_ref_normalize(&args->input_norm, input, args->columns);
    }
    if (args->activation == HX_ACTIVATION_NONE) {
        run_side_by_side(&job);
    } else {
        run_gated(&job);
    }
    return HX_OK;
}
