/* Sequences and steps, through the public interface. The reference tier computes each row on its
 * own, so any way of batching a text must give the same bits. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "kernel/random.h"
#include "toy_model.h"

static hx_queue *queue;

static hx_engine *start(void **state, hx_engine_args args) {
    args.model = *state;
    args.queue = queue;
    args.context = args.context ? args.context : TOY_MAX_TOKENS;
    return toy_engine(args);
}

static hx_status step(hx_engine *engine, hx_feed feed) {
    return hx_engine_step(engine, &feed, 1);
}

static toy_text *run_alone(void **state, uint64_t seed, int64_t count, hx_type cache_type) {
    hx_engine *engine = start(state, (hx_engine_args){.cache_type = cache_type});
    toy_text *text = toy_text_new(seed);
    assert_int_equal(step(engine, toy_feed(engine, 0, text, count)), HX_OK);
    hx_engine_destroy(engine);
    return text;
}

static void assert_as_if_alone(void **state, toy_text *text, uint64_t seed, hx_type cache_type) {
    toy_text *alone = run_alone(state, seed, text->rows, cache_type);
    toy_assert_same_logits(text, alone);
    free(alone);
    free(text);
}

static void ragged_batches_equal_single_runs(void **state) {
    enum { SEQUENCES = 4, STEPS = 12, MOST = 40 };
    static const hx_type CACHES[] = {HX_F16, HX_BF16, HX_Q8_0, HX_Q4_0};
    for (size_t c = 0; c < HX_COUNT_OF(CACHES); c++) {
        hx_engine *engine =
            start(state, (hx_engine_args){.sequences = SEQUENCES, .cache_type = CACHES[c]});
        toy_text *texts[SEQUENCES];
        for (int i = 0; i < SEQUENCES; i++) {
            texts[i] = toy_text_new(i);
        }
        for (int s = 0; s < STEPS; s++) {
            hx_feed feeds[SEQUENCES];
            const int count = 1 + s % SEQUENCES;
            for (int i = 0; i < count; i++) {
                const int sequence = (s / 2 + 3 * i) % SEQUENCES;
                const uint64_t random = hx_random_mix(c, s * SEQUENCES + i);
                const int64_t tokens = random % 4 == 0 ? 1 : 1 + (int64_t)(random / 4 % MOST);
                feeds[i] = toy_feed(engine, sequence, texts[sequence], tokens);
            }
            assert_int_equal(hx_engine_step(engine, feeds, count), HX_OK);
        }
        for (int i = 0; i < SEQUENCES; i++) {
            assert_int_equal(hx_sequence_length(engine, i), texts[i]->rows);
            assert_as_if_alone(state, texts[i], i, CACHES[c]);
        }
        hx_engine_destroy(engine);
    }
}

static int32_t best_token(const float *logits) {
    int32_t best = 0;
    for (int32_t i = 1; i < TOY_VOCABULARY; i++) {
        best = logits[i] > logits[best] ? i : best;
    }
    return best;
}

static void feeds_get_only_what_they_ask_for(void **state) {
    enum { LENGTH = 90, ROWS = 70 }; /* more rows than one launch holds */
    hx_engine *engine = start(state, (hx_engine_args){.sequences = 4});
    toy_text *expected = run_alone(state, 0, LENGTH, HX_F16);
    toy_text *text = toy_text_new(0);
    int32_t sampled[2] = {-1, -1};
    hx_feed feeds[4];
    for (int i = 0; i < 4; i++) {
        feeds[i] = toy_feed(engine, i, text, LENGTH - 3 + i);
        feeds[i].logit_rows = i == 3 ? ROWS : 0;
    }
    feeds[1].sampled = &sampled[0];
    feeds[3].sampled = &sampled[1];
    assert_int_equal(hx_engine_step(engine, feeds, 4), HX_OK);
    assert_int_equal(text->rows, ROWS);
    assert_memory_equal(text->logits, expected->logits[LENGTH - ROWS], ROWS * sizeof *text->logits);
    assert_int_equal(sampled[0], best_token(expected->logits[LENGTH - 3]));
    assert_int_equal(sampled[1], best_token(expected->logits[LENGTH - 1]));

    /* A step that asks for nothing still fills the cache of every layer. */
    feeds[0] = toy_feed(engine, 0, text, 2);
    feeds[0].logit_rows = 0;
    assert_int_equal(step(engine, feeds[0]), HX_OK);
    assert_int_equal(step(engine, toy_feed(engine, 0, text, 1)), HX_OK);
    assert_memory_equal(text->logits[ROWS], expected->logits[LENGTH - 1], sizeof *text->logits);
    free(expected);
    free(text);
    hx_engine_destroy(engine);
}

static void draws_depend_on_seed_and_position_alone(void **state) {
    enum { STEPS = 24 };
    static const uint64_t SEEDS[] = {7, 8, 7};
    hx_engine *engine = start(state, (hx_engine_args){.sequences = 3});
    int32_t texts[3][STEPS + 1] = {0};
    for (int s = 0; s < STEPS; s++) {
        hx_feed feeds[3];
        for (int i = 0; i < 3; i++) {
            feeds[i] = (hx_feed){
                sizeof(hx_feed), i, &texts[i][s], 1, &texts[i][s + 1], .temperature = 1e5F,
                .seed = SEEDS[i]};
        }
        assert_int_equal(hx_engine_step(engine, feeds, 3), HX_OK);
    }
    assert_memory_equal(texts[0], texts[2], sizeof texts[0]);
    assert_memory_not_equal(texts[0], texts[1], sizeof texts[0]);
    /* The logits hardly matter at this temperature, so a repeated draw would repeat the token. */
    assert_memory_not_equal(texts[0] + 1, texts[0] + 2, (STEPS - 1) * sizeof(int32_t));
    hx_engine_destroy(engine);
}

static void a_full_cache_refuses_and_recovers(void **state) {
    hx_engine *engine = start(state, (hx_engine_args){.sequences = 2, .cache_tokens = 192});
    toy_text *first = toy_text_new(0);
    toy_text *second = toy_text_new(1);
    assert_int_equal(step(engine, toy_feed(engine, 0, first, 100)), HX_OK);
    const hx_feed both[] = {toy_feed(engine, 0, first, 28), toy_feed(engine, 1, second, 65)};
    assert_int_equal(hx_engine_step(engine, both, 2), HX_ERROR_FULL);
    assert_int_equal(hx_sequence_length(engine, 0), 100);
    assert_int_equal(hx_sequence_length(engine, 1), 0);

    /* The second text gets a page that the first has written to. */
    assert_int_equal(hx_sequence_truncate(engine, 0, 50), HX_OK);
    first->rows = 50;
    assert_int_equal(step(engine, toy_feed(engine, 1, second, 128)), HX_OK);
    assert_int_equal(step(engine, toy_feed(engine, 0, first, 14)), HX_OK);
    assert_int_equal(step(engine, toy_feed(engine, 0, first, 1)), HX_ERROR_FULL);
    assert_as_if_alone(state, first, 0, HX_F16);
    assert_as_if_alone(state, second, 1, HX_F16);
    hx_engine_destroy(engine);
}

static void a_sequence_ends_at_the_context(void **state) {
    hx_engine *engine = start(state, (hx_engine_args){.context = 10});
    toy_text *text = toy_text_new(0);
    assert_int_equal(step(engine, toy_feed(engine, 0, text, 11)), HX_ERROR_FULL);
    assert_int_equal(step(engine, toy_feed(engine, 0, text, 10)), HX_OK);
    assert_int_equal(step(engine, toy_feed(engine, 0, text, 1)), HX_ERROR_FULL);
    free(text);
    hx_engine_destroy(engine);
}

static void assert_refused(hx_status status, const char *words) {
    assert_int_equal(status, HX_ERROR_ARGUMENT);
    assert_non_null(strstr(hx_last_error(), words));
}

static void bad_feeds_are_refused(void **state) {
    static const int32_t TOKENS[] = {0, 1, 2, 3, 4, TOY_VOCABULARY, -1};
    static const struct {
        hx_feed feed;
        const char *words;
    } CASES[] = {
        {{.tokens = TOKENS + 4, .count = 2}, "token id 50"},
        {{.tokens = TOKENS + 6, .count = 1}, "token id -1"},
        {{.tokens = TOKENS, .count = 0}, "at least one"},
        {{.tokens = NULL, .count = 1}, "at least one"},
        {{.tokens = TOKENS, .count = 5}, "batch"},
        {{.tokens = TOKENS, .count = 1, .sequence = 2}, "no sequence 2"},
        {{.tokens = TOKENS, .count = 1, .sequence = -1}, "no sequence -1"},
        {{.tokens = TOKENS, .count = 1, .logit_rows = 2}, "logit_rows is 2"},
        {{.tokens = TOKENS, .count = 1, .logit_rows = 1}, "receive_logits"},
        {{.tokens = TOKENS, .count = 1, .temperature = -1}, "temperature"},
        {{.tokens = TOKENS, .count = 1, .top_p = 2}, "top_p"},
    };
    hx_engine *engine = start(state, (hx_engine_args){.sequences = 2, .batch = 4});
    for (size_t i = 0; i < HX_COUNT_OF(CASES); i++) {
        hx_feed feed = CASES[i].feed;
        assert_refused(step(engine, feed), "hx_feed.size");
        feed.size = sizeof feed;
        assert_refused(step(engine, feed), CASES[i].words);
    }
    const hx_feed good = {.size = sizeof good, .tokens = TOKENS, .count = 1};
    assert_refused(hx_engine_step(engine, (hx_feed[]){good, good}, 2), "twice");
    assert_refused(hx_engine_step(engine, (hx_feed[]){good, good, good}, 3), "3 feeds");
    assert_refused(hx_engine_step(engine, NULL, 1), "NULL");
    assert_refused(hx_sequence_truncate(engine, 0, 1), "can't be cut");
    assert_int_equal(hx_engine_step(engine, NULL, 0), HX_OK);
    assert_int_equal(hx_sequence_length(engine, 0), 0);
    assert_int_equal(hx_sequence_length(engine, 2), -1);
    hx_engine_destroy(engine);
}

static hx_status refuse_row(void *receiver, const float *logits) {
    (void)receiver;
    (void)logits;
    return HX_ERROR_IO;
}

static void a_receiver_can_fail_the_step(void **state) {
    hx_engine *engine = start(state, (hx_engine_args){.context = 70});
    toy_text *text = toy_text_new(0);
    hx_feed feed = toy_feed(engine, 0, text, 70);
    feed.receive_logits = refuse_row;
    assert_int_equal(step(engine, feed), HX_ERROR_IO);
    assert_int_equal(step(engine, toy_feed(engine, 0, text, 70)), HX_OK);
    assert_as_if_alone(state, text, 0, HX_F16);
    hx_engine_destroy(engine);
}

static void plans_settle_defaults_and_refuse_excess(void **state) {
    const hx_engine_args usual = {.size = sizeof usual, .model = *state, .queue = queue};
    hx_engine_info plan = {.size = sizeof plan};
    assert_int_equal(hx_engine_plan(&usual, &plan), HX_OK);
    assert_int_equal(plan.context, 32768);
    assert_int_equal(plan.batch, 512);
    assert_int_equal(plan.cache_bytes, 32768 * 2 * 2 * 32 * 2); /* layers, K and V, size, F16 */

    hx_engine_args args = usual;
    args.cache_type = HX_Q4_K;
    assert_refused(hx_engine_plan(&args, &plan), "cache must be");
    args = usual;
    args.batch = -1;
    assert_refused(hx_engine_plan(&args, &plan), "batch");
    args = usual;
    args.sequences = 4096;
    args.context = 1 << 24;
    assert_refused(hx_engine_plan(&args, &plan), "sequences times context");
}

static void a_model_without_a_vocabulary_takes_only_ids(void **state) {
    const hx_tokenize_args args = {.size = sizeof args, .text = "a", .length = 1};
    int32_t *tokens = NULL;
    int64_t count = 0;
    size_t length = 1;
    assert_int_equal(hx_tokenize(*state, &args, &tokens, &count), HX_ERROR_UNSUPPORTED);
    hx_token_text(*state, 3, &length);
    assert_int_equal(length, 0);
    assert_false(hx_token_is_end(*state, 3));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ragged_batches_equal_single_runs),
        cmocka_unit_test(feeds_get_only_what_they_ask_for),
        cmocka_unit_test(draws_depend_on_seed_and_position_alone),
        cmocka_unit_test(a_full_cache_refuses_and_recovers),
        cmocka_unit_test(a_sequence_ends_at_the_context),
        cmocka_unit_test(bad_feeds_are_refused),
        cmocka_unit_test(a_receiver_can_fail_the_step),
        cmocka_unit_test(plans_settle_defaults_and_refuse_excess),
        cmocka_unit_test(a_model_without_a_vocabulary_takes_only_ids),
    };
    const hx_queue_args args = {.size = sizeof args, .device = HX_DEVICE_CPU, .tier = "reference"};
    if (hx_queue_create(&args, &queue) != HX_OK) {
        return EXIT_FAILURE;
    }
    const int failures = cmocka_run_group_tests(tests, toy_model_set_up, toy_model_tear_down);
    hx_queue_destroy(queue);
    return failures;
}
