/* Building an attention case. Whatever it must not read is NaN, or a page that does not exist. */
#include "attention.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernel/ref/reference.h"

static const char *const OPTION_NAMES[] = {
    "causal", "mask",   "shared-mask", "cap",  "alibi", "sinks", "scale",
    "no-lse", "ragged", "v-in-k",      "flat", "sharp", "far",   "team",
};

static int32_t queries_of(const hx_attention_case *shape, int64_t sequence) {
    return HX_CYCLE(shape->queries, sequence);
}

static int32_t keys_of(const hx_attention_case *shape, int64_t sequence) {
    return HX_CYCLE(shape->keys, sequence);
}

static void make_lengths(hx_trial *trial, const hx_attention_case *shape, hx_attention_args *args) {
    bool ragged = shape->options & HX_RAGGED;
    bool uneven_keys = shape->spare_keys > 0;
    for (int64_t s = 0; s < args->sequences; s++) {
        args->max_queries = hx_max(args->max_queries, queries_of(shape, s));
        args->max_keys = hx_max(args->max_keys, keys_of(shape, s) + shape->spare_keys);
        args->total_queries += queries_of(shape, s);
        ragged |= queries_of(shape, s) != shape->queries[0];
        uneven_keys |= keys_of(shape, s) != shape->keys[0];
    }
    if (ragged) {
        int32_t *starts =
            HX_TRIAL_ARRAY(trial, "query_starts", HX_INPUT, int32_t, args->sequences + 1);
        starts[0] = 0;
        for (int64_t s = 0; s < args->sequences; s++) {
            starts[s + 1] = starts[s] + queries_of(shape, s);
        }
        args->query_starts = starts;
    }
    if (uneven_keys) {
        int32_t *counts = HX_TRIAL_ARRAY(trial, "key_counts", HX_INPUT, int32_t, args->sequences);
        for (int64_t s = 0; s < args->sequences; s++) {
            counts[s] = keys_of(shape, s);
        }
        args->key_counts = counts;
    }
}

/* Deals out pages in random order, and gives how many there are. One is left over. */
static int64_t make_page_table(hx_trial *trial, const hx_attention_case *shape,
                               hx_attention_args *args) {
    static const int32_t NOWHERE[] = {-1, INT32_MAX};
    int64_t pages = 1;
    for (int64_t s = 0; s < args->sequences; s++) {
        pages += hx_ceil_div(keys_of(shape, s), shape->page_size);
    }
    int32_t *order = hx_must_allocate(sizeof *order * (size_t)pages);
    hx_fill_shuffled(&trial->dice, order, pages);
    args->page_size = shape->page_size;
    args->pages_per_sequence = hx_ceil_div(args->max_keys, args->page_size);
    int32_t *table = HX_TRIAL_ARRAY(trial, "page_table", HX_INPUT, int32_t,
                                    (args->sequences * args->pages_per_sequence));
    int64_t dealt = 0;
    for (int64_t entry = 0; entry < args->sequences * args->pages_per_sequence; entry++) {
        const int64_t s = entry / args->pages_per_sequence;
        const int64_t start = entry % args->pages_per_sequence * args->page_size;
        const int64_t first_seen =
            args->window > 0 ? keys_of(shape, s) - queries_of(shape, s) - args->window + 1 : 0;
        const bool seen = queries_of(shape, s) > 0 && start < keys_of(shape, s) &&
                          start + args->page_size > first_seen;
        table[entry] = seen ? order[dealt++] : HX_CYCLE(NOWHERE, entry);
    }
    free(order);
    args->page_table = table;
    return pages;
}

/* NULL if its page does not exist. */
static char *cached_head(const hx_attention_args *args, const hx_tensor *cache, int64_t sequence,
                         int64_t key, int64_t head) {
    if (args->page_size == 0) {
        return hx_tensor_head(cache, sequence, key, head);
    }
    const int32_t page =
        args->page_table[sequence * args->pages_per_sequence + key / args->page_size];
    return page < 0 || page == INT32_MAX ? NULL
                                         : hx_tensor_head(cache, page, key % args->page_size, head);
}

static hx_tensor make_cache(hx_trial *trial, const hx_attention_case *shape, const char *name,
                            hx_type type, hx_shape extent) {
    const hx_attention_args *args = &trial->call.attention;
    hx_tensor cache = {.type = type, .head_stride = hx_type_bytes(type, extent.size)};
    if (shape->options & HX_FAR_PAGES) {
        cache.token_stride = extent.heads * cache.head_stride;
        cache.batch_stride = (int64_t)3 << 29;
        cache.data = hx_trial_sparse_input(trial, name,
                                           (hx_extent){(size_t)extent.batch,
                                                       (size_t)(extent.tokens * cache.token_stride),
                                                       (size_t)cache.batch_stride});
    } else {
        cache = hx_trial_tensor(trial, name, HX_INPUT, type, extent, shape->layout);
    }
    for (int64_t s = 0; s < args->sequences; s++) {
        for (int64_t i = 0; i < keys_of(shape, s) * extent.heads; i++) {
            char *head = cached_head(args, &cache, s, i / extent.heads, i % extent.heads);
            if (head) {
                hx_fill_normal(&trial->dice, type, head, extent.size, 1);
            }
        }
    }
    return cache;
}

static void make_caches(hx_trial *trial, const hx_attention_case *shape, hx_attention_args *args) {
    hx_shape extent = {args->sequences, args->max_keys, args->kv_heads, args->key_size};
    if (shape->page_size > 0) {
        extent.batch = make_page_table(trial, shape, args);
        extent.tokens = shape->page_size;
    }
    args->k = make_cache(trial, shape, "k", shape->k_type, extent);
    extent.size = args->value_size;
    args->v =
        shape->options & HX_V_IN_K ? args->k : make_cache(trial, shape, "v", shape->v_type, extent);
}

/* The shape of q, the output and the mask. */
static hx_shape per_query(const hx_attention_args *args, int64_t heads, int64_t size) {
    return args->query_starts ? (hx_shape){1, args->total_queries, heads, size}
                              : (hx_shape){args->sequences, args->max_queries, heads, size};
}

static char *head_of(const hx_attention_args *args, const hx_tensor *tensor, int64_t query,
                     int64_t head) {
    const int64_t tokens = per_query(args, 1, 1).tokens;
    return hx_tensor_head(tensor, query / tokens, query % tokens, head);
}

static void fill_mask_row(hx_dice *dice, char *row, int64_t keys) {
    const int64_t kind = hx_roll_below(dice, 8);
    const int64_t first_seen = kind == 0 ? keys : kind == 1 ? keys - 3 : 0;
    for (int64_t key = 0; key < keys; key++) {
        const bool hidden = key < first_seen || hx_roll_below(dice, 4) == 0;
        hx_ref_set(HX_F16, row, key, hidden ? -INFINITY : hx_roll_normal(dice));
    }
}

static void make_mask(hx_trial *trial, const hx_attention_case *shape, hx_attention_args *args) {
    const int64_t heads = shape->options & HX_SHARED_MASK ? 1 : args->heads;
    args->mask = hx_trial_tensor(trial, "mask", HX_INPUT, HX_F16,
                                 per_query(args, heads, args->max_keys), shape->layout);
    args->mask.head_stride = heads == 1 ? 0 : args->mask.head_stride;
    int64_t query = 0;
    for (int64_t s = 0; s < args->sequences; s++) {
        for (int64_t row = 0; row < queries_of(shape, s) * heads; row++) {
            fill_mask_row(&trial->dice,
                          head_of(args, &args->mask, query + row / heads, row % heads),
                          keys_of(shape, s));
        }
        query += queries_of(shape, s);
    }
}

void hx_add_distance_bias(hx_trial *trial, const hx_attention_args *args, int32_t extent) {
    const int64_t stride = args->heads * HX_BIAS_RANK + 4;
    const double most = 3 * sqrt((double)args->key_size / HX_BIAS_RANK);
    trial->call.bias = (hx_distance_bias){
        .weights =
            hx_trial_floats(trial, "bias weights", args->total_queries * stride, -most, most),
        .sinks = hx_trial_floats(trial, "bias sinks", args->total_queries * stride, -2, 4),
        .profiles = hx_trial_floats(trial, "profiles", (int64_t)extent * HX_BIAS_RANK, -1, 1),
        .stride = (int32_t)stride,
        .extent = extent,
    };
}

static double q_spread(const hx_attention_case *shape) {
    return shape->options & HX_FLAT_SCORES ? 0 : shape->options & HX_SHARP_SCORES ? 50 : 1.5;
}

static void make_args(hx_trial *trial, const hx_attention_case *shape, hx_attention_args *args) {
    *args = (hx_attention_args){
        .heads = shape->heads,
        .kv_heads = shape->kv_heads,
        .key_size = shape->key_size,
        .value_size = shape->value_size,
        .sequences = shape->sequences,
        .causal = shape->options & HX_CAUSAL || shape->window > 0,
        .window = shape->window,
        .scale = shape->options & HX_OWN_SCALE ? 0.7F / sqrtf((float)shape->key_size) : 0,
        .soft_cap = shape->options & HX_WITH_CAP ? 2.5F : 0,
    };
    make_lengths(trial, shape, args);
    make_caches(trial, shape, args);
    const hx_shape q_shape = per_query(args, args->heads, args->key_size);
    args->q = hx_trial_tensor(trial, "q", HX_INPUT, shape->q_type, q_shape, shape->layout);
    hx_trial_fill_tensor(trial, &args->q, q_shape, q_spread(shape));
    args->output = hx_trial_tensor(trial, "output", HX_OUTPUT, shape->output_type,
                                   per_query(args, args->heads, args->value_size), shape->layout);
    if (shape->options & (HX_WITH_MASK | HX_SHARED_MASK) && args->max_keys > 0) {
        make_mask(trial, shape, args);
    }
    if (shape->options & HX_WITH_ALIBI) {
        args->alibi_slopes = hx_trial_floats(trial, "alibi_slopes", args->heads, 0.002, 0.25);
    }
    if (shape->options & HX_WITH_SINKS) {
        args->sinks = hx_trial_floats(trial, "sinks", args->heads, -2, 6);
    }
    if (shape->bias_extent > 0) {
        hx_add_distance_bias(trial, args, shape->bias_extent);
    }
    if (!(shape->options & HX_NO_LOG_SUM)) {
        args->log_sum_exp = HX_TRIAL_ARRAY(trial, "log_sum_exp", HX_OUTPUT, float,
                                           (args->total_queries * args->heads));
    }
}

/* The relative error of a product's operands. Tensor cores take them in 16 bits: BF16 if anything
 * is BF16 or quantized, and otherwise F16. */
static double operand_error(const hx_attention_args *args) {
    const bool all_f16 = args->k.type == HX_F16 && args->v.type == HX_F16;
    return hx_rounding_of(all_f16 && args->q.type != HX_BF16 ? HX_F16 : HX_BF16);
}

/* An error in the scores, or in the rounded probabilities, changes each key's share of the output
 * by that fraction. The values are independent, so the output's error is that fraction of its own
 * size. It is doubled because a row's errors rise and fall together. Against a quantized K, q may
 * be rounded to 8 bits. */
static float *expect_results(hx_trial *trial, const hx_attention_case *shape) {
    const hx_attention_args *args = &trial->call.attention;
    const double q_error = hx_type_is_float(args->k.type) ? operand_error(args) : 0x1p-7;
    const double score_error =
        hypot(q_spread(shape) * q_error, shape->bias_extent > 0 ? hx_rounding_of(HX_F16) : 0);
    const double share_error = 2 * hypot(score_error, operand_error(args));
    const int64_t rows = args->total_queries * args->heads;
    const int64_t size = args->value_size;
    float *spreads = hx_must_allocate(sizeof *spreads * (size_t)(rows * size));
    for (int64_t row = 0; row < rows; row++) {
        const char *output = head_of(args, &args->output, row / args->heads, row % args->heads);
        double values[HX_MAX_VALUE_SIZE];
        hx_ref_read(args->output.type, hx_trial_expected(trial, output), values, size);
        const double typical = sqrt(hx_ref_dot(values, values, size) / (double)size);
        for (int64_t i = 0; i < size; i++) {
            spreads[row * size + i] = (float)(share_error * typical);
        }
        /* Where a sink takes nearly everything, the keys' probabilities underflow in F16. */
        hx_trial_expect(trial, (hx_expectation){output, args->output.type, size,
                                                .bound = args->sinks && typical > 0 ? 0x1p-20 : 0,
                                                .spreads = spreads + row * size});
    }
    const double sum_error = score_error > 0 ? 6 * score_error + operand_error(args) : 0;
    for (int64_t query = 0; args->log_sum_exp && query < args->total_queries; query++) {
        hx_trial_expect_row(trial, args->log_sum_exp + query * args->heads, HX_F32, args->heads,
                            sum_error + 2e-5);
    }
    return spreads;
}

static bool begin(hx_trial *trial, const hx_session *session, const hx_attention_case *shape) {
    char lengths[128] = "";
    for (int64_t s = 0; s < hx_min(shape->sequences, HX_MAX_CASE_SEQUENCES); s++) {
        snprintf(lengths + strlen(lengths), sizeof lengths - strlen(lengths), "%s%dx%d",
                 s > 0 ? "," : "", shape->queries[s], shape->keys[s]);
    }
    char bias[32] = "";
    if (shape->bias_extent > 0) {
        snprintf(bias, sizeof bias, "/distances=%d", shape->bias_extent);
    }
    return hx_trial_begin(
        trial, session, shape->quick,
        "attention/%s+%s/size=%" PRId64 "+%" PRId64 "/heads=%" PRId64 "on%" PRId64 "/%" PRId64
        ":%s/page=%" PRId64 "/window=%" PRId64 "/spare=%" PRId64 "/%s-to-%s/%s%s%s",
        hx_type_name(shape->k_type), hx_type_name(shape->v_type), shape->key_size,
        shape->value_size, shape->heads, shape->kv_heads, shape->sequences, lengths,
        shape->page_size, shape->window, shape->spare_keys, hx_type_name(shape->q_type),
        hx_type_name(shape->output_type), hx_layout_names[shape->layout],
        hx_option_names(shape->options, OPTION_NAMES), bias);
}

void hx_try_attention(const hx_session *session, const hx_attention_case *shape) {
    const bool on_team = shape->options & HX_ON_TEAM;
    hx_trial trial;
    if ((on_team && session->device != HX_DEVICE_CPU) || !begin(&trial, session, shape)) {
        return;
    }
    trial.call.operation = on_team ? HX_CALL_ATTENTION_ON_TEAM : HX_CALL_ATTENTION;
    make_args(&trial, shape, &trial.call.attention);
    hx_trial_solve(&trial);
    float *spreads = expect_results(&trial, shape);
    hx_trial_finish(&trial);
    free(spreads);
}
