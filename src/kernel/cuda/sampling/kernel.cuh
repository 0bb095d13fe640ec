/* Rejection sampling, without sorting, by one team of threads for each row.
 *
 * Every filter keeps a prefix of the ranking. So draw a token from a longer prefix, and accept it
 * if the mass ranked before it shows that it is kept. If not, all kept tokens rank before it, and
 * the pass that weighed them has prepared the next draw. For p = 0.9 that is 1.1 rounds. */
#ifndef HX_KERNEL_CUDA_SAMPLING_KERNEL_CUH
#define HX_KERNEL_CUDA_SAMPLING_KERNEL_CUH

#include "kernel/cuda/launch.cuh"
#include "kernel/cuda/sampling/team.cuh"
#include "kernel/random.h"

namespace hx {

struct LogitsJob {
    hx_sample_logits_args args;
    int padded_length;
    float *penalized; /* [rows, padded_length], and as many counters, if there is a history */
    int *counters;
};

/* Whether to give rows of this length to clusters, and the kernels that do. */
bool suits_clusters(const Gpu &gpu, int64_t vocabulary);
hx_status sample_by_clusters(hx_queue *queue, const hx_sample_top_p_args &args);
hx_status sample_by_clusters(hx_queue *queue, const LogitsJob &job);

/* The tokens that rank before a given one. */
struct Prefix {
    float value = -INFINITY;
    int index = INT32_MAX;

    HX_DEVICE bool holds(float other_value, int other_index) const {
        return (other_value > value) | ((other_value == value) & (other_index < index));
    }
};

/* The values of a row, and how one becomes a mass: as it is, or through the softmax. */
template <typename Team, bool LOGITS>
struct Row {
    typename Team::Values values;
    float top;       /* the best logit */
    float sharpness; /* log2(e) / temperature */

    HX_DEVICE Row(const float *rows, int64_t row_stride, int length)
        : values(rows + Team::row() * (row_stride >> 2), length, LOGITS ? -INFINITY : 0) {}

    HX_DEVICE float mass(float value) const {
        return LOGITS ? fast_exp2((value - top) * sharpness) : value;
    }

    HX_DEVICE Quad masses(Quad quad, int first, Prefix prefix) const {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float whole = mass(quad.at[i]);
            quad.at[i] = prefix.holds(quad.at[i], first + i) ? whole : 0;
        }
        return quad;
    }
};

HX_DEVICE float sum_of(const Quad &quad) {
    return (quad.at[0] + quad.at[1]) + (quad.at[2] + quad.at[3]);
}

HX_DEVICE float max_or_nan(const Quad &quad) {
    return max_or_nan(max_or_nan(quad.at[0], quad.at[1]), max_or_nan(quad.at[2], quad.at[3]));
}

/* ---- The first pass ------------------------------------------------------------------------- */

/* What it finds among the tokens of a thread, or of a warp. */
struct Survey {
    uint64_t best; /* a key, whose value is infinity if any is not allowed */
    float sum;     /* of probabilities */
    float floor;   /* of logits: enough of them reach it to fill top-k */
};

template <typename Team, bool LOGITS>
HX_DEVICE Survey survey(const Row<Team, LOGITS> &row) {
    float best = -INFINITY;
    float least = 0;
    float sum = 0;
    int best_run = 0;
    for_each_run(row.values, [&](const Quad &quad, int first) {
        const float largest = max_or_nan(quad);
        best_run = largest > best ? first : best_run;
        best = max_or_nan(best, largest);
        if constexpr (!LOGITS) {
            least =
                fminf(least, fminf(fminf(quad.at[0], quad.at[1]), fminf(quad.at[2], quad.at[3])));
            sum += sum_of(quad);
        }
    });
    const Quad quad = row.values.quad(threadIdx.x, best_run / (4 * Team::THREADS));
    const int place = quad.at[0] == best ? 0 : quad.at[1] == best ? 1 : quad.at[2] == best ? 2 : 3;
    return {ranking_key(least < 0 ? INFINITY : fminf(best, INFINITY), best_run + place), sum};
}

template <typename Team>
HX_DEVICE uint64_t best_of(const OfWarps<Team, Survey> &warps) {
    uint64_t best = 0;
    for (const Survey &warp : warps.at) {
        best = max(best, warp.best);
    }
    return max_key_of_warp(best);
}

/* ---- Drawing -------------------------------------------------------------------------------- */

/* Masses to choose among, COUNT in each lane of a warp. */
template <int COUNT>
struct Choice {
    float masses[COUNT];
    Scanned<float> sums;

    HX_DEVICE explicit Choice(const float (&own)[COUNT]) {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            sum += masses[i] = own[i];
        }
        sums = scan_warp(sum);
    }

    /* One with mass, in proportion to it: the last that starts at or before the draw. */
    HX_DEVICE int pick(float uniform) const {
        float before = sums.before;
        int last = 0;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            last = masses[i] > 0 && before <= uniform * sums.total ? lane_id() * COUNT + i : last;
            before += masses[i];
        }
        return __reduce_max_sync(ALL_LANES, last);
    }
};

/* The mass of a prefix, by threads of this warp and by warps of the team. */
template <typename Team>
struct Weighed {
    Choice<1> threads;
    Choice<Team::WARPS / WARP> warps;

    HX_DEVICE float total() const {
        return warps.sums.total;
    }
};

template <typename Team, bool LOGITS>
HX_DEVICE Weighed<Team> weigh(Team &team, const Row<Team, LOGITS> &row, Prefix prefix) {
    float sum = 0;
    for_each_run(row.values, [&](const Quad &quad, int first) {
        sum += sum_of(row.masses(quad, first, prefix));
    });
    const Choice<1> threads({sum});
    return {threads, Choice(exchange(team, threads.sums.total).at)};
}

/* A round's random numbers, which the lanes work out side by side. */
struct Uniforms {
    enum Use { FOR_WARP, FOR_THREAD, FOR_SHARE, FOR_TOKEN, USES };
    float own;

    HX_DEVICE Uniforms(uint64_t row_key, int round)
        : own((float)hx_random_uniform(row_key, round * USES + lane_id())) {}

    HX_DEVICE float operator[](Use use) const {
        return __shfl_sync(ALL_LANES, own, use);
    }
};

/* Draws a key among the tokens of one thread of this warp, whose runs the lanes share out. */
template <typename Team, bool LOGITS>
HX_DEVICE uint64_t draw_from_thread(const Row<Team, LOGITS> &row, Prefix prefix, int thread,
                                    Uniforms uniforms) {
    const auto for_share = [&](auto visit) {
#pragma unroll 1
        for (int turn = lane_id(); turn < row.values.turns; turn += WARP) {
            const Quad quad = row.values.quad(thread, turn);
            const int first = Team::first_token(thread, turn);
            visit(quad, row.masses(quad, first, prefix), first);
        }
    };
    float share = 0;
    for_share([&](const Quad &, const Quad &masses, int) { share += sum_of(masses); });
    float remaining = uniforms[Uniforms::FOR_TOKEN] * share;
    Prefix drawn;
    for_share([&](const Quad &quad, const Quad &masses, int first) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            drawn = remaining >= 0 && masses.at[i] > 0 ? Prefix{quad.at[i], first + i} : drawn;
            remaining -= masses.at[i];
        }
    });
    return __shfl_sync(ALL_LANES, ranking_key(drawn.value, drawn.index),
                       Choice<1>({share}).pick(uniforms[Uniforms::FOR_SHARE]));
}

/* Draws among the tokens of `prefix` that have at most `mass_limit` ranked before them and at
 * least `least_mass` of their own. The best token must be one of them. */
template <typename Team, bool LOGITS>
HX_DEVICE int draw_kept(Team &team, const Row<Team, LOGITS> &row, Prefix prefix,
                        Weighed<Team> weighed, float mass_limit, float least_mass,
                        uint64_t row_key) {
    for (int round = 0;; round++) {
        const Uniforms uniforms(row_key, round);
        const int lane = weighed.threads.pick(uniforms[Uniforms::FOR_THREAD]);
        uint64_t key = 0;
        if (weighed.warps.pick(uniforms[Uniforms::FOR_WARP]) == team.member() / WARP) {
            key = draw_from_thread(row, prefix, warp_id() * WARP + lane, uniforms);
        }
        key = broadcast(team, key);
        prefix = {value_of_key(key), index_of_key(key)};
        const float mass = row.mass(prefix.value);
        const bool heavy_enough = !(mass < least_mass);
        if (heavy_enough && weighed.total() - mass <= mass_limit) {
            return prefix.index; /* kept even if it ranks last */
        }
        weighed = weigh(team, row, prefix);
        if ((heavy_enough && weighed.total() <= mass_limit) || !(weighed.total() > 0)) {
            return prefix.index;
        }
    }
}

template <typename Team>
HX_DEVICE void sample_row(const hx_sample_top_p_args &args, uint64_t *clock) {
    Team team;
    pdl_wait(args, clock);
    const Row<Team, false> row(args.probabilities, args.row_stride, (int)args.vocabulary);
    const float p = args.top_p[team.row()];
    const uint64_t row_key = hx_random_row_key(&args.random, team.row());
    row.values.await();

    const Survey own = survey(row);
    const Choice<1> threads({own.sum});
    const auto warps = exchange(team, Survey{max_key_of_warp(own.best), threads.sums.total});
    const uint64_t best = best_of(warps);
    float sums[warps.COUNT];
    for (int i = 0; i < warps.COUNT; i++) {
        sums[i] = warps.at[i].sum;
    }

    int token = index_of_key(best);
    if (value_of_key(best) == 0 || value_of_key(best) == INFINITY) {
        token = -1;
    } else if (p >= fminf(value_of_key(best), 1)) {
        token =
            draw_kept(team, row, {}, {threads, Choice(sums)}, p >= 1 ? INFINITY : p, 0, row_key);
    }
    if (team.member() == 0) {
        args.tokens[team.row()] = token;
    }
}

/* ---- From logits ---------------------------------------------------------------------------- */

template <typename T>
HX_DEVICE T setting(const T *values, int row, T fallback) {
    return values ? values[row] : fallback;
}

/* Each block sees to its own tokens. Only the counters of the history's tokens are touched. */
template <typename Values>
HX_DEVICE void penalize(const LogitsJob &job, Values &values, int row) {
    const hx_sample_logits_args &args = job.args;
    const float repetition = setting(args.repetition_penalty, row, 0.0F);
    const float presence = setting(args.presence_penalty, row, 0.0F);
    const float frequency = setting(args.frequency_penalty, row, 0.0F);
    int *counters = job.counters + (int64_t)row * job.padded_length;
    const auto for_history = [&](auto visit) {
#pragma unroll 1
        for (int i = threadIdx.x; i < args.history_length; i += blockDim.x) {
            const int token = args.history[row * args.history_length + i];
            if (token >= 0 && token < args.vocabulary && values.find(token)) {
                visit(token);
            }
        }
        __syncthreads();
    };
    values.make_writable(job.penalized + (int64_t)row * job.padded_length);
    for_history([&](int token) { counters[token] = 0; });
    for_history([&](int token) { atomicAdd(&counters[token], 1); });
    for_history([&](int token) {
        if (const int count = atomicExch(&counters[token], 0)) {
            float logit = *values.find(token);
            if (repetition > 0) {
                logit = logit > 0 ? logit / repetition : logit * repetition;
            }
            *values.find(token) = logit - presence - (float)count * frequency;
        }
    });
}

/* A value that at least `count` tokens of this warp reach, from the best key of each thread. */
HX_DEVICE float floor_of_warp(uint64_t best, int count) {
    const uint32_t lowest = ranking_order(-INFINITY);
    uint32_t own = count <= WARP ? (uint32_t)(best >> 32) : lowest;
    for (int dropped = 1; dropped < min(count, WARP); dropped++) {
        own = own == __reduce_max_sync(ALL_LANES, own) ? lowest : own;
    }
    return value_of_order(__reduce_max_sync(ALL_LANES, own));
}

template <typename Team>
HX_DEVICE float floor_of(const OfWarps<Team, Survey> &warps) {
    float floor = INFINITY;
    for (const Survey &warp : warps.at) {
        floor = fminf(floor, warp.floor);
    }
    return value_of_order(__reduce_min_sync(ALL_LANES, ranking_order(floor)));
}

/* How many keys from `low` to `high` fall in this thread's bucket; the first has the highest. */
template <typename Team>
HX_DEVICE int count_bucket(Team &team, const Row<Team, true> &row, uint64_t low, uint64_t high,
                           int shift) {
    int *histogram = team.histogram();
    for (int block = 0; block < Team::BLOCKS; block++) {
        histogram[block * Team::BLOCK_THREADS + threadIdx.x] = 0;
    }
    __syncthreads();
    const float least = value_of_key(low);
    for_each_run(row.values, [&](Quad quad, int first) {
        if (max_or_nan(quad) < least) {
            return;
        }
#pragma unroll 1
        for (int index = first; index < first + 4; index++) {
            const uint64_t key = ranking_key(quad.at[0], index);
            if (key >= low && key <= high) {
                atomicAdd(&histogram[(high - key) >> shift], 1);
            }
            quad = {quad.at[1], quad.at[2], quad.at[3]};
        }
    });
    return team.bucket_total();
}

/* The best `k` tokens, by a radix select over the keys. At least k reach `floor`, which keeps most
 * tokens away from the histogram. */
template <typename Team>
HX_DEVICE Prefix best_tokens(Team &team, const Row<Team, true> &row, int k, float floor) {
    uint64_t low = ranking_key(floor, INT32_MAX);
    uint64_t high = ranking_key(row.top, 0);
    for (;;) {
        /* The k-th best of those left lies in [low, high]. */
        const int shift = max(__clzll(Team::THREADS - 1) - __clzll(high - low), 0);
        const int count = count_bucket(team, row, low, high, shift);
        const int wanted = k - count_before(team, count);
        const uint32_t verdict = 2 * team.member() + (wanted == count);
        const uint64_t found = broadcast(
            team,
            max_key_of_warp(wanted > 0 && wanted <= count ? (uint64_t)wanted << 32 | verdict : 0));
        k = (int)(found >> 32);
        high -= (uint64_t)((uint32_t)found / 2) << shift;
        low = high - min(high - low, ((uint64_t)1 << shift) - 1);
        if (found % 2) { /* the whole bucket is kept */
            return {value_of_key(low), (int)min(~(uint32_t)low, (uint32_t)INT32_MAX - 1) + 1};
        }
    }
}

template <typename Team>
HX_DEVICE void sample_row(const LogitsJob &job, uint64_t *clock) {
    const hx_sample_logits_args &args = job.args;
    Team team;
    pdl_wait(job, clock);
    Row<Team, true> row(args.logits, args.row_stride, (int)args.vocabulary);
    const float temperature = setting(args.temperature, team.row(), 1.0F);
    const float p = setting(args.top_p, team.row(), 1.0F);
    const float min_p = setting(args.min_p, team.row(), 0.0F);
    const int top_k = setting(args.top_k, team.row(), 0);
    const uint64_t row_key = hx_random_row_key(&args.random, team.row());
    const bool greedy = !(temperature > 0) || !(p > 0) || top_k == 1;
    const bool cuts = top_k > 0 && top_k < args.vocabulary;
    row.sharpness = fminf(fmaxf(LOG2_E / temperature, 1e-30F), 1e30F); /* so no mass is NaN */
    row.values.await();
    if (args.history_length > 0) {
        penalize(job, row.values, team.row());
    }

    const Survey own = survey(row);
    const float floor = floor_of_warp(own.best, cuts ? (top_k - 1) / Team::WARPS + 1 : 1);
    const auto warps = exchange(team, Survey{max_key_of_warp(own.best), 0, floor});
    const uint64_t best = best_of(warps);
    row.top = value_of_key(best);

    int token = index_of_key(best);
    if (isinf(row.top)) {
        token = -1;
    } else if (!greedy) {
        const Prefix prefix = cuts ? best_tokens(team, row, top_k, floor_of(warps)) : Prefix{};
        const Weighed<Team> weighed = weigh(team, row, prefix);
        token = draw_kept(team, row, prefix, weighed, p >= 1 ? INFINITY : p * weighed.total(),
                          fminf(min_p, 1), row_key);
    }
    if (team.member() == 0) {
        args.tokens[team.row()] = token;
    }
}

} // namespace hx

#endif
