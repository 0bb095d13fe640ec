/* Routing: one warp for each token, which picks the experts best first. */
#include "kernel/cuda/launch.cuh"
#include "kernel/cuda/ranking.cuh"

namespace hx {
namespace {

constexpr int WARPS = 4;
constexpr int HELD = 4; /* logits that a lane keeps in registers; it reads any others again */

/* A token's logits, as keys that order by logit and then by lower id. */
struct Candidates {
    const float *logits;
    int experts;
    uint64_t held[HELD];

    HX_DEVICE uint64_t read(int expert) const {
        const float logit = fmaxf(logits[min(expert, experts - 1)], -INFINITY); /* drops NaN */
        return expert < experts ? ranking_key(logit, expert) : 0;
    }

    HX_DEVICE Candidates(const float *logits, int experts) : logits(logits), experts(experts) {
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            held[i] = read(lane_id() + i * WARP);
        }
    }

    template <typename Visit>
    HX_DEVICE void for_each(Visit visit) const {
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            visit(held[i]);
        }
        for (int expert = lane_id() + HELD * WARP; expert < experts; expert += WARP) {
            visit(read(expert));
        }
    }

    HX_DEVICE uint64_t best_below(uint64_t limit) const {
        uint64_t best = 0;
        for_each([&](uint64_t key) { best = key < limit && key > best ? key : best; });
        return max_key_of_warp(best);
    }
};

/* A score before softmax's division. */
HX_DEVICE float raw_score(hx_scoring scoring, float logit, float top) {
    if (logit == -INFINITY) {
        return 0;
    }
    if (scoring == HX_SCORING_SIGMOID) {
        return 1 / (1 + expf(-logit));
    }
    return logit == top ? 1 : expf(logit - top);
}

HX_DEVICE float softmax_total(const Candidates &candidates, float top) {
    float total = 0;
    candidates.for_each([&](uint64_t key) {
        total += key ? raw_score(HX_SCORING_SOFTMAX, value_of_key(key), top) : 0;
    });
    return sum_lanes(total);
}

__global__ void __launch_bounds__(WARPS *WARP)
    route_kernel(const __grid_constant__ hx_route_args args, uint64_t *clock) {
    const int64_t token = blockIdx.x * WARPS + warp_id();
    await_inputs(args, clock);
    if (token >= args.tokens) {
        return;
    }
    const Candidates candidates(args.logits + token * args.experts, (int)args.experts);
    const int top_k = (int)args.top_k;
    int32_t *ids = args.expert_ids + token * top_k;
    float *weights = args.slot_weights + token * top_k;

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
        score = own ? raw_score(args.scoring, value_of_key(own), top) : 0;
        picked_total += sum_lanes(score);
        if (own) {
            ids[slot] = index_of_key(own);
        }
        if (slot - lane_id() + WARP >= top_k) {
            break;
        }
        weights[slot] = score;
    }

    const float total = args.renormalize                     ? picked_total
                        : args.scoring == HX_SCORING_SOFTMAX ? softmax_total(candidates, top)
                                                             : 1;
    for (int i = lane_id(); i < top_k; i += WARP) {
        weights[i] = total > 0 ? (i == slot ? score : weights[i]) / total * args.weight_scale : 0;
    }
}

} // namespace

hx_status route(hx_queue *queue, const hx_route_args *args) {
    return launch(queue, route_kernel, {hx_ceil_div(args->tokens, WARPS), WARPS * WARP}, *args);
}

} // namespace hx
