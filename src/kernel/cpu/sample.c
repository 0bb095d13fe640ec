/* Sampling without sorting. Every filter keeps the best so many tokens, so a draw from the whole
 * row is right if it passes them. If it fails, all that rank after it fail too, and the next draw
 * is among those before it. Each try is one pass, and about halves the mass that is left. */
#include <float.h>
#include <string.h>

#include "format/float16.h"
#include "kernel/cpu/cpu.h"
#include "kernel/random.h"

enum { NO_TOKEN = -1, BLOCK = 512 };

/* The tokens that rank before one: those of greater weight, or of equal weight and a lower id. */
typedef struct cut {
    float weight;
    int64_t token;
} cut;

typedef struct row {
    const hx_cpu_table *table;
    const float *weights;
    int64_t count;
    hx_survey *blocks; /* their sums are of the tokens before the latest cut */
} row;

typedef struct sampling {
    const void *args;
    hx_per_thread blocks;
    hx_per_thread values;
    hx_per_thread ids;
} sampling;

/* ---- Drawing -------------------------------------------------------------------------------- */

static int32_t first_equal(const hx_cpu_table *table, const float *values, int64_t count,
                           float largest) {
    int32_t token = 0;
    while (table->count_at_least(values + token, largest, hx_min(count - token, BLOCK)) == 0) {
        token += BLOCK;
    }
    while (values[token] != largest) {
        token++;
    }
    return token;
}

/* Surveys the blocks, and gives their mass and range. Floats sum a block, and a double sums the
 * blocks. */
static double survey_row(const row *all, hx_range *range) {
    double mass = 0;
    *range = (hx_range){INFINITY, -INFINITY};
    for (int64_t start = 0; start < all->count; start += BLOCK) {
        const hx_survey block =
            all->table->survey(all->weights + start, hx_min(all->count - start, BLOCK));
        range->low = block.low < range->low ? block.low : range->low;
        range->high = block.high > range->high ? block.high : range->high;
        all->blocks[start / BLOCK] = block;
        mass += block.sum;
    }
    return mass;
}

/* Cuts only ever move forwards, so a block that lies wholly before this one keeps its sum. The last
 * blocks come first, since the survey left those in the cache. */
static double mass_before(const row *all, cut limit) {
    const float above = nextafterf(limit.weight, INFINITY);
    double mass = 0;
    for (int64_t start = (all->count - 1) / BLOCK * BLOCK; start >= 0; start -= BLOCK) {
        hx_survey *block = &all->blocks[start / BLOCK];
        const int64_t count = hx_min(all->count - start, BLOCK);
        const int64_t lower_ids = hx_min(hx_max(limit.token - start, 0), count);
        const float *weights = all->weights + start;
        if (block->high < limit.weight) {
            block->sum = 0;
        } else if (block->low <= limit.weight) {
            block->sum =
                lower_ids > 0 ? all->table->sum_at_least(weights, limit.weight, lower_ids) : 0;
            if (lower_ids < count) {
                block->sum +=
                    all->table->sum_at_least(weights + lower_ids, above, count - lower_ids);
            }
        }
        mass += block->sum;
    }
    return mass;
}

/* The token at which the running sum passes `target`. Where rounding leaves the sum short, it is
 * the last one with any weight. */
static int64_t token_at(const row *all, cut limit, double target) {
    int64_t start = 0;
    double within = 0;
    for (int64_t block = 0; block * BLOCK < all->count && target >= 0; block++) {
        if (all->blocks[block].sum > 0) {
            start = block * BLOCK;
            within = target;
            target -= all->blocks[block].sum;
        }
    }
    int64_t found = start;
    for (int64_t token = start; token < hx_min(start + BLOCK, all->count) && within >= 0; token++) {
        const float weight = all->weights[token];
        if (weight > limit.weight || (weight == limit.weight && token < limit.token)) {
            found = token;
            within -= weight;
        }
    }
    return found;
}

/* Keeps the tokens that have at most `most_before` ahead of them and weigh at least `least_weight`,
 * and always the best. `mass` is the result of survey_row. */
static int64_t draw(const row *all, double mass, double most_before, float least_weight,
                    uint64_t key) {
    cut limit = {0, 0};
    for (uint32_t attempt = 0;; attempt++) {
        const int64_t token = token_at(all, limit, hx_random_uniform(key, attempt) * mass);
        limit = (cut){all->weights[token], token};
        const bool heavy_enough = !(limit.weight < least_weight);
        if (heavy_enough && mass <= most_before) {
            return token;
        }
        mass = mass_before(all, limit);
        if (mass == 0 || (heavy_enough && mass <= most_before)) {
            return token;
        }
    }
}

static void sample_probabilities(const hx_cpu_table *table, const void *context, int64_t index,
                                 int32_t thread) {
    const sampling *job = context;
    const hx_sample_top_p_args *args = job->args;
    const float *weights =
        (const float *)((const char *)args->probabilities + index * args->row_stride);
    const row all = {table, weights, args->vocabulary, hx_piece_of(job->blocks, thread)};
    hx_range range;
    const double mass = survey_row(&all, &range);
    const float p = args->top_p[index];
    if (isnan(mass) || range.low < 0 || range.high == 0 || !isfinite(range.high)) {
        args->tokens[index] = NO_TOKEN;
    } else if (p >= 1 || p >= range.high) {
        const uint64_t key = hx_random_row_key(&args->random, index);
        args->tokens[index] = (int32_t)draw(&all, mass, p >= 1 ? INFINITY : p, 0, key);
    } else {
        args->tokens[index] = first_equal(table, weights, args->vocabulary, range.high);
    }
}

static hx_per_thread take_blocks(hx_arena *arena, int32_t threads, int64_t vocabulary) {
    return hx_take_per_thread(arena, threads,
                              (size_t)hx_ceil_div(vocabulary, BLOCK) * sizeof(hx_survey));
}

hx_status hx_cpu_sample_top_p(hx_queue *queue, const hx_sample_top_p_args *args) {
    hx_arena arena = queue->workspace;
    const sampling job = {args, .blocks = take_blocks(&arena, queue->threads, args->vocabulary)};
    HX_TRY(hx_queue_claim(queue, &arena));
    hx_cpu_for_rows(queue, args->rows, args->vocabulary, sample_probabilities, &job);
    return HX_OK;
}

/* ---- From logits ---------------------------------------------------------------------------- */

/* Maps floats to integers of the same order, and back. */
static uint32_t to_order(float value) {
    const uint32_t bits = hx_float_bits(value);
    return bits >> 31 ? ~bits : bits | 1U << 31;
}

static float from_order(uint32_t order) {
    return hx_bits_float(order >> 31 ? order & ~(1U << 31) : ~order);
}

/* By bisection over the floats. */
static float kth_largest(const hx_cpu_table *table, const float *values, int64_t count, int64_t k) {
    uint32_t low = to_order(-INFINITY);
    uint32_t high = to_order(INFINITY);
    while (high - low > 1) {
        const uint32_t middle = low + (high - low) / 2;
        *(table->count_at_least(values, from_order(middle), count) >= k ? &low : &high) = middle;
    }
    return from_order(low);
}

/* A value that at least k logits reach: the kth among the blocks' largest, if there are so many. */
static float top_k_floor(const hx_cpu_table *table, const float *logits, int64_t count, int64_t k,
                         float *block_highs) {
    const int64_t blocks = hx_ceil_div(count, BLOCK);
    if (k > blocks) {
        return kth_largest(table, logits, count, k);
    }
    for (int64_t start = 0; start < count; start += BLOCK) {
        block_highs[start / BLOCK] =
            table->range(logits + start, hx_min(count - start, BLOCK)).high;
    }
    return kth_largest(table, block_highs, blocks, k);
}

/* Leaves the best k logits in `values`, which may be `logits`, and their tokens in `ids`. */
static void keep_top_k(const hx_cpu_table *table, const float *logits, int64_t count, int64_t k,
                       float *values, int32_t *ids, float *blocks) {
    enum { RUN = 64 };
    const float floor = top_k_floor(table, logits, count, k, blocks);
    int64_t candidates = 0;
    for (int64_t start = 0; start < count; start += RUN) {
        const int64_t end = hx_min(start + RUN, count);
        const bool any = table->count_at_least(logits + start, floor, end - start) > 0;
        for (int64_t token = start; any && token < end; token++) {
            if (logits[token] >= floor) {
                values[candidates] = logits[token];
                ids[candidates++] = (int32_t)token;
            }
        }
    }
    const float last = kth_largest(table, values, candidates, k);
    int64_t ties = k - table->count_at_least(values, nextafterf(last, INFINITY), candidates);
    for (int64_t from = 0, to = 0; to < k; from++) {
        if (values[from] > last || (values[from] == last && ties-- > 0)) {
            values[to] = values[from];
            ids[to++] = ids[from];
        }
    }
}

static float setting(const float *values, int64_t index, float otherwise) {
    return values ? values[index] : otherwise;
}

static float penalized(const hx_sample_logits_args *args, int64_t index, double logit,
                       int32_t occurrences) {
    const double repetition = setting(args->repetition_penalty, index, 0);
    if (repetition > 0) {
        logit = logit > 0 ? logit / repetition : logit * repetition;
    }
    logit -= setting(args->presence_penalty, index, 0) +
             (double)setting(args->frequency_penalty, index, 0) * occurrences;
    return (float)(isfinite(logit) ? fmin(fmax(logit, -FLT_MAX), FLT_MAX) : logit);
}

static void penalize(const hx_sample_logits_args *args, int64_t index, float *logits,
                     int32_t *occurrences) {
    enum { CLEAR, COUNT, APPLY };
    const int32_t *history = args->history + index * args->history_length;
    for (int pass = CLEAR; pass <= APPLY; pass++) {
        for (int64_t i = 0; i < args->history_length; i++) {
            const int32_t token = history[i];
            if (token < 0 || token >= args->vocabulary) {
                continue;
            }
            if (pass == APPLY && occurrences[token] > 0) {
                logits[token] = penalized(args, index, logits[token], occurrences[token]);
            }
            occurrences[token] = pass == COUNT ? occurrences[token] + 1 : 0;
        }
    }
}

static int32_t token_from_logits(const hx_cpu_table *table, const sampling *job, int64_t index,
                                 int32_t thread) {
    const hx_sample_logits_args *args = job->args;
    const float *logits = (const float *)((const char *)args->logits + index * args->row_stride);
    float *values = hx_piece_of(job->values, thread);
    int32_t *ids = hx_piece_of(job->ids, thread);
    row all = {table, values, args->vocabulary, hx_piece_of(job->blocks, thread)};
    if (args->history_length > 0) {
        logits = memcpy(values, logits, (size_t)all.count * sizeof *values);
        penalize(args, index, values, ids);
    }
    const float largest = table->range(logits, all.count).high;
    if (!isfinite(largest)) {
        return NO_TOKEN;
    }
    const float temperature = setting(args->temperature, index, 1);
    const float p = setting(args->top_p, index, 1);
    const int64_t k = args->top_k ? args->top_k[index] : 0;
    if (!(temperature > 0 && p > 0) || k == 1) {
        return first_equal(table, logits, all.count, largest);
    }
    const bool narrowed = k > 0 && k < all.count;
    if (narrowed) {
        keep_top_k(table, logits, all.count, k, values, ids, hx_piece_of(job->blocks, thread));
        logits = values;
        all.count = k;
    }
    /* Neither 0 nor infinity, which would make NaN of -infinity or of the largest logit. */
    const float sharpness = fminf(fmaxf(1 / temperature, FLT_MIN), FLT_MAX);
    table->exponentiate(values, logits, largest, sharpness, all.count);
    hx_range range;
    const double mass = survey_row(&all, &range);
    const int64_t drawn = draw(&all, mass, p * mass, setting(args->min_p, index, 0),
                               hx_random_row_key(&args->random, index));
    return narrowed ? ids[drawn] : (int32_t)drawn;
}

static void sample_logits(const hx_cpu_table *table, const void *context, int64_t index,
                          int32_t thread) {
    const sampling *job = context;
    const hx_sample_logits_args *args = job->args;
    args->tokens[index] = token_from_logits(table, job, index, thread);
}

hx_status hx_cpu_sample_logits(hx_queue *queue, const hx_sample_logits_args *args) {
    const size_t vocabulary = (size_t)args->vocabulary;
    hx_arena arena = queue->workspace;
    sampling job = {.args = args};
    job.blocks = take_blocks(&arena, queue->threads, args->vocabulary);
    job.values = hx_take_per_thread(&arena, queue->threads, vocabulary * sizeof(float));
    job.ids = hx_take_per_thread(&arena, queue->threads, vocabulary * sizeof(int32_t));
    HX_TRY(hx_queue_claim(queue, &arena));
    hx_cpu_for_rows(queue, args->rows, args->vocabulary, sample_logits, &job);
    return HX_OK;
}

/* ---- Log-probabilities ---------------------------------------------------------------------- */

static void score_row(const hx_cpu_table *table, const void *context, int64_t index,
                      int32_t thread) {
    (void)thread;
    const hx_score_logits_args *args = context;
    const float *logits = args->logits + args->rows[index].row * args->vocabulary;
    const float largest = table->range(logits, args->vocabulary).high;
    double sum = 0;
    for (int64_t start = 0; isfinite(largest) && start < args->vocabulary; start += BLOCK) {
        float weights[BLOCK];
        sum += table->exponentiate(weights, logits + start, largest, 1,
                                   hx_min(args->vocabulary - start, BLOCK));
    }
    hx_host_score_row(args, index, isfinite(largest) ? largest + log(sum) : NAN);
}

hx_status hx_cpu_score_logits(hx_queue *queue, const hx_score_logits_args *args) {
    hx_cpu_for_rows(queue, args->count, args->vocabulary, score_row, args);
    return HX_OK;
}
