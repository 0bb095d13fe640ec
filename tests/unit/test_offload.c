/* An engine with experts in RAM, on a fake GPU: results, memory, promotions and failures. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

#include "fake_gpu.h"
#include "kernel/backend.h"
#include "model/model.h"
#include "placing.h"
#include "toy_model.h"

enum { BATCH = 6, NEVER = BATCH + 1, STREAMED = 5, ROUNDS = 12 };

static const int64_t STEPS[] = {1, 1, 2, STREAMED, 1, 4, BATCH, 1, 1};

typedef struct rig {
    hx_engine_args args;
    hx_engine *engine;
    toy_text *text;
} rig;

static hx_queue *reference_queue(void) {
    const hx_queue_args args = {.size = sizeof args, .device = HX_DEVICE_CPU, .tier = "reference"};
    hx_queue *queue = NULL;
    assert_int_equal(hx_queue_create(&args, &queue), HX_OK);
    return queue;
}

static hx_engine_args usual_args(void **state, int64_t stream_from) {
    return (hx_engine_args){
        .size = sizeof(hx_engine_args),
        .model = *state,
        .queue = fake_gpu_create(),
        .cpu_queue = reference_queue(),
        .context = TOY_MAX_TOKENS,
        .batch = BATCH,
        .stream_from = stream_from,
    };
}

static rig set_up(hx_engine_args args, int64_t gpu_experts) {
    args = with_gpu_experts(args, gpu_experts);
    const rig r = {args, toy_engine(args), toy_text_new(0)};
    assert_int_equal(info_of(r.engine).ram_experts, TOY_LAYERS * TOY_EXPERTS);
    set_fetching(r.engine, true);
    return r;
}

static void take_down(rig r) {
    hx_engine_destroy(r.engine);
    hx_queue_destroy(r.args.queue);
    hx_queue_destroy(r.args.cpu_queue);
    free(r.text);
}

static hx_status try_step(rig r, int64_t tokens) {
    const hx_feed feed = toy_feed(r.engine, 0, r.text, tokens);
    return hx_engine_step(r.engine, &feed, 1);
}

static void run_rounds(rig r, int rounds) {
    for (size_t i = 0; i < (size_t)rounds * HX_COUNT_OF(STEPS); i++) {
        assert_int_equal(try_step(r, STEPS[i % HX_COUNT_OF(STEPS)]), HX_OK);
    }
}

/* Offload adds a layer's terms in another order, which can tip the rounding of a cached value. */
static void compare_with_cpu_and_take_down(rig r) {
    const hx_engine_args args = {.model = r.args.model,
                                 .queue = r.args.cpu_queue,
                                 .context = TOY_MAX_TOKENS,
                                 .batch = TOY_MAX_TOKENS};
    const rig cpu = {.engine = toy_engine(args), .text = toy_text_new(0)};
    assert_int_equal(try_step(cpu, r.text->rows), HX_OK);
    for (int64_t row = 0; row < r.text->rows; row++) {
        for (int token = 0; token < TOY_VOCABULARY; token++) {
            assert_true(fabsf(r.text->logits[row][token] - cpu.text->logits[row][token]) < 2e-3F);
        }
    }
    take_down(cpu);
    take_down(r);
}

/* ---- Results -------------------------------------------------------------------------------- */

static void every_placement_agrees_with_the_cpu_and_keeps_its_cap(void **state) {
    for (int variant = 0; variant < 16; variant++) {
        for (int64_t experts = 0; experts <= 5; experts += experts + 1) {
            hx_engine_args args = usual_args(state, variant & 1 ? STREAMED : NEVER);
            args.no_graphs = variant & 2;
            fake_gpu.eager_side = variant & 4;
            const rig r = set_up(args, experts);
            set_fetching(r.engine, variant & 8);
            run_rounds(r, ROUNDS);
            assert_int_equal(fake_gpu.fetched > 0, (variant & 8) != 0);
            assert_true(experts == 0 || fake_gpu.most_used <= (size_t)r.args.gpu_memory);

            compare_with_cpu_and_take_down(r);
        }
    }
}

/* Gives the bytes that the steps upload. */
static size_t run_shared(void **state, int variant, double cpu_over_upload) {
    const hx_engine_args args = usual_args(state, 2);
    fake_gpu.eager_side = variant & 1;
    const rig r = set_up(args, variant & 2 ? 3 : 0);
    set_sharing(r.engine, cpu_over_upload);
    fake_gpu.side_bytes = 0;
    run_rounds(r, ROUNDS);
    const size_t uploaded = fake_gpu.side_bytes;
    compare_with_cpu_and_take_down(r);
    return uploaded;
}

static void a_quicker_cpu_takes_more_of_a_streamed_step(void **state) {
    for (int variant = 0; variant < 4; variant++) {
        const size_t shared = run_shared(state, variant, 1);
        assert_true(run_shared(state, variant, 1e-3) < shared);
        assert_true(shared < run_shared(state, variant, 1e3));
    }
}

static void the_cap_holds_at_full_context(void **state) {
    const rig r = set_up(usual_args(state, STREAMED), 3);
    while (r.text->rows < TOY_MAX_TOKENS) {
        assert_int_equal(try_step(r, hx_min(BATCH, TOY_MAX_TOKENS - r.text->rows)), HX_OK);
    }
    assert_in_range(fake_gpu.most_used, 1, r.args.gpu_memory);
    compare_with_cpu_and_take_down(r);
}

static void decoding_takes_one_launch_and_one_wait(void **state) {
    hx_engine_args args = usual_args(state, NEVER);
    args.exact = true;
    const rig r = set_up(args, 3);
    run_rounds(r, 1);
    fake_gpu.operations = fake_gpu.launches = fake_gpu.waits = 0;
    assert_int_equal(try_step(r, 1), HX_OK);
    assert_int_equal(fake_gpu.operations, 1); /* the copy of the logits */
    assert_int_equal(fake_gpu.launches, 1);
    assert_int_equal(fake_gpu.waits, 1);
    take_down(r);
}

static void steps_that_want_no_logits_skip_the_last_experts(void **state) {
    const rig r = set_up(usual_args(state, STREAMED), 3);
    const rig whole = {.engine = toy_engine((hx_engine_args){
                           .model = *state, .queue = r.args.cpu_queue, .context = TOY_MAX_TOKENS}),
                       .text = toy_text_new(0)};
    for (int64_t i = 0; i < 24; i++) {
        for (const rig *each = &r; each; each = each == &r ? &whole : NULL) {
            hx_feed feed = toy_feed(each->engine, 0, each->text, i % 3 ? 2 : BATCH);
            feed.logit_rows = i / 12;
            assert_int_equal(hx_engine_step(each->engine, &feed, 1), HX_OK);
        }
    }
    assert_true(fabsf(r.text->logits[11][0] - whole.text->logits[11][0]) < 2e-3F);
    take_down(whole);
    take_down(r);
}

static void the_break_even_is_measured(void **state) {
    const rig r = set_up(usual_args(state, 0), 0);
    assert_true(fake_gpu.side_bytes > 0);
    assert_in_range(info_of(r.engine).stream_from, 0, BATCH);
    run_rounds(r, 2);
    compare_with_cpu_and_take_down(r);
}

/* ---- Promotions ----------------------------------------------------------------------------- */

/* One token again and again picks the same experts. Gives the hits of the last time. */
static int64_t hits_after_repeating(rig r, int32_t token, int times) {
    int64_t before = 0;
    for (int i = 0; i < times; i++) {
        before = info_of(r.engine).hits;
        const hx_feed feed = {sizeof feed, 0, &token, 1, .sampled = &(int32_t){0}};
        assert_int_equal(hx_sequence_truncate(r.engine, 0, 0), HX_OK);
        assert_int_equal(hx_engine_step(r.engine, &feed, 1), HX_OK);
    }
    return info_of(r.engine).hits - before;
}

static void the_gpu_comes_to_hold_what_is_picked(void **state) {
    const rig r = set_up(usual_args(state, NEVER), 4);
    const size_t loaded = fake_gpu.side_bytes;
    for (int32_t token = 0; token < 6; token++) {
        assert_int_equal(hits_after_repeating(r, token, 100), 4);
    }
    assert_true(fake_gpu.side_bytes > loaded);
    assert_int_equal(hx_sequence_truncate(r.engine, 0, 0), HX_OK);
    run_rounds(r, 2);
    compare_with_cpu_and_take_down(r);
}

static void streamed_steps_promote_too(void **state) {
    const rig r = set_up(usual_args(state, 2), 4);
    set_sharing(r.engine, 1);
    for (int32_t token = 0; token < 6; token++) {
        for (int i = 0; i < 50; i++) {
            r.text->rows = 0;
            r.text->tokens[0] = r.text->tokens[1] = token;
            assert_int_equal(hx_sequence_truncate(r.engine, 0, 0), HX_OK);
            assert_int_equal(try_step(r, 2), HX_OK);
        }
        assert_int_equal(hits_after_repeating(r, token, 1), 4);
    }
    take_down(r);
}

static void exact_fixes_the_placement_and_the_bits(void **state) {
    hx_engine_args args = usual_args(state, 0);
    args.exact = true;
    const rig r = set_up(args, 4);
    const size_t loaded = fake_gpu.side_bytes;
    run_rounds(r, 2);
    rig again = r;
    again.text = toy_text_new(0);
    hits_after_repeating(r, 1, 100);
    assert_int_equal(hx_sequence_truncate(r.engine, 0, 0), HX_OK);
    while (again.text->rows < r.text->rows) {
        assert_int_equal(try_step(again, 1), HX_OK);
    }
    toy_assert_same_logits(r.text, again.text);
    assert_int_equal(fake_gpu.side_bytes, loaded);
    free(again.text);
    take_down(r);
}

/* ---- RAM ------------------------------------------------------------------------------------ */

static hx_status report_little_ram(const hx_queue *queue, uint64_t *total, uint64_t *available) {
    (void)queue;
    *total = *available = 1024;
    return HX_OK;
}

static void take_ram_from(hx_queue *cpu) {
    static hx_device_functions device;
    static hx_backend backend;
    device = *cpu->backend->device;
    backend = *cpu->backend;
    device.memory = report_little_ram;
    backend.device = &device;
    cpu->backend = &backend;
}

static void experts_that_ram_cannot_hold_stay_in_the_file(void **state) {
    const hx_engine_args args = usual_args(state, STREAMED);
    const hx_engine_info roomy = plan_of(with_gpu_experts(args, 3));
    take_ram_from(args.cpu_queue);
    const rig r = set_up(args, 3);
    assert_true(info_of(r.engine).paged && !roomy.paged);
    assert_true(plan_of((hx_engine_args){.model = *state, .queue = args.cpu_queue}).paged);
    assert_true(fake_gpu.pinned < (size_t)roomy.ram_bytes / 10);
    run_rounds(r, ROUNDS);
    assert_int_equal(fake_gpu.fetched, 0);
    compare_with_cpu_and_take_down(r);
}

static void under_a_cap_on_ram_the_rest_stay_on_the_disk(void **state) {
    for (int64_t resident = TOY_EXPERTS; resident < TOY_LAYERS * TOY_EXPERTS; resident += 3) {
        hx_engine_args args = usual_args(state, STREAMED);
        const int64_t all = plan_of(with_gpu_experts(args, 3)).ram_bytes;
        args.ram = all / (TOY_LAYERS * TOY_EXPERTS) * resident;
        const rig r = set_up(args, 3);
        assert_int_equal(info_of(r.engine).disk_bytes, all - args.ram);
        run_rounds(r, ROUNDS);
        compare_with_cpu_and_take_down(r);
    }
}

/* The CPU takes no share of a streamed step and nothing is fetched, as with experts on the disk.
 * Its tier is the default one, since the reference does not read from the slots. */
static toy_text *run_in_fixed_places(void **state, bool exact, int64_t experts_in_ram) {
    hx_engine_args args = usual_args(state, exact ? 0 : STREAMED);
    const hx_queue_args cpu = {.size = sizeof cpu, .device = HX_DEVICE_CPU, .threads = 2};
    hx_queue_destroy(args.cpu_queue);
    assert_int_equal(hx_queue_create(&cpu, &args.cpu_queue), HX_OK);
    args.exact = exact;
    args.ram = args.model->info.expert_bytes / (TOY_LAYERS * TOY_EXPERTS) * experts_in_ram;
    rig r = set_up(args, exact ? 3 : 0);
    assert_int_equal(info_of(r.engine).disk_bytes > 0, experts_in_ram > 0);
    set_fetching(r.engine, false);
    run_rounds(r, ROUNDS);
    toy_text *text = r.text;
    r.text = NULL;
    take_down(r);
    return text;
}

static void the_disk_changes_no_bit_if_the_gpu_has_the_same_experts(void **state) {
    for (int exact = 0; exact < 2; exact++) {
        toy_text *resident = run_in_fixed_places(state, exact, 0);
        toy_text *paged = run_in_fixed_places(state, exact, TOY_EXPERTS + 1);
        toy_assert_same_logits(resident, paged);
        free(resident);
        free(paged);
    }
}

static void a_cap_above_the_free_ram_is_not_refused_as_too_low(void **state) {
    hx_engine_args args = with_gpu_experts(usual_args(state, STREAMED), 3);
    take_ram_from(args.cpu_queue);
    args.ram = INT64_MAX;
    assert_true(plan_of(args).disk_bytes > 0);
    const hx_engine_args on_cpu = {.model = *state, .queue = args.cpu_queue, .ram = args.ram};
    assert_true(plan_of(on_cpu).disk_bytes > 0);
    hx_queue_destroy(args.queue);
    hx_queue_destroy(args.cpu_queue);
}

static void an_integrated_gpu_goes_by_the_systems_ram_and_holds_experts_once(void **state) {
    hx_engine_args args = with_gpu_experts(usual_args(state, STREAMED), 3);
    args.queue->traits.is_integrated = true;
    const rig r = {args, toy_engine(args), toy_text_new(0)};
    assert_int_equal(info_of(r.engine).gpu_experts, 0);
    assert_int_equal(info_of(r.engine).ram_experts, TOY_LAYERS * TOY_EXPERTS);
    run_rounds(r, 2);

    args.gpu_memory = 0;
    fake_gpu.capacity = fake_gpu.used; /* the page cache has all the rest */
    assert_true(plan_of(args).ram_experts == 0 && plan_of(args).spare_bytes > 0);
    compare_with_cpu_and_take_down(r);
}

static void under_a_watchdog_no_kernel_waits_for_the_disk(void **state) {
    const hx_engine_args args = usual_args(state, NEVER);
    args.queue->traits.has_watchdog = true;
    take_ram_from(args.cpu_queue);
    const rig r = set_up(args, 0);
    fake_gpu.answer_delay = INT64_MAX;
    run_rounds(r, 2);
    compare_with_cpu_and_take_down(r);
}

/* ---- Failures ------------------------------------------------------------------------------- */

static hx_engine *engine_to_cancel;

static void cancel(void) {
    hx_engine_cancel(engine_to_cancel);
}

static void a_cancelled_step_fails_and_can_be_repeated(void **state) {
    for (int no_graphs = 0; no_graphs < 2; no_graphs++) {
        hx_engine_args args = usual_args(state, NEVER);
        args.no_graphs = no_graphs;
        const rig r = set_up(args, 0);
        run_rounds(r, 1);
        engine_to_cancel = r.engine;
        fake_gpu.on_post = cancel;
        assert_int_equal(try_step(r, 1), HX_ERROR_CANCELLED);
        fake_gpu.on_post = NULL;
        hx_engine_cancel(r.engine); /* between steps, it has no effect */
        run_rounds(r, 1);
        compare_with_cpu_and_take_down(r);
    }
}

static void a_shared_step_ends_on_a_cancel_or_a_failed_device(void **state) {
    const rig r = set_up(usual_args(state, STREAMED), 0);
    set_sharing(r.engine, 1);
    engine_to_cancel = r.engine;
    fake_gpu.on_post = cancel;
    assert_int_equal(try_step(r, BATCH), HX_ERROR_CANCELLED);
    fake_gpu.on_post = NULL;
    run_rounds(r, 1);
    fake_gpu.posts_to_live = 2;
    assert_int_equal(try_step(r, BATCH), HX_ERROR_DEVICE);
    compare_with_cpu_and_take_down(r);
}

static void a_failed_allocation_gives_an_error_and_no_hang(void **state) {
    for (int64_t stream_from = FAKE_GPU_HUNGRY_TOKENS; stream_from <= NEVER; stream_from += 4) {
        const rig r = set_up(usual_args(state, stream_from), 0);
        run_rounds(r, 1);
        fake_gpu.capacity = fake_gpu.used;
        assert_int_equal(try_step(r, FAKE_GPU_HUNGRY_TOKENS), HX_ERROR_MEMORY);
        run_rounds(r, 1);
        compare_with_cpu_and_take_down(r);
    }
}

static void a_step_that_would_pass_the_cap_is_refused(void **state) {
    hx_engine_args args = usual_args(state, NEVER);
    args.batch = 4;
    const rig r = set_up(args, 3);
    assert_int_equal(try_step(r, FAKE_GPU_HUNGRY_TOKENS), HX_ERROR_MEMORY);
    assert_non_null(strstr(hx_last_error(), "`gpu_memory` leaves 1 MiB"));
    assert_int_equal(try_step(r, 4), HX_OK);
    compare_with_cpu_and_take_down(r);
}

static void a_device_that_fails_in_mid_step_gives_an_error_and_no_hang(void **state) {
    for (int variant = 0; variant < 4; variant++) {
        hx_engine_args args = usual_args(state, NEVER);
        args.no_graphs = variant & 2;
        const rig r = set_up(args, 0);
        run_rounds(r, 1);
        fake_gpu.posts_to_live = 1 + variant % 2;
        assert_int_equal(try_step(r, 1), HX_ERROR_DEVICE);
        assert_string_equal(hx_last_error(), "the fake GPU failed");
        take_down(r);
    }
}

static void launches_that_block_give_an_error_and_no_hang(void **state) {
    const rig r = set_up(usual_args(state, NEVER), 0);
    run_rounds(r, 1);
    fake_gpu.launches_block = true;
    assert_int_equal(try_step(r, 1), HX_ERROR_DEVICE);
    assert_non_null(strstr(hx_last_error(), "`no_graphs`"));
    fake_gpu.launches_block = false;
    run_rounds(r, 1);
    compare_with_cpu_and_take_down(r);
}

static void a_kernel_gives_up_before_a_watchdog_would_end_it(void **state) {
    const int64_t second = 1000000000;
    for (int has_watchdog = 0; has_watchdog < 2; has_watchdog++) {
        const hx_engine_args args = usual_args(state, NEVER);
        args.queue->traits.has_watchdog = has_watchdog;
        const rig r = set_up(args, 0);
        fake_gpu.answer_delay = has_watchdog ? second : 30 * second;
        run_rounds(r, 1);
        fake_gpu.answer_delay = has_watchdog ? 2 * second : 100 * second;
        assert_int_equal(try_step(r, 1), HX_ERROR_DEVICE);
        assert_non_null(strstr(hx_last_error(), has_watchdog ? "waiting 1.5 s" : "waiting 60 s"));
        fake_gpu.answer_delay = 0;
        run_rounds(r, 1);
        compare_with_cpu_and_take_down(r);
    }
}

int main(void) {
    alarm(300); /* a hang fails the test */
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_placement_agrees_with_the_cpu_and_keeps_its_cap),
        cmocka_unit_test(a_quicker_cpu_takes_more_of_a_streamed_step),
        cmocka_unit_test(the_cap_holds_at_full_context),
        cmocka_unit_test(decoding_takes_one_launch_and_one_wait),
        cmocka_unit_test(steps_that_want_no_logits_skip_the_last_experts),
        cmocka_unit_test(the_break_even_is_measured),
        cmocka_unit_test(the_gpu_comes_to_hold_what_is_picked),
        cmocka_unit_test(streamed_steps_promote_too),
        cmocka_unit_test(exact_fixes_the_placement_and_the_bits),
        cmocka_unit_test(experts_that_ram_cannot_hold_stay_in_the_file),
        cmocka_unit_test(under_a_cap_on_ram_the_rest_stay_on_the_disk),
        cmocka_unit_test(the_disk_changes_no_bit_if_the_gpu_has_the_same_experts),
        cmocka_unit_test(a_cap_above_the_free_ram_is_not_refused_as_too_low),
        cmocka_unit_test(an_integrated_gpu_goes_by_the_systems_ram_and_holds_experts_once),
        cmocka_unit_test(under_a_watchdog_no_kernel_waits_for_the_disk),
        cmocka_unit_test(a_cancelled_step_fails_and_can_be_repeated),
        cmocka_unit_test(a_shared_step_ends_on_a_cancel_or_a_failed_device),
        cmocka_unit_test(a_failed_allocation_gives_an_error_and_no_hang),
        cmocka_unit_test(a_step_that_would_pass_the_cap_is_refused),
        cmocka_unit_test(a_device_that_fails_in_mid_step_gives_an_error_and_no_hang),
        cmocka_unit_test(launches_that_block_give_an_error_and_no_hang),
        cmocka_unit_test(a_kernel_gives_up_before_a_watchdog_would_end_it),
    };
    return cmocka_run_group_tests(tests, toy_model_set_up, toy_model_tear_down);
}
