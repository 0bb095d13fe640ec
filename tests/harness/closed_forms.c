/* Cases whose results are known without the reference, and so check it too. */
#include <math.h>
#include <string.h>

#include "kernel/ref/reference.h"
#include "trial.h"

static const double LN_2 = 0.6931471805599453;
static const double LN_3 = 1.0986122886681098;

/* A buffer of the listed values. */
#define BUFFER(role, type, ...)                                                                    \
    ((type *)hx_trial_copy(trial, #role, role, (type[]){__VA_ARGS__},                              \
                           sizeof((type[]){__VA_ARGS__})))
#define FLOATS(...) BUFFER(HX_INPUT, float, __VA_ARGS__)

/* A float32 output that must come to hold the listed values. */
#define RESULT(bound, ...)                                                                         \
    result(trial, NULL, (double[]){__VA_ARGS__}, HX_COUNT_OF(((double[]){__VA_ARGS__})), bound)

static float *result(hx_trial *trial, float *output, const double *values, int64_t count,
                     double bound) {
    output = output ? output : HX_TRIAL_ARRAY(trial, "output", HX_OUTPUT, float, count);
    hx_ref_write(HX_F32, values, hx_trial_expected(trial, output), count);
    hx_trial_expect_row(trial, output, HX_F32, count, bound);
    return output;
}

static void matmul_of_experts(hx_trial *trial) {
    /* The slots give (1, 2) . (5, 6) + 30 and (1, 2) . (7, 8) + 40, nothing, and (15, 31). */
    const double sums[] = {100 + 2 * (0.5 * 47 + 3 * 15), 200 + 2 * (0.5 * 63 + 3 * 31)};
    trial->call.operation = HX_CALL_MATMUL;
    trial->call.matmul = (hx_matmul_args){
        .weights = {{FLOATS(1, 2, 3, 4, 5, 6, 7, 8), .rows = 2, .bias = FLOATS(10, 20, 30, 40)}},
        .columns = 2,
        .experts = 2,
        .tokens = 1,
        .input = {FLOATS(1, 2)},
        .expert_ids = BUFFER(HX_INPUT, int32_t, 1, -1, 0),
        .top_k = 3,
        .slot_weights = FLOATS(0.5F, 9, 3),
        .output = {result(trial, BUFFER(HX_OUTPUT, float, 100, 200), sums, 2, 0)},
        .output_scale = 2,
        .accumulate = true,
    };
}

/* The input (1, 7) has a mean square of 25, so it is normalized to (1, 7) / 6 * (6, 12). */
static hx_matmul_args gate_and_up(hx_trial *trial, float gate, float *output) {
    return (hx_matmul_args){
        .weights = {{FLOATS(gate, 0), .rows = 1}, {FLOATS(2, 1), .rows = 1}},
        .columns = 2,
        .tokens = 1,
        .input = {FLOATS(1, 7)},
        .input_norm = {FLOATS(6, 12), 11},
        .output = {output},
    };
}

static void matmul_with_silu(hx_trial *trial) {
    trial->call.operation = HX_CALL_MATMUL;
    trial->call.matmul = gate_and_up(trial, (float)LN_3, RESULT(1e-5, LN_3 * 3 / 4 * 16));
    trial->call.matmul.activation = HX_ACTIVATION_SILU;
}

static void matmul_with_gelu(hx_trial *trial) {
    trial->call.operation = HX_CALL_MATMUL;
    trial->call.matmul = gate_and_up(trial, 1, RESULT(1e-5, 0.8411919906082768 * 16));
    trial->call.matmul.activation = HX_ACTIVATION_GELU;
}

/* Its odds are 1, 3, 0 and 3. */
static hx_route_args route_of_four(hx_trial *trial, float *weights) {
    int32_t *ids = HX_TRIAL_ARRAY(trial, "expert_ids", HX_OUTPUT, int32_t, 3);
    memcpy(hx_trial_expected(trial, ids), (int32_t[]){1, 3, 0}, 3 * sizeof *ids);
    hx_trial_expect(trial, (hx_expectation){ids, .count = 3, .integers = true});
    trial->call.operation = HX_CALL_ROUTE;
    return (hx_route_args){.logits = FLOATS(0, (float)LN_3, NAN, (float)LN_3),
                           .tokens = 1,
                           .experts = 4,
                           .top_k = 3,
                           .expert_ids = ids,
                           .slot_weights = weights};
}

static void route_by_softmax(hx_trial *trial) {
    trial->call.route = route_of_four(trial, RESULT(1e-5, 3, 3, 1));
    trial->call.route.weight_scale = 7;
}

static void route_by_sigmoid(hx_trial *trial) {
    trial->call.route = route_of_four(trial, RESULT(1e-6, 0.375, 0.375, 0.25));
    trial->call.route.scoring = HX_SCORING_SIGMOID;
    trial->call.route.renormalize = true;
}

/* Heads of 8 values, each all equal to its entry of `values`. A stride of 0 repeats the first. */
static hx_tensor even_heads(hx_trial *trial, const double *values, int64_t count) {
    hx_tensor tensor =
        hx_trial_tensor(trial, "heads", HX_INPUT, HX_F16, (hx_shape){1, count, 1, 8}, HX_PACKED);
    for (int64_t i = 0; i < 8 * count; i++) {
        hx_ref_set(HX_F16, tensor.data, i, values[i / 8]);
    }
    tensor.token_stride = count == 1 ? 0 : tensor.token_stride;
    return tensor;
}

#define HEADS(...)                                                                                 \
    even_heads(trial, (double[]){__VA_ARGS__}, HX_COUNT_OF(((double[]){__VA_ARGS__})))

/* One head, whose queries must give `outputs`. Probabilities may be rounded to F16. */
static hx_attention_args *attend(hx_trial *trial, int64_t queries, int64_t keys,
                                 const double *outputs, const double *log_sums) {
    const hx_tensor output = hx_trial_tensor(trial, "output", HX_OUTPUT, HX_F32,
                                             (hx_shape){1, queries, 1, 8}, HX_PACKED);
    for (int64_t i = 0; i < 8 * queries; i++) {
        result(trial, (float *)output.data + i, &outputs[i / 8], 1, 0x1p-10 * outputs[i / 8]);
    }
    trial->call.operation = HX_CALL_ATTENTION;
    trial->call.attention = (hx_attention_args){
        .q = HEADS(0),
        .k = HEADS(1),
        .v = HEADS(1, 2, 4, 8),
        .output = output,
        .heads = 1,
        .kv_heads = 1,
        .key_size = 8,
        .value_size = 8,
        .sequences = 1,
        .max_queries = queries,
        .max_keys = keys,
        .log_sum_exp = result(trial, NULL, log_sums, queries, 1e-3),
    };
    return &trial->call.attention;
}

static void attention_in_a_window(hx_trial *trial) {
    hx_attention_args *args = attend(trial, 5, 4, (double[]){0, 1, 1.5, 3, 6},
                                     (double[]){-INFINITY, 0, LN_2, LN_2, LN_2});
    args->causal = true;
    args->window = 2;
}

/* The keys weigh 1/4, 1/2, 1 and 1/2 for the first query, and the sink weighs 3. */
static void attention_with_alibi_and_sink(hx_trial *trial) {
    hx_attention_args *args = attend(trial, 2, 4, (double[]){9.25 / 5.25, 10.625 / 4.875},
                                     (double[]){log(5.25), log(4.875)});
    args->alibi_slopes = FLOATS((float)LN_2);
    args->sinks = FLOATS((float)LN_3);
}

/* The scaled scores are 0, sqrt(8) and sqrt(8); the mask comes after the cap. */
static void attention_with_cap_and_mask(hx_trial *trial) {
    const double second = exp(2 * tanh(sqrt(8) / 2) - 1);
    hx_attention_args *args = attend(trial, 1, 3, (double[]){(1 + 2 * second) / (1 + second)},
                                     (double[]){log(1 + second)});
    args->q = HEADS(1);
    args->k = HEADS(0, 1, 1);
    args->soft_cap = 2;
    args->mask = (hx_tensor){hx_trial_buffer(trial, "mask", HX_INPUT, 6), HX_F16};
    hx_ref_write(HX_F16, (double[]){0, -1, -INFINITY}, args->mask.data, 3);
}

static void attention_over_equal_scores(hx_trial *trial) {
    hx_attention_args *args = attend(trial, 1, 65536, (double[]){16}, (double[]){16 * LN_2});
    args->v = HEADS(16);
}

static void attention_over_pages(hx_trial *trial) {
    hx_attention_args *args = attend(trial, 1, 3, (double[]){13.0 / 3}, (double[]){LN_3});
    args->k.batch_stride = 0;
    args->v.batch_stride = 2 * args->v.token_stride;
    args->page_table = BUFFER(HX_INPUT, int32_t, 1, 0);
    args->pages_per_sequence = 2;
    args->page_size = 2;
}

static void merge_of_two_parts(hx_trial *trial) {
    trial->call.operation = HX_CALL_MERGE;
    trial->call.merge = (hx_attention_merge_args){
        .parts = 2,
        .rows = 3,
        .value_size = 1,
        .part_outputs = {FLOATS(4, NAN, NAN, 8, 5, NAN)},
        .part_log_sum_exp = FLOATS(0, -INFINITY, -INFINITY, (float)LN_3, 2, -INFINITY),
        .output = {RESULT(1e-5, 7, 5, 0)},
        .log_sum_exp = RESULT(1e-5, 2 * LN_2, 2, -INFINITY),
    };
}

/* Turns (1, 2) in each of 8 pairs. The frequencies are float32, which is good enough up to here. */
static hx_rope_args *rotate(hx_trial *trial, hx_rope_pairing pairing, const double *frequencies,
                            double magnitude) {
    enum { PAIRS = 8, POSITION = 1000 };
    float *head = HX_TRIAL_ARRAY(trial, "q", HX_OUTPUT, float, 2 * PAIRS);
    for (int pair = 0; pair < PAIRS; pair++) {
        float *x = head + (pairing == HX_ROPE_NEOX ? pair : 2 * pair);
        float *y = x + (pairing == HX_ROPE_NEOX ? PAIRS : 1);
        const double angle = POSITION * frequencies[pair] + atan2(2, 1);
        *x = 1;
        *y = 2;
        result(trial, x, (double[]){magnitude * sqrt(5) * cos(angle)}, 1, 3e-5);
        result(trial, y, (double[]){magnitude * sqrt(5) * sin(angle)}, 1, 3e-5);
    }
    trial->call.operation = HX_CALL_ROPE;
    trial->call.rope = (hx_rope_args){.q = {head},
                                      .batch = 1,
                                      .tokens = 1,
                                      .q_heads = 1,
                                      .head_size = 2 * PAIRS,
                                      .pairing = pairing,
                                      .start_position = POSITION,
                                      .factor = 4,
                                      .original_context = 4096};
    return &trial->call.rope;
}

static void rope_scaled_linearly(hx_trial *trial) {
    static const float DIVISORS[] = {1, 1, 1, 1, 2, 2, 2, 2};
    static const double FREQUENCIES[] = {16, 8, 4, 2, 0.5, 0.25, 0.125, 0.0625};
    hx_rope_args *args = rotate(trial, HX_ROPE_INTERLEAVED, FREQUENCIES, 1);
    args->scaling = HX_ROPE_LINEAR;
    args->base = 256;
    args->factor = 1.0 / 16;
    args->frequency_divisors = DIVISORS;
}

/* These two sets of frequencies are what transformers computes for the same settings. */
static void rope_by_yarn(hx_trial *trial) {
    static const double FREQUENCIES[] = {1,       0.31622776,   0.1,     0.025693506,
                                         0.00625, 0.0013834966, 0.00025, 7.9056947e-05};
    rotate(trial, HX_ROPE_NEOX, FREQUENCIES, 1.1386294)->scaling = HX_ROPE_YARN;
}

static void rope_of_llama3(hx_trial *trial) {
    static const double FREQUENCIES[] = {1,    0.31622776,   0.1,     0.031622779,
                                         0.01, 0.0016297468, 0.00025, 7.9056947e-05};
    rotate(trial, HX_ROPE_INTERLEAVED, FREQUENCIES, 1)->scaling = HX_ROPE_LLAMA3;
}

static void gather_by_id(hx_trial *trial) {
    trial->call.operation = HX_CALL_GATHER;
    trial->call.gather = (hx_gather_args){
        .table = {FLOATS(1, 2, 3, 4), .rows = 2},
        .columns = 2,
        .row_ids = BUFFER(HX_INPUT, int32_t, 1, 2, 0),
        .count = 3,
        .output = {RESULT(0, 30, 40, 0, 0, 10, 20)},
        .scale = 10,
    };
}

static void add_and_normalize(hx_trial *trial) {
    trial->call.operation = HX_CALL_ADD_NORM;
    trial->call.add_norm = (hx_add_norm_args){
        .rows = 1,
        .columns = 2,
        .input = {result(trial, BUFFER(HX_OUTPUT, float, 3, 4), (double[]){1, 7}, 2, 0)},
        .addend = {FLOATS(-2, 3)},
        .norm = {FLOATS(6, 12), 11},
        .output = {RESULT(1e-5, 1, 14)},
    };
}

#define CASE(build)                                                                                \
    { #build, build }

void hx_check_closed_forms(const hx_session *session) {
    static const struct {
        const char *name;
        void (*build)(hx_trial *trial);
    } CASES[] = {
        CASE(matmul_of_experts),
        CASE(matmul_with_silu),
        CASE(matmul_with_gelu),
        CASE(route_by_softmax),
        CASE(route_by_sigmoid),
        CASE(attention_in_a_window),
        CASE(attention_with_alibi_and_sink),
        CASE(attention_with_cap_and_mask),
        CASE(attention_over_equal_scores),
        CASE(attention_over_pages),
        CASE(merge_of_two_parts),
        CASE(rope_scaled_linearly),
        CASE(rope_by_yarn),
        CASE(rope_of_llama3),
        CASE(gather_by_id),
        CASE(add_and_normalize),
    };
    for (size_t i = 0; i < HX_COUNT_OF(CASES); i++) {
        hx_trial trial;
        if (hx_trial_begin(&trial, session, true, "closed-form/%s", CASES[i].name)) {
            CASES[i].build(&trial);
            hx_trial_finish(&trial);
        }
    }
}
