/* The public entry points refuse bad arguments, naming the field, before they touch anything. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "hexpert/kernels.h"

enum { ROOM = 4096, UNTOUCHED = 0x5a };

static hx_queue *queue;
static _Alignas(256) char workspace[1 << 22];
static float zeros[ROOM];
static float output[ROOM];
static int32_t ids[ROOM];

static int open_queue(void **state) {
    (void)state;
    const hx_queue_args args = {.size = sizeof args, .device = HX_DEVICE_CPU, .threads = 2};
    return hx_queue_create(&args, &queue) != HX_OK ||
           hx_queue_set_workspace(queue, workspace, sizeof workspace) != HX_OK;
}

static int close_queue(void **state) {
    (void)state;
    hx_queue_destroy(queue);
    return 0;
}

static void assert_output_untouched(void) {
    for (size_t i = 0; i < sizeof output; i++) {
        assert_int_equal(((const uint8_t *)output)[i], UNTOUCHED);
    }
}

static void assert_fails(hx_status status, hx_status wanted, const char *words) {
    if (status != wanted || !strstr(hx_last_error(), words)) {
        fail_msg("wanted status %d naming \"%s\", but got %d: %s", wanted, words, status,
                 status == HX_OK ? "" : hx_last_error());
    }
}

/* Changes `args` by an expression, calls the operation, and puts `args` back as `valid` has it. */
#define REFUSED(operation, change, words)                                                          \
    (memset(output, UNTOUCHED, sizeof output), (void)(change),                                     \
     assert_fails(operation(queue, &args), HX_ERROR_ARGUMENT, words), assert_output_untouched(),   \
     args = valid)

static const hx_matmul_args MATMUL = {
    .size = sizeof MATMUL,
    .weights = {{.data = zeros, .type = HX_Q4_K, .rows = 4}},
    .columns = 256,
    .experts = 2,
    .tokens = 3,
    .input = {.data = zeros},
    .expert_ids = ids,
    .top_k = 2,
    .output = {.data = output},
};

static const hx_attention_args ATTENTION = {
    .size = sizeof ATTENTION,
    .q = {.data = zeros},
    .k = {.data = zeros, .type = HX_F16},
    .v = {.data = zeros, .type = HX_F16},
    .output = {.data = output, .head_stride = 160},
    .heads = 4,
    .kv_heads = 2,
    .key_size = 40,
    .value_size = 40,
    .sequences = 1,
    .max_queries = 1,
    .max_keys = 20,
    .pages_per_sequence = 2,
    .page_size = 16,
};

static void test_matmul(void **state) {
    (void)state;
    const hx_matmul_args valid = MATMUL;
    hx_matmul_args args = valid;
    assert_int_equal(hx_matmul(queue, &args), HX_OK);
    REFUSED(hx_matmul, args.tokens = -1, "tokens");
    REFUSED(hx_matmul, args.tokens = INT64_MAX, "tokens");
    REFUSED(hx_matmul, args.tokens = 1 << 30, "tokens * top_k");
    REFUSED(hx_matmul, args.top_k = 0, "top_k");
    REFUSED(hx_matmul, args.experts = -2, "experts");
    REFUSED(hx_matmul, args.expert_ids = NULL, "expert_ids");
    REFUSED(hx_matmul, args.columns = 0, "columns");
    REFUSED(hx_matmul, args.columns = 128, "multiple of 256");
    REFUSED(hx_matmul, args.weights[0].rows = 0, "weights[0].rows");
    REFUSED(hx_matmul, args.weights[0].rows = -4, "weights[0].rows");
    REFUSED(hx_matmul, args.weights[0].type = (hx_type)15, "weights[0] has type 15");
    REFUSED(hx_matmul, args.weights[0].data = (char *)zeros + 1, "weights[0]");
    REFUSED(hx_matmul, args.weights[0].expert_stride = 16, "weights[0].expert_stride");
    REFUSED(hx_matmul, args.weights[1].rows = 4, "weights[1].data");
    REFUSED(hx_matmul, args.activation = HX_ACTIVATION_SILU, "activation");
    REFUSED(hx_matmul, args.activation = (hx_activation)9, "activation");
    REFUSED(hx_matmul, args.input.data = NULL, "input.data");
    REFUSED(hx_matmul, args.input.type = HX_Q8_0, "input is Q8_0");
    REFUSED(hx_matmul, args.input.row_stride = 1020, "input.row_stride");
    REFUSED(hx_matmul, args.input.row_stride = -1024, "input has a negative stride");
    REFUSED(hx_matmul, args.input_norm.epsilon = NAN, "input_norm.epsilon");
    REFUSED(hx_matmul, args.output.row_stride = 18, "output");
    REFUSED(hx_matmul, args.input.data = output, "apart from the input");
    REFUSED(hx_matmul, args.output_scale = INFINITY, "output_scale");
}

static void test_route(void **state) {
    (void)state;
    int32_t chosen[2];
    const hx_route_args valid = {.size = sizeof valid,
                                 .logits = zeros,
                                 .tokens = 1,
                                 .experts = 4,
                                 .top_k = 2,
                                 .expert_ids = chosen,
                                 .slot_weights = output};
    hx_route_args args = valid;
    assert_int_equal(hx_route(queue, &args), HX_OK);
    REFUSED(hx_route, args.tokens = -1, "tokens");
    REFUSED(hx_route, args.experts = 0, "experts");
    REFUSED(hx_route, args.top_k = 5, "top_k");
    REFUSED(hx_route, args.scoring = (hx_scoring)2, "scoring");
    REFUSED(hx_route, args.weight_scale = NAN, "weight_scale");
    REFUSED(hx_route, args.logits = NULL, "logits");
    REFUSED(hx_route, args.expert_ids = NULL, "expert_ids");
    REFUSED(hx_route, args.groups = 3, "groups must divide");
    REFUSED(hx_route, (args.groups = 4, args.groups_used = 1), "groups_used");
    REFUSED(hx_route, (args.groups = 4, args.groups_by_best_two = true), "groups_by_best_two");
    REFUSED(hx_route, (args.experts = 1025, args.selection_bias = zeros), "selection bias");
}

static void test_attention(void **state) {
    (void)state;
    const hx_attention_args valid = ATTENTION;
    hx_attention_args args = valid;
    assert_int_equal(hx_attention(queue, &args), HX_OK);
    REFUSED(hx_attention, args.sequences = -1, "sequences");
    REFUSED(hx_attention, args.max_queries = INT64_MAX, "max_queries");
    REFUSED(hx_attention, args.max_keys = -1, "max_keys");
    REFUSED(hx_attention, (args.query_starts = ids, args.total_queries = 2), "total_queries");
    REFUSED(hx_attention, args.heads = 0, "heads");
    REFUSED(hx_attention, args.kv_heads = 3, "kv_heads");
    REFUSED(hx_attention, args.key_size = 584, "key_size");
    REFUSED(hx_attention, args.key_size = 36, "key_size");
    REFUSED(hx_attention, args.value_size = 520, "value_size");
    REFUSED(hx_attention, args.q.type = HX_Q4_0, "q is Q4_0");
    REFUSED(hx_attention, args.k.type = HX_F32, "k is F32");
    REFUSED(hx_attention, args.v.type = HX_Q8_0, "v has rows of 40");
    REFUSED(hx_attention, args.k.token_stride = 81, "strides of k");
    REFUSED(hx_attention, args.output.data = NULL, "output.data");
    REFUSED(hx_attention, (args.page_table = ids, args.page_size = 12), "page_size");
    REFUSED(hx_attention, (args.page_table = ids, args.page_size = 8), "pages_per_sequence");
    REFUSED(hx_attention, args.window = 4, "window needs causal");
    REFUSED(hx_attention, args.mask.data = zeros, "mask must be F16");
    REFUSED(hx_attention, args.soft_cap = -1, "soft_cap");
    REFUSED(hx_attention, args.scale = NAN, "scale");
}

static void test_team(void **state) {
    (void)state;
    assert_int_equal(hx_attention_on_team(queue, &ATTENTION, &(hx_team){.count = 1}), HX_OK);
    assert_fails(hx_attention_on_team(queue, &ATTENTION, NULL), HX_ERROR_ARGUMENT, "team");
    assert_fails(hx_attention_on_team(queue, &ATTENTION, &(hx_team){.count = 0}), HX_ERROR_ARGUMENT,
                 "team.count");
    assert_fails(hx_attention_on_team(queue, &ATTENTION, &(hx_team){.index = 1, .count = 1}),
                 HX_ERROR_ARGUMENT, "team.index");
    assert_fails(hx_attention_on_team(queue, &ATTENTION, &(hx_team){.count = 2}), HX_ERROR_ARGUMENT,
                 "barrier");
}

static void test_merge(void **state) {
    (void)state;
    const hx_attention_merge_args valid = {.size = sizeof valid,
                                           .parts = 2,
                                           .rows = 3,
                                           .value_size = 8,
                                           .part_outputs = {.data = zeros},
                                           .part_log_sum_exp = zeros,
                                           .output = {.data = output}};
    hx_attention_merge_args args = valid;
    assert_int_equal(hx_attention_merge(queue, &args), HX_OK);
    REFUSED(hx_attention_merge, args.parts = 0, "parts");
    REFUSED(hx_attention_merge, args.rows = -1, "rows");
    REFUSED(hx_attention_merge, args.value_size = 513, "value_size");
    REFUSED(hx_attention_merge, args.part_outputs.data = NULL, "part_outputs.data");
    REFUSED(hx_attention_merge, args.part_log_sum_exp = NULL, "part_log_sum_exp");
}

static void test_rope(void **state) {
    (void)state;
    static const float DIVISORS[] = {1, 1, 0, 1};
    const hx_rope_args valid = {.size = sizeof valid,
                                .q = {.data = output},
                                .batch = 1,
                                .tokens = 1,
                                .q_heads = 1,
                                .head_size = 8,
                                .factor = 2,
                                .original_context = 64,
                                .page_size = 16};
    hx_rope_args args = valid;
    assert_int_equal(hx_rope(queue, &args), HX_OK);
    REFUSED(hx_rope, args.tokens = -1, "tokens");
    REFUSED(hx_rope, args.batch = args.tokens = 1 << 20, "batch * tokens");
    REFUSED(hx_rope, args.start_position = (int64_t)1 << 40, "start_position");
    REFUSED(hx_rope, args.head_size = 7, "head_size");
    REFUSED(hx_rope, args.rotary_dim = 10, "rotary_dim");
    REFUSED(hx_rope, args.pairing = (hx_rope_pairing)2, "pairing");
    REFUSED(hx_rope, args.k_heads = 1, "k.data");
    REFUSED(hx_rope, args.base = 1, "base");
    REFUSED(hx_rope, args.base = NAN, "base");
    REFUSED(hx_rope, args.scaling = (hx_rope_scaling)4, "scaling");
    REFUSED(hx_rope, (args.scaling = HX_ROPE_LINEAR, args.factor = 0), "factor");
    REFUSED(hx_rope, (args.scaling = HX_ROPE_YARN, args.original_context = 0), "original_context");
    REFUSED(hx_rope, (args.scaling = HX_ROPE_LLAMA3, args.fast_turns = 0.5), "fast_turns");
    REFUSED(hx_rope, args.frequency_divisors = DIVISORS, "frequency divisor");
    REFUSED(hx_rope, args.magnitude = INFINITY, "magnitude");
    REFUSED(hx_rope, args.hadamard = 8, "hadamard");
    REFUSED(hx_rope, args.hadamard = 32, "divide heads of 8");
    REFUSED(hx_rope, args.k_norm.epsilon = -1, "k_norm.epsilon");
    REFUSED(hx_rope, args.q_output = ((hx_tensor){.data = output, .type = HX_F16}), "q_output");
    REFUSED(hx_rope, args.cache_slots = ids, "k_cache is F32");
    REFUSED(hx_rope, (args.cache_slots = ids, args.page_size = 0), "page_size");
}

static void test_top_p(void **state) {
    (void)state;
    const hx_sample_top_p_args valid = {.size = sizeof valid,
                                        .probabilities = zeros,
                                        .rows = 2,
                                        .vocabulary = 10,
                                        .top_p = zeros,
                                        .tokens = (int32_t *)output};
    hx_sample_top_p_args args = valid;
    assert_int_equal(hx_sample_top_p(queue, &args), HX_OK);
    REFUSED(hx_sample_top_p, args.rows = -1, "rows");
    REFUSED(hx_sample_top_p, args.vocabulary = 0, "vocabulary");
    REFUSED(hx_sample_top_p, args.probabilities = NULL, "probabilities");
    REFUSED(hx_sample_top_p, args.row_stride = 36, "row_stride");
    REFUSED(hx_sample_top_p, args.top_p = NULL, "top_p");
    REFUSED(hx_sample_top_p, args.tokens = NULL, "tokens");
}

static void test_logits(void **state) {
    (void)state;
    const hx_sample_logits_args valid = {.size = sizeof valid,
                                         .logits = zeros,
                                         .rows = 2,
                                         .vocabulary = 10,
                                         .tokens = (int32_t *)output};
    hx_sample_logits_args args = valid;
    assert_int_equal(hx_sample_logits(queue, &args), HX_OK);
    REFUSED(hx_sample_logits, args.vocabulary = (int64_t)1 << 31, "vocabulary");
    REFUSED(hx_sample_logits, args.logits = NULL, "logits");
    REFUSED(hx_sample_logits, args.history_length = -1, "history_length");
    REFUSED(hx_sample_logits, args.tokens = NULL, "tokens");
}

static void test_gather(void **state) {
    (void)state;
    const hx_gather_args valid = {.size = sizeof valid,
                                  .table = {.data = zeros, .type = HX_Q8_0, .rows = 2},
                                  .columns = 32,
                                  .count = 2,
                                  .output = {.data = output}};
    hx_gather_args args = valid;
    assert_int_equal(hx_gather(queue, &args), HX_OK);
    REFUSED(hx_gather, args.count = 3, "count");
    REFUSED(hx_gather, args.columns = 40, "table has rows of 40");
    REFUSED(hx_gather, args.table.bias = zeros, "bias");
    REFUSED(hx_gather, args.output.type = HX_Q8_0, "output");
    REFUSED(hx_gather, args.scale = NAN, "scale");
}

static void test_add_norm(void **state) {
    (void)state;
    const hx_add_norm_args valid = {.size = sizeof valid,
                                    .rows = 2,
                                    .columns = 8,
                                    .input = {.data = zeros},
                                    .norm = {.weight = zeros, .epsilon = 1e-6F},
                                    .output = {.data = output}};
    hx_add_norm_args args = valid;
    assert_int_equal(hx_add_norm(queue, &args), HX_OK);
    REFUSED(hx_add_norm, args.rows = -1, "rows");
    REFUSED(hx_add_norm, args.columns = 0, "columns");
    REFUSED(hx_add_norm, args.norm.weight = NULL, "norm.weight");
    REFUSED(hx_add_norm, args.addend = ((hx_matrix){.data = zeros, .row_stride = 4}), "addend");
    REFUSED(hx_add_norm, args.scale = 2, "need an addend");
    REFUSED(hx_add_norm, args.second_norm = args.norm, "needs second_addend");
}

static void test_elementwise(void **state) {
    (void)state;
    const hx_elementwise_args valid = {
        .size = sizeof valid, .tokens = 1, .head_size = 8, .values = {.data = output}};
    hx_elementwise_args args = valid;
    assert_int_equal(hx_elementwise(queue, &args), HX_OK);
    REFUSED(hx_elementwise, args.head_size = 0, "head_size");
    REFUSED(hx_elementwise, args.tokens = 2, "stride of 0");
    REFUSED(hx_elementwise, args.activation = HX_ACTIVATION_SIGMOID, "gates.data");
    REFUSED(hx_elementwise, args.gates.data = zeros, "needs an activation");
    REFUSED(hx_elementwise, args.soft_cap = NAN, "soft_cap");
}

static void test_struct_sizes(void **state) {
    (void)state;
    assert_fails(hx_matmul(NULL, &MATMUL), HX_ERROR_ARGUMENT, "queue");
    assert_fails(hx_matmul(queue, NULL), HX_ERROR_ARGUMENT, "hx_matmul_args is NULL");
    const hx_matmul_args valid = MATMUL;
    hx_matmul_args args = valid;
    REFUSED(hx_matmul, args.size = 0, "hx_matmul_args.size");
    REFUSED(hx_matmul, args.size = SIZE_MAX, "hx_matmul_args.size");

    /* An older caller lacks the last fields, so what lies there is not read. */
    args.output_scale = NAN;
    args.size = offsetof(hx_matmul_args, output_scale);
    assert_int_equal(hx_matmul(queue, &args), HX_OK);

    /* A newer one is served until it uses a field that this version lacks. */
    struct {
        hx_matmul_args known;
        int64_t added;
    } newer = {MATMUL, 0};
    newer.known.size = sizeof newer;
    assert_int_equal(hx_matmul(queue, &newer.known), HX_OK);
    newer.added = 1;
    assert_fails(hx_matmul(queue, &newer.known), HX_ERROR_UNSUPPORTED, "upgrade");

    hx_queue_info info = {.size = offsetof(hx_queue_info, total_memory), .total_memory = 7};
    assert_int_equal(hx_queue_describe(queue, &info), HX_OK);
    assert_int_equal(info.threads, 2);
    assert_int_equal(info.total_memory, 7);
}

static void test_workspace(void **state) {
    (void)state;
    size_t bytes = 0;
    memset(output, UNTOUCHED, sizeof output);
    hx_queue_measure(queue, &bytes);
    assert_int_equal(hx_matmul(queue, &MATMUL), HX_OK);
    assert_in_range(bytes, 1, sizeof workspace);
    const size_t needed = bytes;

    /* Measuring only raises the figure, runs nothing, and still checks. */
    bytes = SIZE_MAX;
    assert_int_equal(hx_attention(queue, &ATTENTION), HX_OK);
    assert_int_equal(hx_copy(queue, output, zeros, sizeof output), HX_OK);
    assert_true(bytes == SIZE_MAX);
    assert_fails(hx_route(queue, &(hx_route_args){.size = sizeof(hx_route_args), .tokens = 1}),
                 HX_ERROR_ARGUMENT, "experts");
    hx_queue_measure(queue, NULL);

    assert_fails(hx_queue_set_workspace(queue, workspace + 16, needed), HX_ERROR_ARGUMENT, "256");
    assert_int_equal(hx_queue_set_workspace(queue, workspace, needed - 1), HX_OK);
    assert_fails(hx_matmul(queue, &MATMUL), HX_ERROR_WORKSPACE, "hx_queue_measure");
    assert_output_untouched();

    assert_int_equal(hx_queue_set_workspace(queue, workspace, needed), HX_OK);
    assert_int_equal(hx_matmul(queue, &MATMUL), HX_OK);
    assert_true(output[0] == 0);
}

static void test_moe(void **state) {
    (void)state;
    static float slot_weights[ROOM];
    static int32_t picks[ROOM];
    const hx_weights matrix = {.data = zeros, .type = HX_Q8_0, .rows = 32};
    const hx_route_args grouped = {.size = sizeof grouped, .groups = 3};
    const hx_moe_args valid = {
        .size = sizeof valid,
        .tokens = 3,
        .width = 32,
        .input = {.data = zeros},
        .routed = {matrix, matrix, matrix},
        .experts = 4,
        .top_k = 2,
        .router = {.data = zeros, .rows = 4},
        .expert_ids = picks,
        .slot_weights = slot_weights,
        .output = {.data = output},
    };
    hx_moe_args args = valid;
    REFUSED(hx_moe, args.top_k = 5, "top_k");
    REFUSED(hx_moe, args.routed.up.rows = 64, "routed.up.rows");
    REFUSED(hx_moe, args.routed.down.type = HX_Q4_K, "routed.down");
    REFUSED(hx_moe, args.router.rows = 3, "router.rows");
    REFUSED(hx_moe, args.routing = &grouped, "groups");
    REFUSED(hx_moe, (args.routing = &grouped, args.router.rows = 0), "needs a router");
    REFUSED(hx_moe, args.shared.gate = matrix, "shared.up");
    REFUSED(hx_moe, args.shared_gate.rows = 1, "needs a shared expert");
    REFUSED(hx_moe, args.slot_weights = NULL, "slot_weights");

    /* A byte short of workspace, not even the first step runs. */
    size_t bytes = 0;
    hx_queue_measure(queue, &bytes);
    assert_int_equal(hx_moe(queue, &args), HX_OK);
    hx_queue_measure(queue, NULL);
    assert_int_equal(hx_queue_set_workspace(queue, workspace, bytes - 1), HX_OK);
    assert_fails(hx_moe(queue, &args), HX_ERROR_WORKSPACE, "workspace");
    assert_int_equal(picks[1], 0);
    assert_int_equal(hx_queue_set_workspace(queue, workspace, bytes), HX_OK);
    assert_int_equal(hx_moe(queue, &args), HX_OK);
    assert_int_equal(picks[1], 1);
}

static void assert_no_queue(hx_queue_args args, const char *words) {
    hx_queue *made = queue;
    args.size = sizeof args;
    assert_int_not_equal(hx_queue_create(&args, &made), HX_OK);
    assert_non_null(strstr(hx_last_error(), words));
    assert_null(made);
}

static void test_queues(void **state) {
    (void)state;
    assert_no_queue((hx_queue_args){.device = (hx_device)3}, "device");
    assert_no_queue((hx_queue_args){.device = HX_DEVICE_CPU, .threads = -1}, "threads");
    assert_no_queue((hx_queue_args){.device = HX_DEVICE_CPU, .tier = "abacus"}, "abacus");
    assert_string_equal(hx_tier_name(HX_DEVICE_CPU, 0), "reference");
    assert_null(hx_tier_name(HX_DEVICE_CPU, -1));
    assert_null(hx_tier_name(HX_DEVICE_CPU, 99));
    assert_fails(hx_queue_set_stream(queue, NULL), HX_ERROR_ARGUMENT, "CUDA");
    assert_fails(hx_copy(queue, NULL, zeros, 4), HX_ERROR_ARGUMENT, "NULL");
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, open_queue, close_queue)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(test_matmul), TEST(test_route),    TEST(test_attention),    TEST(test_team),
        TEST(test_merge),  TEST(test_rope),     TEST(test_top_p),        TEST(test_logits),
        TEST(test_gather), TEST(test_add_norm), TEST(test_struct_sizes), TEST(test_workspace),
        TEST(test_queues), TEST(test_moe),      TEST(test_elementwise),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
