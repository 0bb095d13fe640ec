/* Biases, masks and log-probabilities against float64, on every tier of the CPU and of any GPU. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "kernel/logits.h"
#include "kernel/random.h"

enum { ROWS = 6, MOST_TOKENS = 151936, MOST_WORDS = MOST_TOKENS / 32, BIASES = 1500 };
enum { PLAIN, TIED, MOSTLY_IMPOSSIBLE, ONE_THREAD, LARGE, BROKEN };

static const int64_t VOCABULARIES[] = {20, 33, 1024, 4099, MOST_TOKENS};

/* It crosses to the device and back as a whole. */
typedef struct operands {
    float logits[ROWS * MOST_TOKENS];
    hx_logit_bias biases[BIASES];
    int32_t masked_rows[2];
    uint32_t masks[2 * MOST_WORDS];
    hx_scored_row scored[ROWS];
    int32_t sampled[ROWS];
    hx_row_scores scores[ROWS];
} operands;

static operands before, after;

static float logit_for(int64_t row, int64_t token, int64_t vocabulary) {
    const float value =
        24 * (float)hx_random_uniform(hx_random_mix(row, vocabulary), (uint32_t)token) - 12;
    switch (row) {
    case TIED:
        return roundf(value / 4);
    case MOSTLY_IMPOSSIBLE:
        return token % (vocabulary / 4) == 1 ? value : -INFINITY;
    case ONE_THREAD: /* of a GPU's block has all the best */
        return value + (token % 1024 == 7 ? 30.0F : 0.0F);
    case LARGE:
        return value + 500;
    case BROKEN:
        return token == vocabulary / 2 ? NAN : value;
    default:
        return value;
    }
}

static void fill(int64_t vocabulary) {
    for (int64_t i = 0; i < ROWS * vocabulary; i++) {
        before.logits[i] = logit_for(i / vocabulary, i % vocabulary, vocabulary);
    }
    for (int32_t i = 0; i < BIASES; i++) {
        before.biases[i] = (hx_logit_bias){i % 2 * LARGE, (int32_t)vocabulary - 1 - i / 2,
                                           i == 3 ? -INFINITY : (float)i};
    }
    for (size_t i = 0; i < HX_COUNT_OF(before.masks); i++) {
        before.masks[i] = (uint32_t)hx_random_mix(9, i);
    }
    before.masked_rows[0] = BROKEN;
    before.masked_rows[1] = TIED;
    for (int32_t i = 0; i < ROWS; i++) {
        const int32_t row = ROWS - 1 - i;
        before.sampled[row] = row == BROKEN ? -1 : (int32_t)vocabulary - 1;
        before.scored[i] = (hx_scored_row){row, i % 2 ? 1 : HX_SAMPLED_TOKEN,
                                           row == LARGE ? 0 : HX_MOST_TOP_TOKENS};
    }
}

/* ---- Checks --------------------------------------------------------------------------------- */

static hx_status bias(hx_queue *queue, operands *device, int64_t vocabulary) {
    const int64_t count = hx_min(BIASES, vocabulary);
    for (const hx_logit_bias *b = before.biases; b < before.biases + count; b++) {
        before.logits[b->row * vocabulary + b->token] += b->bias;
    }
    return hx_bias_logits(
        queue, &(hx_bias_logits_args){device->logits, vocabulary, device->biases, count});
}

static hx_status mask(hx_queue *queue, operands *device, int64_t vocabulary) {
    const unsigned char *bits = (const unsigned char *)before.masks;
    for (int64_t i = 0; i < 2; i++, bits += (vocabulary + 31) / 32 * 4) {
        for (int64_t token = 0; token < vocabulary; token++) {
            if (!(bits[token / 8] & 1 << token % 8)) {
                before.logits[before.masked_rows[i] * vocabulary + token] = -INFINITY;
            }
        }
    }
    return hx_mask_logits(queue, &(hx_mask_logits_args){device->logits, vocabulary,
                                                        device->masked_rows, device->masks, 2});
}

static hx_status score(hx_queue *queue, operands *device, int64_t vocabulary) {
    return hx_score_logits(queue,
                           &(hx_score_logits_args){device->logits, vocabulary, device->scored, ROWS,
                                                   device->sampled, device->scores});
}

static int32_t rank_of(const float *logits, int64_t vocabulary, int32_t token) {
    int32_t ahead = 0;
    for (int32_t other = 0; other < vocabulary; other++) {
        ahead += logits[other] > logits[token] || (logits[other] == logits[token] && other < token);
    }
    return ahead;
}

static void check_scores(hx_scored_row row, const hx_row_scores *scores, int64_t vocabulary) {
    const float *logits = before.logits + row.row * vocabulary;
    double sum = 0;
    for (int64_t token = 0; token < vocabulary; token++) {
        sum += exp((double)logits[token]);
    }
    assert_int_equal(scores->tokens[0],
                     row.token == HX_SAMPLED_TOKEN ? before.sampled[row.row] : row.token);
    for (int32_t i = 0; i <= row.top; i++) {
        if (row.row == BROKEN) {
            assert_true(isnan(scores->logprobs[i]));
            continue;
        }
        assert_in_range(scores->tokens[i], 0, vocabulary - 1);
        const double expected = logits[scores->tokens[i]] - log(sum);
        assert_true(scores->logprobs[i] == expected || fabs(scores->logprobs[i] - expected) < 1e-5);
        assert_true(i == 0 || rank_of(logits, vocabulary, scores->tokens[i]) == i - 1);
    }
}

/* ---- Running -------------------------------------------------------------------------------- */

/* It enqueues one, and leaves in `before` the logits that should come of it. */
typedef hx_status operation(hx_queue *queue, operands *device, int64_t vocabulary);

static void check_on(hx_queue *queue, operation *run) {
    void *device = NULL;
    assert_int_equal(hx_alloc(queue, sizeof before, &device), HX_OK);
    for (size_t i = 0; i < HX_COUNT_OF(VOCABULARIES); i++) {
        fill(VOCABULARIES[i]);
        assert_int_equal(hx_copy(queue, device, &before, sizeof before), HX_OK);
        assert_int_equal(hx_queue_wait(queue), HX_OK);
        assert_int_equal(run(queue, device, VOCABULARIES[i]), HX_OK);
        assert_int_equal(hx_copy(queue, &after, device, sizeof after), HX_OK);
        assert_int_equal(hx_queue_wait(queue), HX_OK);
        assert_memory_equal(after.logits, before.logits, sizeof after.logits);
        for (int row = 0; run == score && row < ROWS; row++) {
            check_scores(before.scored[row], &after.scores[row], VOCABULARIES[i]);
        }
    }
    hx_free(queue, device);
}

static void check_on_every_tier(operation *run) {
    for (hx_device device = HX_DEVICE_CPU; device <= HX_DEVICE_CUDA; device++) {
        for (int32_t tier = 0; hx_tier_name(device, tier); tier++) {
            const hx_queue_args args = {sizeof args, device, .tier = hx_tier_name(device, tier)};
            hx_queue *queue = NULL;
            assert_int_equal(hx_queue_create(&args, &queue), HX_OK);
            check_on(queue, run);
            hx_queue_destroy(queue);
        }
    }
}

static void biases_touch_only_their_logits(void **state) {
    (void)state;
    check_on_every_tier(bias);
}

static void masks_touch_only_their_rows(void **state) {
    (void)state;
    check_on_every_tier(mask);
}

static void scores_are_the_log_softmax_in_order(void **state) {
    (void)state;
    check_on_every_tier(score);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(biases_touch_only_their_logits),
        cmocka_unit_test(masks_touch_only_their_rows),
        cmocka_unit_test(scores_are_the_log_softmax_in_order),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
