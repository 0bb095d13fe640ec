/* Pipeline parallelism: any division gives the bits of one stage, and suits the memory. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "engine/division.h"
#include "engine/engine.h"
#include "fake_gpu.h"
#include "generate/sizing.h"
#include "placing.h"
#include "small_models.h"
#include "workload.h"

enum { LAYERS = 8 };

static hx_model *models[KINDS];
static hx_model *assistant;

static int set_up(void **state) {
    (void)state;
    hx_status status = small_model_open(ASSISTANT, 0, &assistant);
    for (int kind = 0; kind < KINDS && status == HX_OK; kind++) {
        status = small_model_open(kind, LAYERS, &models[kind]);
    }
    return (int)status;
}

static int tear_down(void **state) {
    (void)state;
    for (int kind = 0; kind < KINDS; kind++) {
        hx_model_close(models[kind]);
    }
    hx_model_close(assistant);
    return 0;
}

static hx_memory_plan plan_for(const layout *l) {
    hx_memory_plan plan;
    assert_int_equal(hx_plan_memory(&l->args, (hx_engine_extras){.ranks = l->ranks}, &plan), HX_OK);
    return plan;
}

static int64_t layers_of(const hx_memory_plan *plan, int stage) {
    return plan->stages[stage].task.layers.end - plan->stages[stage].task.layers.first;
}

/* ---- The same bits -------------------------------------------------------------------------- */

static uint64_t digest_and_close(layout *l) {
    const uint64_t steps = digest_of_steps(l);
    const uint64_t requests =
        digest_of_requests(l, l->args.model == models[SHARED_KV] ? assistant : NULL);
    layout_close(l);
    return steps ^ requests;
}

static uint64_t digest_on(const char *letters, hx_engine_args args) {
    layout l;
    layout_open(&l, letters, NULL, args);
    assert_int_equal(plan_for(&l).info.stages, strlen(letters));
    return digest_and_close(&l);
}

static void assert_same_digests(const char *const *layouts, hx_engine_args args) {
    const uint64_t expected = digest_on(layouts[0], args);
    while (*++layouts) {
        if (digest_on(*layouts, args) != expected) {
            fail_msg("%s differs as %s", args.model->info.architecture, *layouts);
        }
    }
}

static void check_every_cache(const char *const *layouts) {
    for (int kind = 0; kind < KINDS; kind++) {
        assert_same_digests(layouts, workload_args(models[kind]));
    }
}

static void stages_on_the_cpu_give_the_bits_of_one(void **state) {
    (void)state;
    check_every_cache((const char *[]){"c", "cc", "ccccc", NULL});
}

static void so_do_ranks(void **state) {
    (void)state;
    check_every_cache((const char *[]){"c", "Cc", "CCCc", NULL});
}

static void so_do_stages_and_ranks_on_gpus(void **state) {
    (void)state;
    check_every_cache((const char *[]){"g", "ggg", "g=", "GGg", NULL});
}

static void also_with_experts_in_ram(void **state) {
    (void)state;
    hx_engine_args args = workload_args(models[WINDOWED]);
    args.experts = HX_EXPERTS_CPU;
    args.exact = true;
    assert_same_digests((const char *[]){"g", "ggg", "Gg", NULL}, args);
}

static void and_on_a_real_gpu(void **state) {
    (void)state;
    if (!hx_tier_name(HX_DEVICE_CUDA, 0)) {
        print_message("there is no GPU\n");
        skip();
    }
    check_every_cache((const char *[]){"n", "nn", "nnn", NULL});
}

/* ---- A dense model that doesn't fit --------------------------------------------------------- */

/* The largest cap that leaves so many layers to the CPU. */
static void cap_for_cpu_layers(layout *l, int64_t layers) {
    int64_t enough = (int64_t)1 << 30;
    int64_t too_little = 1;
    while (enough - too_little > 1) {
        l->args.gpu_memory = (too_little + enough) / 2;
        *(plan_of(l->args).cpu_layers >= layers ? &too_little : &enough) = l->args.gpu_memory;
    }
    l->args.gpu_memory = too_little;
}

/* The reference tier gives a token the same bits in any step, and so on either device. */
static void streamed_layers_give_the_bits_of_the_cpu(void **state) {
    (void)state;
    static const int DENSE[] = {PLAIN, RECURRENT, SHARED_KV};
    for (size_t i = 0; i < 2 * HX_COUNT_OF(DENSE); i++) {
        layout l;
        layout_open(&l, "c", "reference", workload_args(models[DENSE[i / 2]]));
        const uint64_t expected = digest_of_steps(&l);
        layout_close(&l);
        layout_open(&l, "g", "reference", l.args);
        fake_gpu.eager_side = i % 2;
        fake_gpu.is_frugal = true;
        cap_for_cpu_layers(&l, 4);
        assert_int_equal(plan_of(l.args).stream_from, l.args.stream_from);
        assert_int_equal(digest_of_steps(&l), expected);
        assert_true(fake_gpu.side_bytes > 0 && fake_gpu.launches > 0);
        assert_true(fake_gpu.most_used <= (size_t)l.args.gpu_memory);
        layout_close(&l);
    }
}

static void cpus_and_gpus_mix_in_any_order(void **state) {
    (void)state;
    static const char *const LAYOUTS[] = {"c", "cg", "cgg", "gcg", "gc", "Gc", "Cg"};
    uint64_t digests[HX_COUNT_OF(LAYOUTS)];
    for (size_t i = 0; i < HX_COUNT_OF(LAYOUTS); i++) {
        layout l;
        layout_open(&l, LAYOUTS[i], "reference", workload_args(models[PLAIN]));
        digests[i] = digest_and_close(&l);
        assert_int_equal(digests[i], digests[0]);
    }
}

static hx_generator_plan generator_plan_on(const char *letters, hx_generator_args args) {
    layout l;
    hx_generator_plan plan;
    layout_open(&l, letters, NULL, workload_args(models[PLAIN]));
    args.size = sizeof args;
    args.engine = &l.args;
    assert_int_equal(hx_plan_generator(&args, l.ranks, &plan), HX_OK);
    layout_close(&l);
    return plan;
}

static void a_gpu_on_any_stage_brings_a_gpus_defaults(void **state) {
    (void)state;
    static const char *const LAYOUTS[] = {"Cc", "Gc", "gc", "Cg"};
    const hx_generator_args server = {.for_server = true};
    const hx_generator_args chat = {.parallel = 1};
    for (size_t i = 0; i < HX_COUNT_OF(LAYOUTS); i++) {
        const bool has_gpu = strpbrk(LAYOUTS[i], "Gg") != NULL;
        assert_int_equal(generator_plan_on(LAYOUTS[i], server).engine.args.exact, !has_gpu);
        assert_int_equal(generator_plan_on(LAYOUTS[i], chat).drafts.follows_clock, !has_gpu);
    }
}

static void the_cpu_takes_only_what_the_gpu_cannot(void **state) {
    (void)state;
    layout l;
    layout_open(&l, "g", NULL, workload_args(models[PLAIN]));
    assert_int_equal(plan_of(l.args).stages, 1);
    cap_for_cpu_layers(&l, 5);
    hx_memory_plan plan = plan_for(&l);
    assert_true(plan.info.stages == 2 && !plan.stages[0].device.is_gpu);
    assert_true(plan.info.cpu_layers == 5 && layers_of(&plan, 0) == 5);
    assert_true(plan.info.spare_bytes >= 0);
    assert_true(plan.info.spare_bytes < hx_layer_weight_bytes(models[PLAIN], 0) +
                                            hx_layer_cache_bytes(models[PLAIN], 0, &plan.info));
    l.args.exact = true;
    assert_int_equal(plan_for(&l).info.stream_from, 0);

    hx_engine *engine = NULL;
    l.args.experts = HX_EXPERTS_GPU;
    assert_int_equal(hx_engine_create(&l.args, &engine), HX_ERROR_MEMORY);
    l.args.experts = HX_EXPERTS_AUTO;
    l.args.gpu_memory = 1 << 20;
    assert_int_equal(hx_engine_create(&l.args, &engine), HX_ERROR_MEMORY);
    assert_non_null(strstr(hx_last_error(), "the stage of layers 7 to 7 needs"));
    layout_close(&l);
}

/* ---- Dividing ------------------------------------------------------------------------------- */

static void assert_division(hx_share *shares, int count, bool gpus_offload, const int64_t *layers) {
    hx_layer_group groups[40];
    for (int64_t i = 0; i < 40; i++) {
        groups[i] = (hx_layer_group){{i, i + 1}, 100};
    }
    hx_divide(groups, 40, gpus_offload, shares, count);
    for (int i = 0; i < count; i++) {
        assert_int_equal(shares[i].layers.first, i > 0 ? shares[i - 1].layers.end : 0);
        assert_int_equal(shares[i].layers.end - shares[i].layers.first, layers[i]);
    }
}

static void layers_go_by_room_and_to_gpus_first(void **state) {
    (void)state;
    assert_division((hx_share[]){{true, .room = 2000}, {true, .room = 6000}}, 2, false,
                    (int64_t[]){10, 30});
    assert_division((hx_share[]){{true, .room = 200}, {true, .room = 600}}, 2, true,
                    (int64_t[]){10, 30});
    assert_division((hx_share[]){{false, .room = 30}, {false, .room = 10}}, 2, true,
                    (int64_t[]){30, 10});
    assert_division((hx_share[]){{true, .room = -5}, {true, .room = 9000}}, 2, false,
                    (int64_t[]){1, 39});
    assert_division((hx_share[]){{false, .room = 1 << 30}, {true, .room = 9000}}, 2, false,
                    (int64_t[]){1, 39});
    assert_division((hx_share[]){{false, .room = 9000}, {true, .room = 1050}, {true, .room = 599}},
                    3, false, (int64_t[]){25, 10, 5});
    assert_division((hx_share[]){{false, .room = 500}, {true, .room = 1000}}, 2, false,
                    (int64_t[]){30, 10});
    assert_division((hx_share[]){{false, .room = 500}, {true, .room = 1000}}, 2, true,
                    (int64_t[]){5, 35});
}

/* Here the cache takes 1 MiB in each layer. */
static void cards_are_filled_by_their_free_memory(void **state) {
    (void)state;
    layout l;
    layout_open(&l, "gg", NULL,
                (hx_engine_args){.model = models[PLAIN], .context = 16384, .batch = 2});
    fake_gpu.capacity = (size_t)(3.5 * (1 << 20));
    fake_gpu.other_capacity = (size_t)(7.9 * (1 << 20));
    hx_memory_plan plan = plan_for(&l);
    assert_true(layers_of(&plan, 0) == 2 && layers_of(&plan, 1) == 6);
    assert_true(hx_is_all_in_vram(&plan.info));
    hx_engine *engine = NULL;
    assert_int_equal(hx_engine_create(&l.args, &engine), HX_OK);
    hx_engine_destroy(engine);

    bool suffices = true;
    l.args.earlier_queue_count = 0;
    assert_true(hx_one_queue_suffices(&l.args, &suffices) == HX_OK && !suffices);
    assert_int_equal(hx_check_added_gpu(l.args.queue), HX_ERROR_ARGUMENT);
    fake_gpu.other_capacity = (size_t)3 << 30;
    assert_true(hx_one_queue_suffices(&l.args, &suffices) == HX_OK && suffices);
    assert_int_equal(hx_check_added_gpu(l.args.queue), HX_OK);
    layout_close(&l);

    layout_open(&l, "g=", NULL, l.args);
    assert_int_equal(plan_for(&l).stages[0].device.available, fake_gpu.capacity / 2);
    layout_close(&l);
}

static void experts_go_to_ram_once_all_cards_are_full(void **state) {
    (void)state;
    layout l;
    layout_open(&l, "gg", NULL, workload_args(models[WINDOWED]));
    hx_memory_plan plan = plan_for(&l);
    assert_int_equal(plan.info.ram_experts, 0);
    fake_gpu.capacity = (size_t)hx_total_bytes(&plan.stages[0].needs.info) - 1;
    fake_gpu.other_capacity = (size_t)hx_total_bytes(&plan.stages[1].needs.info) - 1;
    plan = plan_for(&l);
    assert_true(plan.info.stages == 2 && plan.info.cpu_layers == 0 && plan.info.ram_experts > 0);
    layout_close(&l);
}

static void bad_divisions_are_refused(void **state) {
    (void)state;
    layout l;
    hx_engine_info info = {.size = sizeof info};
    layout_open(&l, "cccccc", NULL, workload_args(models[SHARED_KV]));
    assert_int_equal(hx_engine_plan(&l.args, &info), HX_ERROR_ARGUMENT);
    assert_string_equal(hx_last_error(), "there are 6 stages, and the model's layers can make at "
                                         "most 5; use fewer devices");
    l.args.earlier_queue_count = 6;
    assert_int_equal(hx_engine_plan(&l.args, &info), HX_ERROR_ARGUMENT);
    assert_non_null(strstr(hx_last_error(), "the same queue"));
    l.args.earlier_queues = NULL;
    assert_int_equal(hx_engine_plan(&l.args, &info), HX_ERROR_ARGUMENT);
    layout_close(&l);
}

/* ---- Steps in flight ------------------------------------------------------------------------ */

static hx_status feed(hx_engine *engine, int32_t *sampled) {
    static const int32_t TOKENS[] = {5, 6, 7, 8, 9};
    return hx_engine_step(
        engine, &(hx_feed){sizeof(hx_feed), 0, TOKENS, HX_COUNT_OF(TOKENS), .sampled = sampled}, 1);
}

static hx_engine *engine_on(layout *l, const char *letters) {
    hx_engine *engine = NULL;
    layout_open(l, letters, NULL, workload_args(models[PLAIN]));
    assert_int_equal(hx_engine_create(&l->args, &engine), HX_OK);
    return engine;
}

static void stages_overlap_in_prefill_and_decode_waits_once_for_each(void **state) {
    (void)state;
    layout l;
    hx_engine *engine = engine_on(&l, "ggg");
    for (int step = 0; step < 6; step++) {
        assert_int_equal(feed(engine, NULL), HX_OK);
        for (int stage = 0; stage < 3; stage++) {
            assert_int_equal(fake_gpu_is_busy(l.queues[stage]), stage <= step);
        }
    }
    assert_int_equal(feed(engine, &(int32_t){0}), HX_OK);
    assert_int_equal(feed(engine, &(int32_t){0}), HX_OK);
    fake_gpu.launches = fake_gpu.waits = 0;
    assert_int_equal(feed(engine, &(int32_t){0}), HX_OK);
    assert_true(fake_gpu.launches == 3 && fake_gpu.waits == 3);
    hx_engine_destroy(engine);
    layout_close(&l);
}

static void a_step_that_fails_in_flight_fails_all_later_ones(void **state) {
    (void)state;
    layout l;
    hx_engine *engine = engine_on(&l, "gg");
    fake_gpu.fail_attention = true;
    assert_int_equal(feed(engine, NULL), HX_ERROR_DEVICE);
    assert_int_equal(hx_sequence_length(engine, 0), 0);
    fake_gpu.fail_attention = false;
    assert_int_equal(feed(engine, NULL), HX_OK);
    fake_gpu.fail_attention = true;
    assert_int_equal(hx_engine_drain(engine), HX_ERROR_DEVICE);
    fake_gpu.fail_attention = false;
    assert_int_equal(feed(engine, &(int32_t){0}), HX_ERROR_DEVICE);
    assert_string_equal(hx_last_error(), "an earlier step failed, and the model must be loaded "
                                         "again: the fake GPU failed");
    hx_engine_destroy(engine);
    layout_close(&l);
}

static hx_engine *to_cancel;

static void cancel(void) {
    hx_engine_cancel(to_cancel);
}

static hx_status keep_logit(void *logit, const float *logits) {
    *(float *)logit = logits[0];
    return HX_OK;
}

/* Of one more token. It then takes everything down. */
static float last_logit(hx_engine *engine, layout *l) {
    float logit = 0;
    const hx_feed last = {
        sizeof last,       0, (int32_t[]){3}, 1, .logit_rows = 1, .receive_logits = keep_logit,
        .receiver = &logit};
    assert_int_equal(hx_engine_step(engine, &last, 1), HX_OK);
    hx_engine_destroy(engine);
    layout_close(l);
    return logit;
}

/* The cancelled step has a page to copy, and comes behind two in flight. */
static float logit_after_cancelling(bool cancels) {
    layout l;
    hx_engine_args args = workload_args(models[WINDOWED]);
    args.experts = HX_EXPERTS_CPU;
    args.exact = true;
    layout_open(&l, "ggg", NULL, args);
    assert_int_equal(hx_engine_create(&l.args, &to_cancel), HX_OK);
    assert_true(feed(to_cancel, NULL) == HX_OK && feed(to_cancel, NULL) == HX_OK);
    assert_int_equal(hx_sequence_copy(to_cancel, 1, 0, 10), HX_OK);
    fake_gpu.on_post = cancels ? cancel : NULL;
    assert_int_equal(cancels ? feed(to_cancel, NULL) : HX_ERROR_CANCELLED, HX_ERROR_CANCELLED);
    fake_gpu.on_post = NULL;
    return last_logit(to_cancel, &l);
}

static void cancelling_spares_the_steps_in_flight(void **state) {
    (void)state;
    assert_true(logit_after_cancelling(true) == logit_after_cancelling(false));
}

static float logit_after_streaming(bool fails) {
    layout l;
    hx_engine *engine = NULL;
    layout_open(&l, "g", NULL, workload_args(models[PLAIN]));
    l.args.stream_from = 5;
    cap_for_cpu_layers(&l, 3);
    assert_int_equal(hx_engine_create(&l.args, &engine), HX_OK);
    fake_gpu.fail_attention = fails;
    assert_int_equal(feed(engine, NULL), fails ? HX_ERROR_DEVICE : HX_OK);
    fake_gpu.fail_attention = false;
    assert_int_equal(hx_sequence_truncate(engine, 0, 0), HX_OK);
    return last_logit(engine, &l);
}

static void a_failed_stream_leaves_the_gpu_its_own_layers(void **state) {
    (void)state;
    assert_true(logit_after_streaming(true) == logit_after_streaming(false));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(stages_on_the_cpu_give_the_bits_of_one),
        cmocka_unit_test(so_do_ranks),
        cmocka_unit_test(so_do_stages_and_ranks_on_gpus),
        cmocka_unit_test(also_with_experts_in_ram),
        cmocka_unit_test(streamed_layers_give_the_bits_of_the_cpu),
        cmocka_unit_test(cpus_and_gpus_mix_in_any_order),
        cmocka_unit_test(a_gpu_on_any_stage_brings_a_gpus_defaults),
        cmocka_unit_test(the_cpu_takes_only_what_the_gpu_cannot),
        cmocka_unit_test(layers_go_by_room_and_to_gpus_first),
        cmocka_unit_test(cards_are_filled_by_their_free_memory),
        cmocka_unit_test(experts_go_to_ram_once_all_cards_are_full),
        cmocka_unit_test(bad_divisions_are_refused),
        cmocka_unit_test(stages_overlap_in_prefill_and_decode_waits_once_for_each),
        cmocka_unit_test(a_step_that_fails_in_flight_fails_all_later_ones),
        cmocka_unit_test(cancelling_spares_the_steps_in_flight),
        cmocka_unit_test(a_failed_stream_leaves_the_gpu_its_own_layers),
        cmocka_unit_test(and_on_a_real_gpu),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
