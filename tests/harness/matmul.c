/* Building a matmul case. */
#include "matmul.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernel/ref/reference.h"

static const char *const OPTION_NAMES[] = {
    "silu",     "gelu",     "norm",     "bias",   "scale",     "accumulate",
    "per-slot", "weighted", "unused",   "twice",  "staircase", "spaced",
    "far",      "outliers", "lossless", "clamps", "mapped",    "weight-scales",
};

/* Real weights fill the range of these formats, and their scales bring them back. */
static double gain_of(hx_type type) {
    return hx_type_needs_scale(type) ? 512 : 1;
}

static hx_weights make_weights(hx_trial *trial, const hx_matmul_case *shape, int part) {
    const int64_t experts = hx_max(shape->experts, 1);
    hx_weights weights = {.type = shape->types[part], .rows = shape->rows[part]};
    const int64_t values = weights.rows * shape->columns;
    const int64_t bytes = hx_type_bytes(weights.type, values);
    char *data = NULL;
    if (shape->options & HX_FAR_EXPERTS) {
        weights.expert_stride = (int64_t)3 << 29;
        data = hx_trial_sparse_input(
            trial, "weights",
            (hx_extent){(size_t)experts, (size_t)bytes, (size_t)weights.expert_stride});
    } else {
        const bool spaced = shape->options & HX_SPACED_EXPERTS;
        weights.expert_stride = spaced ? hx_round_up(bytes, 16) + 48 : 0;
        data = hx_trial_buffer(trial, "weights", HX_INPUT,
                               (experts - 1) * hx_max(weights.expert_stride, bytes) + bytes);
    }
    for (int64_t expert = 0; expert < experts; expert++) {
        hx_fill_weights(&trial->dice, weights.type,
                        data + expert * hx_max(weights.expert_stride, bytes), values,
                        (shape->options & HX_WITH_CLAMPS ? 4 : 1) * gain_of(weights.type) /
                            sqrt((double)shape->columns));
    }
    weights.data = data;
    /* As in real models, not every part has one. */
    if (shape->options & HX_WITH_BIAS && (part != 1 || shape->tokens % 2 == 1)) {
        weights.bias = hx_trial_floats(trial, "bias", experts * weights.rows, -1, 1);
    }
    return weights;
}

static void pick_staircase(hx_dice *dice, int32_t *ids, int64_t slots) {
    hx_fill_shuffled(dice, ids, slots);
    for (int64_t slot = 0; slot < slots; slot++) {
        ids[slot] = (int32_t)((1 + sqrt(1 + 8.0 * ids[slot])) / 2);
    }
}

/* Distinct for each token. Their first choices favour the last experts, so loads are uneven. */
static void pick_experts(hx_dice *dice, const hx_matmul_case *shape, int32_t *ids) {
    int32_t *order = hx_must_allocate(sizeof *order * (size_t)shape->experts);
    hx_fill_shuffled(dice, order, shape->experts);
    for (int64_t slot = 0; slot < shape->tokens * shape->top_k; slot++) {
        const int64_t taken = slot % shape->top_k % shape->experts;
        int64_t pick = taken + hx_roll_below(dice, shape->experts - taken);
        const bool favours_last = taken == 0 && (slot == 0 || hx_roll_below(dice, 4) == 0);
        for (int64_t i = 0; favours_last && i < shape->experts; i++) {
            pick = order[i] == shape->experts - 1 ? i : pick;
        }
        ids[slot] = order[pick];
        order[pick] = order[taken];
        order[taken] = ids[slot];
    }
    free(order);
}

static const int32_t *make_ids(hx_trial *trial, const hx_matmul_case *shape) {
    const int64_t slots = shape->tokens * shape->top_k;
    const int32_t unused[] = {-1, -1, (int32_t)shape->experts, INT32_MAX, INT32_MIN};
    int32_t *ids = HX_TRIAL_ARRAY(trial, "expert_ids", HX_INPUT, int32_t, slots);
    if (shape->options & HX_STAIRCASE) {
        pick_staircase(&trial->dice, ids, slots);
    } else {
        pick_experts(&trial->dice, shape, ids);
    }
    for (int64_t slot = 0; slot < slots; slot++) {
        if (shape->options & HX_NAMED_TWICE && slot % shape->top_k == 1) {
            ids[slot] = ids[slot - 1];
        }
        /* Every fourth token has no expert at all. */
        if (shape->options & HX_UNUSED_SLOTS && (slot % 3 == 1 || slot / shape->top_k % 4 == 2)) {
            ids[slot] = HX_PICK(&trial->dice, unused);
        }
    }
    return ids;
}

static void draw_input(hx_dice *dice, const hx_matmul_case *shape, int64_t row, double *values) {
    const int64_t columns = shape->columns;
    if (shape->options & HX_LOSSLESS) {
        for (int64_t i = 0; i < columns; i++) {
            const int64_t extreme = hx_roll_below(dice, 2) ? 127 : -127;
            values[i] =
                (double)(i % 16 == row % 16 ? extreme : hx_roll_below(dice, 255) - 127) / 64;
        }
        return;
    }
    /* Blocks and rows differ in size, down to all zeros, so that mixing up scales shows. */
    const double row_size = row % 23 == 6 ? 0 : hx_roll_between(dice, 0.5, 2);
    double size = 0;
    for (int64_t i = 0; i < columns; i++) {
        if (i % 32 == 0) {
            size = i > 0 && hx_roll_below(dice, 16) == 0 ? 0 : hx_roll_between(dice, 0.6, 1.4);
        }
        values[i] = row_size * size * hx_roll_normal(dice);
    }
    if (shape->options & HX_OUTLIERS && row % 3 != 1) {
        const int64_t start = 32 * hx_roll_below(dice, hx_ceil_div(columns, 32));
        for (int64_t i = start; i < hx_min(start + (row % 3 == 0 ? 32 : 1), columns); i++) {
            values[i] = hx_roll_between(dice, 3000, 9000);
        }
    }
}

static bool is_input_used(const hx_matmul_args *args, int64_t row) {
    const int64_t slots = args->input_per_slot ? 1 : args->top_k;
    bool used = !args->expert_ids;
    for (int64_t slot = row * slots; !used && slot < (row + 1) * slots; slot++) {
        used = args->expert_ids[slot] >= 0 && args->expert_ids[slot] < args->experts;
    }
    return used;
}

static void make_input(hx_trial *trial, const hx_matmul_case *shape, hx_matmul_args *args) {
    const int64_t rows = args->tokens * (args->input_per_slot ? args->top_k : 1);
    args->input = hx_trial_matrix(trial, "input", HX_INPUT, shape->input_type, rows, args->columns,
                                  shape->layout);
    double *values = hx_must_allocate(sizeof *values * (size_t)args->columns);
    for (int64_t row = 0; row < rows; row++) {
        if (is_input_used(args, row)) {
            draw_input(&trial->dice, shape, row, values);
            hx_ref_write(args->input.type, values, hx_matrix_row(&args->input, row), args->columns);
        }
    }
    free(values);
    if (shape->options & HX_WITH_NORM) {
        args->input_norm =
            (hx_norm){hx_trial_floats(trial, "input_norm", args->columns, 0.5, 1.5), 0.05F};
    }
}

static void make_args(hx_trial *trial, const hx_matmul_case *shape, hx_matmul_args *args) {
    *args = (hx_matmul_args){
        .activation = shape->options & HX_WITH_SILU     ? HX_ACTIVATION_SILU
                      : shape->options & HX_WITH_GELU   ? HX_ACTIVATION_GELU
                      : shape->options & HX_WITH_CLAMPS ? HX_ACTIVATION_CLAMPED_SILU
                                                        : HX_ACTIVATION_NONE,
        .columns = shape->columns,
        .experts = hx_max(shape->experts, 1),
        .tokens = shape->tokens,
        .input_per_slot = shape->options & HX_PER_SLOT,
        .top_k = hx_max(shape->top_k, 1),
        .output_scale = shape->options & HX_WITH_SCALE ? -0.22F : 1,
        .accumulate = shape->options & HX_ACCUMULATE,
    };
    for (int part = 0; part < HX_MATMUL_MAX_PARTS && shape->rows[part] > 0; part++) {
        args->weights[part] = make_weights(trial, shape, part);
        const double gain = gain_of(shape->types[part]);
        if (gain != 1 || (shape->options & HX_WEIGHT_SCALES && part != shape->tokens % 4)) {
            args->weight_scales[part] =
                hx_trial_floats(trial, "weight_scales", args->experts, 0.5 / gain, 1.5 / gain);
        }
    }
    if (shape->experts > 0) {
        args->expert_ids = make_ids(trial, shape);
    }
    if (shape->options & HX_WEIGHTED) {
        args->slot_weights =
            hx_trial_floats(trial, "slot_weights", args->tokens * args->top_k, 0.1, 1);
    }
    make_input(trial, shape, args);
}

/* Gives a copy of the arguments in which the experts stand scattered among three times as many. An
 * id that was out of range names an absent expert, or stays as it is. */
static hx_matmul_args with_map(hx_trial *trial, hx_matmul_args args) {
    const int64_t slots = args.tokens * args.top_k;
    const int32_t held = (int32_t)args.experts;
    int32_t *map = HX_TRIAL_ARRAY(trial, "expert_map", HX_INPUT, int32_t, 3 * args.experts);
    int32_t *ids = HX_TRIAL_ARRAY(trial, "global_ids", HX_INPUT, int32_t, slots);
    hx_fill_shuffled(&trial->dice, map, 3 * args.experts);
    for (int64_t slot = 0; slot < slots; slot++) {
        ids[slot] = args.expert_ids[slot];
    }
    for (int32_t id = 0; id < 3 * held; id++) {
        map[id] -= held;
        for (int64_t slot = 0; slot < slots; slot++) {
            ids[slot] = args.expert_ids[slot] == map[id] ? id : ids[slot];
        }
    }
    args.expert_ids = ids;
    args.expert_map = map;
    args.experts = 3 * args.experts;
    args.local_experts = held;
    return args;
}

static bool begin(hx_trial *trial, const hx_session *session, const hx_matmul_case *shape) {
    char types[32] = "";
    char rows[64] = "";
    for (int part = 0; part < HX_MATMUL_MAX_PARTS && shape->rows[part] > 0; part++) {
        const char *plus = part > 0 ? "+" : "";
        snprintf(types + strlen(types), sizeof types - strlen(types), "%s%s", plus,
                 hx_type_name(shape->types[part]));
        snprintf(rows + strlen(rows), sizeof rows - strlen(rows), "%s%" PRId64, plus,
                 shape->rows[part]);
    }
    char experts[48] = "dense";
    if (shape->experts > 0) {
        snprintf(experts, sizeof experts, "%" PRId64 "of%" PRId64, shape->top_k, shape->experts);
    }
    return hx_trial_begin(trial, session, shape->quick,
                          "matmul/%s/%s/tokens=%" PRId64 "/%sx%" PRId64 "/%s-to-%s/%s%s", types,
                          experts, shape->tokens, rows, shape->columns,
                          hx_type_name(shape->input_type), hx_type_name(shape->output_type),
                          hx_layout_names[shape->layout],
                          hx_option_names(shape->options, OPTION_NAMES));
}

void hx_try_matmul(const hx_session *session, const hx_matmul_case *shape) {
    hx_trial trial;
    if (!begin(&trial, session, shape)) {
        return;
    }
    trial.call.operation = HX_CALL_MATMUL;
    hx_matmul_args *args = &trial.call.matmul;
    make_args(&trial, shape, args);
    const int64_t rows = args->tokens * (args->slot_weights ? 1 : args->top_k);
    const int64_t width = hx_matmul_width(args);
    args->output = hx_trial_matrix(&trial, "output", HX_OUTPUT, shape->output_type, rows, width,
                                   shape->layout);
    if (args->accumulate) {
        hx_trial_fill_matrix(&trial, &args->output, rows, width);
    }
    const hx_matmul_args tried = shape->options & HX_MAPPED ? with_map(&trial, *args) : *args;
    hx_trial_solve(&trial);
    float *noise = hx_matmul_noise(&trial, shape->options & HX_LOSSLESS);
    for (int64_t row = 0; row < rows; row++) {
        hx_trial_expect(&trial, (hx_expectation){.where = hx_matrix_row(&args->output, row),
                                                 .type = args->output.type,
                                                 .count = width,
                                                 .spreads = noise + row * width});
    }
    *args = tried;
    hx_trial_finish(&trial);
    free(noise);
}
