/* The cases of routing, merging, gathering, normalizing and gating. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "kernel/ref/reference.h"
#include "trial.h"

static const hx_layout LAYOUTS[] = {HX_PACKED, HX_PADDED, HX_SKEWED, HX_PACKED, HX_PACKED};

/* Rows take turns: plain, full of ties, with NaN and -infinity, huge, and with nothing to pick. */
static void fill_router_logits(hx_dice *dice, float *logits, int64_t token, int64_t experts) {
    static const float SPECIAL[] = {NAN, -INFINITY, -0.0F, 0};
    for (int64_t expert = 0; expert < experts; expert++) {
        const float value = (float)(2 * hx_roll_normal(dice));
        const float kinds[] = {
            value,
            roundf(value / 2),
            hx_roll_below(dice, 4) > 0 ? HX_PICK(dice, SPECIAL) : value,
            value + 200,
            SPECIAL[expert % 2],
            expert == experts / 2 ? value : -INFINITY,
        };
        logits[expert] = HX_CYCLE(kinds, token);
    }
}

enum { BIAS = 1 << 0, SCALES = 1 << 1, BEST_TWO = 1 << 2, RENORMALIZE = 1 << 3 };

static void try_route(const hx_session *session, hx_route_args args, unsigned options) {
    static const char *const NAMES[] = {"bias", "scales", "best-two", "renormalize"};
    args.groups_by_best_two = options & BEST_TWO;
    args.renormalize = options & RENORMALIZE;
    hx_trial trial;
    if (!hx_trial_begin(&trial, session, args.tokens < 20,
                        "small/route/%s/%" PRId64 "of%" PRId64 "/tokens=%" PRId64
                        "/scale=%g/groups=%" PRId64 "of%" PRId64 "%s",
                        args.scoring == HX_SCORING_SOFTMAX ? "softmax" : "sigmoid", args.top_k,
                        args.experts, args.tokens, args.weight_scale, args.groups_used, args.groups,
                        hx_option_names(options, NAMES))) {
        return;
    }
    const int64_t slots = args.tokens * args.top_k;
    float *logits = HX_TRIAL_ARRAY(&trial, "logits", HX_INPUT, float, (args.tokens * args.experts));
    for (int64_t token = 0; token < args.tokens; token++) {
        fill_router_logits(&trial.dice, logits + token * args.experts, token, args.experts);
    }
    args.logits = logits;
    if (options & BIAS) {
        args.selection_bias = hx_trial_floats(&trial, "selection_bias", args.experts, -0.7, 0.1);
    }
    if (options & SCALES) {
        args.expert_scales = hx_trial_floats(&trial, "expert_scales", args.experts, 0.5, 2);
    }
    args.expert_ids = HX_TRIAL_ARRAY(&trial, "expert_ids", HX_OUTPUT, int32_t, slots);
    args.slot_weights = HX_TRIAL_ARRAY(&trial, "slot_weights", HX_OUTPUT, float, slots);
    trial.call = (hx_call){HX_CALL_ROUTE, .route = args};
    hx_trial_solve(&trial);
    for (int64_t slot = 0; slot < slots; slot += args.top_k) {
        hx_trial_expect(&trial, (hx_expectation){args.expert_ids + slot, .count = args.top_k,
                                                 .integers = true});
        hx_trial_expect_relative(&trial, args.slot_weights + slot, HX_F32, args.top_k, 1e-5);
    }
    hx_trial_finish(&trial);
}

static void check_route(const hx_session *session) {
    static const int64_t SHAPES[][2] = {{1, 1},   {2, 8},    {8, 8},   {8, 32},
                                        {6, 33},  {6, 64},   {8, 128}, {8, 256},
                                        {8, 257}, {10, 896}, {70, 70}, {3, 5000}};
    static const int64_t TOKENS[] = {7, 1, 13, 300, 6};
    for (size_t i = 0; i < 4 * HX_COUNT_OF(SHAPES); i++) {
        try_route(session,
                  (hx_route_args){.tokens = HX_CYCLE(TOKENS, i),
                                  .top_k = SHAPES[i / 4][0],
                                  .experts = SHAPES[i / 4][1],
                                  .scoring = (hx_scoring)(i % 2),
                                  .weight_scale = i % 3 ? 0 : 2.5F},
                  (i / 2 % 2 ? RENORMALIZE : 0) | (i % 5 < 2 ? SCALES : 0));
    }
    try_route(session, (hx_route_args){.tokens = 0, .top_k = 2, .experts = 4}, 0);
    try_route(session, (hx_route_args){.tokens = 66000, .top_k = 2, .experts = 4}, 0);
}

static void check_route_by_score(const hx_session *session) {
    /* Each is top_k, experts, groups used, groups. */
    static const int64_t SHAPES[][4] = {{8, 256, 4, 8}, {6, 160, 3, 8}, {4, 64, 0, 0},
                                        {4, 6, 2, 3},   {8, 384, 1, 1}, {40, 1024, 9, 32},
                                        {1, 1, 0, 0}};
    static const unsigned OPTIONS[] = {
        0,    BIAS | BEST_TWO | RENORMALIZE, BIAS | RENORMALIZE | SCALES,
        BIAS, BIAS | BEST_TWO | SCALES,      RENORMALIZE};
    for (size_t i = 0; i < HX_COUNT_OF(SHAPES) * HX_COUNT_OF(OPTIONS); i++) {
        const int64_t *shape = SHAPES[i / HX_COUNT_OF(OPTIONS)];
        try_route(session,
                  (hx_route_args){.tokens = shape[1] > 200 ? 6 : 13,
                                  .top_k = shape[0],
                                  .experts = shape[1],
                                  .groups_used = shape[2],
                                  .groups = shape[3],
                                  .scoring = (hx_scoring)(i % 2),
                                  .weight_scale = i % 3 ? 2.5F : 0},
                  HX_CYCLE(OPTIONS, i));
    }
}

/* An empty part holds NaN. Every fifth row has nothing else, and some are beyond exp's range. */
static void make_parts(hx_trial *trial, hx_attention_merge_args *args) {
    const int64_t count = args->parts * args->rows;
    float *sums = hx_trial_floats(trial, "part_log_sum_exp", count, -3, 3);
    for (int64_t i = 0; i < count; i++) {
        const int64_t row = i % args->rows;
        if (row % 5 == 1 || (row > 0 && hx_roll_below(&trial->dice, 4) == 0)) {
            sums[i] = -INFINITY;
        } else {
            sums[i] += row % 5 == 2 ? 200.0F : row % 5 == 3 ? -200.0F : 0;
            hx_fill_normal(&trial->dice, args->part_outputs.type,
                           hx_matrix_row(&args->part_outputs, i), args->value_size, 1);
        }
    }
    args->part_log_sum_exp = sums;
}

static void try_merge(const hx_session *session, size_t index) {
    static const int64_t PARTS[] = {1, 2, 2, 3, 33, 130, 8};
    static const int64_t ROWS[] = {6, 1, 32, 70, 11};
    static const int64_t SIZES[] = {1, 7, 64, 72, 128, 512, 80, 256};
    hx_attention_merge_args args = {.parts = HX_CYCLE(PARTS, index),
                                    .rows = HX_CYCLE(ROWS, index),
                                    .value_size = HX_CYCLE(SIZES, index)};
    const hx_type from = HX_CYCLE(hx_float_types, index);
    const hx_type to = HX_CYCLE(hx_float_types, index / 3);
    const hx_layout layout = HX_CYCLE(LAYOUTS, index / 2);
    hx_trial trial;
    if (!hx_trial_begin(&trial, session, true,
                        "small/merge/%s-to-%s/parts=%" PRId64 "/%" PRId64 "x%" PRId64 "/%s",
                        hx_type_name(from), hx_type_name(to), args.parts, args.rows,
                        args.value_size, hx_layout_names[layout])) {
        return;
    }
    args.part_outputs = hx_trial_matrix(&trial, "part_outputs", HX_INPUT, from,
                                        args.parts * args.rows, args.value_size, layout);
    make_parts(&trial, &args);
    args.output =
        hx_trial_matrix(&trial, "output", HX_OUTPUT, to, args.rows, args.value_size, layout);
    if (index % 4 != 3) {
        args.log_sum_exp = HX_TRIAL_ARRAY(&trial, "log_sum_exp", HX_OUTPUT, float, args.rows);
        hx_trial_expect_row(&trial, args.log_sum_exp, HX_F32, args.rows, 1e-5);
    }
    trial.call = (hx_call){HX_CALL_MERGE, .merge = args};
    hx_trial_solve(&trial);
    for (int64_t row = 0; row < args.rows; row++) {
        /* Near 200, a float32 log-sum-exp is itself good to only 1e-5. */
        const double bounds[] = {1e-5, 0, 1e-4, 1e-4, 1e-5};
        hx_trial_expect_row(&trial, hx_matrix_row(&args.output, row), to, args.value_size,
                            HX_CYCLE(bounds, row));
    }
    hx_trial_finish(&trial);
}

static void try_gather(const hx_session *session, const hx_format *format, size_t index) {
    static const int64_t BLOCKS[] = {1, 9, 3, 5};
    static const int64_t COUNTS[] = {1, 9, 70, 11};
    hx_gather_args args = {.table = {.type = format->type, .rows = 11},
                           .columns = BLOCKS[index] * hx_max(format->block_values, 37),
                           .count = COUNTS[index],
                           .scale = index == 1 ? 12 : 0};
    args.columns = hx_round_up(args.columns, format->block_values);
    const hx_type to = HX_CYCLE(hx_float_types, index);
    hx_trial trial;
    if (!hx_trial_begin(&trial, session, true, "small/gather/%s-to-%s/%" PRId64 "x%" PRId64 "/%s",
                        format->name, hx_type_name(to), args.count, args.columns,
                        hx_layout_names[LAYOUTS[index]])) {
        return;
    }
    const int64_t values = args.table.rows * args.columns;
    void *table = hx_trial_buffer(&trial, "table", HX_INPUT, hx_type_bytes(format->type, values));
    hx_fill_weights(&trial.dice, format->type, table, values, 1);
    args.table.data = table;
    if (args.count != args.table.rows) {
        static const int32_t IDS[] = {10, -1, 0, 11, 3, 3, INT32_MAX, 7, INT32_MIN};
        int32_t *ids = HX_TRIAL_ARRAY(&trial, "row_ids", HX_INPUT, int32_t, args.count);
        for (int64_t i = 0; i < args.count; i++) {
            ids[i] = HX_CYCLE(IDS, i);
        }
        args.row_ids = ids;
    }
    args.output =
        hx_trial_matrix(&trial, "output", HX_OUTPUT, to, args.count, args.columns, LAYOUTS[index]);
    trial.call = (hx_call){HX_CALL_GATHER, .gather = args};
    hx_trial_solve(&trial);
    for (int64_t row = 0; row < args.count; row++) {
        /* A few float32 roundings of the largest weights, which may cancel against a minimum. */
        hx_trial_expect_row(&trial, hx_matrix_row(&args.output, row), to, args.columns,
                            1e-6 * fmax(args.scale, 1));
    }
    hx_trial_finish(&trial);
}

static void expect_normalized(hx_trial *trial, const hx_add_norm_args *args) {
    for (int64_t row = 0; row < args->rows; row++) {
        /* A tier may normalize the sum before it is rounded to the input's type. */
        const double of_sum = args->addend.data ? 2 * hx_rounding_of(args->input.type) : 0;
        hx_trial_expect_relative(trial, hx_matrix_row(&args->output, row), args->output.type,
                                 args->columns, 2e-6 + of_sum);
        if (args->addend.data && args->output.data != args->input.data) {
            hx_trial_expect_row(trial, hx_matrix_row(&args->input, row), args->input.type,
                                args->columns, 0);
        }
    }
}

static void try_add_norm(const hx_session *session, size_t index) {
    static const char *const MODES[] = {"add", "plain", "in-place", "add-in-place", "over-addend"};
    static const int64_t COLUMNS[] = {1, 7, 100, 576, 2048, 4099, 14336};
    static const int64_t ROWS[] = {1, 3, 33, 2};
    hx_add_norm_args args = {.rows = HX_CYCLE(ROWS, index), .columns = HX_CYCLE(COLUMNS, index)};
    const char *mode = HX_CYCLE(MODES, index);
    const hx_layout layout = HX_CYCLE(LAYOUTS, index / 5);
    const hx_type types[] = {HX_CYCLE(hx_float_types, index), HX_CYCLE(hx_float_types, index / 3),
                             HX_CYCLE(hx_float_types, index / 9)};
    hx_trial trial;
    if (!hx_trial_begin(&trial, session, args.rows * args.columns < 50000,
                        "small/add-norm/%s+%s-to-%s/%" PRId64 "x%" PRId64 "/%s/%s",
                        hx_type_name(types[0]), hx_type_name(types[1]), hx_type_name(types[2]),
                        args.rows, args.columns, hx_layout_names[layout], mode)) {
        return;
    }
    args.input =
        hx_trial_matrix(&trial, "input", HX_OUTPUT, types[0], args.rows, args.columns, layout);
    hx_trial_fill_matrix(&trial, &args.input, args.rows, args.columns);
    /* Its square overflows F16. */
    hx_ref_set(types[0], hx_matrix_row(&args.input, args.rows - 1), 0, args.rows > 1 ? 5000 : 1);
    if (strstr(mode, "add")) {
        args.addend =
            hx_trial_matrix(&trial, "addend", HX_OUTPUT, types[1], args.rows, args.columns, layout);
        hx_trial_fill_matrix(&trial, &args.addend, args.rows, args.columns);
    }
    args.norm = (hx_norm){hx_trial_floats(&trial, "norm", args.columns, 0.5, 1.5), 0.05F};
    args.output = strstr(mode, "in-place") ? args.input
                  : strstr(mode, "over")   ? args.addend
                                           : hx_trial_matrix(&trial, "output", HX_OUTPUT, types[2],
                                                             args.rows, args.columns, layout);
    trial.call = (hx_call){HX_CALL_ADD_NORM, .add_norm = args};
    hx_trial_solve(&trial);
    expect_normalized(&trial, &args);
    hx_trial_finish(&trial);
}

/* The norms around a block's results. Each bit of `options` switches one part on. */
static void try_sandwich(const hx_session *session, unsigned options) {
    static const char *const NAMES[] = {"addend-norm", "second", "sum-norm",
                                        "output",      "scale",  "F32"};
    static const int64_t COLUMNS[] = {2816, 7, 5376, 1030, 64};
    hx_add_norm_args args = {.rows = 1 + options % 3,
                             .columns = HX_CYCLE(COLUMNS, options),
                             .scale = options & 16 ? 0.3F : 0};
    hx_trial trial;
    if (!hx_trial_begin(&trial, session, true, "small/add-norm/sandwich/%" PRId64 "x%" PRId64 "%s",
                        args.rows, args.columns, hx_option_names(options, NAMES))) {
        return;
    }
    hx_matrix *const matrices[] = {&args.input, &args.addend,
                                   options & 2 ? &args.second_addend : NULL,
                                   options & 8 ? &args.output : NULL};
    hx_norm *const norms[] = {
        options & 4 ? &args.sum_norm : NULL, options & 1 ? &args.addend_norm : NULL,
        options & 2 && options % 3 ? &args.second_norm : NULL, options & 8 ? &args.norm : NULL};
    for (size_t i = 0; i < HX_COUNT_OF(matrices); i++) {
        if (matrices[i]) {
            const hx_type type =
                i % 3 && !(options & 32) ? HX_CYCLE(hx_float_types, options / (i + 1)) : HX_F32;
            *matrices[i] = hx_trial_matrix(&trial, "rows", HX_OUTPUT, type, args.rows, args.columns,
                                           HX_CYCLE(LAYOUTS, options / 2));
            hx_trial_fill_matrix(&trial, matrices[i], args.rows, args.columns);
        }
        if (norms[i]) {
            *norms[i] =
                (hx_norm){hx_trial_floats(&trial, "norm", args.columns, 0.5, 3), 0.1F * (float)i};
        }
    }
    trial.call = (hx_call){HX_CALL_ADD_NORM, .add_norm = args};
    hx_trial_solve(&trial);
    for (int64_t row = 0; row < args.rows; row++) {
        hx_trial_expect_relative(&trial, hx_matrix_row(&args.input, row), HX_F32, args.columns,
                                 2e-6);
        if (args.output.data) {
            hx_trial_expect_relative(&trial, hx_matrix_row(&args.output, row), HX_F32, args.columns,
                                     2e-6);
        }
    }
    hx_trial_finish(&trial);
}

/* The values are wide enough to meet every clamp and cap. */
static void try_elementwise(const hx_session *session, size_t index) {
    static const char *const ACTIVATIONS[] = {"none",    "silu",    "gelu",
                                              "clamped", "sigmoid", "capped"};
    static const hx_shape SHAPES[] = {
        {1, 1, 16, 256}, {1, 3, 1, 5001}, {1, 9, 3, 7}, {1, 70, 2, 64}};
    const hx_shape shape = HX_CYCLE(SHAPES, index);
    const hx_type type = HX_CYCLE(hx_float_types, index / 5);
    const hx_layout layout = (hx_layout)(index / 3 % 4);
    hx_elementwise_args args = {.tokens = shape.tokens,
                                .heads = shape.heads,
                                .head_size = shape.size,
                                .activation = (hx_activation)(index < 32 ? index % 5 : 5),
                                .one_gate_per_head = index % 3 == 1,
                                .soft_cap = index % 5 == 0 || index % 7 == 0 ? 3 : 0,
                                .hadamard = shape.size % 32 == 0 && index / 4 % 4 > 0
                                                ? hx_min(16 << index / 4 % 4, shape.size)
                                                : 0};
    hx_trial trial;
    if (!hx_trial_begin(&trial, session, true,
                        "small/elementwise/%s/%s/%" PRId64 "x%" PRId64 "x%" PRId64
                        "/%s/cap=%g/hadamard=%d%s",
                        ACTIVATIONS[args.activation], hx_type_name(type), shape.tokens, shape.heads,
                        shape.size, hx_layout_names[layout], args.soft_cap, (int)args.hadamard,
                        args.one_gate_per_head ? "/one-gate" : "")) {
        return;
    }
    args.values = hx_trial_tensor(&trial, "values", HX_OUTPUT, type, shape, layout);
    hx_trial_fill_tensor(&trial, &args.values, shape, 5);
    if (args.activation != HX_ACTIVATION_NONE) {
        const hx_shape gates = {1, shape.tokens, shape.heads,
                                args.one_gate_per_head ? 1 : shape.size};
        args.gates = hx_trial_tensor(&trial, "gates", HX_INPUT, HX_CYCLE(hx_float_types, index / 2),
                                     gates, layout);
        hx_trial_fill_tensor(&trial, &args.gates, gates, 5);
    }
    trial.call = (hx_call){HX_CALL_ELEMENTWISE, .elementwise = args};
    hx_trial_solve(&trial);
    for (int64_t row = 0; row < shape.tokens * shape.heads; row++) {
        /* A few float32 roundings of products of up to 300. */
        hx_trial_expect_row(&trial,
                            hx_tensor_head(&args.values, 0, row / shape.heads, row % shape.heads),
                            type, shape.size, args.soft_cap > 0 ? 1e-5 : 1e-4);
    }
    hx_trial_finish(&trial);
}

void hx_check_small_operations(const hx_session *session) {
    check_route(session);
    check_route_by_score(session);
    for (size_t i = 0; i < 27; i++) {
        try_merge(session, i);
    }
    for (size_t i = 0; i < 4 * hx_format_count; i++) {
        try_gather(session, &hx_formats[i / 4], i % 4);
    }
    for (size_t i = 0; i < 54; i++) {
        try_add_norm(session, i);
    }
    for (unsigned i = 0; i < 64; i++) {
        try_sandwich(session, i);
    }
    for (size_t i = 0; i < 38; i++) {
        try_elementwise(session, i);
    }
}
