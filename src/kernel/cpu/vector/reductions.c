/* Reductions over an array of floats, in an order that depends only on its length. */
#include <math.h>

#include "kernel/cpu/vector/vector.h"
#include "kernel/distance_bias.h"

/* Independent accumulators, to hide the latency of each step. */
enum { CHAINS = 4, STRIDE = CHAINS * LANES };

/* `numbers` keeps a lane set until it meets a NaN. */
INLINE void widen_range(floats values, floats *low, floats *high, ints *numbers) {
    *low = smaller(values, *low);
    *high = larger(values, *high);
    *numbers &= values <= INFINITY;
}

static hx_range range(const float *x, int64_t count) {
    floats low[2] = {splat(INFINITY), splat(INFINITY)};
    floats high[2] = {splat(-INFINITY), splat(-INFINITY)};
    ints numbers = ~(ints){0};
    int64_t i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES) {
        widen_range(load(x + i), &low[0], &high[0], &numbers);
        widen_range(load(x + i + LANES), &low[1], &high[1], &numbers);
    }
    for (; i < count; i += LANES) {
        widen_range(load_up_to(x + i, count - i, x[i]), &low[0], &high[0], &numbers);
    }
    const bool all_numbers = sum_lanes(__builtin_convertvector(numbers, floats)) == -LANES;
    return (hx_range){-largest_lane(-smaller(low[0], low[1])),
                      all_numbers ? largest_lane(larger(high[0], high[1])) : NAN};
}

static hx_survey survey(const float *x, int64_t count) {
    enum { LEAD_BYTES = 4096 }; /* the hardware does not prefetch into the next page */
    floats low = splat(INFINITY);
    floats high = splat(-INFINITY);
    floats sum = {0};
    int64_t i = 0;
    for (; i + STRIDE <= count; i += STRIDE) {
        prefetch((const char *)(x + i) + LEAD_BYTES, STRIDE * sizeof *x);
        const floats a = load(x + i);
        const floats b = load(x + i + LANES);
        const floats c = load(x + i + 2 * LANES);
        const floats d = load(x + i + 3 * LANES);
        low = smaller(smaller(smaller(a, b), smaller(c, d)), low);
        high = larger(larger(larger(a, b), larger(c, d)), high);
        sum += (a + b) + (c + d);
    }
    for (; i < count; i += LANES) {
        low = smaller(load_up_to(x + i, count - i, INFINITY), low);
        high = larger(load_up_to(x + i, count - i, -INFINITY), high);
        sum += load_up_to(x + i, count - i, 0);
    }
    return (hx_survey){-largest_lane(-low), largest_lane(high), sum_lanes(sum)};
}

static float dot(const float *x, const float *y, int64_t count) {
    floats sums[CHAINS] = {0};
    int64_t i = 0;
    for (; i + STRIDE <= count; i += STRIDE) {
        UNROLLED for (int64_t chain = 0; chain < CHAINS; chain++) {
            const int64_t at = i + chain * LANES;
            sums[chain] = multiply_add(load(x + at), load(y + at), sums[chain]);
        }
    }
    for (; i < count; i += LANES) {
        sums[0] =
            multiply_add(load_up_to(x + i, count - i, 0), load_up_to(y + i, count - i, 0), sums[0]);
    }
    return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

/* A transposition sums the lanes of a vector's worth of products at once. */
static void add_bias(float *scores, const float *weights, const float *farthest, int64_t count) {
    for (int64_t first = 0; first < count; first += LANES) {
        floats products[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) {
            const float *profile = farthest - hx_min(first + i, count - 1) * HX_BIAS_RANK;
            products[i] = load(profile) * load(weights);
            UNROLLED for (int at = LANES; at < HX_BIAS_RANK; at += LANES) {
                products[i] = multiply_add(load(profile + at), load(weights + at), products[i]);
            }
        }
        transpose(products);
        floats sums = load_up_to(scores + first, count - first, 0);
        UNROLLED for (int i = 0; i < LANES; i++) {
            sums += products[i];
        }
        store_up_to(scores + first, sums, count - first);
    }
}

/* Sums term(x, parameter). The term of `filler` is 0. */
INLINE float sum_terms(floats (*term)(floats, float), float parameter, float filler, const float *x,
                       int64_t count) {
    floats sums[CHAINS] = {0};
    int64_t i = 0;
    for (; i + STRIDE <= count; i += STRIDE) {
        UNROLLED for (int chain = 0; chain < CHAINS; chain++) {
            sums[chain] += term(load(x + i + chain * LANES), parameter);
        }
    }
    for (; i < count; i += LANES) {
        sums[0] += term(load_up_to(x + i, count - i, filler), parameter);
    }
    return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

INLINE floats square(floats x, float unused) {
    (void)unused;
    return x * x;
}

INLINE floats itself_if_at_least(floats x, float threshold) {
    return (floats)((x >= threshold) & (ints)x);
}

INLINE floats one_if_at_least(floats x, float threshold) {
    return (floats)((x >= threshold) & (ints)splat(1));
}

static float sum_squares(const float *x, int64_t count) {
    return sum_terms(square, 0, 0, x, count);
}

static float sum_at_least(const float *x, float threshold, int64_t count) {
    return sum_terms(itself_if_at_least, threshold, 0, x, count);
}

/* A float counts exactly to 2^24, the length of the longest row. */
static int64_t count_at_least(const float *x, float threshold, int64_t count) {
    return (int64_t)sum_terms(one_if_at_least, threshold, NAN, x, count);
}

/* Touching a line brings all of it in. Several streams are faster than one, the more so when an odd
 * number of lines lies between them. */
static void read_through(const char *memory, int64_t bytes) {
    enum { STREAMS = 8 };
    const volatile char *source = memory;
    const int64_t lines = bytes / STREAMS / HX_CACHE_LINE;
    const int64_t run = (lines > 0 ? (lines - 1) | 1 : 0) * HX_CACHE_LINE;
    for (int64_t at = 0; at < run; at += HX_CACHE_LINE) {
        UNROLLED for (int stream = 0; stream < STREAMS; stream++) {
            (void)source[stream * run + at];
        }
    }
    for (int64_t at = STREAMS * run; at < bytes; at += HX_CACHE_LINE) {
        (void)source[at];
    }
}

void TIER(fill_reductions)(hx_cpu_table *table) {
    table->range = range;
    table->survey = survey;
    table->dot = dot;
    table->add_bias = add_bias;
    table->sum_squares = sum_squares;
    table->sum_at_least = sum_at_least;
    table->count_at_least = count_at_least;
    table->read_through = read_through;
}
