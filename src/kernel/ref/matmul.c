/* Matmul, one column of the output at a time, so that each row of weights is decoded once. A pair
 * is a token-expert pair, which kernels.h calls a slot. */
#include <math.h>
#include <string.h>

#include "kernel/ref/reference.h"

enum { NO_PAIR = -1 };

typedef struct matmul {
    const hx_matmul_args *args;
    int64_t pairs;
    int64_t *first_pair; /* [experts]: where the chain of an expert's pairs starts */
    int64_t *next_pair;  /* [pairs] */
    double *inputs;      /* [input rows, columns], normalized */
    double *weight_row;  /* [columns] */
    double *results;     /* [pairs] */
    double *up_results;  /* [pairs] */
} matmul;

static int64_t expert_of(const hx_matmul_args *args, int64_t pair) {
    return args->expert_ids ? args->expert_ids[pair] : 0;
}

static int64_t place_of(const hx_matmul_args *args, int64_t expert) {
    return args->expert_map ? args->expert_map[expert] : expert;
}

static bool is_used(const hx_matmul_args *args, int64_t pair) {
    const int64_t expert = expert_of(args, pair);
    return expert >= 0 && expert < args->experts && place_of(args, expert) >= 0 &&
           place_of(args, expert) < args->local_experts;
}

static int64_t input_row_of(const hx_matmul_args *args, int64_t pair) {
    return args->input_per_slot ? pair : pair / args->top_k;
}

static void chain_pairs(const matmul *job) {
    for (int64_t expert = 0; expert < job->args->experts; expert++) {
        job->first_pair[expert] = NO_PAIR;
    }
    for (int64_t pair = 0; pair < job->pairs; pair++) {
        if (is_used(job->args, pair)) {
            job->next_pair[pair] = job->first_pair[expert_of(job->args, pair)];
            job->first_pair[expert_of(job->args, pair)] = pair;
        }
    }
}

/* One row of a part, for every pair. */
static void multiply(const matmul *job, int part, int64_t row, double *results) {
    const hx_matmul_args *args = job->args;
    const hx_weights *weights = &args->weights[part];
    const char *data =
        (const char *)weights->data + row * hx_type_bytes(weights->type, args->columns);
    for (int64_t pair = 0; pair < job->pairs; pair++) {
        results[pair] = 0;
    }
    for (int64_t expert = 0; expert < args->experts; expert++) {
        if (job->first_pair[expert] == NO_PAIR) {
            continue;
        }
        const int64_t place = place_of(args, expert);
        hx_ref_read(weights->type, data + place * weights->expert_stride, job->weight_row,
                    args->columns);
        const double scale = args->weight_scales[part] ? args->weight_scales[part][place] : 1;
        const double bias = weights->bias ? weights->bias[place * weights->rows + row] : 0;
        for (int64_t pair = job->first_pair[expert]; pair != NO_PAIR; pair = job->next_pair[pair]) {
            const double *input = job->inputs + input_row_of(args, pair) * args->columns;
            results[pair] = scale * hx_ref_dot(job->weight_row, input, args->columns) + bias;
        }
    }
}

static double weighted_sum(const matmul *job, int64_t token) {
    const hx_matmul_args *args = job->args;
    double sum = 0;
    for (int64_t pair = token * args->top_k; pair < (token + 1) * args->top_k; pair++) {
        sum += is_used(args, pair) ? args->slot_weights[pair] * job->results[pair] : 0;
    }
    return sum;
}

static void write_column(const matmul *job, int64_t column) {
    const hx_matmul_args *args = job->args;
    const int64_t rows = args->slot_weights ? args->tokens : job->pairs;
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
        multiply(job, 0, row, job->results);
        multiply(job, 1, row, job->up_results);
        for (int64_t pair = 0; pair < job->pairs; pair++) {
            job->results[pair] =
                hx_ref_activate(args->activation, job->results[pair], job->up_results[pair]);
        }
        write_column(job, row);
    }
}

static void run_side_by_side(const matmul *job) {
    int64_t column = 0;
    for (int part = 0; part < hx_matmul_parts(job->args); part++) {
        for (int64_t row = 0; row < job->args->weights[part].rows; row++) {
            multiply(job, part, row, job->results);
            write_column(job, column++);
        }
    }
}

static int64_t input_rows_of(const matmul *job) {
    return job->args->input_per_slot ? job->pairs : job->args->tokens;
}

void hx_ref_plan_matmul(const hx_queue *queue, hx_matmul_plan *plan, hx_arena *arena) {
    (void)queue;
    const hx_matmul_args *args = &plan->args;
    matmul job = {.args = args, .pairs = args->tokens * args->top_k};
    job.first_pair = HX_ARENA_ARRAY(arena, int64_t, args->experts);
    job.next_pair = HX_ARENA_ARRAY(arena, int64_t, job.pairs);
    job.inputs = HX_ARENA_ARRAY(arena, double, (input_rows_of(&job) * args->columns));
    job.weight_row = HX_ARENA_ARRAY(arena, double, args->columns);
    job.results = HX_ARENA_ARRAY(arena, double, job.pairs);
    job.up_results = HX_ARENA_ARRAY(arena, double, job.pairs);
    memcpy(plan->job, &job, sizeof job);
}

hx_status hx_ref_run_matmul(hx_queue *queue, const hx_matmul_plan *plan) {
    (void)queue;
    const hx_matmul_args *args = &plan->args;
    matmul job;
    memcpy(&job, plan->job, sizeof job);
    chain_pairs(&job);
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
