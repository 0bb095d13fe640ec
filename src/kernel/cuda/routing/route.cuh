/* Routing one token on one warp, which picks the experts best first. */
#ifndef HX_KERNEL_CUDA_ROUTING_ROUTE_CUH
#define HX_KERNEL_CUDA_ROUTING_ROUTE_CUH

#include <float.h>

#include "kernel/cuda/ranking.cuh"
#include "kernel/shapes.h"

namespace hx {
namespace routing {

constexpr int FEW_HELD = 4, MANY_HELD = 8, MOST_HELD = 16;

/* A token's logits. Their keys order by logit and then by lower id. A lane keeps HELD of them in
 * registers, and reads any others again. */
template <int HELD>
struct Candidates {
    const float *logits;
    int experts;
    uint32_t held[HELD]; /* orders; 0 past the last expert */

    /* This lane's expert of the 32 from `first`. */
    HX_DEVICE uint32_t read(int first) const {
        const float *own = logits + lane_id();
        const bool exists = first + lane_id() < experts;
        const float logit = fmaxf(exists ? own[first] : 0, -INFINITY); /* drops NaN */
        return exists ? ranking_order(logit) : 0;
    }

    HX_DEVICE Candidates(const float *logits, int experts) : logits(logits), experts(experts) {
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            held[i] = read(i * WARP);
        }
    }

    template <typename Visit>
    HX_DEVICE void for_each(Visit visit) const {
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            visit(held[i], lane_id() + i * WARP);
        }
#pragma unroll 1
        for (int first = HELD * WARP; first < experts; first += WARP) {
            visit(read(first), first + lane_id());
        }
    }

    HX_DEVICE uint64_t best_below(uint64_t limit) const {
        uint64_t best = 0;
        for_each([&](uint32_t order, int expert) {
            const uint64_t key = key_of_order(order, expert);
            best = key < limit && key > best ? key : best;
        });
        return max_key_of_warp(best);
    }
};

/* A score before softmax's division. The order 0 stands for a NaN, and so scores 0. */
HX_DEVICE float raw_score(hx_scoring scoring, uint32_t order, float top) {
    const float logit = value_of_order(order);
    const bool sigmoid = scoring == HX_SCORING_SIGMOID;
    const float power = expf(sigmoid ? -logit : logit == top ? 0 : logit - top);
    const float score = sigmoid ? 1 / (1 + power) : power;
    return logit > -INFINITY ? score : 0;
}

template <int HELD>
HX_DEVICE float softmax_total(const Candidates<HELD> &candidates, float top) {
    float total = 0;
    candidates.for_each(
        [&](uint32_t order, int) { total += raw_score(HX_SCORING_SOFTMAX, order, top); });
    return sum_lanes(total);
}

/* What a token's scores are divided by. */
template <int HELD>
HX_DEVICE float total_of(const hx_route_args &args, const Candidates<HELD> &candidates, float top,
                         float picked_total) {
    return args.renormalize                     ? picked_total
           : args.scoring == HX_SCORING_SOFTMAX ? softmax_total(candidates, top)
                                                : 1;
}

HX_DEVICE float weight_of(const hx_route_args &args, float score, float total) {
    return total > 0 ? score / total * args.weight_scale : 0;
}

HX_DEVICE float scale_of(const hx_route_args &args, int expert) {
    return args.expert_scales ? args.expert_scales[expert] : 1;
}

/* The usual case: all logits are held, each pick has a lane, and no pick ties with another expert.
 * A round then needs only the next lower logit, which is one reduction. Gives false on a tie. */
template <int HELD>
HX_DEVICE bool route_distinct(const hx_route_args &args, const Candidates<HELD> &candidates,
                              int32_t *ids, float *weights) {
    const int top_k = (int)args.top_k;
    uint32_t limit = UINT32_MAX;
    uint32_t own = 0;
    int pairs[HELD] = {};
    float scales[HELD];
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        scales[i] = scale_of(args, min(lane_id() + i * WARP, candidates.experts - 1));
    }
#pragma unroll 1
    for (int pair = 0; pair < top_k; pair++) {
        uint32_t best = 0;
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            const bool left = candidates.held[i] < limit;
            pairs[i] = left ? pair : pairs[i];
            best = max(best, left ? candidates.held[i] : 0);
        }
        limit = __reduce_max_sync(ALL_LANES, best);
        own = pair == lane_id() ? limit : own;
    }
    int picks = 0;
    for (const uint32_t order : candidates.held) {
        picks += order >= limit;
    }
    if (__reduce_add_sync(ALL_LANES, picks) != top_k) {
        return false;
    }
    const float top = value_of_order(__shfl_sync(ALL_LANES, own, 0));
    const float score = raw_score(args.scoring, own, top);
    const float weight = weight_of(args, score, total_of(args, candidates, top, sum_lanes(score)));
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        const float picked = __shfl_sync(ALL_LANES, weight, pairs[i]);
        if (candidates.held[i] >= limit) {
            ids[pairs[i]] = lane_id() + i * WARP;
            weights[pairs[i]] = picked * scales[i];
        }
    }
    return true;
}

template <int HELD>
HX_DEVICE void route_any(const hx_route_args &args, const Candidates<HELD> &candidates,
                         int32_t *ids, float *weights) {
    const int top_k = (int)args.top_k;

    /* Each lane keeps one pick of every 32. The last ones wait in registers for the total. */
    uint64_t pick = candidates.best_below(UINT64_MAX);
    const float top = value_of_key(pick);
    float score = 0;
    float picked_total = 0;
    int pair = lane_id();
    for (;; pair += WARP) {
        uint64_t own = 0;
        for (int i = pair - lane_id(); i < min(top_k, pair - lane_id() + WARP); i++) {
            pick = i == 0 ? pick : candidates.best_below(pick);
            own = i == pair ? pick : own;
        }
        score = raw_score(args.scoring, (uint32_t)(own >> 32), top);
        picked_total += sum_lanes(score);
        if (own) {
            ids[pair] = index_of_key(own);
        }
        if (pair - lane_id() + WARP >= top_k) {
            break;
        }
        weights[pair] = score;
    }

    const float total = total_of(args, candidates, top, picked_total);
    for (int i = lane_id(); i < top_k; i += WARP) {
        weights[i] =
            weight_of(args, i == pair ? score : weights[i], total) * scale_of(args, ids[i]);
    }
}

template <int HELD>
HX_DEVICE void route_by_logit(const hx_route_args &args, const float *logits, int32_t *ids,
                              float *weights) {
    const bool usual = args.experts <= HELD * WARP && args.top_k <= WARP;
    const Candidates<HELD> candidates(logits, (int)args.experts);
    if (!usual || !route_distinct(args, candidates, ids, weights)) {
        route_any(args, candidates, ids, weights);
    }
}

/* ---- Ranking by score plus bias ------------------------------------------------------------- */

/* A lane finds the merit of one group, and then how many are better. */
HX_DEVICE void drop_worse_groups(const hx_route_args &args, float *keys) {
    const int groups = (int)args.groups, size = (int)args.experts / groups;
    float *own = keys + lane_id() * size;
    const int count = lane_id() < groups ? size : 0;
    float best = -INFINITY, second = -INFINITY;
    for (int i = 0; i < count; i++) {
        const float key = own[i];
        second = fmaxf(second, fminf(best, key));
        best = fmaxf(best, key);
    }
    const uint64_t rank =
        ranking_key(fmaxf(args.groups_by_best_two ? best + second : best, -INFINITY), lane_id());
    int better = 0;
    for (int group = 0; group < groups; group++) {
        better += __shfl_sync(ALL_LANES, rank, group) > rank;
    }
    const unsigned dropped = __ballot_sync(ALL_LANES, better >= args.groups_used);
    __syncwarp();
    for (int expert = lane_id(); expert < args.experts; expert += WARP) {
        keys[expert] = dropped >> expert / size & 1 ? -INFINITY : keys[expert];
    }
}

/* It is above -infinity, which is kept for the experts of dropped groups. */
HX_DEVICE float biased_score(float score, float bias) {
    return fmaxf(score + bias, -FLT_MAX);
}

template <int HELD>
HX_DEVICE void rank_by_score(const hx_route_args &args, const Candidates<HELD> &all, float top,
                             float total, float *keys) {
    all.for_each([&](uint32_t order, int expert) {
        if (expert < all.experts) {
            const float score = total > 0 ? raw_score(args.scoring, order, top) / total : 0;
            const float bias = args.selection_bias ? args.selection_bias[expert] : 0;
            keys[expert] = biased_score(score, bias);
        }
    });
    if (args.groups > 1) {
        __syncwarp();
        drop_worse_groups(args, keys);
    }
}

/* A lane writes every 32nd pair, and reads back only those. */
HX_DEVICE void route_by_score(const hx_route_args &args, const float *logits, float *keys,
                              int32_t *ids, float *weights) {
    const int experts = (int)args.experts, top_k = (int)args.top_k;
    const Candidates<MANY_HELD> all(logits, experts);
    const bool softmax = args.scoring == HX_SCORING_SOFTMAX;
    float top = softmax ? value_of_key(all.best_below(UINT64_MAX)) : 0;
    float total = softmax ? softmax_total(all, top) : 1;
    rank_by_score(args, all, top, total, keys);

    const Candidates<MANY_HELD> ranked(keys, experts);
    uint64_t pick = UINT64_MAX;
    for (int pair = 0; pair < top_k; pair++) {
        pick = ranked.best_below(pick);
        if (pair % WARP == lane_id()) {
            ids[pair] = index_of_key(pick);
        }
    }
    const auto logit_of = [&](int pair) { return fmaxf(logits[ids[pair]], -INFINITY); };
    const auto score_of = [&](int pair) {
        return raw_score(args.scoring, ranking_order(logit_of(pair)), top);
    };
    if (args.renormalize) {
        top = -INFINITY, total = 0;
        for (int pair = lane_id(); pair < top_k; pair += WARP) {
            top = fmaxf(top, logit_of(pair));
        }
        top = max_lanes(top);
        for (int pair = lane_id(); pair < top_k; pair += WARP) {
            total += score_of(pair);
        }
        total = sum_lanes(total);
    }
    for (int pair = lane_id(); pair < top_k; pair += WARP) {
        weights[pair] = weight_of(args, score_of(pair), total) * scale_of(args, ids[pair]);
    }
}

} // namespace routing

/* A whole warp calls this. The pointers may be to shared memory. `keys` is scratch for a float per
 * expert, which only ranking by score uses. */
HX_DEVICE void route_token(const hx_route_args &args, const float *logits, float *keys,
                           int32_t *ids, float *weights) {
    using namespace routing;
    if (hx_ranks_by_score(&args)) {
        route_by_score(args, logits, keys, ids, weights);
    } else if (args.experts <= FEW_HELD * WARP) {
        route_by_logit<FEW_HELD>(args, logits, ids, weights);
    } else if (args.experts <= MANY_HELD * WARP) {
        route_by_logit<MANY_HELD>(args, logits, ids, weights);
    } else {
        route_by_logit<MOST_HELD>(args, logits, ids, weights);
    }
}

} // namespace hx

#endif
