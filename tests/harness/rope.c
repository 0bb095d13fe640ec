/* The RoPE cases. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "kernel/ref/reference.h"
#include "trial.h"

enum { LAST_POSITION = 1048575, PAGE_SIZE = 16, RANDOM_CASES = 80 };

/* The promise for float32, on values of size 1. */
static const double LARGEST_ERROR = 1e-5;

enum {
    NEOX = 1 << 0,
    POSITIONS = 1 << 1,
    FAR = 1 << 2, /* reaches the last position */
    Q_NORM = 1 << 3,
    K_NORM = 1 << 4,
    DIVISORS = 1 << 5,
    OWN_SETTINGS = 1 << 6, /* base, turns and magnitude instead of their defaults */
    FUSED = 1 << 7,        /* Q, K and V are slices of one array */
    MIXED_TYPES = 1 << 8,  /* K, V and the V cache each take the next type */
    CACHED = 1 << 9,
    V_NORM = 1 << 10,
    Q_OUTPUT = 1 << 11,
    TEMPERATURE = 1 << 12,
    HADAMARD = 1 << 13, /* as long as the heads allow */
    ALL_OPTIONS = (1 << 14) - 1,
};

static const char *const OPTION_NAMES[] = {
    "neox",  "positions", "far",    "q-norm", "k-norm",   "divisors",    "settings",
    "fused", "mixed",     "cached", "v-norm", "q-output", "temperature", "hadamard"};
static const char *const SCALING_NAMES[] = {"unscaled", "linear", "yarn", "llama3"};

typedef struct rope_case {
    hx_shape q;
    int64_t k_heads;
    int64_t rotary_dim;
    unsigned options;
    int type; /* these two count along their lists of types */
    int cache_type;
    int64_t value_size;
    hx_rope_scaling scaling;
    hx_layout layout;
} rope_case;

/* Each is {batch, tokens, Q heads, head size}, K heads, rotary_dim, options. */
static const rope_case SPECIAL_CASES[] = {
    {{1, 0, 4, 64}, 2, 0, .options = NEOX},
    {{1, 3, 0, 64}, 2, 0, .options = FAR | CACHED},
    {{1, 3, 4, 64}, 0, 0, .options = FAR},
    {{2, 3, 2, 2}, 1, 0, .options = FAR},
    {{1, 2, 2, 1024}, 1, 512, FAR | NEOX | Q_NORM | K_NORM | CACHED, .value_size = 1024},
    {{1, 5, 16, 576}, 1, 64, FAR | CACHED, .cache_type = 2},
    {{1, 1, 32, 128}, 4, 0, NEOX | POSITIONS | Q_NORM | K_NORM | FUSED | CACHED, .value_size = 128},
    {{1, 300, 32, 128}, 4, 0, NEOX | FAR | Q_NORM | K_NORM | FUSED | CACHED, .value_size = 128},
    {{1, 300, 32, 128}, 4, 0, NEOX | FAR, .type = 1},
    {{1, 1, 16, 64}, 1, 0, POSITIONS | CACHED | V_NORM | Q_OUTPUT, .value_size = 512},
    {{1, 2, 16, 256}, 8, 0, NEOX | CACHED | V_NORM, .value_size = 256},
    {{1, 300, 32, 128}, 8, 0, FAR | POSITIONS | TEMPERATURE | CACHED, .value_size = 128},
    {{1, 3, 4, 96}, 2, 32, .options = FAR | NEOX | TEMPERATURE},
    {{1, 1, 32, 128}, 4, 0, NEOX | K_NORM | FUSED | CACHED | HADAMARD, 0, 3, .value_size = 128},
    {{1, 600, 4, 64}, 2, 0, CACHED | HADAMARD, .cache_type = 2, .value_size = 64},
    {{2, 3, 3, 160}, 2, 64, CACHED | TEMPERATURE | HADAMARD, 1, 3, .value_size = 96},
    {{1, 2, 16, 64}, 1, 0, CACHED | V_NORM | Q_OUTPUT | HADAMARD, 0, 3, .value_size = 512},
    {{1, 3, 2, 512}, 0, 128, .options = NEOX | HADAMARD},
    {{1, 66000, 1, 4}, 1, 0, .options = FAR | POSITIONS},
};

static hx_tensor make_heads(hx_trial *trial, const rope_case *shape, const char *name, int index,
                            int64_t heads, int64_t size) {
    const hx_type type =
        HX_CYCLE(hx_float_types, shape->type + (shape->options & MIXED_TYPES ? index : 0));
    const hx_shape extent = {shape->q.batch, shape->q.tokens, heads, size};
    const hx_tensor tensor = hx_trial_tensor(trial, name, HX_OUTPUT, type, extent, shape->layout);
    hx_trial_fill_tensor(trial, &tensor, extent, 1);
    return tensor;
}

static void make_qkv(hx_trial *trial, const rope_case *shape, hx_rope_args *args) {
    if (shape->options & FUSED && args->value_size <= args->head_size) {
        args->q =
            make_heads(trial, shape, "qkv", 0, args->q_heads + 2 * args->k_heads, args->head_size);
        args->k = args->v = args->q;
        args->k.data = hx_tensor_head(&args->q, 0, 0, args->q_heads);
        args->v.data = hx_tensor_head(&args->q, 0, 0, args->q_heads + args->k_heads);
        return;
    }
    if (args->q_heads > 0) {
        args->q = make_heads(trial, shape, "q", 0, args->q_heads, args->head_size);
    }
    if (args->k_heads > 0) {
        args->k = make_heads(trial, shape, "k", 1, args->k_heads, args->head_size);
    }
    if (args->value_size > 0) {
        args->v = make_heads(trial, shape, "v", 2, args->k_heads, args->value_size);
    }
}

static void make_positions(hx_trial *trial, const rope_case *shape, hx_rope_args *args) {
    const int64_t last = shape->options & FAR ? LAST_POSITION : args->tokens + 40;
    args->start_position = last + 1 - args->tokens;
    if (shape->options & POSITIONS) {
        const int64_t count = args->batch * args->tokens;
        int32_t *positions = HX_TRIAL_ARRAY(trial, "positions", HX_INPUT, int32_t, count);
        for (int64_t i = 0; i < count; i++) {
            positions[i] = (int32_t)(i == 0 ? last : hx_roll_below(&trial->dice, last));
        }
        /* Shifting a cache turns its keys backwards. */
        positions[count - 1] *= count > 2 ? -1 : 1;
        args->positions = positions;
    }
}

static hx_tensor make_cache(hx_trial *trial, const rope_case *shape, const char *name, int index,
                            hx_shape extent) {
    hx_type type =
        HX_CYCLE(hx_cache_types, shape->cache_type + (shape->options & MIXED_TYPES ? index : 0));
    type = hx_type_bytes(type, extent.size) > 0 ? type : HX_F16;
    return hx_trial_tensor(trial, name, HX_OUTPUT, type, extent, shape->layout);
}

static void make_caches(hx_trial *trial, const rope_case *shape, hx_rope_args *args) {
    const int64_t count = args->batch * args->tokens;
    hx_shape extent = {count / PAGE_SIZE + 2, PAGE_SIZE, args->k_heads, args->head_size};
    int32_t *order = hx_must_allocate(sizeof *order * (size_t)(extent.batch * PAGE_SIZE));
    hx_fill_shuffled(&trial->dice, order, extent.batch * PAGE_SIZE);
    for (int64_t i = 2; i < count; i += 5) {
        order[i] = -1;
    }
    args->cache_slots =
        hx_trial_copy(trial, "cache_slots", HX_INPUT, order, sizeof *order * (size_t)count);
    free(order);
    args->page_size = PAGE_SIZE;
    args->k_cache = make_cache(trial, shape, "k_cache", 0, extent);
    if (args->value_size > 0) {
        extent.size = args->value_size;
        args->v_cache = make_cache(trial, shape, "v_cache", 1, extent);
    }
}

static void make_args(hx_trial *trial, const rope_case *shape, hx_rope_args *args) {
    const bool own = shape->options & OWN_SETTINGS;
    *args = (hx_rope_args){
        .batch = shape->q.batch,
        .tokens = shape->q.tokens,
        .q_heads = shape->q.heads,
        .k_heads = shape->k_heads,
        .head_size = shape->q.size,
        .rotary_dim = shape->rotary_dim,
        .pairing = shape->options & NEOX ? HX_ROPE_NEOX : HX_ROPE_INTERLEAVED,
        .base = own ? 500000 : 0,
        .scaling = shape->scaling,
        .factor = own ? 2.5 : 8,
        .original_context = own ? 32768 : 4096,
        .fast_turns = own ? 16 : 0,
        .slow_turns = own ? 2 : 0,
        .magnitude = own ? 0.9F : 0,
        .temperature_scale = shape->options & TEMPERATURE ? 0.1 : 0,
        .value_size = shape->options & CACHED ? shape->value_size : 0,
    };
    const int64_t sizes = args->head_size | args->value_size | HX_MAX_HADAMARD;
    args->hadamard = shape->options & HADAMARD && sizes % 32 == 0 ? sizes & -sizes : 0;
    make_qkv(trial, shape, args);
    make_positions(trial, shape, args);
    if (shape->options & Q_NORM) {
        args->q_norm = (hx_norm){hx_trial_floats(trial, "q_norm", args->head_size, 0.5, 1.2), 0.1F};
    }
    if (shape->options & K_NORM) {
        args->k_norm = (hx_norm){hx_trial_floats(trial, "k_norm", args->head_size, 0.5, 1.2), 0.2F};
    }
    if (shape->options & CACHED) {
        make_caches(trial, shape, args);
    }
    if (shape->options & V_NORM && args->value_size > 0) {
        args->v_norm =
            (hx_norm){hx_trial_floats(trial, "v_norm", args->value_size, 0.5, 1.2), 0.3F};
    }
    if (shape->options & Q_OUTPUT) {
        args->q_output =
            hx_trial_tensor(trial, "q_output", HX_OUTPUT, args->q.type, shape->q, shape->layout);
    }
}

/* A block may be off by half a step, or by as much as the reference's encoding where that clips.
 * Rounding may tip a fit towards another scale, so that is held to the reference's whole error. */
static void set_tolerance(const hx_trial *trial, hx_expectation *block) {
    double values[HX_MAX_ROPE_HEAD_SIZE];
    double encoded[HX_MAX_ROPE_HEAD_SIZE];
    hx_ref_read(block->source_type, block->source, values, block->count);
    hx_ref_read(block->type, hx_trial_expected(trial, block->where), encoded, block->count);
    double largest = 0;
    double worst = 0;
    double distance = 0;
    for (int64_t i = 0; i < block->count; i++) {
        largest = fmax(largest, fabs(values[i]));
        worst = fmax(worst, fabs(values[i] - encoded[i]));
        distance = hypot(distance, values[i] - encoded[i]);
    }
    const double of_source = LARGEST_ERROR + 2 * hx_rounding_of(block->source_type) * largest;
    const double of_rounding = of_source + 2 * hx_rounding_of(HX_F16) * largest;
    if (hx_type_is_float(block->type)) {
        block->bound = of_source;
    } else if (block->type == HX_Q4_0 && trial->call.rope.hadamard) {
        block->bound = block->distance = distance + sqrt((double)block->count) * of_rounding;
    } else {
        const double step = largest / (block->type == HX_Q8_0 ? 127 : 8);
        block->bound = of_rounding + fmax(worst, step / 2);
    }
}

static void expect_cached(hx_trial *trial, const hx_tensor *source, const hx_tensor *cache,
                          int64_t size, int64_t token) {
    const hx_rope_args *args = &trial->call.rope;
    const int64_t slot = args->cache_slots[token];
    const int64_t block = hx_type_is_float(cache->type) ? size : 32;
    for (int64_t head = 0; slot >= 0 && head < args->k_heads; head++) {
        const char *values = hx_trial_expected(
            trial, hx_tensor_head(source, token / args->tokens, token % args->tokens, head));
        const char *stored = hx_tensor_head(cache, slot / PAGE_SIZE, slot % PAGE_SIZE, head);
        for (int64_t start = 0; start < size; start += block) {
            hx_expectation rule = {stored + hx_type_bytes(cache->type, start), cache->type, block,
                                   .source = values + hx_type_bytes(source->type, start),
                                   .source_type = source->type};
            set_tolerance(trial, &rule);
            hx_trial_expect(trial, rule);
        }
    }
}

/* What is neither turned nor normalized has no expectation, so it must keep its bits. */
static void expect_turned(hx_trial *trial, const hx_tensor *tensor, int64_t heads,
                          const hx_norm *norm, int64_t token) {
    const hx_rope_args *args = &trial->call.rope;
    const bool whole = norm->weight || !args->rotary_dim || args->hadamard ||
                       tensor == &args->q_output ||
                       (tensor == &args->q && args->temperature_scale != 0);
    const int64_t changed = whole ? args->head_size : args->rotary_dim;
    for (int64_t head = 0; head < heads; head++) {
        hx_trial_expect_row(
            trial, hx_tensor_head(tensor, token / args->tokens, token % args->tokens, head),
            tensor->type, changed, LARGEST_ERROR);
    }
}

/* What the cache of V must hold, in a buffer that the call does not touch. */
static hx_tensor make_normalized_values(hx_trial *trial) {
    const hx_rope_args *args = &trial->call.rope;
    const hx_shape shape = {args->batch, args->tokens, args->k_heads, args->value_size};
    const hx_tensor normalized =
        hx_trial_tensor(trial, "normalized v", HX_OUTPUT, HX_F32, shape, HX_PACKED);
    for (int64_t i = 0; i < shape.batch * shape.tokens * shape.heads; i++) {
        const int64_t row = i / shape.heads;
        double values[HX_MAX_ROPE_HEAD_SIZE];
        hx_ref_read(
            args->v.type,
            hx_tensor_head(&args->v, row / shape.tokens, row % shape.tokens, i % shape.heads),
            values, shape.size);
        hx_ref_normalize(&args->v_norm, values, shape.size);
        hx_ref_hadamard(args->hadamard, values, shape.size);
        hx_ref_write(HX_F32, values, (float *)normalized.data + i * shape.size, shape.size);
    }
    return normalized;
}

static void try_rope(const hx_session *session, const rope_case *shape) {
    hx_trial trial;
    if (!hx_trial_begin(
            &trial, session, shape->q.tokens < 20,
            "rope/%s/%s/%" PRId64 "x%" PRId64 "/heads=%" PRId64 "+%" PRId64 "/size=%" PRId64
            "+%" PRId64 "/rotary=%" PRId64 "/cache=%s/%s%s",
            hx_type_name(hx_float_types[shape->type]), SCALING_NAMES[shape->scaling],
            shape->q.batch, shape->q.tokens, shape->q.heads, shape->k_heads, shape->q.size,
            shape->value_size, shape->rotary_dim, hx_type_name(hx_cache_types[shape->cache_type]),
            hx_layout_names[shape->layout], hx_option_names(shape->options, OPTION_NAMES))) {
        return;
    }
    trial.call.operation = HX_CALL_ROPE;
    hx_rope_args *args = &trial.call.rope;
    make_args(&trial, shape, args);
    float divisors[HX_MAX_ROTARY_DIM / 2];
    for (size_t i = 0; i < HX_COUNT_OF(divisors); i++) {
        divisors[i] = (float)hx_roll_between(&trial.dice, 1, 8);
    }
    args->frequency_divisors = shape->options & DIVISORS ? divisors : NULL;
    const bool changes_v = args->v_norm.weight || (args->hadamard && args->value_size > 0);
    const hx_tensor values = changes_v ? make_normalized_values(&trial) : args->v;
    hx_trial_solve(&trial);
    for (int64_t token = 0; token < args->batch * args->tokens; token++) {
        expect_turned(&trial, args->q_output.data ? &args->q_output : &args->q, args->q_heads,
                      &args->q_norm, token);
        expect_turned(&trial, &args->k, args->k_heads, &args->k_norm, token);
        if (args->cache_slots) {
            expect_cached(&trial, &args->k, &args->k_cache, args->head_size, token);
        }
        if (args->value_size > 0) {
            expect_cached(&trial, &values, &args->v_cache, args->value_size, token);
        }
    }
    hx_trial_finish(&trial);
}

/* Heads that turn whole, in few tokens and in enough to fill a GPU, have kernels of their own. */
static void check_whole_heads(const hx_session *session, int i) {
    static const unsigned OPTIONS[] = {Q_NORM | K_NORM | CACHED, POSITIONS | K_NORM | CACHED,
                                       FUSED | CACHED, Q_NORM, OWN_SETTINGS};
    const int64_t size = 8 << i % 6;
    const rope_case shape = {.q = {2, i < 18 ? 3 : 75, 1 + i % 7 * 6, size},
                             .k_heads = 1 + i % 5,
                             .options = HX_CYCLE(OPTIONS, i) | FAR | (i % 7 % 2 ? NEOX : 0),
                             .type = i / 6 % 3,
                             .cache_type = i / 2 % 2,
                             .value_size = i % 4 ? size : 0};
    try_rope(session, &shape);
}

static void check_at_random(const hx_session *session, hx_dice *dice) {
    static const int64_t SIZES[] = {6, 16, 32, 64, 72, 80, 96, 128, 192, 256, 512};
    rope_case shape = {.q.size = HX_PICK(dice, SIZES)};
    shape.q.batch = 1 + hx_roll_below(dice, 3);
    shape.q.tokens = 1 + hx_roll_below(dice, 35);
    shape.k_heads = 1 + hx_roll_below(dice, 3);
    shape.q.heads = shape.k_heads + hx_roll_below(dice, 6);
    shape.rotary_dim = hx_roll_below(dice, 2) * (2 + 2 * hx_roll_below(dice, shape.q.size / 2));
    shape.options = (unsigned)hx_roll(dice) & ALL_OPTIONS;
    shape.type = (int)hx_roll_below(dice, 3);
    shape.cache_type = (int)hx_roll_below(dice, 4);
    shape.value_size = hx_roll_below(dice, 2) ? shape.q.size : 64 * hx_roll_below(dice, 3);
    shape.scaling = (hx_rope_scaling)hx_roll_below(dice, 4);
    shape.layout = (hx_layout)hx_roll_below(dice, 4);
    try_rope(session, &shape);
}

void hx_check_rope(const hx_session *session) {
    for (int i = 0; i < 3 * 4 * 2; i++) {
        const unsigned pairing = i / 12 ? NEOX : 0;
        try_rope(session, &(rope_case){{2, 9, 6, 128},
                                       2,
                                       0,
                                       pairing | FAR | POSITIONS,
                                       i % 3,
                                       .scaling = (hx_rope_scaling)(i % 4)});
        try_rope(
            session,
            &(rope_case){
                {1, 7, 4, 96}, 2, 32, pairing | FUSED | CACHED, i % 3, i % 4, .value_size = 96});
    }
    for (int i = 0; i < 36; i++) {
        check_whole_heads(session, i);
    }
    hx_dice dice = {.key = session->options->seed};
    for (int i = 0; i < RANDOM_CASES; i++) {
        check_at_random(session, &dice);
    }
    for (size_t i = 0; i < HX_COUNT_OF(SPECIAL_CASES); i++) {
        try_rope(session, &SPECIAL_CASES[i]);
    }
}
