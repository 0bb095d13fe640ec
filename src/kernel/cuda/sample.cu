/* Sampling without sorting, one block for each row.
 *
 * Every filter keeps a prefix of the ranking. So draw a token from a longer prefix, and accept it
 * if the mass ranked before it shows that it is kept. If not, all kept tokens rank before it, and
 * the pass that weighed them has prepared the next draw. For p = 0.9 that is 1.1 rounds. */
#include "kernel/cuda/block_scan.cuh"
#include "kernel/cuda/launch.cuh"
#include "kernel/cuda/ranking.cuh"
#include "kernel/cuda/values.cuh"
#include "kernel/random.h"

namespace hx {
namespace {

constexpr int THREADS = SCAN_THREADS;

/* The values of a row, and how one becomes a mass: as it is, or through the softmax. */
template <bool LOGITS>
struct Row {
    const float *values;
    int length;
    float top;       /* the best logit */
    float sharpness; /* log2(e) / temperature */

    HX_DEVICE float mass(float value) const {
        return LOGITS ? fast_exp2((value - top) * sharpness) : value;
    }

    /* Calls visit(value, index) for the tokens of every `step`-th run of four, from run `first`. */
    template <typename Visit>
    HX_DEVICE void for_each(int first, int step, Visit visit) const {
        constexpr int AHEAD = 8;
        const int whole_runs = holds_aligned_quads(values, HX_F32) ? length / 4 : 0;
        int run = first;
        for (; run < whole_runs; run += AHEAD * step) {
            Quad quads[AHEAD];
#pragma unroll
            for (int i = 0; i < AHEAD; i++) {
                quads[i] =
                    load_aligned_quad(values, HX_F32, 4 * min(run + i * step, whole_runs - 1));
            }
#pragma unroll
            for (int i = 0; i < 4 * AHEAD; i++) {
                if (run + i / 4 * step < whole_runs) {
                    visit(quads[i / 4].at[i % 4], 4 * (run + i / 4 * step) + i % 4);
                }
            }
        }
        for (run = first + (max(whole_runs - first, 0) + step - 1) / step * step; 4 * run < length;
             run += step) {
            for (int index = 4 * run; index < min(4 * run + 4, length); index++) {
                visit(values[index], index);
            }
        }
    }

    template <typename Visit>
    HX_DEVICE void for_each(Visit visit) const {
        for_each(threadIdx.x, THREADS, visit);
    }
};

/* The tokens that rank before a given one. */
struct Prefix {
    float value = -INFINITY;
    int index = INT32_MAX;

    HX_DEVICE bool holds(float other_value, int other_index) const {
        return other_value > value || (other_value == value && other_index < index);
    }
};

HX_DEVICE uint64_t max_key_of_block(uint64_t key) {
    __shared__ uint64_t warp_keys[WARP];
    key = max_key_of_warp(key);
    __syncthreads();
    if (lane_id() == 0) {
        warp_keys[warp_id()] = key;
    }
    __syncthreads();
    return max_key_of_warp(warp_keys[lane_id()]);
}

/* What a first pass finds among one thread's tokens. */
struct Survey {
    uint64_t best;
    float sum;
    bool damaged;
};

template <bool LOGITS>
HX_DEVICE Survey survey(const Row<LOGITS> &row) {
    float best = -INFINITY;
    int best_index = 0;
    float sum = 0;
    bool sound = true;
    row.for_each([&](float value, int index) {
        sound &= value < INFINITY && (LOGITS || value >= 0);
        sum += value;
        best_index = value > best ? index : best_index;
        best = fmaxf(best, value);
    });
    return {ranking_key(best, best_index), sum, !sound};
}

/* The masses of a prefix that the threads hold, and their running sums. */
struct Weighed {
    float own;
    Scanned<double> sums;

    HX_DEVICE explicit Weighed(float own) : own(own), sums(scan_block<double>(own)) {}

    /* A thread with mass, in proportion to it: the last that starts at or before the draw. */
    HX_DEVICE int pick_thread(double uniform) const {
        const bool reached = own > 0 && sums.before <= uniform * sums.total;
        return (int)max_key_of_block(reached ? threadIdx.x : 0);
    }
};

template <bool LOGITS>
HX_DEVICE Weighed weigh(const Row<LOGITS> &row, Prefix prefix, int first, int step) {
    float sum = 0;
    row.for_each(first, step, [&](float value, int index) {
        sum += prefix.holds(value, index) ? row.mass(value) : 0;
    });
    return Weighed(sum);
}

struct Random {
    uint64_t key;
    uint32_t draws;

    HX_DEVICE double next() {
        return hx_random_uniform(key, draws++);
    }
};

/* Draws a token's key from a prefix: a thread, then a share of that thread's tokens, then one. */
template <bool LOGITS>
HX_DEVICE uint64_t draw(const Row<LOGITS> &row, Prefix prefix, const Weighed &weighed,
                        Random &random) {
    const int first = weighed.pick_thread(random.next()) + threadIdx.x * THREADS;
    const Weighed shares = weigh(row, prefix, first, THREADS * THREADS);
    const bool picked = shares.pick_thread(random.next()) == threadIdx.x;
    double remaining = random.next() * shares.own;
    uint64_t key = 0;
    if (picked) {
        row.for_each(first, THREADS * THREADS, [&](float value, int index) {
            if (remaining >= 0 && prefix.holds(value, index) && row.mass(value) > 0) {
                key = ranking_key(value, index);
                remaining -= row.mass(value);
            }
        });
    }
    return max_key_of_block(key);
}

/* Draws among the tokens of `prefix` that have at most `mass_limit` ranked before them and at
 * least `least_mass` of their own. The best token must be one of them. */
template <bool LOGITS>
HX_DEVICE int draw_kept(const Row<LOGITS> &row, Prefix prefix, Weighed weighed, double mass_limit,
                        float least_mass, Random random) {
    for (;;) {
        const uint64_t key = draw(row, prefix, weighed, random);
        prefix = {value_of_key(key), index_of_key(key)};
        const float mass = row.mass(prefix.value);
        const bool heavy_enough = !(mass < least_mass);
        if (heavy_enough && weighed.sums.total - mass <= mass_limit) {
            return prefix.index; /* kept even if it ranks last */
        }
        weighed = weigh(row, prefix, threadIdx.x, THREADS);
        if ((heavy_enough && weighed.sums.total <= mass_limit) || !(weighed.sums.total > 0)) {
            return prefix.index;
        }
    }
}

HX_DEVICE const float *row_start(const float *values, int64_t row_stride) {
    return values + blockIdx.x * (row_stride / (int64_t)sizeof(float));
}

__global__ void __launch_bounds__(THREADS)
    top_p_kernel(const __grid_constant__ hx_sample_top_p_args args, uint64_t *clock) {
    await_inputs(args, clock);
    const Row<false> row = {row_start(args.probabilities, args.row_stride), (int)args.vocabulary};
    const float p = args.top_p[blockIdx.x];
    const Random random = {hx_random_row_key(&args.random, blockIdx.x), 0};
    const Survey own = survey(row);
    const uint64_t best = max_key_of_block(own.best);

    int token = index_of_key(best);
    if (__syncthreads_or(own.damaged) || value_of_key(best) == 0) {
        token = -1;
    } else if (p >= fminf(value_of_key(best), 1)) {
        token = draw_kept(row, {}, Weighed(own.sum), p >= 1 ? INFINITY : p, 0, random);
    }
    if (threadIdx.x == 0) {
        args.tokens[blockIdx.x] = token;
    }
}

/* ---- From logits ---------------------------------------------------------------------------- */

struct Logits {
    hx_sample_logits_args args;
    int padded_length;
    float *penalized; /* [rows, padded_length], and as many counters, if there is a history */
    int *counters;
};

template <typename T>
HX_DEVICE T setting(const T *values, T fallback) {
    return values ? values[blockIdx.x] : fallback;
}

/* Copies the row and penalizes the copy. Only the counters of the history's tokens are touched. */
HX_DEVICE const float *penalize(const Logits &job, const Row<true> &row) {
    const hx_sample_logits_args &args = job.args;
    float *logits = job.penalized + (int64_t)blockIdx.x * job.padded_length;
    int *counters = job.counters + (int64_t)blockIdx.x * job.padded_length;
    const auto for_history = [&](auto visit) {
        for (int i = threadIdx.x; i < args.history_length; i += THREADS) {
            const int token = args.history[blockIdx.x * args.history_length + i];
            if (token >= 0 && token < row.length) {
                visit(token);
            }
        }
        __syncthreads();
    };
    row.for_each([&](float value, int index) { logits[index] = value; });
    for_history([&](int token) { counters[token] = 0; });
    for_history([&](int token) { atomicAdd(&counters[token], 1); });
    for_history([&](int token) {
        if (const int count = atomicExch(&counters[token], 0)) {
            const float repetition = setting(args.repetition_penalty, 0.0F);
            float logit = logits[token];
            if (repetition > 0) {
                logit = logit > 0 ? logit / repetition : logit * repetition;
            }
            logits[token] = logit - setting(args.presence_penalty, 0.0F) -
                            (float)count * setting(args.frequency_penalty, 0.0F);
        }
    });
    return logits;
}

/* The best `k` tokens, by a radix select over the keys. `floor` is a key that at least k reach,
 * which keeps most tokens away from the histogram. */
HX_DEVICE Prefix best_tokens(const Row<true> &row, int k, uint64_t floor) {
    constexpr int DIGIT_BITS = 10;
    __shared__ int histogram[THREADS];
    static_assert(THREADS == 1 << DIGIT_BITS);
    uint64_t low = floor;
    uint64_t high = ranking_key(row.top, 0);
    for (;;) {
        /* The k-th best of those left lies in [low, high]. Thread 0 gets the highest bucket. */
        const int shift = max(64 - __clzll(high - low) - DIGIT_BITS, 0);
        histogram[threadIdx.x] = 0;
        __syncthreads();
        row.for_each([&](float value, int index) {
            const uint64_t key = ranking_key(value, index);
            if (key >= low && key <= high) {
                atomicAdd(&histogram[(high - key) >> shift], 1);
            }
        });
        __syncthreads();
        const int count = histogram[threadIdx.x];
        const int before = scan_block(count).before;
        const bool holds_kth = before < k && k <= before + count;
        const uint64_t found =
            max_key_of_block(holds_kth ? (uint64_t)(k - before) << 32 | threadIdx.x : 0);
        const bool all_kept = __syncthreads_or(holds_kth && k == before + count);
        k = (int)(found >> 32);
        high -= (uint64_t)(uint32_t)found << shift;
        low = high - min(high - low, ((uint64_t)1 << shift) - 1);
        if (all_kept) {
            return {value_of_key(low), (int)min(~(uint32_t)low, (uint32_t)INT32_MAX - 1) + 1};
        }
    }
}

HX_DEVICE int draw_from_logits(const hx_sample_logits_args &args, const Row<true> &row,
                               uint64_t thread_best) {
    const int top_k = setting(args.top_k, 0);
    Prefix prefix;
    if (top_k > 0 && top_k < row.length) {
        const bool each_thread_counts = top_k <= THREADS && row.length >= 4 * THREADS;
        const float least =
            each_thread_counts ? value_of_key(~max_key_of_block(~thread_best)) : -INFINITY;
        prefix = best_tokens(row, top_k, ranking_key(least, row.length));
    }
    const Weighed weighed = weigh(row, prefix, threadIdx.x, THREADS);
    const float p = setting(args.top_p, 1.0F);
    return draw_kept(row, prefix, weighed, p >= 1 ? INFINITY : p * weighed.sums.total,
                     fminf(setting(args.min_p, 0.0F), 1),
                     {hx_random_row_key(&args.random, blockIdx.x), 0});
}

__global__ void __launch_bounds__(THREADS)
    logits_kernel(const __grid_constant__ Logits job, uint64_t *clock) {
    const hx_sample_logits_args &args = job.args;
    await_inputs(job, clock);
    Row<true> row = {row_start(args.logits, args.row_stride), (int)args.vocabulary};
    const float temperature = setting(args.temperature, 1.0F);
    const bool greedy =
        !(temperature > 0) || !(setting(args.top_p, 1.0F) > 0) || setting(args.top_k, 0) == 1;
    if (args.history_length > 0) {
        row.values = penalize(job, row);
    }
    const Survey own = survey(row);
    const uint64_t best = max_key_of_block(own.best);
    row.top = value_of_key(best);
    row.sharpness = fminf(fmaxf(LOG2_E / temperature, 1e-30F), 1e30F); /* so no mass is NaN */

    int token = index_of_key(best);
    if (__syncthreads_or(own.damaged) || row.top == -INFINITY) {
        token = -1;
    } else if (!greedy) {
        token = draw_from_logits(args, row, own.best);
    }
    if (threadIdx.x == 0) {
        args.tokens[blockIdx.x] = token;
    }
}

} // namespace

hx_status sample_top_p(hx_queue *queue, const hx_sample_top_p_args *args) {
    HX_TRY(hx_queue_claim(queue, &queue->workspace));
    return launch(queue, top_p_kernel, {args->rows, THREADS}, *args);
}

hx_status sample_logits(hx_queue *queue, const hx_sample_logits_args *args) {
    Logits job = {*args, (int)hx_round_up(args->vocabulary, 4)};
    hx_arena arena = queue->workspace;
    if (args->history_length > 0) {
        job.penalized = HX_ARENA_ARRAY(&arena, float, args->rows *job.padded_length);
        job.counters = HX_ARENA_ARRAY(&arena, int, args->rows *job.padded_length);
    }
    HX_TRY(hx_queue_claim(queue, &arena));
    return launch(queue, logits_kernel, {args->rows, THREADS}, job);
}

} // namespace hx
