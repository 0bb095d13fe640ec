/* Routing: one warp for each token, which picks the experts best first. */
#include "kernel/cuda/launch.cuh"
#include "kernel/cuda/ranking.cuh"

namespace hx {
namespace {

constexpr int WARPS = 4;
constexpr int HELD = 4; /* logits that a lane keeps in registers; it reads any others again */

/* A token's logits. Their keys order by logit and then by lower id. */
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

HX_DEVICE float softmax_total(const Candidates &candidates, float top) {
    float total = 0;
    candidates.for_each(
        [&](uint32_t order, int) { total += raw_score(HX_SCORING_SOFTMAX, order, top); });
    return sum_lanes(total);
}

/* What a token's scores are divided by. */
HX_DEVICE float total_of(const hx_route_args &args, const Candidates &candidates, float top,
                         float picked_total) {
    return args.renormalize                     ? picked_total
           : args.scoring == HX_SCORING_SOFTMAX ? softmax_total(candidates, top)
                                                : 1;
}

HX_DEVICE float weight_of(const hx_route_args &args, float score, float total) {
    return total > 0 ? score / total * args.weight_scale : 0;
}

/* The usual case: all logits are held, each pick has a lane, and no pick ties with another expert.
 * A round then needs only the next lower logit, which is one reduction. Gives false on a tie. */
HX_DEVICE bool route_distinct(const hx_route_args &args, const Candidates &candidates, int32_t *ids,
                              float *weights) {
    const int top_k = (int)args.top_k;
    uint32_t limit = UINT32_MAX;
    uint32_t own = 0;
    int slots[HELD] = {};
#pragma unroll 1
    for (int slot = 0; slot < top_k; slot++) {
        uint32_t best = 0;
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            const bool left = candidates.held[i] < limit;
            slots[i] = left ? slot : slots[i];
            best = max(best, left ? candidates.held[i] : 0);
        }
        limit = __reduce_max_sync(ALL_LANES, best);
        own = slot == lane_id() ? limit : own;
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
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        if (candidates.held[i] >= limit) {
            ids[slots[i]] = lane_id() + i * WARP;
        }
    }
    const float total = total_of(args, candidates, top, sum_lanes(score));
    if (own) {
        weights[lane_id()] = weight_of(args, score, total);
    }
    return true;
}

HX_DEVICE void route_any(const hx_route_args &args, const Candidates &candidates, int32_t *ids,
                         float *weights) {
    const int top_k = (int)args.top_k;

    /* Each lane keeps one pick of every 32. The last ones wait in registers for the total. */
    uint64_t pick = candidates.best_below(UINT64_MAX);
    const float top = value_of_key(pick);
    float score = 0;
    float picked_total = 0;
    int slot = lane_id();
    for (;; slot += WARP) {
        uint64_t own = 0;
        for (int i = slot - lane_id(); i < min(top_k, slot - lane_id() + WARP); i++) {
            pick = i == 0 ? pick : candidates.best_below(pick);
            own = i == slot ? pick : own;
        }
        score = raw_score(args.scoring, (uint32_t)(own >> 32), top);
        picked_total += sum_lanes(score);
        if (own) {
            ids[slot] = index_of_key(own);
        }
        if (slot - lane_id() + WARP >= top_k) {
            break;
        }
        weights[slot] = score;
    }

    const float total = total_of(args, candidates, top, picked_total);
    for (int i = lane_id(); i < top_k; i += WARP) {
        weights[i] = weight_of(args, i == slot ? score : weights[i], total);
    }
}

/* Keeps the compiler from working an address out again at each use. */
template <typename T>
HX_DEVICE T *settled(T *address) {
    asm volatile("" : "+l"(address));
    __builtin_assume(__isGlobal(address));
    return address;
}

__global__ void __launch_bounds__(WARPS *WARP)
    route_kernel(const __grid_constant__ hx_route_args args, uint64_t *clock) {
    const int64_t token = blockIdx.x * WARPS + warp_id();
    const float *logits = settled(args.logits + token * args.experts);
    int32_t *ids = settled(args.expert_ids + token * args.top_k);
    float *weights = settled(args.slot_weights + token * args.top_k);
    const bool usual = args.experts <= HELD * WARP && args.top_k <= WARP;
    await_inputs(args, clock);
    if (token >= args.tokens) {
        return;
    }
    const Candidates candidates(logits, (int)args.experts);
    if (!usual || !route_distinct(args, candidates, ids, weights)) {
        route_any(args, candidates, ids, weights);
    }
}

} // namespace

hx_status route(hx_queue *queue, const hx_route_args *args) {
    return launch(queue, route_kernel, {hx_ceil_div(args->tokens, WARPS), WARPS * WARP}, *args);
}

} // namespace hx
