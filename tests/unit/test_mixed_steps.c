/* The steps of a busy server: prompts behind sequences that decode, and changing numbers of those,
 * which a GPU pads. With each kind of cache, every text must get the logits that it gets alone. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "engine/state.h"
#include "fake_gpu.h"
#include "kernel/random.h"
#include "small_models.h"

enum { SEQUENCES = 14, CONTEXT = 512, BATCH = 320 };

/* One engine runs the texts together, and another one at a time. */
typedef struct rig {
    hx_engine *together;
    hx_engine *alone;
    float tolerance; /* as a share of the largest logit */
} rig;

static rig rig_on(hx_queue *queue, int kind, bool exact, float tolerance) {
    hx_engine_args args = {sizeof args, small_models[kind], queue,         SEQUENCES,
                           CONTEXT,     .batch = BATCH,     .exact = exact};
    rig r = {.tolerance = tolerance};
    assert_int_equal(hx_engine_create(&args, &r.together), HX_OK);
    args.no_graphs = true;
    assert_int_equal(hx_engine_create(&args, &r.alone), HX_OK);
    return r;
}

static void take_down(rig r) {
    hx_engine_destroy(r.together);
    hx_engine_destroy(r.alone);
}

static hx_status keep_logits(void *receiver, const float *logits) {
    memcpy(receiver, logits, VOCABULARY * sizeof *logits);
    return HX_OK;
}

static void assert_close(const float *logits, const float *expected, float tolerance) {
    float largest = 0;
    for (int i = 0; i < VOCABULARY; i++) {
        largest = fmaxf(largest, fabsf(expected[i]));
    }
    assert_true(largest > 0);
    for (int i = 0; i < VOCABULARY; i++) {
        assert_true(fabsf(logits[i] - expected[i]) <= tolerance * largest);
    }
}

/* The first `decoding` sequences get a token each, and the next two get prompts of these lengths.
 */
static void run_step(rig r, int64_t decoding, int64_t first_prompt, int64_t second_prompt) {
    static uint64_t draws;
    static float logits[SEQUENCES][VOCABULARY];
    int32_t tokens[BATCH];
    hx_feed feeds[SEQUENCES] = {0};
    const int64_t count = decoding + (first_prompt > 0) + (second_prompt > 0);
    for (int i = 0; i < BATCH; i++) {
        tokens[i] = (int32_t)(hx_random_mix(3, draws++) % VOCABULARY);
    }
    for (int64_t i = 0, used = 0; i < count; used += feeds[i++].count) {
        const int64_t length = i < decoding ? 1 : i == decoding ? first_prompt : second_prompt;
        feeds[i] = (hx_feed){sizeof(hx_feed),      i,
                             tokens + used,        length,
                             .logit_rows = 1,      .receive_logits = keep_logits,
                             .receiver = logits[i]};
    }
    assert_int_equal(hx_engine_step(r.together, feeds, count), HX_OK);
    for (int64_t i = 0; i < count; i++) {
        float expected[VOCABULARY];
        feeds[i].receiver = expected;
        assert_int_equal(hx_engine_step(r.alone, &feeds[i], 1), HX_OK);
        assert_close(logits[i], expected, r.tolerance);
    }
}

/* Latent attention expands the long prompts, and gives other bits if it doesn't. */
static void run_traffic(rig r) {
    static const int64_t STEPS[][3] = {
        {0, 3}, {1, 100}, {2, 90, 110}, {4, 5, 2}, {3, 13}, {6, 2, 3}, {8, 7}, {9},
        {10},   {11},     {13},         {9, 120},  {12},    {14},      {9},    {13, 15},
    };
    for (size_t i = 0; i < HX_COUNT_OF(STEPS); i++) {
        run_step(r, STEPS[i][0], STEPS[i][1], STEPS[i][2]);
    }
    for (int64_t i = 0; i < HX_RUNS_BEFORE_LARGE_CAPTURE; i++) {
        run_step(r, 9 + i % 4, 0, 0);
    }
    take_down(r);
}

static void texts_get_the_logits_that_they_get_alone(void **state) {
    (void)state;
    hx_queue *gpu = fake_gpu_create_on(NULL);
    fake_gpu.is_frugal = true;
    for (int kind = 0; kind < KINDS; kind++) {
        run_traffic(rig_on(gpu, kind, false, 0));
    }
    hx_queue_destroy(gpu);
}

/* Unless it is exact, a GPU rounds to F16 in other places in another batch. */
static void so_they_do_on_a_real_gpu(void **state) {
    (void)state;
    if (!hx_tier_name(HX_DEVICE_CUDA, 0)) {
        print_message("there is no GPU\n");
        skip();
    }
    const hx_queue_args args = {sizeof args, .device = HX_DEVICE_CUDA};
    hx_queue *gpu = NULL;
    assert_int_equal(hx_queue_create(&args, &gpu), HX_OK);
    for (int kind = 0; kind < KINDS; kind++) {
        run_traffic(rig_on(gpu, kind, true, 0));
        run_traffic(rig_on(gpu, kind, false, 1e-2F));
    }
    hx_queue_destroy(gpu);
}

static void neighbouring_counts_share_a_graph(void **state) {
    (void)state;
    hx_queue *gpu = fake_gpu_create_on(NULL);
    fake_gpu.is_frugal = true;
    const rig r = rig_on(gpu, PLAIN, false, 0);
    for (int64_t i = 0; i < HX_RUNS_BEFORE_LARGE_CAPTURE + 3; i++) {
        run_step(r, 9 + i % 4, 0, 0);
    }
    assert_true(fake_gpu.captures == 1 && fake_gpu.launches == 3);

    /* Mixed steps get no graph, and evict none. */
    for (int64_t i = 0; i < HX_REMEMBERED_SHAPES + 2; i++) {
        run_step(r, 1 + i / 2 % 7, 8 + i / 14, 0);
        assert_int_equal(hx_sequence_truncate(r.together, 1 + i / 2 % 7, 0), HX_OK);
        assert_int_equal(hx_sequence_truncate(r.alone, 1 + i / 2 % 7, 0), HX_OK);
    }
    run_step(r, 10, 0, 0);
    assert_true(fake_gpu.captures == 1 && fake_gpu.launches == 4);
    take_down(r);
    hx_queue_destroy(gpu);
}

/* The fake GPU's memory can be read. Equal rows have picked equal experts. */
static void padding_repeats_real_tokens(void **state) {
    (void)state;
    enum { REAL = 9, PADDED = 12 };
    hx_queue *gpu = fake_gpu_create_on(NULL);
    const rig r = rig_on(gpu, WINDOWED, false, 0);
    run_step(r, REAL - 1, WINDOW + 10, 0);
    run_step(r, REAL, 0, 0);
    const float *rows = r.together->last->activations.residual;
    assert_int_equal(r.together->step.padded.tokens, PADDED);
    for (int64_t i = 0; i < PADDED - REAL; i++) {
        assert_memory_equal(rows + (REAL + i) * HIDDEN_SIZE, rows + (REAL - 1 - i) * HIDDEN_SIZE,
                            HIDDEN_SIZE * sizeof *rows);
    }
    take_down(r);
    hx_queue_destroy(gpu);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(texts_get_the_logits_that_they_get_alone),
        cmocka_unit_test(so_they_do_on_a_real_gpu),
        cmocka_unit_test(neighbouring_counts_share_a_graph),
        cmocka_unit_test(padding_repeats_real_tokens),
    };
    return cmocka_run_group_tests(tests, small_models_set_up, small_models_tear_down);
}
