/* Sharing and cutting sequences, on small made-up models with each kind of cache. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "base/common.h"
#include "fake_gpu.h"
#include "kernel/random.h"
#include "small_models.h"

enum { CONTEXT = 400, SEQUENCES = 3, MOST_FED = 50 };

static hx_queue *cpu;
static hx_queue *reference; /* which the fake GPU computes with */

static int set_up(void **state) {
    hx_queue_args args = {.size = sizeof args, .device = HX_DEVICE_CPU, .threads = 1};
    assert_int_equal(hx_queue_create(&args, &cpu), HX_OK);
    args.tier = "reference";
    assert_int_equal(hx_queue_create(&args, &reference), HX_OK);
    return small_models_set_up(state);
}

static int tear_down(void **state) {
    hx_queue_destroy(cpu);
    hx_queue_destroy(reference);
    return small_models_tear_down(state);
}

static hx_engine *start(int kind, hx_queue *queue, hx_engine_args args) {
    hx_engine *engine = NULL;
    args.size = sizeof args;
    args.model = small_models[kind];
    args.queue = queue;
    args.context = args.context ? args.context : CONTEXT;
    args.exact = true;
    assert_int_equal(hx_engine_create(&args, &engine), HX_OK);
    return engine;
}

/* What a sequence should hold, and the logits that last came for it. */
typedef struct text {
    int32_t tokens[CONTEXT];
    float logits[VOCABULARY];
} text;

static hx_status keep_logits(void *receiver, const float *logits) {
    memcpy(((text *)receiver)->logits, logits, sizeof(float) * VOCABULARY);
    return HX_OK;
}

static hx_feed feed_of(int64_t sequence, text *t, int64_t first, int64_t count) {
    return (hx_feed){sizeof(hx_feed), sequence,        t->tokens + first,
                     count,           .logit_rows = 1, .receive_logits = keep_logits,
                     .receiver = t};
}

static hx_status append(hx_engine *engine, int64_t sequence, text *t, int64_t count) {
    const hx_feed feed = feed_of(sequence, t, hx_sequence_length(engine, sequence), count);
    return hx_engine_step(engine, &feed, 1);
}

/* The CPU gives the same bits. The reference tier rounds a recurrent state only between steps. */
static void assert_as_from_cold(int kind, hx_queue *queue, const text *t, int64_t length) {
    hx_engine *engine = start(kind, queue, (hx_engine_args){0});
    text cold = *t;
    assert_int_equal(append(engine, 0, &cold, length), HX_OK);
    const double tolerance = queue == reference && (kind == RECURRENT || kind == SPARSE) ? 1e-3 : 0;
    for (int i = 0; i < VOCABULARY; i++) {
        assert_true(fabsf(cold.logits[i] - t->logits[i]) <= tolerance);
    }
    hx_engine_destroy(engine);
}

/* ---- Random walks --------------------------------------------------------------------------- */

typedef struct walk {
    hx_engine *engine;
    text texts[SEQUENCES];
    uint64_t rolls;
} walk;

static int64_t roll(walk *w, int64_t limit) {
    return (int64_t)(hx_random_mix(5, w->rolls++) % (uint64_t)limit);
}

static void copy_at_random(walk *w) {
    const int64_t source = roll(w, SEQUENCES);
    const int64_t target = roll(w, SEQUENCES);
    const int64_t wanted = hx_sequence_length(w->engine, source) - roll(w, 2) * roll(w, 60);
    const int64_t length = hx_sequence_reusable(w->engine, source, wanted);
    if (length > 0) {
        assert_int_equal(hx_sequence_copy(w->engine, target, source, length), HX_OK);
        memmove(&w->texts[target], &w->texts[source], sizeof(text));
    }
}

static void grow_at_random(walk *w, int64_t count) {
    hx_feed feeds[SEQUENCES];
    const int64_t first = roll(w, SEQUENCES);
    const int64_t room = hx_cache_room(w->engine);
    int64_t cost = 0;
    for (int64_t i = 0; i < count; i++) {
        const int64_t sequence = (first + i) % SEQUENCES;
        const int64_t length = hx_sequence_length(w->engine, sequence);
        const int64_t added = hx_min(1 + roll(w, 2) * roll(w, MOST_FED), CONTEXT - length);
        for (int64_t j = 0; j < added; j++) {
            w->texts[sequence].tokens[length + j] = (int32_t)roll(w, VOCABULARY);
        }
        feeds[i] = feed_of(sequence, &w->texts[sequence], length, added);
        cost += hx_sequence_cost(w->engine, sequence, added);
    }
    assert_int_equal(hx_engine_step(w->engine, feeds, count), HX_OK);
    assert_in_range(room - hx_cache_room(w->engine), 0, cost);
}

static void take_a_walk(int kind, hx_queue *queue) {
    enum { STEPS = 30 };
    walk w = {.engine = start(kind, queue, (hx_engine_args){.sequences = SEQUENCES, .batch = 150})};
    const int64_t all = hx_cache_room(w.engine);
    for (int step = 0; step < STEPS; step++) {
        copy_at_random(&w);
        grow_at_random(&w, step % 10 == 9 ? SEQUENCES : 1 + roll(&w, SEQUENCES));
        for (int i = 0; step % 10 == 9 && i < SEQUENCES; i++) {
            assert_as_from_cold(kind, queue == cpu ? cpu : reference, &w.texts[i],
                                hx_sequence_length(w.engine, i));
        }
    }
    assert_true(hx_sequence_length(w.engine, 0) > WINDOW + 2 * 64); /* so pages have slid */
    for (int i = 0; i < SEQUENCES; i++) {
        assert_int_equal(hx_sequence_truncate(w.engine, i, 0), HX_OK);
    }
    assert_int_equal(hx_cache_room(w.engine), all);
    hx_engine_destroy(w.engine);
}

static void copies_go_on_as_from_a_cold_start(void **state) {
    (void)state;
    for (int kind = 0; kind < KINDS; kind++) {
        hx_queue *gpu = fake_gpu_create();
        take_a_walk(kind, cpu);
        take_a_walk(kind, gpu);
        hx_queue_destroy(gpu);
    }
}

/* ---- Limits --------------------------------------------------------------------------------- */

static void a_copy_takes_room_only_when_it_is_written_to(void **state) {
    (void)state;
    hx_engine *engine = start(PLAIN, cpu, (hx_engine_args){.sequences = 3, .cache_tokens = 192});
    text t = {.tokens = {1, 2, 3}};
    assert_int_equal(append(engine, 0, &t, 100), HX_OK);
    assert_int_equal(hx_sequence_copy(engine, 1, 0, 90), HX_OK);
    assert_int_equal(hx_sequence_copy(engine, 2, 0, 100), HX_OK);
    assert_int_equal(hx_cache_room(engine), 64);
    assert_int_equal(hx_sequence_cost(engine, 1, 1), 64);
    assert_int_equal(append(engine, 1, &t, 1), HX_OK);
    assert_int_equal(append(engine, 2, &t, 1), HX_ERROR_FULL);
    assert_int_equal(hx_sequence_length(engine, 2), 100);
    assert_int_equal(hx_sequence_truncate(engine, 0, 0), HX_OK);
    assert_int_equal(hx_sequence_cost(engine, 2, 28), 0);
    assert_int_equal(append(engine, 2, &t, 28), HX_OK);
    assert_as_from_cold(PLAIN, cpu, &t, 128);
    assert_int_equal(hx_sequence_copy(engine, 0, 1, 92), HX_ERROR_ARGUMENT);
    assert_int_equal(hx_sequence_copy(engine, 3, 1, 1), HX_ERROR_ARGUMENT);
    hx_engine_destroy(engine);
}

static void each_kind_says_how_far_it_can_go_back(void **state) {
    (void)state;
    static const int64_t WANTED[] = {1000, 300, 299, 236, 100, -1};
    static const int64_t EXPECTED[KINDS][HX_COUNT_OF(WANTED)] = {
        [PLAIN] = {300, 300, 299, 236, 100, 0},
        [LATENT] = {300, 300, 299, 236, 100, 0},
        [RECURRENT] = {300, 300},
        [WINDOWED] = {300, 300, 299, 236},
        [SHARED_KV] = {300, 300, 299, 236},
        [SPARSE] = {300, 300},
        [LOOPED] = {300, 300},
    };
    for (int kind = 0; kind < KINDS; kind++) {
        hx_engine *engine = start(kind, cpu, (hx_engine_args){0});
        text t = {0};
        assert_int_equal(append(engine, 0, &t, 300), HX_OK);
        for (size_t i = 0; i < HX_COUNT_OF(WANTED); i++) {
            assert_int_equal(hx_sequence_reusable(engine, 0, WANTED[i]), EXPECTED[kind][i]);
        }
        assert_int_equal(hx_sequence_truncate(engine, 0, 100),
                         kind <= LATENT ? HX_OK : HX_ERROR_ARGUMENT);
        hx_engine_destroy(engine);
    }
}

/* The bytes that a token adds, once the context is far past the window. */
static int64_t bytes_per_token(int kind) {
    int64_t bytes[2];
    for (int i = 0; i < 2; i++) {
        const hx_engine_args args = {sizeof args, small_models[kind], cpu, .context = 4096 << i};
        hx_engine_info plan = {.size = sizeof plan};
        assert_int_equal(hx_engine_plan(&args, &plan), HX_OK);
        assert_int_equal(plan.sequence_bytes > 0, kind > LATENT);
        bytes[i] = plan.cache_bytes;
    }
    return (bytes[1] - bytes[0]) / 4096;
}

static void only_full_layers_grow_with_the_context(void **state) {
    (void)state;
    enum { LAYER = 2 * 16 * 2 }; /* K and V, a head, F16 */
    assert_int_equal(bytes_per_token(PLAIN), 2 * LAYER);
    assert_int_equal(bytes_per_token(LATENT), 2 * (16 + 8) * 2);
    assert_int_equal(bytes_per_token(RECURRENT), LAYER);
    assert_int_equal(bytes_per_token(WINDOWED), LAYER);
    assert_int_equal(bytes_per_token(SHARED_KV), LAYER);
    assert_int_equal(bytes_per_token(LOOPED), 2 * LAYER); /* one layer, twice */
}

static hx_status refuse_logits(void *receiver, const float *logits) {
    (void)receiver;
    (void)logits;
    return HX_ERROR_IO;
}

static void a_failed_step_leaves_no_half_moved_state(void **state) {
    (void)state;
    for (int kind = RECURRENT; kind <= WINDOWED; kind++) {
        hx_engine *engine = start(kind, cpu, (hx_engine_args){0});
        text t = {.tokens = {[99] = 1, 2, 3}};
        assert_int_equal(append(engine, 0, &t, 100), HX_OK);
        hx_feed feed = feed_of(0, &t, 100, 200);
        feed.receive_logits = refuse_logits;
        assert_int_equal(hx_engine_step(engine, &feed, 1), HX_ERROR_IO);
        assert_int_equal(hx_sequence_length(engine, 0), kind == RECURRENT ? 0 : 100);
        assert_int_equal(append(engine, 0, &t, 1), HX_OK);
        assert_as_from_cold(kind, cpu, &t, hx_sequence_length(engine, 0));
        hx_engine_destroy(engine);
    }
}

/* ---- Draws ---------------------------------------------------------------------------------- */

static int32_t best_after(const float *logits, const hx_feed *feed) {
    float changed[VOCABULARY];
    memcpy(changed, logits, sizeof changed);
    for (int64_t i = 0; i < feed->bias_count; i++) {
        changed[feed->biases[i].token] += feed->biases[i].bias;
    }
    for (int64_t i = 0; i < feed->history_length; i++) {
        changed[feed->history[i]] -= feed->frequency_penalty;
    }
    int32_t best = 0;
    for (int32_t i = 0; i < VOCABULARY; i++) {
        best = changed[i] > changed[best] ? i : best;
    }
    return best;
}

/* One sequence is penalized, one is biased and one is left alone, all greedy, in replayed graphs.
 */
static void penalties_and_biases_shape_their_own_draws(void **state) {
    (void)state;
    enum { STEPS = 100 };
    hx_queue *gpu = fake_gpu_create();
    hx_engine *engine = start(PLAIN, gpu, (hx_engine_args){.sequences = SEQUENCES});
    text texts[SEQUENCES] = {0};
    int swayed[SEQUENCES] = {0};
    for (int step = 0; step < STEPS; step++) {
        const hx_token_bias biases[] = {{step, 12}, {texts[2].tokens[step], -INFINITY}};
        hx_feed feeds[SEQUENCES];
        for (int i = 0; i < SEQUENCES; i++) {
            feeds[i] = feed_of(i, &texts[i], step, 1);
            feeds[i].sampled = &texts[i].tokens[step + 1];
        }
        feeds[0].history = texts[0].tokens;
        feeds[0].history_length = step + 1;
        feeds[0].frequency_penalty = 4;
        feeds[1].biases = biases;
        feeds[1].bias_count = step % 3;
        assert_int_equal(hx_engine_step(engine, feeds, SEQUENCES), HX_OK);
        for (int i = 0; i < SEQUENCES; i++) {
            assert_int_equal(*feeds[i].sampled, best_after(texts[i].logits, &feeds[i]));
            swayed[i] += *feeds[i].sampled != best_after(texts[i].logits, &feeds[2]);
        }
    }
    assert_true(swayed[0] > 10 && swayed[1] > 10);

    hx_feed feed = feed_of(0, &texts[0], 0, 1);
    const hx_token_bias wrong[] = {{VOCABULARY, 1}, {0, NAN}};
    feed.bias_count = 1;
    for (size_t i = 0; i < HX_COUNT_OF(wrong); i++) {
        feed.biases = &wrong[i];
        assert_int_equal(hx_engine_step(engine, &feed, 1), HX_ERROR_ARGUMENT);
    }
    hx_engine_destroy(engine);
    hx_queue_destroy(gpu);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(copies_go_on_as_from_a_cold_start),
        cmocka_unit_test(a_copy_takes_room_only_when_it_is_written_to),
        cmocka_unit_test(each_kind_says_how_far_it_can_go_back),
        cmocka_unit_test(only_full_layers_grow_with_the_context),
        cmocka_unit_test(a_failed_step_leaves_no_half_moved_state),
        cmocka_unit_test(penalties_and_biases_shape_their_own_draws),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
