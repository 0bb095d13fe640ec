/* The benchmarks: the operations of Qwen3-30B-A3B, and a few others. Bytes are those that an
 * operation can't avoid moving. The CPU gets the smaller sizes. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "bench.h"
#include "kernel/backend.h"
#include "kernel/shapes.h"

enum { WIDTH = 2048, HEADS = 32, KV_HEADS = 4, HEAD_SIZE = 128, VOCABULARY = 151936, PAGE = 16 };

static bool on_gpu(const hx_bench *bench) {
    return bench->queue->device == HX_DEVICE_CUDA;
}

static const float *constants(hx_bench *bench, float value, int64_t count) {
    return hx_bench_repeat(bench, &value, sizeof value, count * (int64_t)sizeof value);
}

/* ---- Matmul --------------------------------------------------------------------------------- */

typedef struct layer {
    const char *name;
    hx_type types[HX_MATMUL_MAX_PARTS];
    int64_t rows[HX_MATMUL_MAX_PARTS];
    int64_t columns;
    int64_t experts; /* 0 for a dense one */
    int64_t top_k;
    bool normalized;
    bool gated;
    bool summed; /* takes an input per slot, and adds their weighted sum to the output */
    bool skewed; /* some experts get many times the mean, as in real models */
} layer;

/* Moves experts to the front of `order`, the lower numbered ones far more often. */
static void favour_low_experts(hx_dice *dice, const layer *shape, int32_t *order) {
    for (int64_t pick = 0; pick < shape->top_k; pick++) {
        for (int rival = 0; rival < 4; rival++) {
            const int64_t other = pick + hx_roll_below(dice, shape->experts - pick);
            const int32_t lower = (int32_t)hx_min(order[pick], order[other]);
            order[other] = (int32_t)hx_max(order[pick], order[other]);
            order[pick] = lower;
        }
    }
}

/* Routes at random, and gives how many experts have work. Calls that touch few of the experts get
 * different ones, `shift` places along a shuffled list. */
static int64_t route(hx_bench *bench, const layer *shape, int64_t tokens, int64_t shifts,
                     const int32_t **routes) {
    const int64_t slots = tokens * shape->top_k;
    int32_t *ids = hx_must_allocate(sizeof *ids * (size_t)(shifts * slots + 2 * shape->experts));
    int32_t *order = ids + shifts * slots;
    int32_t *rank = order + shape->experts; /* from 1, in order of first use */
    int32_t used = 0;
    for (int64_t slot = 0; slot < slots; slot++) {
        if (slot % shape->top_k == 0) {
            hx_fill_shuffled(&bench->dice, order, shape->experts);
            if (shape->skewed) {
                favour_low_experts(&bench->dice, shape, order);
            }
        }
        const int32_t expert = order[slot % shape->top_k];
        rank[expert] = rank[expert] > 0 ? rank[expert] : ++used;
        ids[slot] = rank[expert] - 1;
    }
    hx_fill_shuffled(&bench->dice, order, shape->experts);
    for (int64_t i = shifts * slots - 1; i >= 0; i--) {
        ids[i] = order[(ids[i % slots] + i / slots * used) % shape->experts];
    }
    const int64_t bytes = (int64_t)sizeof *ids * shifts * slots;
    *routes = hx_bench_repeat(bench, ids, bytes, bytes);
    free(ids);
    return used;
}

/* All but the weights' data and the routes. Gives the bytes of the input and the output. */
static int64_t make_activations(hx_bench *bench, const layer *shape, hx_matmul_args *args) {
    const int64_t slots = args->tokens * args->top_k;
    const int64_t inputs = (shape->summed ? slots : args->tokens) * args->columns;
    const int64_t outputs = (shape->summed ? args->tokens : slots) * hx_matmul_width(args);
    args->input.data = hx_bench_random(bench, HX_F32, inputs, 1);
    args->output.data = hx_bench_random(bench, HX_F32, outputs, 1);
    if (shape->normalized) {
        args->input_norm = (hx_norm){constants(bench, 1, args->columns), 1e-6F};
    }
    if (shape->summed && shape->experts > 0) {
        args->input_per_slot = true;
        args->slot_weights = constants(bench, 0.125F, slots);
    }
    args->accumulate = shape->summed;
    return (int64_t)sizeof(float) * (inputs + outputs);
}

static void time_matmul(hx_bench *bench, const layer *shape, int64_t tokens) {
    if (!hx_bench_begin(bench, "matmul/%s/%s/tokens=%" PRId64, shape->name,
                        hx_type_name(shape->types[0]), tokens)) {
        return;
    }
    hx_matmul_args args = {.activation = shape->gated ? HX_ACTIVATION_SILU : HX_ACTIVATION_NONE,
                           .columns = shape->columns,
                           .experts = hx_max(shape->experts, 1),
                           .tokens = tokens,
                           .top_k = hx_max(shape->top_k, 1)};
    const int64_t slots = tokens * args.top_k;
    const int64_t shifts = hx_ceil_div(args.experts, slots);
    const int32_t *routes = NULL;
    const int64_t used = shape->experts > 0 ? route(bench, shape, tokens, shifts, &routes) : 1;
    int64_t part_bytes[HX_MATMUL_MAX_PARTS];
    int64_t expert_bytes = 0;
    for (int part = 0; part < HX_MATMUL_MAX_PARTS; part++) {
        args.weights[part] = (hx_weights){.type = shape->types[part], .rows = shape->rows[part]};
        part_bytes[part] = hx_type_bytes(shape->types[part], shape->rows[part] * shape->columns);
        expert_bytes += part_bytes[part];
    }
    const int64_t copies = hx_bench_round(bench, args.experts * expert_bytes);
    for (int part = 0; part < hx_matmul_parts(&args); part++) {
        args.weights[part].data =
            hx_bench_random(bench, shape->types[part],
                            copies * args.experts * shape->rows[part] * shape->columns, 0.02);
    }
    const int64_t activation_bytes = make_activations(bench, shape, &args);
    const int64_t count = hx_min(copies * shifts, HX_MAX_BENCH_CALLS);
    for (int64_t i = 0; i < count; i++) {
        hx_call *call = &bench->calls[i];
        *call = (hx_call){HX_CALL_MATMUL, .matmul = args};
        call->matmul.expert_ids = routes ? routes + i / copies * slots : NULL;
        for (int part = 0; part < hx_matmul_parts(&args); part++) {
            call->matmul.weights[part].data = (const char *)args.weights[part].data +
                                              i % copies * args.experts * part_bytes[part];
        }
    }
    const int64_t rows = shape->rows[0] + shape->rows[1] + shape->rows[2];
    hx_bench_time(bench, count, used * expert_bytes + activation_bytes,
                  2 * (double)(slots * rows * shape->columns));
}

/* One token through eight experts of DeepSeek V3's size, where the smallest formats are used. */
static void time_large_experts(hx_bench *bench, hx_type type) {
    enum { EXPERTS = 8, WIDE = 7168, HIDDEN = 2048 };
    if (hx_type_is_float(type) ||
        !hx_bench_begin(bench, "matmul/formats-layer/%s", hx_type_name(type))) {
        return;
    }
    const int64_t values = (int64_t)EXPERTS * WIDE * HIDDEN;
    const int64_t bytes = hx_type_bytes(type, values);
    const int64_t count = hx_bench_round(bench, 3 * bytes);
    const char *weights = hx_bench_random(bench, type, 3 * count * values, 0.02);
    const int32_t ids[EXPERTS] = {0, 1, 2, 3, 4, 5, 6, 7};
    hx_moe_args args = {.tokens = 1,
                        .width = WIDE,
                        .input = {hx_bench_random(bench, HX_F32, WIDE, 1)},
                        .experts = EXPERTS,
                        .top_k = EXPERTS,
                        .expert_ids = hx_bench_repeat(bench, ids, sizeof ids, sizeof ids),
                        .slot_weights = hx_bench_random(bench, HX_F32, EXPERTS, 1),
                        .output = {hx_bench_random(bench, HX_F32, WIDE, 1)}};
    for (int64_t i = 0; i < count; i++, weights += 3 * bytes) {
        args.routed = (hx_experts){{weights, type, HIDDEN},
                                   {weights + bytes, type, HIDDEN},
                                   {weights + 2 * bytes, type, WIDE}};
        bench->calls[i] = (hx_call){HX_CALL_MOE, .moe = {args}};
    }
    hx_bench_time(bench, count, 3 * bytes, 6 * (double)values);
}

/* Gate, up and down from the ids, with the weighted sum. */
static void time_experts(hx_bench *bench, const layer *shape, int64_t tokens) {
    const hx_type type = shape->types[0];
    if (!hx_bench_begin(bench, "moe/%s/%s/tokens=%" PRId64, shape->name, hx_type_name(type),
                        tokens)) {
        return;
    }
    const int64_t slots = tokens * shape->top_k, hidden = shape->rows[0];
    const int64_t shifts = hx_ceil_div(shape->experts, slots);
    const int32_t *routes = NULL;
    const int64_t used = route(bench, shape, tokens, shifts, &routes);
    const int64_t values = shape->experts * hidden * shape->columns;
    const int64_t bytes = hx_type_bytes(type, values);
    const int64_t copies = 2;
    const char *weights = hx_bench_random(bench, type, 3 * copies * values, 0.02);
    hx_moe_args args = {.tokens = tokens,
                        .width = shape->columns,
                        .input = {hx_bench_random(bench, HX_F32, tokens * shape->columns, 1)},
                        .experts = shape->experts,
                        .top_k = shape->top_k,
                        .slot_weights = hx_bench_random(bench, HX_F32, slots, 1),
                        .output = {hx_bench_take(bench, 4 * tokens * shape->columns)}};
    for (int64_t i = 0; i < copies * shifts; i++) {
        const char *own = weights + i % copies * 3 * bytes;
        args.expert_ids = (int32_t *)routes + i / copies * slots;
        args.routed = (hx_experts){{own, type, hidden},
                                   {own + bytes, type, hidden},
                                   {own + 2 * bytes, type, shape->columns}};
        bench->calls[i] = (hx_call){HX_CALL_MOE, .moe = {args}};
    }
    hx_bench_time(bench, copies * shifts,
                  3 * bytes / shape->experts * used + 8 * tokens * shape->columns,
                  6 * (double)(slots * hidden * shape->columns));
}

static void time_expert_layers(hx_bench *bench) {
    static const layer LAYERS[] = {
        {"8of128", {HX_Q4_K}, {768}, WIDTH, 128, 8},
        {"8of128", {HX_Q5_K}, {768}, WIDTH, 128, 8},
        {"8of128", {HX_Q6_K}, {768}, WIDTH, 128, 8},
        {"8of128", {HX_Q8_0}, {768}, WIDTH, 128, 8},
        {"8of128", {HX_IQ4_XS}, {768}, WIDTH, 128, 8},
        {"8of128", {HX_MXFP4}, {768}, WIDTH, 128, 8},
        {"6of64", {HX_Q4_0}, {1408}, WIDTH, 64, 6},
        {"8of256", {HX_Q4_K}, {512}, WIDTH, 256, 8},
        {"skewed-8of128", {HX_Q4_K}, {768}, WIDTH, 128, 8, .skewed = true},
    };
    static const int64_t TOKENS[] = {8, 32, 128, 512, 4096};
    for (const layer *shape = LAYERS; shape < LAYERS + HX_COUNT_OF(LAYERS); shape++) {
        for (size_t i = 0; i < HX_COUNT_OF(TOKENS) && on_gpu(bench); i++) {
            time_experts(bench, shape, TOKENS[i]);
        }
    }
}

static void time_matmuls(hx_bench *bench) {
    static const layer EXPERTS = {"experts", {HX_Q4_K}, {768}, WIDTH, 128, 8};
    static const layer LAYERS[] = {
        {"gate-up",
         {HX_Q4_K, HX_Q4_K},
         {768, 768},
         WIDTH,
         128,
         8,
         .normalized = true,
         .gated = true},
        {"down", {HX_Q4_K}, {WIDTH}, 768, 128, 8, .summed = true},
        {"down", {HX_Q6_K}, {WIDTH}, 768, 128, 8, .summed = true},
        {"experts-6of64", {HX_Q4_K}, {1408}, WIDTH, 64, 6},
        {"qkv", {HX_Q4_K, HX_Q4_K, HX_Q6_K}, {4096, 512, 512}, WIDTH, .normalized = true},
        {"output", {HX_Q4_K}, {WIDTH}, 4096, .summed = true},
        {"router", {HX_F32}, {128}, WIDTH, .normalized = true},
        {"vocabulary", {HX_Q6_K}, {VOCABULARY}, WIDTH, .normalized = true},
    };
    static const int64_t EXPERT_TOKENS[] = {1, 8, 32, 128, 512, 4096};
    static const int64_t LAYER_TOKENS[] = {1, 32, 128, 512, 4096};
    const int64_t most_tokens = on_gpu(bench) ? 4096 : 512;
    for (size_t i = 0; i < HX_COUNT_OF(EXPERT_TOKENS) && EXPERT_TOKENS[i] <= most_tokens; i++) {
        time_matmul(bench, &EXPERTS, EXPERT_TOKENS[i]);
    }
    for (size_t i = 0; i < 2 * hx_format_count; i++) {
        /* A quarter of the experts and of the tokens leaves each expert the same work. */
        const int64_t part = on_gpu(bench) ? 1 : 4;
        layer shape = EXPERTS;
        shape.name = on_gpu(bench) ? "formats" : "formats-8of32";
        shape.types[0] = hx_formats[i % hx_format_count].type;
        shape.experts /= part;
        time_matmul(bench, &shape, i < hx_format_count ? 1 : 512 / part);
    }
    for (size_t i = 0; i < hx_format_count && on_gpu(bench); i++) {
        time_large_experts(bench, hx_formats[i].type);
    }
    for (const layer *shape = LAYERS; shape < LAYERS + HX_COUNT_OF(LAYERS); shape++) {
        const int64_t most = shape->rows[0] < VOCABULARY || on_gpu(bench) ? most_tokens : 1;
        for (size_t i = 0; i < HX_COUNT_OF(LAYER_TOKENS) && LAYER_TOKENS[i] <= most; i++) {
            time_matmul(bench, shape, LAYER_TOKENS[i]);
        }
    }
}

static void time_route(hx_bench *bench, int64_t tokens) {
    if (!hx_bench_begin(bench, "route/8of128/tokens=%" PRId64, tokens)) {
        return;
    }
    const hx_route_args args = {.logits = hx_bench_random(bench, HX_F32, tokens * 128, 1),
                                .tokens = tokens,
                                .experts = 128,
                                .top_k = 8,
                                .renormalize = true,
                                .expert_ids = hx_bench_take(bench, tokens * 8 * 4),
                                .slot_weights = hx_bench_take(bench, tokens * 8 * 4)};
    enum { CALLS = 32 }; /* its input is always fresh from the router, so it does not rotate */
    for (int i = 0; i < CALLS; i++) {
        bench->calls[i] = (hx_call){HX_CALL_ROUTE, .route = args};
    }
    hx_bench_time(bench, CALLS, tokens * (128 + 2 * 8) * 4, 0);
}

/* ---- Sampling ------------------------------------------------------------------------------- */

/* Logits of spread 1 keep most of the vocabulary at p = 0.9, and those of spread 8 a few hundred.
 */
static const float *make_rows(hx_bench *bench, bool flat, bool logits, int64_t rows) {
    enum { DISTINCT = 3 };
    float *pattern = hx_must_allocate(sizeof *pattern * DISTINCT * VOCABULARY);
    for (float *row = pattern; row < pattern + DISTINCT * VOCABULARY; row += VOCABULARY) {
        double total = 0;
        for (int i = 0; i < VOCABULARY; i++) {
            const float logit = (float)((flat ? 1 : 8) * hx_roll_normal(&bench->dice));
            row[i] = logits ? logit : expf(logit);
            total += row[i];
        }
        for (int i = 0; !logits && i < VOCABULARY; i++) {
            row[i] = (float)(row[i] / total);
        }
    }
    const int64_t row_bytes = (int64_t)sizeof *pattern * VOCABULARY;
    const float *values = hx_bench_repeat(bench, pattern, DISTINCT * row_bytes, rows * row_bytes);
    free(pattern);
    return values;
}

typedef struct sampler {
    const char *name;
    bool flat;
    bool from_logits;
    float temperature;
    int32_t top_k;
} sampler;

static void time_sampling(hx_bench *bench, const sampler *kind, int64_t rows) {
    if (!hx_bench_begin(bench, "sample/%s/rows=%" PRId64, kind->name, rows)) {
        return;
    }
    const int64_t bytes = rows * VOCABULARY * (int64_t)sizeof(float);
    const int64_t count = hx_bench_round(bench, bytes);
    const float *values = make_rows(bench, kind->flat, kind->from_logits, count * rows);
    hx_sample_logits_args args = {
        .rows = rows,
        .vocabulary = VOCABULARY,
        .temperature = constants(bench, kind->temperature, rows),
        .top_k = hx_bench_repeat(bench, &kind->top_k, 4, 4 * rows),
        .top_p = constants(bench, 0.9F, rows),
        .tokens = hx_bench_take(bench, 4 * rows),
    };
    for (int64_t i = 0; i < count; i++) {
        args.logits = values + i * rows * VOCABULARY;
        args.random.offset = (uint64_t)i;
        bench->calls[i] = kind->from_logits
                              ? (hx_call){HX_CALL_LOGITS, .logits = args}
                              : (hx_call){HX_CALL_TOP_P, .top_p = {.probabilities = args.logits,
                                                                   .rows = rows,
                                                                   .vocabulary = VOCABULARY,
                                                                   .top_p = args.top_p,
                                                                   .random = args.random,
                                                                   .tokens = args.tokens}};
    }
    hx_bench_time(bench, count, bytes, 0);
}

static void time_samplers(hx_bench *bench) {
    static const sampler KINDS[] = {
        {"top-p/peaked", .flat = false},
        {"top-p/flat", .flat = true},
        {"logits/greedy", .from_logits = true},
        {"logits/top-p", .from_logits = true, .temperature = 0.8F},
        {"logits/top-k+top-p", .from_logits = true, .temperature = 0.8F, .top_k = 40},
    };
    static const int64_t ROWS[] = {1, 16, 64, 256};
    for (size_t kind = 0; kind < HX_COUNT_OF(KINDS); kind++) {
        for (size_t i = 0; i < (on_gpu(bench) ? HX_COUNT_OF(ROWS) : 2); i++) {
            time_sampling(bench, &KINDS[kind], ROWS[i]);
        }
    }
}

/* ---- Attention and RoPE --------------------------------------------------------------------- */

typedef struct attention {
    const char *name;
    hx_type cache_type;
    int64_t sequences;
    int64_t queries;
    int64_t keys;
    bool paged;  /* and with F32 queries and output, as in the engine */
    bool latent; /* 16 heads of 576/512 on one cache */
    bool wide;   /* 16/2 heads of 256 */
    bool uneven; /* a few sequences are long, and most are short */
} attention;

static hx_tensor random_heads(hx_bench *bench, hx_type type, int64_t batch, int64_t tokens,
                              int64_t heads, int64_t size) {
    const int64_t head_bytes = hx_type_bytes(type, size);
    return (hx_tensor){hx_bench_random(bench, type, batch * tokens * heads * size, 1), type,
                       tokens * heads * head_bytes, heads * head_bytes, head_bytes};
}

static void make_pages(hx_bench *bench, hx_attention_args *args) {
    args->page_size = PAGE;
    args->pages_per_sequence = args->max_keys / PAGE;
    args->k.batch_stride = PAGE * args->k.token_stride;
    args->v.batch_stride = PAGE * args->v.token_stride;
    const int64_t pages = args->sequences * args->pages_per_sequence;
    int32_t *table = hx_must_allocate(sizeof *table * (size_t)pages);
    hx_fill_shuffled(&bench->dice, table, pages);
    args->page_table = hx_bench_repeat(bench, table, 4 * pages, 4 * pages);
    free(table);
}

/* Lengths of 250 and more, spread exponentially, in any order. Gives their sum. */
static int64_t make_uneven(hx_bench *bench, hx_attention_args *args) {
    int32_t *counts = hx_must_allocate(sizeof *counts * (size_t)args->sequences);
    int64_t sum = 0;
    hx_fill_shuffled(&bench->dice, counts, args->sequences);
    for (int64_t i = 0; i < args->sequences; i++) {
        const double share = (counts[i] + 1.0) / (double)args->sequences;
        sum += counts[i] = (int32_t)fmin(250 - 620 * log(share), (double)args->max_keys);
    }
    args->key_counts = hx_bench_repeat(bench, counts, 4 * args->sequences, 4 * args->sequences);
    free(counts);
    return sum;
}

static void time_attention(hx_bench *bench, const attention *shape) {
    if (!hx_bench_begin(bench, "attention/%s/%s/%" PRId64 "x%" PRId64 "x%" PRId64 "%s", shape->name,
                        hx_type_name(shape->cache_type), shape->sequences, shape->queries,
                        shape->keys, shape->paged ? "/paged" : "")) {
        return;
    }
    const int64_t widening = shape->wide ? 2 : 1;
    hx_attention_args args = {.heads = shape->latent ? 16 : HEADS / widening,
                              .kv_heads = shape->latent ? 1 : KV_HEADS / widening,
                              .key_size = shape->latent ? 576 : HEAD_SIZE * widening,
                              .value_size = shape->latent ? 512 : HEAD_SIZE * widening,
                              .sequences = shape->sequences,
                              .max_queries = shape->queries,
                              .max_keys = shape->keys,
                              .causal = true};
    const hx_type type = shape->paged ? HX_F32 : HX_F16;
    args.q = random_heads(bench, type, args.sequences, shape->queries, args.heads, args.key_size);
    args.output =
        random_heads(bench, type, args.sequences, shape->queries, args.heads, args.value_size);
    const int64_t k_bytes = hx_type_bytes(shape->cache_type, args.sequences * shape->keys *
                                                                 args.kv_heads * args.key_size);
    const int64_t cache_bytes = shape->latent ? k_bytes : 2 * k_bytes;
    const int64_t keys = shape->uneven ? make_uneven(bench, &args) / args.sequences : shape->keys;
    const int64_t bytes = cache_bytes / shape->keys * keys +
                          args.sequences * (args.q.batch_stride + args.output.batch_stride);
    const int64_t count = hx_bench_round(bench, bytes);
    args.k = args.v =
        random_heads(bench, shape->cache_type, count * cache_bytes / k_bytes * args.sequences,
                     shape->keys, args.kv_heads, args.key_size);
    if (shape->paged) {
        make_pages(bench, &args);
    }
    char *caches = args.k.data;
    for (int64_t i = 0; i < count; i++) {
        args.k.data = caches + i * cache_bytes;
        args.v.data = caches + (i + 1) * cache_bytes - k_bytes;
        bench->calls[i] = (hx_call){HX_CALL_ATTENTION, .attention = args};
    }
    const int64_t scores = shape->queries * keys - shape->queries * (shape->queries - 1) / 2;
    hx_bench_time(
        bench, count, bytes,
        2 * (double)(args.sequences * args.heads * scores * (args.key_size + args.value_size)));
}

static void time_attentions(hx_bench *bench) {
    static const attention SHAPES[] = {
        {"decode", HX_F16, 1, 1, 256, .paged = true},
        {"decode", HX_F16, 1, 1, 4096, .paged = false},
        {"decode", HX_F16, 1, 1, 16384, .paged = true},
        {"decode", HX_F16, 1, 1, 32768, .paged = false},
        {"decode", HX_Q8_0, 1, 1, 4096, .paged = true},
        {"decode", HX_Q8_0, 1, 1, 32768, .paged = false},
        {"decode", HX_Q4_0, 1, 1, 32768, .paged = false},
        {"decode", HX_F16, 32, 1, 512, .paged = true},
        {"uneven", HX_F16, 32, 1, 4096, .paged = true, .uneven = true},
        {"uneven", HX_F16, 128, 1, 4096, .paged = true, .uneven = true},
        {"wide", HX_F16, 32, 1, 512, .paged = true, .wide = true},
        {"wide", HX_F16, 1, 4096, 4096, .paged = true, .wide = true},
        {"mla", HX_F16, 1, 1, 32768, .latent = true},
        {"causal", HX_F16, 1, 512, 512, .paged = true},
        {"causal", HX_Q8_0, 1, 512, 512, .paged = true},
        {"causal", HX_F16, 1, 4096, 4096, .paged = false},
        {"causal", HX_F16, 1, 4096, 4096, .paged = true},
    };
    for (size_t i = 0; i < HX_COUNT_OF(SHAPES); i++) {
        if (on_gpu(bench) || (SHAPES[i].queries <= 512 && !SHAPES[i].uneven)) {
            time_attention(bench, &SHAPES[i]);
        }
    }
}

static void time_rope(hx_bench *bench, hx_type type, int64_t tokens) {
    if (!hx_bench_begin(bench, "rope/%s/tokens=%" PRId64, hx_type_name(type), tokens)) {
        return;
    }
    const int64_t bytes = hx_type_bytes(type, tokens * (HEADS + KV_HEADS) * HEAD_SIZE);
    const int64_t count = hx_bench_round(bench, bytes);
    const hx_tensor q = random_heads(bench, type, count, tokens, HEADS, HEAD_SIZE);
    const hx_tensor k = random_heads(bench, type, count, tokens, KV_HEADS, HEAD_SIZE);
    hx_rope_args args = {.q = q,
                         .k = k,
                         .batch = 1,
                         .tokens = tokens,
                         .q_heads = HEADS,
                         .k_heads = KV_HEADS,
                         .head_size = HEAD_SIZE,
                         .pairing = HX_ROPE_NEOX,
                         .base = 1e6};
    for (int64_t i = 0; i < count; i++) {
        args.q.data = hx_tensor_head(&q, i, 0, 0);
        args.k.data = hx_tensor_head(&k, i, 0, 0);
        bench->calls[i] = (hx_call){HX_CALL_ROPE, .rope = args};
    }
    hx_bench_time(bench, count, 2 * bytes, 0);
}

/* Qwen3.5-35B-A3B's layer. */
static void time_delta_net(hx_bench *bench, int64_t sequences, int64_t tokens) {
    enum {
        KEY_HEADS = 16,
        COLUMNS = (2 * KEY_HEADS + HEADS) * HEAD_SIZE,
        OUTPUTS = HEADS * HEAD_SIZE
    };
    if (!hx_bench_begin(bench, "delta-net/%" PRId64 "x%" PRId64, sequences, tokens)) {
        return;
    }
    const int64_t rows = sequences * tokens;
    const int64_t state_bytes = sequences * hx_delta_net_state_bytes(HEADS, HEAD_SIZE);
    const int64_t count = tokens == 1 ? hx_bench_round(bench, state_bytes) : 2;
    char *states = hx_bench_random(bench, HX_F32, count * state_bytes / 4, 0.1);
    hx_delta_net_args args = {.key_heads = KEY_HEADS,
                              .value_heads = HEADS,
                              .head_size = HEAD_SIZE,
                              .sequences = sequences,
                              .max_tokens = tokens,
                              .qkv = {hx_bench_random(bench, HX_F32, rows * COLUMNS, 1)},
                              .gate = {hx_bench_random(bench, HX_F32, rows * OUTPUTS, 1)},
                              .alpha = {hx_bench_random(bench, HX_F32, rows * HEADS, 1)},
                              .beta = {hx_bench_random(bench, HX_F32, rows * HEADS, 1)},
                              .output = {hx_bench_random(bench, HX_F32, rows * OUTPUTS, 1)},
                              .convolution =
                                  hx_bench_random(bench, HX_F32, (int64_t)4 * COLUMNS, 0.5),
                              .taps = 4,
                              .decay_rates = constants(bench, -0.1F, HEADS),
                              .decay_biases = constants(bench, 0, HEADS),
                              .norm = {constants(bench, 1, HEAD_SIZE), 1e-6F}};
    for (int64_t i = 0; i < count; i++) {
        args.states = states + i * state_bytes;
        bench->calls[i] = (hx_call){HX_CALL_DELTA_NET, .delta_net = args};
    }
    hx_bench_time(bench, count, 2 * state_bytes + 4 * rows * (COLUMNS + 2 * OUTPUTS),
                  7 * (double)rows * OUTPUTS * HEAD_SIZE);
}

void hx_bench_all_operations(hx_bench *bench) {
    time_matmuls(bench);
    time_expert_layers(bench);
    time_route(bench, 1);
    time_route(bench, 4096);
    time_samplers(bench);
    time_attentions(bench);
    time_delta_net(bench, 1, 1);
    time_delta_net(bench, on_gpu(bench) ? 32 : 16, 1);
    time_delta_net(bench, 1, on_gpu(bench) ? 4096 : 512);
    time_rope(bench, HX_F32, 1);
    time_rope(bench, HX_F32, 512);
    time_rope(bench, HX_F16, 8192);
}
