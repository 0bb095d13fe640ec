/* How far a correct matmul may be from the exact one.
 *
 * Rounding errors are independent, so their variances add. A bound on the worst case would grow
 * with the row until it hid real faults. */
#include <math.h>
#include <stdlib.h>

#include "kernel/ref/reference.h"
#include "matmul.h"

enum {
    GROUP = 32,       /* values whose sizes are summed up together */
    WIDEST_BLOCK = 8, /* groups of 8-bit activations that may share a scale */
};

typedef struct model {
    const hx_trial *trial;
    const hx_matmul_args *args;
    bool lossless;
    int64_t slots;
    int64_t groups;
    int64_t width;        /* of all parts side by side */
    double *mean_squares; /* [input rows, groups] */
    double *step_noise;   /* likewise: the variance from rounding to 8 bits */
    double *variances;    /* [slots, width] */
} model;

static double *new_doubles(int64_t count) {
    return hx_must_allocate(sizeof(double) * (size_t)count);
}

static void sum_group_squares(const double *values, int64_t count, double *sums) {
    for (int64_t start = 0; start < count; start += GROUP) {
        sums[start / GROUP] =
            hx_ref_dot(values + start, values + start, hx_min(count - start, GROUP));
    }
}

static void describe_input(const model *noise, int64_t row, double *values) {
    const hx_matmul_args *args = noise->args;
    hx_ref_read(args->input.type, hx_matrix_row(&args->input, row), values, args->columns);
    hx_ref_normalize(&args->input_norm, values, args->columns);
    double *mean_squares = noise->mean_squares + row * noise->groups;
    sum_group_squares(values, args->columns, mean_squares);
    double step = 0;
    for (int64_t group = 0; group < noise->groups; group++) {
        const int64_t start = group * GROUP;
        if (group % WIDEST_BLOCK == 0) {
            step = 0;
            for (int64_t i = start; i < hx_min(start + GROUP * WIDEST_BLOCK, args->columns); i++) {
                step = fabs(values[i]) > 127 * step ? fabs(values[i]) / 127 : step;
            }
        }
        mean_squares[group] /= (double)hx_min(args->columns - start, GROUP);
        noise->step_noise[row * noise->groups + group] = step * step / 12;
    }
}

/* The relative error of one product: from float32 sums, and from narrower operands. The CPU may
 * only hold an input as the sum of two BF16 values, against BF16 weights. A GPU's tensor cores may
 * take 16-bit operands, except for F32 weights. */
static double product_error(const model *noise, hx_type type) {
    const double sums = hx_rounding_of(HX_F32) * (4 + sqrt((double)noise->args->columns));
    const double bf16 = hx_rounding_of(HX_BF16);
    if (noise->trial->session->device != HX_DEVICE_CUDA) {
        return sums + (type == HX_BF16 ? bf16 * bf16 / 2 : 0);
    }
    const bool in_f16 = type == HX_F16 && noise->args->input.type != HX_BF16;
    return sums + (type == HX_F32 ? 0 : in_f16 ? hx_rounding_of(HX_F16) : bf16);
}

/* For each row of an expert, the sum of squares of each group. */
static void describe_expert(const model *noise, const hx_weights *weights, int64_t expert,
                            double *squares) {
    const float *scales = noise->args->weight_scales[weights - noise->args->weights];
    const int64_t columns = noise->args->columns;
    const int64_t row_bytes = hx_type_bytes(weights->type, columns);
    const char *data = (const char *)weights->data +
                       expert * hx_max(weights->expert_stride, weights->rows * row_bytes);
    double *values = new_doubles(columns);
    for (int64_t row = 0; row < weights->rows; row++) {
        hx_ref_read(weights->type, data + row * row_bytes, values, columns);
        for (int64_t i = 0; scales && i < columns; i++) {
            values[i] *= scales[expert];
        }
        sum_group_squares(values, columns, squares + row * noise->groups);
    }
    free(values);
}

static void add_part(const model *noise, const hx_weights *weights, int64_t first_column) {
    const hx_matmul_args *args = noise->args;
    const double relative = product_error(noise, weights->type);
    const bool stepped = !hx_type_is_float(weights->type) && !noise->lossless;
    const double bias_error = weights->bias ? hx_rounding_of(HX_F32) : 0;
    double *squares = new_doubles(weights->rows * noise->groups);
    double *input_noise = new_doubles(noise->groups);
    for (int64_t expert = 0; expert < args->experts; expert++) {
        bool described = false;
        for (int64_t slot = 0; slot < noise->slots; slot++) {
            if (args->expert_ids && args->expert_ids[slot] != expert) {
                continue;
            }
            if (!described) {
                describe_expert(noise, weights, expert, squares);
                described = true;
            }
            const int64_t at = (args->input_per_slot ? slot : slot / args->top_k) * noise->groups;
            for (int64_t group = 0; group < noise->groups; group++) {
                input_noise[group] = relative * relative * noise->mean_squares[at + group] +
                                     (stepped ? noise->step_noise[at + group] : 0);
            }
            for (int64_t row = 0; row < weights->rows; row++) {
                noise->variances[slot * noise->width + first_column + row] =
                    hx_ref_dot(squares + row * noise->groups, input_noise, noise->groups) +
                    bias_error * bias_error;
            }
        }
    }
    free(input_noise);
    free(squares);
}

/* Carries the variances of gate and up through activation(gate) * up, into the first half. No
 * activation in the cases is steeper than 1.13, or larger than its argument. */
static void pass_through_gate(const model *noise) {
    float *halves = hx_must_allocate(sizeof *halves * (size_t)(noise->slots * noise->width));
    hx_call plain = noise->trial->call;
    plain.matmul.activation = HX_ACTIVATION_NONE;
    plain.matmul.slot_weights = NULL;
    plain.matmul.output = (hx_matrix){.data = halves, .type = HX_F32};
    plain.matmul.output_scale = 1;
    plain.matmul.accumulate = false;
    hx_call_run_on_host(noise->trial->session->reference, &plain);
    const int64_t half = noise->width / 2;
    for (int64_t slot = 0; slot < noise->slots; slot++) {
        for (int64_t at = slot * noise->width; at < slot * noise->width + half; at++) {
            const double gate = halves[at];
            const double up = fabsf(halves[at + half]) +
                              (double)(noise->args->activation == HX_ACTIVATION_CLAMPED_SILU);
            const double of_gate = 1.13 * 1.13 * noise->variances[at];
            const double of_up = noise->variances[at + half];
            const double of_exponential = 0x1p-21 * gate * up;
            noise->variances[at] =
                of_gate * (up * up + of_up) + of_up * gate * gate + of_exponential * of_exponential;
        }
    }
    free(halves);
}

static float *output_spreads(const model *noise) {
    const hx_matmul_args *args = noise->args;
    const int64_t summed = args->slot_weights ? args->top_k : 1;
    const int64_t width = hx_matmul_width(args);
    const double addition_error = args->accumulate ? 2 * hx_rounding_of(HX_F32) : 0;
    float *spreads = hx_must_allocate(sizeof *spreads * (size_t)(noise->slots / summed * width));
    for (int64_t row = 0; row < noise->slots / summed; row++) {
        for (int64_t column = 0; column < width; column++) {
            double variance = 0;
            for (int64_t slot = row * summed; slot < (row + 1) * summed; slot++) {
                const double weight = args->slot_weights ? args->slot_weights[slot] : 1;
                variance += weight * weight * noise->variances[slot * noise->width + column];
            }
            spreads[row * width + column] =
                (float)(fabsf(args->output_scale) * sqrt(variance) + addition_error);
        }
    }
    return spreads;
}

float *hx_matmul_noise(const hx_trial *trial, bool lossless) {
    const hx_matmul_args *args = &trial->call.matmul;
    model noise = {
        .trial = trial,
        .args = args,
        .lossless = lossless,
        .slots = args->tokens * args->top_k,
        .groups = hx_ceil_div(args->columns, GROUP),
        .width = args->weights[0].rows + args->weights[1].rows + args->weights[2].rows,
    };
    const int64_t input_rows = args->input_per_slot ? noise.slots : args->tokens;
    noise.mean_squares = new_doubles(input_rows * noise.groups);
    noise.step_noise = new_doubles(input_rows * noise.groups);
    noise.variances = new_doubles(noise.slots * noise.width);
    double *values = new_doubles(args->columns);
    for (int64_t row = 0; row < input_rows; row++) {
        describe_input(&noise, row, values);
    }
    int64_t column = 0;
    for (int part = 0; part < hx_matmul_parts(args); part++) {
        add_part(&noise, &args->weights[part], column);
        column += args->weights[part].rows;
    }
    if (args->activation != HX_ACTIVATION_NONE) {
        pass_through_gate(&noise);
    }
    float *spreads = output_spreads(&noise);
    free(values);
    free(noise.variances);
    free(noise.step_noise);
    free(noise.mean_squares);
    return spreads;
}
