/* The self-check must pass on sound kernels, catch each broken one, and keep a card that fails from
 * being used. The card here is the CPU's back end under another name. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <cmocka.h>

#include "kernel/backend.h"
#include "kernel/self_check/self_check.h"

static hx_backend sound;
static hx_backend card;
static bool is_untried;
static int32_t next_card; /* a card that has passed is remembered, so each test takes a new one */

hx_status hx_cuda_open(hx_queue *queue, const hx_queue_args *args) {
    HX_TRY(hx_cpu_open(queue, &(hx_queue_args){.threads = 1}));
    queue->backend = &card;
    queue->device = HX_DEVICE_CUDA;
    queue->traits.index = args->gpu_index;
    queue->is_untried = is_untried;
    snprintf(queue->name, sizeof queue->name, "New card");
    return HX_OK;
}

const char *hx_cuda_tier_name(int32_t index) {
    return index == 0 ? "basic" : NULL;
}

bool hx_cuda_is_expected(void) {
    return true;
}

static bool caller_captures;

hx_status hx_cuda_outside_capture(hx_status (*work)(hx_queue *), hx_queue *queue) {
    const bool before = caller_captures;
    caller_captures = false;
    const hx_status status = work(queue);
    caller_captures = before;
    return status;
}

static int take_new_card(void **state) {
    (void)state;
    hx_queue *cpu = NULL;
    const hx_queue_args args = {sizeof args, HX_DEVICE_CPU, .threads = 1};
    assert_int_equal(hx_queue_create(&args, &cpu), HX_OK);
    card = sound = *cpu->backend;
    hx_queue_destroy(cpu);
    is_untried = true;
    next_card++;
    return 0;
}

static hx_status open_card(void) {
    hx_queue *queue = NULL;
    const hx_queue_args args = {sizeof args, HX_DEVICE_CUDA, .gpu_index = next_card};
    const hx_status status = hx_queue_create(&args, &queue);
    assert_true((queue != NULL) == (status == HX_OK));
    hx_queue_destroy(queue);
    return status;
}

static void expect_refusal(const char *name) {
    char wanted[128];
    snprintf(wanted, sizeof wanted, " tier: %s differs from the reference", name);
    assert_int_equal(open_card(), HX_ERROR_DEVICE);
    if (!strstr(hx_last_error(), wanted)) {
        fail_msg("expected \"%s\" in \"%s\"", wanted, hx_last_error());
    }
}

/* Each is an entry of the back end, the type of its arguments, and the first case that needs it. */
#define OPERATIONS(X)                                                                              \
    X(run_matmul, hx_matmul_plan, "matmul of F32")                                                 \
    X(delta_net, hx_delta_net_args, "Gated DeltaNet")                                              \
    X(index_blocks, hx_index_blocks_args, "indexer")                                               \
    X(sample_top_p, hx_sample_top_p_args, "top-p")                                                 \
    X(sample_logits, hx_sample_logits_args, "sampling from logits")                                \
    X(route, hx_route_args, "routing")                                                             \
    X(group_slots, hx_slot_blocks_args, "slot blocks")                                             \
    X(ungroup_slots, hx_slot_blocks_args, "slot blocks")                                           \
    X(attention_merge, hx_attention_merge_args, "attention merge")                                 \
    X(rope, hx_rope_args, "RoPE")                                                                  \
    X(gather, hx_gather_args, "gather")                                                            \
    X(add_norm, hx_add_norm_args, "add and norm")                                                  \
    X(elementwise, hx_elementwise_args, "elementwise")                                             \
    X(depth_attention, hx_depth_attention_args, "depth attention")                                 \
    X(clip_heads, hx_clip_heads_args, "clipped heads")                                             \
    X(blend, hx_blend_args, "message gates")                                                       \
    X(bias_logits, hx_bias_logits_args, "logit biases and masks")                                  \
    X(mask_logits, hx_mask_logits_args, "logit biases and masks")                                  \
    X(score_logits, hx_score_logits_args, "log-probabilities")                                     \
    X(inject_streams, hx_inject_streams_args, "residual streams")                                  \
    X(blend_streams, hx_blend_streams_args, "residual streams")                                    \
    X(add_ngrams, hx_add_ngrams_args, "n-gram embeddings")

#define DEFINE_IDLE(entry, type, name)                                                             \
    static hx_status idle_##entry(hx_queue *queue, const type *args) {                             \
        (void)queue, (void)args;                                                                   \
        return HX_OK;                                                                              \
    }
OPERATIONS(DEFINE_IDLE)

static void test_each_operation_that_does_nothing_is_named(void **state) {
    (void)state;
#define BREAK(entry, type, name)                                                                   \
    card = sound;                                                                                  \
    card.entry = idle_##entry;                                                                     \
    expect_refusal(name);
    OPERATIONS(BREAK)
}

static hx_status attention_forgetting_keys(hx_queue *queue, const hx_attention_args *args,
                                           const hx_distance_bias *bias) {
    hx_attention_args own = *args;
    own.window = 128;
    return sound.attention(queue, &own, bias);
}

static void plan_iq2_s_too_large(const hx_queue *queue, hx_matmul_plan *plan, hx_arena *arena) {
    plan->args.output_scale *= plan->args.weights[0].type == HX_IQ2_S ? 1.1F : 1;
    sound.plan_matmul(queue, plan, arena);
}

static hx_status gather_one_nan(hx_queue *queue, const hx_gather_args *args) {
    HX_TRY(sound.gather(queue, args));
    ((float *)args->output.data)[args->count * args->columns - 1] = NAN;
    return HX_OK;
}

static void test_smaller_faults_are_caught(void **state) {
    (void)state;
    card.attention = attention_forgetting_keys;
    expect_refusal("attention of F16");
    card.plan_matmul = plan_iq2_s_too_large;
    expect_refusal("matmul of IQ2_S");
    card.gather = gather_one_nan;
    expect_refusal("gather");
}

static void test_a_card_that_fails_gives_way_to_the_cpu(void **state) {
    (void)state;
    card.add_norm = idle_add_norm;
    hx_queue *queue = NULL;
    const hx_queue_args args = {sizeof args, HX_DEVICE_AUTO, next_card, .threads = 1};
    hx_queue_info info = {.size = sizeof info};
    assert_int_equal(hx_queue_create(&args, &queue), HX_OK);
    assert_int_equal(hx_queue_describe(queue, &info), HX_OK);
    assert_int_equal(info.device, HX_DEVICE_CPU);
    assert_non_null(strstr(info.gpu_failure, "New card failed its self-check"));
    assert_non_null(strstr(info.gpu_failure, "add and norm differs"));
    hx_queue_destroy(queue);
}

/* The CPU has a tier of one of these names too. */
static void test_a_named_tier_that_fails_is_an_error(void **state) {
    (void)state;
    static const char *const TIERS[] = {"basic", "portable"};
    card.add_norm = idle_add_norm;
    for (size_t i = 0; i < HX_COUNT_OF(TIERS); i++) {
        hx_queue *queue = NULL;
        const hx_queue_args args = {sizeof args, HX_DEVICE_AUTO, next_card, 1, TIERS[i]};
        assert_int_equal(hx_queue_create(&args, &queue), HX_ERROR_DEVICE);
        assert_non_null(strstr(hx_last_error(), "add and norm differs"));
    }
}

static void test_only_an_untried_card_is_checked_and_only_once(void **state) {
    (void)state;
    assert_int_equal(open_card(), HX_OK);
    card.gather = idle_gather;
    assert_int_equal(open_card(), HX_OK);
    next_card++;
    expect_refusal("gather");
    is_untried = false;
    assert_int_equal(open_card(), HX_OK);
}

static int cases_told;
static int cases_wrong;

static void count_case(const char *name, double error) {
    (void)name;
    cases_told++;
    cases_wrong += error > HX_SELF_CHECK_TOLERANCE;
}

static void test_a_report_goes_on_past_a_fault(void **state) {
    (void)state;
    card.gather = idle_gather;
    card.clip_heads = idle_clip_heads;
    hx_queue *queue = NULL;
    const hx_queue_args args = {sizeof args, HX_DEVICE_CUDA, .gpu_index = next_card};
    assert_int_equal(hx_queue_create_unchecked(&args, &queue), HX_OK);
    assert_int_equal(hx_self_check(queue, count_case), HX_ERROR_DEVICE);
    assert_non_null(strstr(hx_last_error(), "gather differs"));
    assert_int_equal(cases_wrong, 2);
    assert_true(cases_told > 50);
    hx_queue_destroy(queue);
}

/* A graph here runs its operations as they come. */
static bool is_capturing, has_mailboxes;
static int graphs_that_fused;

static hx_status begin_capture(hx_queue *queue) {
    (void)queue;
    is_capturing = true;
    return HX_OK;
}

static hx_status end_capture(hx_queue *queue, hx_graph **graph) {
    (void)queue;
    is_capturing = false;
    *graph = NULL;
    return HX_OK;
}

static hx_status launch_nothing(hx_queue *queue, hx_graph *graph) {
    (void)queue, (void)graph;
    return HX_OK;
}

static hx_status take_mailboxes(hx_queue *queue, int least_operations) {
    (void)queue, (void)least_operations;
    has_mailboxes |= !is_capturing;
    return has_mailboxes ? HX_OK : HX_ERROR_DEVICE;
}

static hx_status count_fused_graph(hx_queue *queue) {
    queue->fused_operations++;
    graphs_that_fused += is_capturing;
    return HX_OK;
}

static void test_a_card_that_cannot_allocate_in_a_graph_passes(void **state) {
    (void)state;
    static hx_device_functions device;
    device = *sound.device;
    device.begin_graph = begin_capture;
    device.end_graph = end_capture;
    device.launch_graph = launch_nothing;
    device.begin_fusing = take_mailboxes;
    device.end_fusing = count_fused_graph;
    card.device = &device;
    hx_queue *queue = NULL;
    const hx_queue_args args = {sizeof args, HX_DEVICE_CUDA, .gpu_index = next_card};
    assert_int_equal(hx_queue_create(&args, &queue), HX_OK);
    assert_true(graphs_that_fused > 50);
    assert_int_equal(hx_fused_operations(queue), 0);
    hx_queue_destroy(queue);
}

static hx_status alloc_unless_capturing(hx_queue *queue, size_t bytes, void **memory) {
    return caller_captures ? HX_ERROR_DEVICE : sound.device->alloc(queue, bytes, memory);
}

static void test_a_card_opens_while_the_caller_captures_a_graph(void **state) {
    (void)state;
    static hx_device_functions device;
    device = *sound.device;
    device.alloc = alloc_unless_capturing;
    card.device = &device;
    caller_captures = true;
    assert_int_equal(open_card(), HX_OK);
    caller_captures = false;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(test_each_operation_that_does_nothing_is_named, take_new_card),
        cmocka_unit_test_setup(test_smaller_faults_are_caught, take_new_card),
        cmocka_unit_test_setup(test_a_card_that_fails_gives_way_to_the_cpu, take_new_card),
        cmocka_unit_test_setup(test_a_named_tier_that_fails_is_an_error, take_new_card),
        cmocka_unit_test_setup(test_only_an_untried_card_is_checked_and_only_once, take_new_card),
        cmocka_unit_test_setup(test_a_report_goes_on_past_a_fault, take_new_card),
        cmocka_unit_test_setup(test_a_card_that_cannot_allocate_in_a_graph_passes, take_new_card),
        cmocka_unit_test_setup(test_a_card_opens_while_the_caller_captures_a_graph, take_new_card),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
