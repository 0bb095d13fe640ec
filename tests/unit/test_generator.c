/* The generator, through its public header: threads, cancelling, pausing and sizing. */
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

#include "fake_gpu.h"
#include "hexpert/generate.h"
#include "small_models.h"

enum { CONTEXT = 512, REPLY = 40, READERS = 6 };

typedef struct rig {
    hx_queue *queue;
    hx_generator *generator;
} rig;

static rig start_on(hx_queue *queue, hx_engine_args engine, hx_generator_args args) {
    rig r = {.queue = queue};
    engine.size = sizeof engine;
    engine.queue = queue;
    args.size = sizeof args;
    args.engine = &engine;
    assert_int_equal(hx_generator_create(&args, &r.generator), HX_OK);
    return r;
}

static rig start(int kind, int64_t parallel) {
    hx_queue *cpu = NULL;
    assert_int_equal(
        hx_queue_create(&(hx_queue_args){sizeof(hx_queue_args), HX_DEVICE_CPU, .threads = 1}, &cpu),
        HX_OK);
    return start_on(
        cpu,
        (hx_engine_args){
            .model = small_models[kind], .context = CONTEXT, .batch = 64, .exact = true},
        (hx_generator_args){.parallel = parallel});
}

static void take_down(rig r) {
    hx_generator_destroy(r.generator);
    hx_queue_destroy(r.queue);
}

static hx_generator_info info_of(rig r) {
    hx_generator_info info = {.size = sizeof info};
    assert_int_equal(hx_generator_describe(r.generator, &info), HX_OK);
    return info;
}

/* It asserts nothing, since cmocka allows that on one thread alone. */
typedef struct reader {
    hx_generator *generator;
    int64_t prompt_length;
    int64_t read_ahead;
    hx_request *request;
    hx_status status;
    int32_t tokens[REPLY];
    int64_t count;
    hx_finish finish;
} reader;

static void submit(reader *r) {
    static const int32_t PROMPT[CONTEXT + 1] = {7, 8, 9};
    const uint64_t seed = (uint64_t)r->prompt_length;
    const hx_request_args args = {
        sizeof args,        .tokens = PROMPT, .count = r->prompt_length,  .max_tokens = REPLY,
        .ignore_end = true, .seed = &seed,    .read_ahead = r->read_ahead};
    r->status = hx_request_submit(r->generator, &args, &r->request);
}

static void read_up_to(reader *r, int64_t count) {
    hx_event event = {.size = sizeof event};
    while (r->status == HX_OK && event.kind != HX_EVENT_DONE && r->count < count) {
        r->status = hx_request_next(r->request, &event);
        r->finish = event.finish;
        if (event.kind == HX_EVENT_NONE) {
            hx_generator_step(r->generator);
        } else if (event.kind == HX_EVENT_TOKEN) {
            r->tokens[r->count++] = event.token;
        }
    }
}

static void *read_whole(void *r) {
    submit(r);
    read_up_to(r, INT64_MAX);
    hx_request_destroy(((reader *)r)->request);
    return NULL;
}

static void assert_as_alone(int kind, const reader *r) {
    const rig cold = start(kind, 1);
    reader alone = {cold.generator, .prompt_length = r->prompt_length};
    read_whole(&alone);
    assert_true(r->status == HX_OK && r->count == REPLY && r->finish == HX_FINISH_LENGTH);
    assert_memory_equal(r->tokens, alone.tokens, sizeof alone.tokens);
    take_down(cold);
}

static void threads_get_the_tokens_that_they_get_alone(void **state) {
    (void)state;
    for (int kind = 0; kind < KINDS; kind++) {
        const rig r = start(kind, READERS - 2);
        reader readers[READERS];
        pthread_t threads[READERS];
        for (int i = 0; i < READERS; i++) {
            readers[i] = (reader){r.generator, 1 + 50 * i, .read_ahead = i % 3};
            assert_int_equal(pthread_create(&threads[i], NULL, read_whole, &readers[i]), 0);
        }
        for (int i = 0; i < READERS; i++) {
            pthread_join(threads[i], NULL);
        }
        for (int i = 0; i < READERS; i++) {
            assert_as_alone(kind, &readers[i]);
        }
        take_down(r);
    }
}

static void an_unread_request_pauses_and_keeps_nobody_waiting(void **state) {
    (void)state;
    const rig r = start(RECURRENT, 1);
    reader slow = {r.generator, 100, .read_ahead = 4};
    submit(&slow);
    assert_false(hx_generator_step(r.generator));
    assert_int_equal(info_of(r).fed_tokens, 0);
    read_up_to(&slow, 10);
    reader other = {r.generator, .prompt_length = 1};
    read_whole(&other);
    assert_int_equal(info_of(r).fed_tokens, 100 + 10 + 4 - 1 + REPLY);
    read_up_to(&slow, INT64_MAX);
    assert_int_equal(info_of(r).fed_tokens, 100 + 2 * REPLY - 1);
    assert_as_alone(RECURRENT, &slow);
    hx_request_destroy(slow.request);
    take_down(r);
}

static void requests_may_be_cancelled_or_destroyed_at_any_time(void **state) {
    (void)state;
    const rig r = start(WINDOWED, 2);
    reader readers[4];
    for (int i = 0; i < 4; i++) {
        readers[i] = (reader){r.generator, .prompt_length = 10 + i};
        submit(&readers[i]);
    }
    read_up_to(&readers[0], 3);
    hx_request_cancel(readers[0].request);
    read_up_to(&readers[0], INT64_MAX);
    assert_true(readers[0].finish == HX_FINISH_CANCELLED && readers[0].count == 3);
    assert_true(info_of(r).running == 2 && info_of(r).waiting == 1);
    for (int i = 0; i < 4; i++) { /* one is done, two are running and one is queued */
        hx_request_destroy(readers[i].request);
    }
    take_down(r);
}

static void *cancel_when_it_runs(void *context) {
    const reader *target = context;
    for (hx_generator_info info = {.size = sizeof info}; info.running == 0 && info.steps == 0;) {
        hx_generator_describe(target->generator, &info);
    }
    hx_request_cancel(target->request);
    return NULL;
}

/* Each prompt's length is new, so the cancel often strikes while the engine plans the step. */
static void a_cancel_during_a_prefill_is_no_failure(void **state) {
    (void)state;
    for (int round = 0; round < 30; round++) {
        const rig r = start(round % KINDS, 2);
        reader target = {r.generator, .prompt_length = 100 + round};
        pthread_t thread;
        submit(&target);
        assert_int_equal(pthread_create(&thread, NULL, cancel_when_it_runs, &target), 0);
        read_up_to(&target, INT64_MAX);
        pthread_join(thread, NULL);
        assert_true(target.status == HX_OK && target.finish != 0);
        hx_request_destroy(target.request);
        take_down(r);
    }
}

static void spare_sequences_push_no_model_out_of_vram(void **state) {
    (void)state;
    hx_queue *gpu = fake_gpu_create();
    hx_engine_args engine = {sizeof engine, small_models[RECURRENT], gpu, .context = CONTEXT};
    hx_engine_info alone = {.size = sizeof alone};
    assert_int_equal(hx_engine_plan(&engine, &alone), HX_OK);
    fake_gpu.capacity -= (size_t)alone.spare_bytes;
    const rig r = start_on(gpu, engine, (hx_generator_args){0});
    assert_true(info_of(r).engine->sequences == 1 && info_of(r).parallel == 1);
    take_down(r);
}

static void a_step_without_the_workspace_is_run_in_smaller_ones(void **state) {
    (void)state;
    const rig r = start_on(
        fake_gpu_create_on(NULL),
        (hx_engine_args){.model = small_models[RECURRENT], .context = CONTEXT, .sequences = 1},
        (hx_generator_args){0});
    fake_gpu.capacity = fake_gpu.used + FAKE_GPU_HUNGRY_BYTES / 2;
    reader hungry = {r.generator, .prompt_length = FAKE_GPU_HUNGRY_TOKENS};
    read_whole(&hungry);
    assert_int_equal(info_of(r).steps, FAKE_GPU_HUNGRY_TOKENS + REPLY - 1);

    fake_gpu.fail_attention = true;
    reader failing = {r.generator, .prompt_length = 2};
    read_whole(&failing);
    assert_int_equal(failing.status, HX_ERROR_DEVICE);
    assert_string_equal(hx_last_error(), "the fake GPU failed");
    reader too_long = {r.generator, .prompt_length = CONTEXT + 1};
    submit(&too_long);
    assert_true(too_long.status == HX_ERROR_FULL && !too_long.request);
    take_down(r);
    assert_as_alone(RECURRENT, &hungry);
}

static void a_servers_context_grows_with_the_memory(void **state) {
    (void)state;
    int64_t contexts[3];
    for (int i = 0; i < 3; i++) {
        hx_queue *gpu = fake_gpu_create();
        fake_gpu.capacity = (size_t)(i == 0 ? 80 : 400) << 20;
        const rig r = start_on(gpu, (hx_engine_args){.model = small_models[PLAIN], .batch = 256},
                               (hx_generator_args){.for_server = i < 2});
        const hx_generator_info info = info_of(r);
        contexts[i] = info.engine->context;
        assert_true(info.engine->cache_tokens >= contexts[i] && info.engine->spare_bytes >= 0);
        assert_int_equal(info.parallel, i < 2 ? 32 : 8);
        take_down(r);
    }
    assert_in_range(contexts[0], 32768 + 1, (1 << 20) - 1);
    assert_true(contexts[1] == 1 << 20 && contexts[2] == 32768);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(threads_get_the_tokens_that_they_get_alone),
        cmocka_unit_test(an_unread_request_pauses_and_keeps_nobody_waiting),
        cmocka_unit_test(requests_may_be_cancelled_or_destroyed_at_any_time),
        cmocka_unit_test(a_cancel_during_a_prefill_is_no_failure),
        cmocka_unit_test(spare_sequences_push_no_model_out_of_vram),
        cmocka_unit_test(a_step_without_the_workspace_is_run_in_smaller_ones),
        cmocka_unit_test(a_servers_context_grows_with_the_memory),
    };
    return cmocka_run_group_tests(tests, small_models_set_up, small_models_tear_down);
}
