/* Drafts, masks, log-probabilities, hidden states and refusals, with each kind of cache, on the
 * CPU, the fake GPU and any real one. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "base/common.h"
#include "fake_gpu.h"
#include "kernel/random.h"
#include "model/model.h"
#include "small_models.h"

enum { CONTEXT = 320, SEQUENCES = 3, MOST_DRAFTS = 14, WORDS = (VOCABULARY + 31) / 32, TOP = 3 };

static uint64_t rolls;

static int64_t roll(int64_t limit) {
    return (int64_t)(hx_random_mix(7, rolls++) % (uint64_t)limit);
}

static hx_engine *start(int kind, hx_queue *queue) {
    const hx_engine_args args = {
        sizeof args, small_models[kind], queue,         SEQUENCES,
        CONTEXT,     .batch = 256,       .exact = true, .draft_tokens = (int64_t)2 * MOST_DRAFTS};
    hx_engine *engine = NULL;
    assert_int_equal(hx_engine_create(&args, &engine), HX_OK);
    return engine;
}

static void on_every_device(void (*check)(int kind, hx_queue *queue)) {
    for (int device = 0; device < (hx_tier_name(HX_DEVICE_CUDA, 0) ? 3 : 2); device++) {
        const hx_queue_args args = {sizeof args, device == 2 ? HX_DEVICE_CUDA : HX_DEVICE_CPU,
                                    .threads = 1};
        hx_queue *queue = device == 1 ? fake_gpu_create_on(NULL) : NULL;
        assert_int_equal(queue ? HX_OK : hx_queue_create(&args, &queue), HX_OK);
        for (int kind = 0; kind < KINDS; kind++) {
            check(kind, queue);
        }
        hx_queue_destroy(queue);
    }
}

/* ---- Drafts --------------------------------------------------------------------------------- */

typedef struct text {
    int32_t tokens[CONTEXT + MOST_DRAFTS];
    hx_logprob logprobs[CONTEXT + MOST_DRAFTS]; /* of each token */
    int64_t length;
} text;

/* The last token, and the drafts after it. */
static hx_feed drafting(int64_t sequence, text *t, int64_t drafts, int32_t *sampled) {
    return (hx_feed){sizeof(hx_feed),
                     sequence,
                     t->tokens + t->length - 1,
                     1 + drafts,
                     sampled,
                     .temperature = 1,
                     .seed = (uint64_t)t->tokens[0],
                     .history = t->tokens,
                     .history_length = t->length,
                     .frequency_penalty = 0.5F,
                     .draft_count = drafts,
                     .logprob_rows = 1 + drafts,
                     .logprobs = t->logprobs + t->length};
}

static void write_token_by_token(hx_engine *engine, text *t) {
    for (t->length = 1; t->length < CONTEXT; t->length++) {
        const hx_feed feed = drafting(0, t, 0, &t->tokens[t->length]);
        assert_int_equal(hx_engine_step(engine, &feed, 1), HX_OK);
    }
    assert_int_equal(hx_sequence_truncate(engine, 0, 0), HX_OK);
}

/* Some drafts are right, and those from a random place on are not. */
static int64_t guess(text *t, const text *expected) {
    const int64_t drafts = roll(MOST_DRAFTS + 1);
    const int64_t right = roll(drafts + 1);
    for (int64_t i = 0; i < drafts; i++) {
        t->tokens[t->length + i] = (expected->tokens[t->length + i] + (i >= right)) % VOCABULARY;
    }
    return drafts;
}

/* The prefix is kept by a cut, or by a copy to the spare sequence and back. */
static void keep_what_holds(hx_engine *engine, const hx_feed *feed, text *t) {
    int64_t i = 0;
    while (i < feed->draft_count && feed->sampled[i] == t->tokens[t->length + i]) {
        i++;
    }
    t->tokens[t->length + i] = feed->sampled[i];
    t->length += i + 1;
    const int64_t via = roll(2) ? feed->sequence : SEQUENCES - 1;
    assert_int_equal(hx_sequence_copy(engine, via, feed->sequence, t->length - 1), HX_OK);
    assert_int_equal(hx_sequence_copy(engine, feed->sequence, via, t->length - 1), HX_OK);
}

static void check_drafts(int kind, hx_queue *queue) {
    static text expected[2], texts[2];
    hx_engine *engine = start(kind, queue);
    for (int i = 0; i < 2; i++) {
        expected[i] = texts[i] = (text){.tokens = {5 + i}, .length = 1};
        write_token_by_token(engine, &expected[i]);
    }
    while (hx_max(texts[0].length, texts[1].length) + MOST_DRAFTS < CONTEXT) {
        int32_t sampled[2][MOST_DRAFTS + 1];
        hx_feed feeds[2];
        for (int i = 0; i < 2; i++) {
            feeds[i] = drafting(i, &texts[i], guess(&texts[i], &expected[i]), sampled[i]);
        }
        assert_int_equal(hx_engine_step(engine, feeds, 2), HX_OK);
        for (int i = 0; i < 2; i++) {
            keep_what_holds(engine, &feeds[i], &texts[i]);
            const size_t length = (size_t)texts[i].length;
            assert_memory_equal(texts[i].tokens, expected[i].tokens, length * sizeof(int32_t));
            assert_memory_equal(texts[i].logprobs, expected[i].logprobs,
                                length * sizeof(hx_logprob));
            assert_true(texts[i].logprobs[length - 1].value < 0);
        }
    }
    hx_engine_destroy(engine);
}

static void drafts_change_no_token_and_no_log_probability(void **state) {
    (void)state;
    on_every_device(check_drafts);
}

/* ---- Outputs -------------------------------------------------------------------------------- */

enum { TOKENS = 150, DRAWS = 3 }; /* more outputs than are held at once */

typedef struct outputs {
    int32_t tokens[TOKENS];
    float logits[TOKENS][VOCABULARY];
    int64_t rows;
    hx_logprob logprobs[TOKENS][1 + TOP];
    float hidden_states[TOKENS][HIDDEN_SIZE];
    int32_t sampled[DRAWS];
    uint32_t masks[DRAWS][WORDS];
    hx_token_bias biases[2 * VOCABULARY]; /* each token twice, and too many for one copy */
} outputs;

static hx_status keep_logits(void *receiver, const float *logits) {
    outputs *o = receiver;
    memcpy(o->logits[o->rows++], logits, sizeof o->logits[0]);
    return HX_OK;
}

static int32_t best_allowed(const outputs *o, int draw) {
    int32_t best = -1;
    float highest = -INFINITY;
    for (int32_t token = 0; token < VOCABULARY; token++) {
        const float logit = o->logits[TOKENS - DRAWS + draw][token] +
                            (o->biases[token].bias + o->biases[VOCABULARY + token].bias);
        if (o->masks[draw][token / 32] >> token % 32 & 1 && logit > highest) {
            best = token;
            highest = logit;
        }
    }
    return best;
}

static void check_logprobs(const outputs *o, int row, int32_t chosen) {
    double sum = 0;
    for (int token = 0; token < VOCABULARY; token++) {
        sum += exp((double)o->logits[row][token]);
    }
    assert_int_equal(o->logprobs[row][0].token, chosen);
    for (int rank = 0; rank <= TOP; rank++) {
        const hx_logprob entry = o->logprobs[row][rank];
        int above = 0;
        for (int token = 0; token < VOCABULARY; token++) {
            above += o->logits[row][token] > o->logits[row][entry.token];
        }
        assert_true(fabs(entry.value - (o->logits[row][entry.token] - log(sum))) < 1e-5);
        assert_true(rank == 0 || above == rank - 1);
    }
}

/* The logits are the output matrix times the final hidden state, if nothing caps them. */
static void check_hidden_state(const hx_model *model, const outputs *o, int row) {
    const float *matrix = model->output.weight->pieces[0]->data;
    for (int token = 0; model->scales.logit_cap == 0 && token < VOCABULARY; token++) {
        double logit = 0;
        for (int i = 0; i < HIDDEN_SIZE; i++) {
            logit += (double)matrix[token * HIDDEN_SIZE + i] * o->hidden_states[row][i];
        }
        assert_true(fabs(logit - o->logits[row][token]) < 1e-4);
    }
}

static void check_outputs(int kind, hx_queue *queue) {
    static outputs o;
    o = (outputs){0};
    for (int i = 0; i < 2 * VOCABULARY; i++) {
        o.tokens[i % TOKENS] = (int32_t)roll(VOCABULARY);
        o.biases[i] = (hx_token_bias){i % VOCABULARY, (float)roll(1000) / 100};
    }
    int32_t plain[2];
    const hx_feed alone = {sizeof alone, 0, o.tokens, TOKENS - DRAWS + 1, .sampled = &plain[0]};
    const hx_feed both[] = {
        {sizeof(hx_feed), 1, o.tokens, TOKENS, o.sampled, .logit_rows = TOKENS,
         .receive_logits = keep_logits, .receiver = &o, .biases = o.biases,
         .bias_count = HX_COUNT_OF(o.biases), .draft_count = DRAWS - 1, .token_masks = o.masks[0],
         .logprob_rows = TOKENS, .top_logprobs = TOP, .targets = o.tokens + 1,
         .logprobs = o.logprobs[0], .hidden_rows = TOKENS, .hidden_states = o.hidden_states[0]},
        {sizeof(hx_feed), 2, o.tokens, 100, .sampled = &plain[1]},
    };
    hx_engine *engine = start(kind, queue);
    assert_int_equal(hx_engine_step(engine, &alone, 1), HX_OK);
    assert_int_equal(hx_engine_submit(engine, both, 2), HX_OK);
    for (int i = 0; i < DRAWS * WORDS; i++) { /* only now */
        const int64_t half = roll(UINT32_MAX);
        o.masks[i / WORDS][i % WORDS] = (uint32_t)(half & roll(UINT32_MAX));
    }
    assert_int_equal(hx_engine_collect(engine), HX_OK);

    for (int row = 0; row < TOKENS; row++) {
        const int draw = row - (TOKENS - DRAWS);
        check_logprobs(&o, row, draw < 0 ? o.tokens[row + 1] : best_allowed(&o, draw));
        assert_true(draw < 0 || o.sampled[draw] == best_allowed(&o, draw));
        check_hidden_state(small_models[kind], &o, row);
    }
    assert_int_equal(plain[0], o.logprobs[TOKENS - DRAWS][1].token);
    assert_int_equal(plain[1], o.logprobs[99][1].token);
    hx_engine_destroy(engine);
}

static void every_output_follows_from_the_logits(void **state) {
    (void)state;
    on_every_device(check_outputs);
}

/* ---- What crosses PCIe, and refusals -------------------------------------------------------- */

static void biases_and_log_probabilities_move_no_row_of_logits(void **state) {
    (void)state;
    hx_queue *gpu = fake_gpu_create();
    hx_engine *engine = start(PLAIN, gpu);
    int32_t tokens[SEQUENCES] = {0};
    hx_logprob logprobs[1 + TOP];
    size_t bytes[2];
    hx_feed feeds[SEQUENCES];
    for (int step = 0; step < 4; step++) {
        for (int i = 0; i < SEQUENCES; i++) {
            feeds[i] =
                (hx_feed){sizeof(hx_feed),    i, &tokens[i], 1, &tokens[i], .logprobs = logprobs,
                          .top_logprobs = TOP};
        }
        const hx_token_bias bias = {1, 2};
        feeds[1].biases = &bias;
        feeds[1].bias_count = feeds[1].logprob_rows = step % 2;
        fake_gpu.pcie_bytes = 0;
        assert_int_equal(hx_engine_step(engine, feeds, SEQUENCES), HX_OK);
        bytes[step % 2] = fake_gpu.pcie_bytes;
    }
    assert_in_range(bytes[1] - bytes[0], 1, VOCABULARY);
    assert_int_equal(fake_gpu.captures, 1);
    hx_engine_destroy(engine);
    hx_queue_destroy(gpu);
}

static void a_refused_step_leaves_a_recurrent_sequence_whole(void **state) {
    (void)state;
    hx_queue *gpu = fake_gpu_create();
    hx_engine *engine = start(RECURRENT, gpu);
    const int32_t tokens[FAKE_GPU_HUNGRY_TOKENS + 1] = {1, 2, 3};
    hx_logprob scores[2];
    for (int sequence = 0; sequence < 2; sequence++) {
        hx_feed feed = {sizeof feed,
                        sequence,
                        tokens,
                        2,
                        .logprob_rows = 1,
                        .targets = tokens,
                        .logprobs = &scores[sequence]};
        assert_int_equal(hx_engine_step(engine, &feed, 1), HX_OK);
        fake_gpu.capacity = fake_gpu.used;
        feed.count = FAKE_GPU_HUNGRY_TOKENS;
        if (sequence == 1) {
            assert_int_equal(hx_engine_submit(engine, &feed, 1), HX_ERROR_MEMORY);
        }
        feed.count = 1;
        assert_int_equal(hx_engine_step(engine, &feed, 1), HX_OK);
        assert_int_equal(hx_sequence_length(engine, sequence), 3);
    }
    assert_true(scores[0].value == scores[1].value);
    hx_engine_destroy(engine);
    hx_queue_destroy(gpu);
}

static void misuse_is_refused(void **state) {
    (void)state;
    hx_queue *gpu = fake_gpu_create();
    hx_engine *engine = start(RECURRENT, gpu);
    const int32_t tokens[40] = {[39] = VOCABULARY};
    hx_logprob scores[40];
    const hx_feed bad[] = {
        {sizeof(hx_feed), 0, tokens, 2, .draft_count = 2},
        {sizeof(hx_feed), 0, tokens, 39, .draft_count = 2 * MOST_DRAFTS + 1},
        {sizeof(hx_feed), 0, tokens, 2, .logprob_rows = 1, .targets = tokens},
        {sizeof(hx_feed), 0, tokens, 2, .logprob_rows = 1, .logprobs = scores},
        {sizeof(hx_feed), 0, tokens, 2, .logprob_rows = 1, .logprobs = scores,
         .targets = tokens + 39},
        {sizeof(hx_feed), 0, tokens, 2, .top_logprobs = HX_MAX_TOP_LOGPROBS + 1},
        {sizeof(hx_feed), 0, tokens, 2, .hidden_rows = 1},
    };
    for (size_t i = 0; i < HX_COUNT_OF(bad); i++) {
        assert_int_equal(hx_engine_submit(engine, &bad[i], 1), HX_ERROR_ARGUMENT);
    }
    hx_feed feed = {sizeof feed, 0, tokens, 5, .draft_count = 2};
    assert_int_equal(hx_engine_collect(engine), HX_ERROR_ARGUMENT);
    assert_int_equal(hx_engine_submit(engine, &feed, 1), HX_OK);
    assert_int_equal(hx_engine_submit(engine, &feed, 1), HX_ERROR_ARGUMENT);
    assert_int_equal(hx_sequence_truncate(engine, 0, 0), HX_ERROR_ARGUMENT);
    assert_int_equal(hx_engine_collect(engine), HX_OK);
    assert_true(hx_sequence_reusable(engine, 0, 3) == 3 && hx_sequence_reusable(engine, 0, 2) == 0);
    feed.sequence = 1;
    assert_int_equal(hx_engine_submit(engine, &feed, 1), HX_OK);
    assert_int_equal(hx_sequence_reusable(engine, 0, 3), 0);
    hx_engine_destroy(engine); /* with the step under way */
    hx_queue_destroy(gpu);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(drafts_change_no_token_and_no_log_probability),
        cmocka_unit_test(every_output_follows_from_the_logits),
        cmocka_unit_test(biases_and_log_probabilities_move_no_row_of_logits),
        cmocka_unit_test(a_refused_step_leaves_a_recurrent_sequence_whole),
        cmocka_unit_test(misuse_is_refused),
    };
    return cmocka_run_group_tests(tests, small_models_set_up, small_models_tear_down);
}
