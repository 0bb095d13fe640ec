/* How the engine drives a GPU, tested on a fake one: uploads, graphs, workspace and shortages. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "engine/launcher.h"
#include "fake_gpu.h"
#include "toy_model.h"

typedef struct rig {
    hx_queue *queue;
    hx_engine *engine;
    toy_text *text;
} rig;

static rig rig_on(hx_queue *queue, void **state, bool no_graphs) {
    const hx_engine_args args = {
        .model = *state,
        .queue = queue,
        .context = TOY_MAX_TOKENS,
        .no_graphs = no_graphs,
    };
    return (rig){queue, toy_engine(args), toy_text_new(0)};
}

static rig rig_on_cpu(void **state) {
    const hx_queue_args args = {.size = sizeof args, .device = HX_DEVICE_CPU, .tier = "reference"};
    hx_queue *queue = NULL;
    assert_int_equal(hx_queue_create(&args, &queue), HX_OK);
    return rig_on(queue, state, false);
}

static void take_down(rig r) {
    hx_engine_destroy(r.engine);
    hx_queue_destroy(r.queue);
    free(r.text);
}

static hx_status try_step(rig r, int64_t tokens) {
    const hx_feed feed = toy_feed(r.engine, 0, r.text, tokens);
    return hx_engine_step(r.engine, &feed, 1);
}

static void run_steps(rig r, int steps, int64_t tokens) {
    for (int i = 0; i < steps; i++) {
        assert_int_equal(try_step(r, tokens), HX_OK);
    }
}

static void compare_with_cpu_and_take_down(rig gpu, void **state) {
    const rig cpu = rig_on_cpu(state);
    run_steps(cpu, 1, gpu.text->rows);
    toy_assert_same_logits(gpu.text, cpu.text);
    take_down(cpu);
    take_down(gpu);
}

/* Each step has other settings, which a graph must pick up. */
static int32_t draw(rig r, int32_t token, int step) {
    const hx_feed feed = {sizeof feed,
                          0,
                          &token,
                          1,
                          &token,
                          .temperature = (float)(step % 5),
                          .top_k = step % 7,
                          .seed = (uint64_t)step};
    assert_int_equal(hx_engine_step(r.engine, &feed, 1), HX_OK);
    return token;
}

static void decoding_takes_one_launch_and_one_wait(void **state) {
    enum { STEPS = 530, BOUNDS = 3 }; /* of 256, 512 and 640 keys */
    const rig gpu = rig_on(fake_gpu_create(), state, false);
    const rig cpu = rig_on_cpu(state);
    const int earlier_waits = fake_gpu.waits;
    int direct_steps = 0;
    int32_t token = 0;
    for (int step = 0; step < STEPS; step++) {
        const int32_t expected = draw(cpu, token, step);
        fake_gpu.operations = 0;
        token = draw(gpu, token, step);
        assert_int_equal(token, expected);
        direct_steps += fake_gpu.operations > 2; /* the draw and its copy follow the graph */
    }
    assert_int_equal(direct_steps, BOUNDS);
    assert_int_equal(fake_gpu.captures, BOUNDS);
    assert_int_equal(fake_gpu.launches, STEPS - BOUNDS);
    assert_int_equal(fake_gpu.waits - earlier_waits, STEPS);
    take_down(cpu);
    take_down(gpu);
}

static void graphs_can_be_switched_off(void **state) {
    const rig gpu = rig_on(fake_gpu_create(), state, true);
    run_steps(gpu, 5, 1);
    assert_int_equal(fake_gpu.captures, 0);
    compare_with_cpu_and_take_down(gpu, state);
}

static void large_steps_are_not_captured(void **state) {
    const rig gpu = rig_on(fake_gpu_create(), state, false);
    for (int i = 0; i < 2; i++) {
        gpu.text->rows = 0;
        assert_int_equal(hx_sequence_truncate(gpu.engine, 0, 0), HX_OK);
        run_steps(gpu, 1, 260);
    }
    assert_int_equal(fake_gpu.captures, 0);
    compare_with_cpu_and_take_down(gpu, state);
}

static void logits_may_take_several_turns_after_a_graph(void **state) {
    const rig gpu = rig_on(fake_gpu_create(), state, false);
    run_steps(gpu, 3, 80);
    assert_int_equal(fake_gpu.captures, 1);
    assert_int_equal(fake_gpu.launches, 2);
    compare_with_cpu_and_take_down(gpu, state);
}

static void a_larger_workspace_drops_the_graphs(void **state) {
    const rig gpu = rig_on(fake_gpu_create(), state, false);
    run_steps(gpu, 3, 8);
    assert_int_equal(fake_gpu.live_graphs, 1);
    run_steps(gpu, 1, FAKE_GPU_HUNGRY_TOKENS);
    assert_int_equal(fake_gpu.live_graphs, 0);
    run_steps(gpu, 3, 8);
    assert_int_equal(fake_gpu.live_graphs, 1);
    compare_with_cpu_and_take_down(gpu, state);
}

static void the_least_recently_used_graph_goes(void **state) {
    const rig gpu = rig_on(fake_gpu_create(), state, false);
    run_steps(gpu, 2, FAKE_GPU_HUNGRY_TOKENS);
    for (int64_t tokens = 4; tokens < 8 + HX_GRAPH_SHAPES; tokens++) {
        gpu.text->rows = 0;
        assert_int_equal(hx_sequence_truncate(gpu.engine, 0, 0), HX_OK);
        run_steps(gpu, 2, tokens);
        fake_gpu.operations = 0;
        run_steps(gpu, 1, FAKE_GPU_HUNGRY_TOKENS);
        assert_int_equal(fake_gpu.operations, 1); /* the copy of the logits */
    }
    assert_int_equal(fake_gpu.live_graphs, HX_GRAPH_SHAPES);
    compare_with_cpu_and_take_down(gpu, state);
}

static void a_failed_step_can_be_repeated(void **state) {
    const rig gpu = rig_on(fake_gpu_create(), state, false);
    for (int i = 0; i < 2; i++) { /* the second fails during its capture */
        fake_gpu.fail_attention = true;
        assert_int_equal(try_step(gpu, 1), HX_ERROR_DEVICE);
        assert_string_equal(hx_last_error(), "the fake GPU failed");
        assert_int_equal(fake_gpu.live_graphs, 0);
    }
    fake_gpu.fail_attention = false;
    run_steps(gpu, 3, 1);

    fake_gpu.capacity = fake_gpu.used;
    assert_int_equal(try_step(gpu, FAKE_GPU_HUNGRY_TOKENS), HX_ERROR_MEMORY);
    assert_string_equal(hx_last_error(), "a step needs 9 MiB of workspace and Fake has 1 MiB free; "
                                         "use a smaller `batch` or `context`");
    run_steps(gpu, 3, 1);
    compare_with_cpu_and_take_down(gpu, state);
}

static void a_shortage_names_the_need_and_the_mend(void **state) {
    hx_engine_args args = {sizeof args, *state, fake_gpu_create(), .context = 1 << 16, .batch = 1};
    hx_engine *engine = NULL;
    fake_gpu.capacity = 12 << 20;
    assert_int_equal(hx_engine_create(&args, &engine), HX_ERROR_MEMORY);
    assert_string_equal(
        hx_last_error(),
        "the model needs 17 MiB (weights 0, cache 16, buffers and reserve 1) and Fake "
        "has room for 12 MiB; use a smaller `context` or `batch`, or `cache_type` q8_0");
    args.context = 1;
    fake_gpu.capacity = 32 << 10;
    assert_int_equal(hx_engine_create(&args, &engine), HX_ERROR_MEMORY);
    assert_non_null(strstr(hx_last_error(), "`device` cpu"));
    assert_null(engine);
    hx_queue_destroy(args.queue);
}

static void the_default_context_shrinks_to_fit(void **state) {
    const hx_engine_args args = {sizeof args, *state, fake_gpu_create(), .sequences = 256};
    hx_engine_info plan = {.size = sizeof plan};
    fake_gpu.capacity = (size_t)1000 << 20; /* 32,768 tokens each would take 2 GiB */
    assert_int_equal(hx_engine_plan(&args, &plan), HX_OK);
    assert_int_equal(plan.context, 8192);
    assert_int_equal(plan.batch, 4096);
    assert_int_equal(fake_gpu.used, 0);
    hx_queue_destroy(args.queue);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(decoding_takes_one_launch_and_one_wait),
        cmocka_unit_test(graphs_can_be_switched_off),
        cmocka_unit_test(large_steps_are_not_captured),
        cmocka_unit_test(logits_may_take_several_turns_after_a_graph),
        cmocka_unit_test(a_larger_workspace_drops_the_graphs),
        cmocka_unit_test(the_least_recently_used_graph_goes),
        cmocka_unit_test(a_failed_step_can_be_repeated),
        cmocka_unit_test(a_shortage_names_the_need_and_the_mend),
        cmocka_unit_test(the_default_context_shrinks_to_fit),
    };
    return cmocka_run_group_tests(tests, toy_model_set_up, toy_model_tear_down);
}
