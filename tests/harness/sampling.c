/* Building a sampling case. */
#include "sampling.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernel/backend.h"
#include "kernel/random.h"
#include "kernel/shapes.h"

static const uint64_t OFFSET = 5;

typedef struct sampling {
    const hx_sampling_case *shape;
    hx_recipe recipes[HX_MAX_RECIPES];
    int32_t histories[HX_MAX_RECIPES][HX_HISTORY_LENGTH];
    hx_distribution exact[HX_MAX_RECIPES];
    hx_matrix values;
    int32_t *tokens;
} sampling;

/* The inverse of an odd number modulo 2^64, by Newton's method. */
static uint64_t inverse_of(uint64_t odd) {
    uint64_t inverse = odd;
    for (int step = 0; step < 5; step++) {
        inverse *= 2 - odd * inverse;
    }
    return inverse;
}

/* The key that hx_random_mix turns into `mixed`, with `word`. */
static uint64_t unmix(uint64_t mixed, uint64_t word) {
    uint64_t x = (mixed ^ mixed >> 31 ^ mixed >> 62) * inverse_of(0x94d049bb133111ebU);
    x = (x ^ x >> 27 ^ x >> 54) * inverse_of(0xbf58476d1ce4e5b9U);
    return (x ^ x >> 30 ^ x >> 60) - (word + 1) * 0x9e3779b97f4a7c15U;
}

static uint64_t seed_of_extreme_draw(bool largest) {
    const uint64_t seed_key = unmix(unmix(unmix(largest ? UINT64_MAX : 0, 0), 0), OFFSET);
    const uint64_t seed = unmix(seed_key, 0) * inverse_of(0x9e3779b97f4a7c15U);
    const uint64_t key = hx_random_row_key(&(hx_random){.offset = OFFSET, .row_seeds = &seed}, 0);
    if (hx_random_uniform(key, 0) != (largest ? 1 - 0x1p-53 : 0)) {
        hx_must(HX_FAIL(HX_ERROR_DATA, "unmix() no longer undoes hx_random_mix()"));
    }
    return seed;
}

static hx_random make_random(hx_trial *trial, const hx_sampling_case *shape) {
    hx_random random = {.seed = hx_roll(&trial->dice), .offset = OFFSET};
    if (shape->seeding == HX_ONE_SEED) {
        return random;
    }
    uint64_t *seeds = HX_TRIAL_ARRAY(trial, "row_seeds", HX_INPUT, uint64_t, shape->rows);
    uint64_t *offsets = HX_TRIAL_ARRAY(trial, "row_offsets", HX_INPUT, uint64_t, shape->rows);
    for (int64_t row = 0; row < shape->rows; row++) {
        /* Only the high bits differ, so cutting them off shows. */
        offsets[row] = (uint64_t)(row % (shape->rows / 2)) << 40;
        seeds[row] = shape->seeding == HX_EXTREME_DRAWS
                         ? seed_of_extreme_draw(row < shape->rows / 2)
                     : shape->seeding == HX_TWIN_SEEDS ? random.seed + offsets[row]
                                                       : random.seed;
    }
    random.row_seeds = seeds;
    random.row_offsets = shape->seeding == HX_TWIN_OFFSETS ? offsets : NULL;
    return random;
}

static void draw_logits(hx_dice *dice, hx_row_kind kind, float *logits, int64_t vocabulary) {
    int32_t *order = hx_must_allocate(sizeof *order * (size_t)vocabulary);
    hx_fill_shuffled(dice, order, vocabulary);
    for (int64_t token = 0; token < vocabulary; token++) {
        const int32_t place = order[token];
        const bool at_edge = token == 0 || token == vocabulary - 1;
        const double noise = hx_roll_normal(dice);
        const double kinds[] = {
            [HX_PEAKED] = 5 - 1.7 * log(1.0 + place) + noise / 4,
            [HX_FLAT] = noise,
            [HX_ALL_EQUAL] = -3,
            [HX_TIED] = place == 0    ? log(8)
                        : place <= 24 ? 0
                                      : -INFINITY,
            [HX_JUST_UNDER] = at_edge || place % 3 == 1 ? -INFINITY : noise,
            [HX_IMPOSSIBLE] = -INFINITY,
        };
        logits[token] = (float)(kind <= HX_IMPOSSIBLE ? kinds[kind] : noise);
    }
    free(order);
}

static void to_probabilities(hx_row_kind kind, float *row, int64_t vocabulary) {
    double total = kind == HX_IMPOSSIBLE;
    for (int64_t token = 0; token < vocabulary; token++) {
        total += exp((double)row[token]);
    }
    total *= kind == HX_JUST_UNDER ? 1.0001 : 1;
    for (int64_t token = 0; token < vocabulary; token++) {
        const double probability = exp((double)row[token]) / total;
        row[token] = (float)(kind == HX_TIED ? round(32 * probability) / 32 : probability);
    }
}

/* The likeliest tokens, many times over, among padding and ids that are out of range. */
static void draw_history(hx_dice *dice, const float *logits, int64_t vocabulary, int32_t *history) {
    const int32_t ignored[] = {-1, -1, (int32_t)vocabulary, INT32_MAX, INT32_MIN};
    for (int i = 0; i < HX_HISTORY_LENGTH; i++) {
        history[i] =
            i % 40 == 0 ? (int32_t)hx_roll_below(dice, vocabulary) : HX_PICK(dice, ignored);
    }
    for (int32_t token = 0; token < vocabulary; token++) {
        const bool chosen = logits[token] > 4 || (logits[token] > 0.5 && hx_roll_below(dice, 2));
        for (int64_t times = chosen ? 1 + hx_roll_below(dice, 3) : 0; times > 0; times--) {
            history[hx_roll_below(dice, HX_HISTORY_LENGTH)] = token;
        }
    }
}

static void make_recipe(hx_trial *trial, sampling *job, int64_t index) {
    static const float FLAWS[] = {NAN, INFINITY, -1e-6F};
    const hx_sampling_case *shape = job->shape;
    hx_recipe *recipe = &job->recipes[index];
    *recipe = shape->recipes[index];
    float *row = hx_must_allocate(sizeof *row * (size_t)shape->vocabulary);
    draw_logits(&trial->dice, recipe->kind, row, shape->vocabulary);
    if (shape->from_logits) {
        draw_history(&trial->dice, row, shape->vocabulary, job->histories[index]);
    } else {
        to_probabilities(recipe->kind, row, shape->vocabulary);
    }
    job->exact[index] = hx_distribution_of(
        row, shape->vocabulary, shape->from_logits ? job->histories[index] : NULL, recipe);
    for (int64_t at = index; at < shape->rows; at += shape->recipe_count) {
        float *copy = (float *)hx_matrix_row(&job->values, at);
        memcpy(copy, row, sizeof *row * (size_t)shape->vocabulary);
        if (recipe->kind > HX_IMPOSSIBLE) {
            const int64_t places[] = {shape->vocabulary - 1, 0, shape->vocabulary / 3};
            copy[HX_CYCLE(places, at)] = FLAWS[recipe->kind - HX_HAS_NAN];
        }
    }
    free(row);
}

/* One field of the recipes, for each row; or NULL, if it is `off` in all of them. */
static const void *setting(hx_trial *trial, const sampling *job, const char *name, size_t field,
                           const void *off) {
    enum { SIZE = 4 };
    bool needed = !off;
    for (int64_t i = 0; !needed && i < job->shape->recipe_count; i++) {
        needed = memcmp((const char *)&job->recipes[i] + field, off, SIZE) != 0;
    }
    char *values = needed ? hx_trial_buffer(trial, name, HX_INPUT, SIZE * job->shape->rows) : NULL;
    for (int64_t row = 0; values && row < job->shape->rows; row++) {
        const hx_recipe *recipe = &job->recipes[row % job->shape->recipe_count];
        memcpy(values + SIZE * row, (const char *)recipe + field, SIZE);
    }
    return values;
}

#define SETTING(field, off) setting(trial, job, #field, offsetof(hx_recipe, field), off)

static void make_logits_args(hx_trial *trial, const sampling *job, hx_sample_logits_args *args) {
    static const float ZERO = 0;
    static const float ONE = 1;
    *args = (hx_sample_logits_args){
        .logits = job->values.data,
        .row_stride = job->values.row_stride,
        .rows = job->shape->rows,
        .vocabulary = job->shape->vocabulary,
        .random = make_random(trial, job->shape),
        .tokens = job->tokens,
    };
    args->temperature = SETTING(temperature, &ONE);
    args->top_k = SETTING(top_k, &ZERO);
    args->top_p = SETTING(top_p, &ONE);
    args->min_p = SETTING(min_p, &ZERO);
    args->repetition_penalty = SETTING(repetition, &ZERO);
    args->presence_penalty = SETTING(presence, &ZERO);
    args->frequency_penalty = SETTING(frequency, &ZERO);
    if (args->repetition_penalty || args->presence_penalty || args->frequency_penalty) {
        int32_t *history =
            HX_TRIAL_ARRAY(trial, "history", HX_INPUT, int32_t, (args->rows * HX_HISTORY_LENGTH));
        for (int64_t row = 0; row < args->rows; row++) {
            memcpy(history + row * HX_HISTORY_LENGTH,
                   job->histories[row % job->shape->recipe_count], sizeof job->histories[0]);
        }
        args->history = history;
        args->history_length = HX_HISTORY_LENGTH;
    }
}

static void make_top_p_args(hx_trial *trial, const sampling *job, hx_sample_top_p_args *args) {
    *args = (hx_sample_top_p_args){
        .probabilities = job->values.data,
        .row_stride = job->values.row_stride,
        .rows = job->shape->rows,
        .vocabulary = job->shape->vocabulary,
        .random = make_random(trial, job->shape),
        .tokens = job->tokens,
    };
    args->top_p = SETTING(top_p, NULL);
}

static void judge(const hx_trial *trial, const void *context) {
    const sampling *job = context;
    const hx_sampling_case *shape = job->shape;
    const int32_t *tokens = hx_trial_actual(trial, job->tokens);
    const bool twins = shape->seeding == HX_TWIN_SEEDS || shape->seeding == HX_TWIN_OFFSETS;
    const int64_t draws = twins ? shape->rows / 2 : shape->rows * shape->calls;
    if (twins && memcmp(tokens, tokens + draws, sizeof *tokens * (size_t)draws) != 0) {
        hx_complain("rows with the same seed and offset drew different tokens");
    }
    int32_t *own = hx_must_allocate(sizeof *own * (size_t)draws);
    for (int64_t recipe = 0; recipe < shape->recipe_count; recipe++) {
        int64_t count = 0;
        for (int64_t i = 0; i < draws; i++) {
            if (i % shape->rows % shape->recipe_count == recipe) {
                own[count++] = tokens[i];
            }
        }
        hx_distribution_judge(&job->exact[recipe], own, count, shape->seeding != HX_EXTREME_DRAWS,
                              recipe);
    }
    free(own);
}

void hx_try_sampling(const hx_session *session, const hx_sampling_case *shape) {
    static const char *const SEEDINGS[] = {"one-seed", "twin-seeds", "twin-offsets", "extremes"};
    hx_trial trial;
    if (!hx_trial_begin(&trial, session, shape->quick,
                        "sample/%s/%s/%" PRId64 "x%" PRId64 "/calls=%" PRId64 "/%s/%s",
                        shape->from_logits ? "logits" : "top-p", shape->name, shape->rows,
                        shape->vocabulary, shape->calls, SEEDINGS[shape->seeding],
                        hx_layout_names[shape->layout])) {
        return;
    }
    sampling job = {.shape = shape};
    job.values = hx_trial_matrix(&trial, "values", HX_INPUT, HX_F32, shape->rows, shape->vocabulary,
                                 shape->layout);
    const int64_t draws = shape->rows * shape->calls;
    job.tokens = HX_TRIAL_ARRAY(&trial, "tokens", HX_OUTPUT, int32_t, draws);
    memset(job.tokens, 0x7f, sizeof *job.tokens * (size_t)draws); /* poison would read as -1 */
    for (int64_t recipe = 0; recipe < shape->recipe_count; recipe++) {
        make_recipe(&trial, &job, recipe);
    }
    trial.call.operation = shape->from_logits ? HX_CALL_LOGITS : HX_CALL_TOP_P;
    trial.call.redraws = shape->calls - 1;
    if (shape->from_logits) {
        make_logits_args(&trial, &job, &trial.call.logits);
    } else {
        make_top_p_args(&trial, &job, &trial.call.top_p);
    }
    /* The reference sorts every row. */
    trial.spare_reference = draws * shape->vocabulary > 700000;
    trial.judge = judge;
    trial.context = &job;
    hx_trial_finish(&trial);
    for (int64_t recipe = 0; recipe < shape->recipe_count; recipe++) {
        free(job.exact[recipe].ranked);
    }
}
