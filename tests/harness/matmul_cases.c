/* The matmul cases. Fast tiers choose kernels by shape, so each format meets each count of tokens.
 */
#include "matmul.h"

enum {
    GATE_UP = HX_WITH_SILU,
    DOWN = HX_PER_SLOT | HX_WEIGHTED,
    SHARDED = HX_MAPPED | HX_UNUSED_SLOTS | HX_WITH_BIAS | HX_WEIGHT_SCALES,
    RANDOM_CASES = 150,
};

static const int64_t TOKENS[] = {1, 2, 3, 4, 5, 8, 9, 16, 33, 130, 300};

/* Each is {types}, {rows}, columns, tokens, experts, top_k. */
static const hx_matmul_case SPECIAL_CASES[] = {
    {{HX_Q4_K}, {32}, 256, 0, 4, 2, .quick = true},
    {{HX_Q4_K}, {5}, 256, 1, 896, 8, .quick = true},
    {{HX_Q8_0, HX_Q8_0}, {9, 9}, 64, 40, 896, 10, .options = GATE_UP, .quick = true},
    {{HX_Q4_0}, {17}, 64, 700, 896, 8, .options = DOWN},
    {{HX_F16}, {8}, 32, 50, 5000, 3, .options = HX_WITH_BIAS},
    {{HX_Q4_K}, {16}, 256, 2, 70, 70, .options = DOWN, .quick = true},
    {{HX_Q6_K}, {16}, 256, 40, 1, 1, .options = HX_WEIGHTED, .quick = true},
    {{HX_Q4_K, HX_Q4_K}, {24, 24}, 256, 1, 5, 4, .options = GATE_UP | SHARDED, .quick = true},
    {{HX_Q6_K}, {24}, 256, 3, 40, 4, .options = DOWN | SHARDED},
    {{HX_Q8_0, HX_Q4_0}, {33, 33}, 96, 21, 7, 3, .options = GATE_UP | SHARDED, .quick = true},
    {{HX_Q4_K}, {64}, 256, 400, 3, 2, .options = DOWN | HX_MAPPED | HX_UNUSED_SLOTS},
    {{HX_F32}, {20}, 40, 90, 2000, 3, .options = DOWN | SHARDED},
    {{HX_Q4_K}, {24}, 256, 1, 4, 4, .options = HX_FAR_EXPERTS, .quick = true},
    {{HX_Q4_K}, {24}, 256, 130, 4, 2, .options = HX_FAR_EXPERTS},
    {{HX_Q5_0}, {24}, 96, 9, 4, 2, .options = HX_FAR_EXPERTS | DOWN},
    {{HX_F16}, {24}, 96, 40, 4, 2, .options = HX_FAR_EXPERTS},
    {{HX_F32}, {24}, 96, 2, 4, 4, .options = HX_FAR_EXPERTS},
    {{HX_Q8_0}, {8}, 32, 8300, 16, 8, .options = 0},
    {{HX_Q4_K}, {4}, 256, 8300, 300, 8, .options = HX_WEIGHTED},
    {{HX_Q4_0}, {3}, 32, 66000, 0, 0, .options = 0},
    {{HX_F32}, {3}, 8, 66000, 2, 1, .options = 0},
    {{HX_Q4_K}, {20}, 256, 130 * 131 / 2, 131, 1, .options = HX_STAIRCASE},
    {{HX_Q5_1, HX_Q5_1}, {9, 9}, 128, 130 * 131 / 2, 131, 1, .options = HX_STAIRCASE | GATE_UP},
    {{HX_BF16}, {20}, 72, 130 * 131 / 2, 131, 1, .options = HX_STAIRCASE},
    {{HX_MXFP4, HX_MXFP4}, {45, 45}, 2880, 1, 6, 4, .options = HX_WITH_CLAMPS | HX_WITH_BIAS},
    {{HX_Q8_0, HX_Q8_0}, {20, 20}, 64, 1, 6, 3, .options = HX_WITH_CLAMPS | HX_WEIGHTED},
    {{HX_MXFP4}, {35}, 96, 1, 3, 3, .options = DOWN, .quick = true},
    {{HX_MXFP4}, {35}, 96, 9, 3, 3, .options = 0, .quick = true},
    {{HX_MXFP4}, {35}, 224, 70, 3, 2, .options = 0},
    {{HX_NVFP4, HX_F8_E4M3}, {35, 35}, 448, 1, 5, 2, .options = GATE_UP | SHARDED, .quick = true},
    {{HX_NVFP4, HX_NVFP4}, {35, 35}, 448, 70, 3, 2, .options = GATE_UP | SHARDED},
    {{HX_F8_E4M3, HX_Q8_0, HX_NVFP4}, {33, 9, 70}, 4160, 7, 0, 0, .options = HX_WITH_BIAS},
    {{HX_F32, HX_F32}, {20, 9}, 64, 3, 0, 0, .options = HX_WEIGHT_SCALES | HX_WITH_BIAS},
    {{HX_Q2_0}, {35}, 448, 70, 3, 2, .options = 0},
    {{HX_IQ2_XS, HX_IQ1_M, HX_IQ3_S}, {70, 9, 33}, 512, 1, 0, 0, .options = HX_WITH_NORM},
    {{HX_IQ2_XXS, HX_IQ3_XXS}, {33, 33}, 512, 1, 5, 2, .options = GATE_UP},
    {{HX_Q6_K}, {70001}, 256, 1, 0, 0, .options = HX_WITH_NORM},
    {{HX_Q8_0}, {70001}, 32, 17, 0, 0, .options = 0},
    {{HX_Q4_K}, {4100}, 256, 8, 0, 0, .options = HX_ACCUMULATE},
    {{HX_Q4_K}, {520}, 256, 600, 0, 0, .options = 0},
    {{HX_Q4_K}, {6}, 65536, 1, 0, 0, .options = HX_WITH_NORM},
    {{HX_Q8_0}, {6}, 65536 + 32, 8, 2, 2, .options = DOWN},
    {{HX_F32}, {128}, 2048, 1, 0, 0, .options = HX_WITH_NORM, .quick = true},
    {{HX_F32}, {128}, 2048, 70, 0, 0, .options = HX_WITH_NORM},
    {{HX_Q4_K, HX_Q4_K}, {768, 768}, 2048, 1, 8, 8, .options = GATE_UP | HX_WITH_NORM},
    {{HX_Q6_K}, {2048}, 768, 1, 8, 8, .options = DOWN | HX_ACCUMULATE},
    {{HX_Q4_K, HX_Q4_K, HX_Q6_K}, {4096, 512, 512}, 2048, 1, 0, 0, .options = HX_WITH_NORM},
};

/* Enough tiles to fill a GPU more than once. */
static const hx_matmul_case GPU_CASES[] = {
    {{HX_Q4_K, HX_Q4_K}, {256, 256}, 512, 256, 128, 8, .options = GATE_UP | HX_WITH_NORM},
    {{HX_Q6_K}, {512}, 256, 1024, 32, 4, .options = DOWN | HX_ACCUMULATE},
    {{HX_Q4_K, HX_Q4_K, HX_Q6_K}, {2048, 256, 256}, 256, 2100, 0, 0, .options = HX_WITH_NORM},
    {{HX_IQ1_S, HX_IQ1_S}, {2050, 2050}, 1792, 1, 8, 8, .options = GATE_UP},
    {{HX_IQ3_XXS}, {7171}, 1024, 1, 8, 8, .options = DOWN},
    {{HX_Q4_K}, {2048}, 4096, 32, 0, 0, .options = HX_ACCUMULATE},
    {{HX_Q6_K}, {2048}, 768, 512, 0, 0, .options = HX_ACCUMULATE},
    {{HX_Q5_K, HX_Q5_K, HX_Q8_0}, {1024, 128, 128}, 1024, 128, 0, 0, .options = HX_WITH_BIAS},
    /* In each of these formats, the last block of a tile can end where shared memory does. */
    {{HX_IQ3_XXS}, {384}, 2048, 512, 16, 1, .options = 0},
    {{HX_IQ2_XXS}, {384}, 2048, 512, 16, 1, .options = 0},
    /* Products in BF16, and more tiles than a block plans at once. */
    {{HX_Q4_K}, {512}, 256, 1030, 16, 8, .options = DOWN | HX_UNUSED_SLOTS},
    {{HX_Q8_0}, {16}, 32, 4000, 5000, 8, .options = 0},
    /* Small-M tiles of many strips, which pass through their stages several times. */
    {{HX_Q4_K, HX_Q4_K},
     {200, 200},
     2048,
     24,
     64,
     8,
     .options = GATE_UP | HX_WITH_NORM,
     .quick = true},
    {{HX_Q6_K}, {1001}, 768, 24, 64, 8, .options = DOWN | HX_ACCUMULATE, .quick = true},
    {{HX_MXFP4, HX_MXFP4}, {203, 203}, 2880, 64, 32, 4, .options = GATE_UP | HX_WITH_BIAS},
    {{HX_Q8_0}, {250}, 2048, 64, 64, 8, .options = HX_UNUSED_SLOTS},
    {{HX_Q5_K}, {130}, 7168, 16, 48, 4, .options = 0},
    {{HX_IQ2_XS}, {500}, 1024, 32, 96, 6, .options = DOWN},
    {{HX_NVFP4, HX_NVFP4}, {203, 203}, 2880, 64, 32, 4, .options = GATE_UP},
    {{HX_F8_E4M3}, {250}, 2080, 64, 64, 8, .options = DOWN},
    {{HX_F16}, {125}, 2080, 40, 64, 4, .options = 0},
};

static int64_t pick_columns(hx_dice *dice, const hx_type *types, int parts) {
    static const int64_t FOR_256[] = {256, 256, 512, 768, 1280};
    static const int64_t FOR_32[] = {32, 96, 128, 256, 576, 640, 704};
    static const int64_t FOR_1[] = {1, 7, 33, 100, 128, 256, 328, 576, 704};
    int64_t block = 1;
    for (int part = 0; part < parts; part++) {
        block = hx_max(block, hx_format_of(types[part])->block_values);
    }
    return block == 1    ? HX_PICK(dice, FOR_1)
           : block <= 64 ? hx_round_up(HX_PICK(dice, FOR_32), block)
                         : HX_PICK(dice, FOR_256);
}

/* Fills in rows, columns, the types of input and output and their layout, and runs the case. */
static void try_varied(const hx_session *session, hx_dice *dice, int parts, hx_matmul_case shape) {
    static const int64_t FEW_TOKENS_ROWS[] = {1, 7, 33, 64, 67, 128, 130, 259};
    static const int64_t MANY_TOKENS_ROWS[] = {5, 17, 32, 35, 64, 131};
    static const hx_layout LAYOUTS[] = {HX_PACKED, HX_PACKED, HX_PADDED, HX_SKEWED};
    const bool gated = shape.options & HX_GATED;
    const bool many = shape.tokens * hx_max(shape.top_k, 1) * parts > 200;
    for (int part = 0; part < parts; part++) {
        const int64_t rows =
            many ? HX_PICK(dice, MANY_TOKENS_ROWS) : HX_PICK(dice, FEW_TOKENS_ROWS);
        shape.rows[part] = gated && part == 1 ? shape.rows[0] : rows;
    }
    shape.columns = pick_columns(dice, shape.types, parts);
    shape.input_type = hx_roll_below(dice, 2) ? HX_F32 : HX_PICK(dice, hx_float_types);
    shape.output_type = hx_roll_below(dice, 2) ? HX_F32 : HX_PICK(dice, hx_float_types);
    if (shape.options & (HX_LOSSLESS | HX_OUTLIERS)) {
        shape.output_type = HX_F32;
    }
    shape.layout = HX_PICK(dice, LAYOUTS);
    hx_try_matmul(session, &shape);
}

static unsigned some_of(hx_dice *dice, unsigned options) {
    const uint64_t half = hx_roll(dice);
    return options & (unsigned)(half & hx_roll(dice));
}

static void check_token_counts(const hx_session *session, hx_dice *dice, hx_type type) {
    const unsigned extras = HX_WITH_NORM | HX_WITH_BIAS | HX_WITH_SCALE | HX_ACCUMULATE;
    const unsigned routed_extras = extras | HX_UNUSED_SLOTS | HX_NAMED_TWICE | HX_SPACED_EXPERTS;
    for (size_t i = 0; i < HX_COUNT_OF(TOKENS); i++) {
        const int64_t tokens = TOKENS[i];
        hx_matmul_case shape = {{type, type}, .tokens = tokens, .quick = tokens <= 130};
        shape.options = some_of(dice, extras);
        try_varied(session, dice, 1, shape);

        shape.quick = tokens == 1 || tokens == 4 || tokens == 33;
        shape.options = some_of(dice, extras) | (i % 2 ? HX_WITH_GELU : HX_WITH_SILU);
        try_varied(session, dice, 2, shape);

        shape.quick = shape.quick || tokens == 9;
        shape.experts = tokens > 100 ? 4 : 7;
        shape.top_k = tokens > 100 ? 2 : 3;
        shape.options = some_of(dice, routed_extras) | (i % 3 == 2 ? HX_WITH_GELU : GATE_UP);
        try_varied(session, dice, 2, shape);
        shape.options = some_of(dice, routed_extras) | DOWN;
        try_varied(session, dice, 1, shape);
    }
}

static void check_hard_inputs(const hx_session *session, hx_dice *dice, hx_type type) {
    static const int64_t COUNTS[] = {1, 3, 8, 16, 130};
    for (size_t i = 0; i < HX_COUNT_OF(COUNTS); i++) {
        hx_matmul_case shape = {{type}, .tokens = COUNTS[i], .options = HX_OUTLIERS};
        try_varied(session, dice, 1, shape);
        shape.options = HX_LOSSLESS;
        try_varied(session, dice, 1, shape);

        shape.experts = 5;
        shape.top_k = 3;
        shape.options = HX_UNUSED_SLOTS | HX_NAMED_TWICE | some_of(dice, HX_WITH_BIAS | DOWN);
        shape.quick = COUNTS[i] == 3;
        try_varied(session, dice, 1, shape);

        const hx_matmul_case long_rows = {{type},
                                          {11},
                                          14336,
                                          hx_min(COUNTS[i], 33),
                                          .options = i % 2 ? HX_WITH_NORM : HX_LOSSLESS};
        hx_try_matmul(session, &long_rows);
    }
}

/* As in MLA, each slot has an input and an output of its own, and they need not be packed. */
static void check_maps_of_heads(const hx_session *session, hx_type type) {
    hx_matmul_case shape = {
        {type}, {130}, 256, 1, 20, 20, .layout = HX_PADDED, .options = HX_PER_SLOT, .quick = true};
    hx_try_matmul(session, &shape);
    shape.tokens = 3;
    shape.options |= HX_UNUSED_SLOTS | HX_WITH_BIAS | HX_WEIGHT_SCALES;
    shape.quick = false;
    hx_try_matmul(session, &shape);
}

static void check_mixed_parts(const hx_session *session, hx_dice *dice, size_t format) {
    static const int64_t COUNTS[] = {1, 5, 33, 130};
    for (size_t i = 0; i < HX_COUNT_OF(COUNTS); i++) {
        hx_matmul_case shape = {.tokens = COUNTS[i], .quick = i == format % 3};
        for (size_t part = 0; part < HX_MATMUL_MAX_PARTS; part++) {
            shape.types[part] = hx_formats[(format + part * (i + 1)) % hx_format_count].type;
        }
        shape.options = some_of(dice, HX_WITH_NORM | HX_ACCUMULATE) | (i % 2 ? HX_WITH_BIAS : 0);
        try_varied(session, dice, 3, shape);
        shape.experts = 4;
        shape.top_k = 2;
        shape.options |= GATE_UP;
        try_varied(session, dice, 2, shape);
    }
}

static void check_at_random(const hx_session *session, hx_dice *dice) {
    hx_matmul_case shape = {.tokens = 1 + hx_roll_below(dice, hx_roll_below(dice, 2) ? 10 : 70)};
    const bool mixed = hx_roll_below(dice, 2);
    for (int part = 0; part < HX_MATMUL_MAX_PARTS; part++) {
        const hx_type type = hx_formats[hx_roll_below(dice, (int64_t)hx_format_count)].type;
        shape.types[part] = mixed || part == 0 ? type : shape.types[0];
    }
    unsigned allowed = HX_WITH_NORM | HX_WITH_BIAS | HX_WITH_SCALE | HX_ACCUMULATE | HX_PER_SLOT;
    if (hx_roll_below(dice, 4) > 0) {
        shape.experts = 1 + hx_roll_below(dice, 12);
        shape.top_k = 1 + hx_roll_below(dice, hx_min(shape.experts, 4));
        allowed |= HX_WEIGHTED | HX_UNUSED_SLOTS | HX_NAMED_TWICE | HX_SPACED_EXPERTS;
    }
    shape.options = (allowed | HX_WEIGHT_SCALES) & (unsigned)hx_roll(dice);
    const int parts = 1 + (int)hx_roll_below(dice, HX_MATMUL_MAX_PARTS);
    if (parts == 2) {
        static const unsigned ACTIVATIONS[] = {0, HX_WITH_SILU, HX_WITH_GELU, HX_WITH_CLAMPS};
        shape.options |= HX_PICK(dice, ACTIVATIONS);
    }
    try_varied(session, dice, parts, shape);
}

/* Formats share their kernels, so most need only meet each kernel once, and their edges. */
static void check_briefly(const hx_session *session, hx_dice *dice, hx_type type) {
    static const int64_t COUNTS[] = {1, 4, 16, 40, 130};
    for (size_t i = 0; i < HX_COUNT_OF(COUNTS); i++) {
        hx_matmul_case shape = {{type, type}, .tokens = COUNTS[i], .options = HX_LOSSLESS};
        shape.quick = i == 0 || i == 2;
        try_varied(session, dice, 1, shape);
        shape.quick = false;
        shape.experts = 5;
        shape.top_k = 2;
        shape.options = (i % 2 ? DOWN : GATE_UP) | some_of(dice, HX_WITH_BIAS | HX_UNUSED_SLOTS);
        try_varied(session, dice, i % 2 ? 1 : 2, shape);
    }
    hx_try_matmul(session, &(hx_matmul_case){{type}, {37}, 7168, 1, .options = HX_LOSSLESS});
}

/* Hopper's tiles take only rows that TMA can describe, and have a kernel for each size of group. */
static void check_even_rows(const hx_session *session, hx_dice *dice, hx_type type) {
    static const int64_t COUNTS[] = {70, 140, 330};
    static const int64_t EXPERTS[] = {20, 9, 4};
    static const int64_t ROWS[] = {16, 80, 208};
    static const unsigned ACTIVATIONS[] = {HX_WITH_SILU, HX_WITH_GELU, HX_WITH_CLAMPS};
    const unsigned extras = HX_WITH_BIAS | HX_WEIGHT_SCALES | HX_UNUSED_SLOTS | HX_ACCUMULATE;
    for (size_t i = 0; i < 2 * HX_COUNT_OF(COUNTS); i++) {
        const int64_t rows = HX_PICK(dice, ROWS);
        hx_matmul_case shape = {{type, type},
                                {rows, i % 2 ? rows : 0},
                                .tokens = COUNTS[i / 2],
                                .experts = EXPERTS[i / 2],
                                .top_k = 2};
        shape.columns = pick_columns(dice, shape.types, 1);
        shape.options = some_of(dice, extras) |
                        (i % 2 ? HX_PICK(dice, ACTIVATIONS) : DOWN & (unsigned)hx_roll(dice));
        shape.output_type = hx_roll_below(dice, 3) ? HX_F32 : HX_PICK(dice, hx_float_types);
        shape.quick = true;
        hx_try_matmul(session, &shape);
    }
}

void hx_check_matmul(const hx_session *session) {
    hx_dice dice = {.key = session->options->seed};
    for (size_t format = 0; format < hx_format_count; format++) {
        if (hx_formats[format].type > HX_Q6_K && !hx_type_is_float(hx_formats[format].type)) {
            check_briefly(session, &dice, hx_formats[format].type);
            continue;
        }
        check_token_counts(session, &dice, hx_formats[format].type);
        check_hard_inputs(session, &dice, hx_formats[format].type);
        check_maps_of_heads(session, hx_formats[format].type);
        check_mixed_parts(session, &dice, format);
    }
    for (int i = 0; i < RANDOM_CASES; i++) {
        check_at_random(session, &dice);
    }
    for (size_t i = 0; i < HX_COUNT_OF(SPECIAL_CASES); i++) {
        hx_try_matmul(session, &SPECIAL_CASES[i]);
    }
    for (size_t i = 0; session->device == HX_DEVICE_CUDA && i < HX_COUNT_OF(GPU_CASES); i++) {
        hx_try_matmul(session, &GPU_CASES[i]);
    }
    for (size_t i = 0; session->device == HX_DEVICE_CUDA && i < hx_format_count; i++) {
        check_even_rows(session, &dice, hx_formats[i].type);
    }
}
