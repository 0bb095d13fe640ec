/* The cases of a step's RoPE, cache write and attention as one call, which a GPU may fuse.
 */
#include <inttypes.h>
#include <math.h>

#include "attention.h"
#include "kernel/shapes.h"

enum { NEOX = 1 << 0, QK_NORM = 1 << 1, V_NORM = 1 << 2, SINKS = 1 << 3, LATENT = 1 << 4 };

static const char *const OPTION_NAMES[] = {"neox", "qk-norm", "v-norm", "sinks", "latent"};

enum { PAGE_SIZE = 16, MOST_SEQUENCES = 4, LATENT_SIZE = 512 };

typedef struct step {
    int64_t heads, kv_heads, size, rotary_dim;
    hx_type cache_type;
    int32_t keys[MOST_SEQUENCES]; /* with the new ones; the sequences end at the first 0 */
    unsigned options;
    int64_t window;
    int32_t bias_extent;
    int32_t drafts; /* the first sequence has so many more new tokens */
} step;

static const step STEPS[] = {
    {32, 4, 128, 128, HX_F16, {200}, NEOX | QK_NORM},
    {32, 4, 128, 128, HX_F16, {1, 16, 17, 129}, NEOX | QK_NORM},
    {8, 1, 128, 128, HX_F16, {5000}, NEOX},
    {12, 1, 128, 32, HX_BF16, {33, 300}, NEOX | QK_NORM | V_NORM},
    {6, 2, 128, 64, HX_F16, {65, 2, 1100}, 0},
    {16, 2, 64, 64, HX_F16, {300, 128, 129, 5}, NEOX | SINKS, 128},
    {3, 3, 64, 64, HX_BF16, {70, 1}, QK_NORM, 1},
    {6, 2, 128, 8, HX_F16, {1, 2, 90, 1100}, V_NORM, 1024, .bias_extent = 1024},
    {6, 2, 128, 8, HX_BF16, {300}, V_NORM, .bias_extent = 100},
    {4, 2, 64, 8, HX_F16, {40}, NEOX | V_NORM},
    {4, 2, 256, 256, HX_F16, {1, 150, 1030}, NEOX | QK_NORM | V_NORM, 1024},
    {16, 2, 256, 64, HX_F16, {600}, NEOX | QK_NORM},
    {16, 2, 128, 128, HX_F16, {4100}, NEOX | QK_NORM, .drafts = 3},
    {12, 1, 128, 64, HX_F16, {8}, NEOX, .drafts = 7},
    {8, 2, 64, 64, HX_F16, {35, 400, 1}, SINKS, 3, .drafts = 4},
    {4, 1, 256, 64, HX_F16, {6000, 18}, NEOX | QK_NORM | V_NORM, .drafts = 1},
    {16, 2, 128, 128, HX_F16, {140, 9}, NEOX | QK_NORM, .drafts = 36},
    {3, 1, 128, 128, HX_F16, {70}, QK_NORM, 30, .drafts = 69},
    {2, 2, 128, 128, HX_F16, {1300}, NEOX | V_NORM, .drafts = 130},
    {4, 2, 64, 48, HX_F16, {40, 3}, NEOX},
    {16, 1, 576, 64, HX_F16, {1}, V_NORM | LATENT},
    {16, 1, 576, 64, HX_F16, {120}, V_NORM | LATENT},
    {20, 1, 576, 64, HX_F16, {300, 17, 2}, NEOX | V_NORM | LATENT, .drafts = 2},
    {16, 1, 576, 64, HX_F16, {7000}, V_NORM | LATENT},
    {6, 2, 64, 8, HX_F16, {200, 3}, V_NORM, .bias_extent = 100, .drafts = 2},
    {4, 2, 96, 96, HX_F16, {40, 3}, QK_NORM},
};

static int32_t new_tokens(const step *shape, int64_t sequence) {
    return sequence == 0 ? 1 + shape->drafts : 1;
}

/* The megakernel takes only F16 caches, and only with an engine's layouts. */
static bool is_as_in_engine(const step *shape) {
    return shape->cache_type == HX_F16;
}

static hx_norm make_norm(hx_trial *trial, const step *shape, unsigned option) {
    return shape->options & option
               ? (hx_norm){hx_trial_floats(trial, "norm", shape->size, 0.5, 1.2), 0.1F}
               : (hx_norm){0};
}

static hx_tensor make_heads(hx_trial *trial, const char *name, hx_shape shape) {
    const hx_tensor tensor = hx_trial_tensor(trial, name, HX_OUTPUT, HX_F32, shape, HX_PADDED);
    hx_trial_fill_tensor(trial, &tensor, shape, 1);
    return tensor;
}

/* Only the earlier keys are filled in, so reading any other gives NaN. */
static hx_tensor make_cache(hx_trial *trial, const step *shape, const hx_attention_args *args) {
    const int64_t pages = args->sequences * args->pages_per_sequence;
    const hx_tensor cache =
        hx_trial_tensor(trial, "cache", HX_OUTPUT, shape->cache_type,
                        (hx_shape){pages, PAGE_SIZE, shape->kv_heads, shape->size},
                        is_as_in_engine(shape) ? HX_HEADS_FIRST : HX_PACKED);
    for (int64_t entry = 0; entry < pages; entry++) {
        const int64_t sequence = entry / args->pages_per_sequence;
        const int64_t left = shape->keys[sequence] - new_tokens(shape, sequence) -
                             entry % args->pages_per_sequence * PAGE_SIZE;
        hx_tensor page = cache;
        page.data = hx_tensor_head(&cache, args->page_table[entry], 0, 0);
        const int64_t tokens = hx_max(hx_min(left, PAGE_SIZE), 0);
        hx_trial_fill_tensor(trial, &page, (hx_shape){1, tokens, shape->kv_heads, shape->size}, 1);
    }
    return cache;
}

static void make_batch(hx_trial *trial, const step *shape, hx_rope_args *rope,
                       hx_attention_args *args) {
    const int64_t count = args->sequences, pages = count * args->pages_per_sequence;
    int32_t *table = HX_TRIAL_ARRAY(trial, "page_table", HX_INPUT, int32_t, pages);
    int32_t *starts = HX_TRIAL_ARRAY(trial, "query_starts", HX_INPUT, int32_t, count + 1);
    int32_t *positions = HX_TRIAL_ARRAY(trial, "positions", HX_INPUT, int32_t, rope->tokens);
    int32_t *slots = HX_TRIAL_ARRAY(trial, "cache_slots", HX_INPUT, int32_t, rope->tokens);
    for (int64_t entry = 0; entry < pages; entry++) {
        table[entry] = (int32_t)(pages - 1 - entry);
    }
    starts[0] = 0;
    for (int32_t i = 0; i < count; i++) {
        starts[i + 1] = starts[i] + new_tokens(shape, i);
        for (int32_t token = starts[i]; token < starts[i + 1]; token++) {
            const int32_t key = positions[token] = shape->keys[i] - (starts[i + 1] - token);
            slots[token] =
                table[i * args->pages_per_sequence + key / PAGE_SIZE] * PAGE_SIZE + key % PAGE_SIZE;
        }
    }
    args->page_table = table;
    args->query_starts = starts;
    args->key_counts =
        hx_trial_copy(trial, "key_counts", HX_INPUT, shape->keys, (size_t)count * sizeof(int32_t));
    rope->positions = positions;
    rope->cache_slots = slots;
}

static hx_tensor after_latent(hx_tensor tensor) {
    tensor.data = (char *)tensor.data + hx_type_bytes(tensor.type, LATENT_SIZE);
    return tensor;
}

/* As in MLA, RoPE makes only the end of each query and key, and a key starts with its value. */
static void make_latent(hx_trial *trial, const step *shape, hx_rope_args *rope,
                        hx_attention_args *args) {
    rope->head_size = shape->size - LATENT_SIZE;
    rope->value_size = args->value_size = LATENT_SIZE;
    rope->q =
        make_heads(trial, "rotary q", (hx_shape){1, rope->tokens, shape->heads, rope->head_size});
    rope->q_output = after_latent(args->q);
    rope->k_cache = after_latent(args->k);
    rope->v_cache = args->v = args->k;
}

static void make_call(hx_trial *trial, const step *shape, int64_t sequences, int64_t most_keys) {
    const int64_t tokens = sequences + shape->drafts;
    const hx_shape queries = {1, tokens, shape->heads, shape->size};
    const hx_shape keys = {1, tokens, shape->kv_heads, shape->size};
    hx_rope_args *rope = &trial->call.rope_attention.rope;
    hx_attention_args *args = &trial->call.rope_attention.attention;
    *rope = (hx_rope_args){.batch = 1, .tokens = tokens, .page_size = PAGE_SIZE};
    *args = (hx_attention_args){.sequences = sequences, .total_queries = tokens};
    args->max_queries = new_tokens(shape, 0);
    args->max_keys = most_keys;
    args->page_size = PAGE_SIZE;
    args->pages_per_sequence = hx_ceil_div(most_keys, PAGE_SIZE);
    args->causal = true;
    args->window = shape->window;
    make_batch(trial, shape, rope, args);
    rope->q_heads = args->heads = shape->heads;
    rope->k_heads = args->kv_heads = shape->kv_heads;
    rope->head_size = rope->value_size = args->key_size = args->value_size = shape->size;
    rope->rotary_dim = shape->rotary_dim;
    rope->pairing = shape->options & NEOX ? HX_ROPE_NEOX : HX_ROPE_INTERLEAVED;
    rope->magnitude = 0.9F;
    rope->temperature_scale = shape->options & NEOX ? 0 : 0.1; /* as Ministral has both */
    rope->original_context = 16;
    rope->q_norm = make_norm(trial, shape, QK_NORM);
    rope->k_norm = make_norm(trial, shape, QK_NORM);
    rope->v_norm = make_norm(trial, shape, V_NORM);
    rope->q = args->q = make_heads(trial, "q", queries);
    rope->k = make_heads(trial, "k", keys);
    rope->v = make_heads(trial, "v", keys);
    rope->k_cache = args->k = make_cache(trial, shape, args);
    if (shape->options & LATENT) {
        make_latent(trial, shape, rope, args);
    } else {
        rope->v_cache = args->v = make_cache(trial, shape, args);
    }
    args->sinks =
        shape->options & SINKS ? hx_trial_floats(trial, "sinks", shape->heads, 0, 3) : NULL;
    args->output = hx_trial_tensor(trial, "output", HX_OUTPUT, HX_F32,
                                   (hx_shape){1, tokens, shape->heads, args->value_size},
                                   is_as_in_engine(shape) ? HX_PACKED : HX_PADDED);
    if (shape->bias_extent > 0) {
        hx_add_distance_bias(trial, args, shape->bias_extent);
    }
}

/* An output meets four roundings to the cache's type: of q, k, v and the weights. Each may move it
 * by twice that share of the row's largest value. q and k may be left as they were. */
static void expect_token(hx_trial *trial, const step *shape, int64_t token) {
    const hx_rope_args *rope = &trial->call.rope_attention.rope;
    const hx_attention_args *args = &trial->call.rope_attention.attention;
    const double rounding = hx_rounding_of(shape->cache_type);
    const int64_t page = rope->cache_slots[token] / PAGE_SIZE;
    const int64_t row = rope->cache_slots[token] % PAGE_SIZE;
    for (int64_t head = 0; head < shape->heads; head++) {
        hx_trial_expect_relative(trial, hx_tensor_head(&args->output, 0, token, head), HX_F32,
                                 args->value_size, 4 * 2 * rounding);
        hx_trial_expect_row(
            trial, hx_tensor_head(rope->q_output.data ? &rope->q_output : &rope->q, 0, token, head),
            HX_F32, rope->head_size, INFINITY);
    }
    for (int64_t head = 0; head < shape->kv_heads; head++) {
        hx_trial_expect_row(trial, hx_tensor_head(&rope->k, 0, token, head), HX_F32,
                            rope->head_size, INFINITY);
        hx_trial_expect_relative(trial, hx_tensor_head(&rope->k_cache, page, row, head),
                                 shape->cache_type, rope->head_size, 2 * rounding);
        hx_trial_expect_relative(trial, hx_tensor_head(&args->v, page, row, head),
                                 shape->cache_type, args->value_size, 2 * rounding);
    }
}

static void try_step(const hx_session *session, const step *shape) {
    int64_t sequences = 0, most_keys = 0;
    for (; sequences < MOST_SEQUENCES && shape->keys[sequences] > 0; sequences++) {
        most_keys = hx_max(most_keys, shape->keys[sequences]);
    }
    hx_trial trial;
    if (!hx_trial_begin(
            &trial, session,
            most_keys<1000,
                      "attention/with-rope/%s/heads=%" PRId64 "+%" PRId64 "/size=%" PRId64
                      "/rotary=%" PRId64 "/%" PRId64 "x%" PRId64 "%s%s",
                      hx_type_name(shape->cache_type), shape->heads, shape->kv_heads, shape->size,
                      shape->rotary_dim, sequences, most_keys,
                      hx_option_names(shape->options, OPTION_NAMES), shape->bias_extent> 0
                ? "/distances"
                : "")) {
        return;
    }
    trial.call.operation = HX_CALL_ROPE_ATTENTION;
    make_call(&trial, shape, sequences, most_keys);
    hx_trial_solve(&trial);
    for (int64_t token = 0; token < sequences + shape->drafts; token++) {
        expect_token(&trial, shape, token);
    }
    hx_trial_finish(&trial);
}

void hx_check_rope_attention(const hx_session *session) {
    for (size_t i = 0; i < HX_COUNT_OF(STEPS); i++) {
        try_step(session, &STEPS[i]);
    }
}
