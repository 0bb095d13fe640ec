/* The steps of a busy server: prompts behind sequences that decode, and changing numbers of those,
 * which a GPU pads. With each kind of cache, every text must get the results that it gets alone. */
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

enum { SEQUENCES = 14, CONTEXT = 512, BATCH = 320, MOST_DRAFTS = 3 };

/* One engine runs the texts together, and another one at a time. */
typedef struct rig {
    hx_engine *together;
    hx_engine *alone;
    float tolerance; /* as a share of the largest value */
} rig;

static rig rig_on(hx_queue *queue, int kind, bool exact, float tolerance) {
    hx_engine_args args = {sizeof args, small_models[kind], queue,         SEQUENCES,
                           CONTEXT,     .batch = BATCH,     .exact = exact};
    args.draft_tokens = SEQUENCES;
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

static void assert_close(const float *values, const float *expected, int count, float tolerance) {
    float largest = 0;
    for (int i = 0; i < count; i++) {
        largest = fmaxf(largest, fabsf(expected[i]));
    }
    assert_true(largest > 0);
    for (int i = 0; i < count; i++) {
        assert_true(fabsf(values[i] - expected[i]) <= tolerance * largest);
    }
}

/* Of a text's last token, but that each draft has a draw too. */
typedef struct results {
    float logits[VOCABULARY];
    float hidden_state[HIDDEN_SIZE];
    int32_t draws[1 + MOST_DRAFTS];
    hx_logprob logprob;
} results;

static hx_feed feed_into(results *own, hx_feed feed) {
    memset(own, 0, sizeof *own);
    feed.size = sizeof feed;
    feed.temperature = 1;
    feed.seed = (uint64_t)feed.sequence;
    feed.sampled = own->draws;
    feed.logit_rows = feed.logprob_rows = feed.hidden_rows = 1;
    feed.receive_logits = keep_logits;
    feed.receiver = own->logits;
    feed.logprobs = &own->logprob;
    feed.hidden_states = own->hidden_state;
    return feed;
}

/* The least difference can change a draw. */
static void assert_alike(const results *got, const results *expected, float tolerance) {
    assert_close(got->logits, expected->logits, VOCABULARY, tolerance);
    assert_close(got->hidden_state, expected->hidden_state, HIDDEN_SIZE, tolerance);
    if (tolerance == 0) {
        assert_memory_equal(got->draws, expected->draws, sizeof got->draws);
        assert_true(got->logprob.value == expected->logprob.value);
    }
}

static void drop_last_token(rig r, int64_t sequence) {
    const int64_t length = hx_sequence_length(r.alone, sequence) - 1;
    assert_int_equal(hx_sequence_truncate(r.together, sequence, length), HX_OK);
    assert_int_equal(hx_sequence_truncate(r.alone, sequence, length), HX_OK);
}

/* The first sequences decode, and the next two get prompts of these lengths. */
typedef struct step {
    int64_t decoding;
    int64_t prompts[2];
    int64_t drafts; /* of every other sequence; the last is taken back */
} step;

static void run_step(rig r, step s) {
    static uint64_t draws;
    static results together[SEQUENCES];
    int32_t tokens[BATCH];
    hx_feed feeds[SEQUENCES] = {0};
    const int64_t count = s.decoding + (s.prompts[0] > 0) + (s.prompts[1] > 0);
    for (int i = 0; i < BATCH; i++) {
        tokens[i] = (int32_t)(hx_random_mix(3, draws++) % VOCABULARY);
    }
    for (int64_t i = 0, used = 0; i < count; used += feeds[i++].count) {
        hx_feed feed = {.sequence = i, .tokens = tokens + used};
        feed.draft_count = i % 2 == 1 ? s.drafts : 0;
        feed.count = i < s.decoding ? 1 + feed.draft_count : s.prompts[i - s.decoding];
        feeds[i] = feed_into(&together[i], feed);
    }
    assert_int_equal(hx_engine_step(r.together, feeds, count), HX_OK);
    for (int64_t i = 0; i < count; i++) {
        results alone;
        const hx_feed feed = feed_into(&alone, feeds[i]);
        assert_int_equal(hx_engine_step(r.alone, &feed, 1), HX_OK);
        assert_alike(&together[i], &alone, r.tolerance);
        if (feed.draft_count > 0) {
            drop_last_token(r, i);
        }
    }
}

/* Latent attention expands the long prompts, and gives other bits if it doesn't. */
static void run_traffic(rig r) {
    static const step STEPS[] = {
        {0, .prompts = {3}},
        {1, .prompts = {100}},
        {2, .prompts = {90, 110}},
        {4, .prompts = {5, 2}},
        {3, .prompts = {13}},
        {6, .prompts = {2, 3}},
        {4, .prompts = {30, 14}, .drafts = MOST_DRAFTS},
        {8, .prompts = {7}},
        {.decoding = 9},
        {.decoding = 10},
        {.decoding = 11},
        {.decoding = 13},
        {9, .prompts = {120}},
        {10, .prompts = {20}, .drafts = 1},
        {.decoding = 12},
        {.decoding = 14},
        {.decoding = 9},
        {13, .prompts = {15}},
    };
    for (size_t i = 0; i < HX_COUNT_OF(STEPS); i++) {
        run_step(r, STEPS[i]);
    }
    for (int64_t i = 0; i < HX_RUNS_BEFORE_LARGE_CAPTURE; i++) {
        run_step(r, (step){.decoding = 9 + i % 4});
    }
    take_down(r);
}

static void texts_get_the_results_that_they_get_alone(void **state) {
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
        run_step(r, (step){.decoding = 9 + i % 4});
    }
    assert_true(fake_gpu.captures == 1 && fake_gpu.launches == 3);

    /* Mixed steps get no graph, and evict none. */
    for (int64_t i = 0; i < HX_REMEMBERED_SHAPES + 2; i++) {
        run_step(r, (step){1 + i / 2 % 7, .prompts = {8 + i / 14}});
        assert_int_equal(hx_sequence_truncate(r.together, 1 + i / 2 % 7, 0), HX_OK);
        assert_int_equal(hx_sequence_truncate(r.alone, 1 + i / 2 % 7, 0), HX_OK);
    }
    run_step(r, (step){.decoding = 10});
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
    run_step(r, (step){REAL - 1, .prompts = {WINDOW + 10}});
    run_step(r, (step){.decoding = REAL});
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
        cmocka_unit_test(texts_get_the_results_that_they_get_alone),
        cmocka_unit_test(so_they_do_on_a_real_gpu),
        cmocka_unit_test(neighbouring_counts_share_a_graph),
        cmocka_unit_test(padding_repeats_real_tokens),
    };
    return cmocka_run_group_tests(tests, small_models_set_up, small_models_tear_down);
}
