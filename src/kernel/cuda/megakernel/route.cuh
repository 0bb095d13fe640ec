/* Routing in the megakernel. One warp of a team routes, and publishes the ids and the weights. The
 * memory idles until the loaders know the ids, so where they can, they find them for themselves. */
#ifndef HX_KERNEL_CUDA_MEGAKERNEL_ROUTE_CUH
#define HX_KERNEL_CUDA_MEGAKERNEL_ROUTE_CUH

#include "kernel/cuda/megakernel/block.cuh"
#include "kernel/cuda/routing/route.cuh"

namespace hx {
namespace mega {

/* A lane's logits of every 32 from `first`. Those past the last expert repeat it. */
template <int COUNT>
HX_DEVICE void await_logits(Mail<float> (&logits)[COUNT], const float *row, int first,
                            int experts) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        logits[i].ask(row + min(first + i * WARP + lane_id(), experts - 1));
    }
    await(logits);
}

/* Takes the best experts, in order. Fails if there is a tie to settle. */
template <int HELD, bool BIASED>
HX_DEVICE bool pick_distinct(const Matmul &op) {
    const int experts = op.experts, top_k = op.top_k;
    float biases[HELD];
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        biases[i] = BIASED ? __ldg(op.selection_bias + min(i * WARP + lane_id(), experts - 1)) : 0;
    }
    Mail<float> logits[HELD];
    await_logits(logits, op.logits.row, 0, experts);
    uint32_t orders[HELD];
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        uint32_t order = ranking_order(fmaxf(logits[i].value, -INFINITY));
        if constexpr (BIASED) {
            order = ranking_order(
                routing::biased_score(routing::raw_score(HX_SCORING_SIGMOID, order, 0), biases[i]));
        }
        orders[i] = i * WARP + lane_id() < experts ? order : 0;
    }
    uint32_t limit = 0;
    bool falls = true; /* or there are too few distinct logits */
#pragma unroll 4
    for (int pair = 0; pair < top_k; pair++) {
        uint32_t best = 0; /* the orders below the limit wrap around, and become the largest */
#pragma unroll
        for (const uint32_t order : orders) {
            best = max(best, order - limit);
        }
        const uint32_t next = limit + __reduce_max_sync(ALL_LANES, best);
        falls &= pair == 0 || next < limit;
        limit = next;
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            if (orders[i] == limit) {
                control().ids[pair] = i * WARP + lane_id();
            }
        }
    }
    int picks = 0;
#pragma unroll
    for (const uint32_t order : orders) {
        picks += order >= limit;
    }
    return __reduce_add_sync(ALL_LANES, picks) == top_k && falls;
}

template <bool BIASED>
HX_DEVICE bool pick_distinct(const Matmul &op) {
    return op.experts <= 4 * WARP ? pick_distinct<4, BIASED>(op)
                                  : pick_distinct<MOST_PICKED_FROM / WARP, BIASED>(op);
}

template <Edition EDITION>
HX_DEVICE void learn_ids(const Matmul &op) {
    const int top_k = op.top_k;
    const bool is_biased = EDITION == Edition::SECOND && op.selection_bias;
    const bool has_picked =
        op.logits.row && (is_biased ? pick_distinct<true>(op) : pick_distinct<false>(op));
    __syncwarp();
    if (!has_picked) {
        Mail<float> id;
        id.ask(op.ids.row + min(lane_id(), top_k - 1));
        control().ids[lane_id()] = __float_as_int(await(id));
    }
    __syncwarp();
}

HX_DEVICE void route(const Route &op) {
    constexpr int AT_ONCE = 4;
    const int experts = (int)op.args.experts;
    int32_t *ids = shared_at<int32_t>(this_launch().layout.routing_at);
    float *weights = reinterpret_cast<float *>(ids + Control::MOST_PICKS);
    float *logits = weights + Control::MOST_PICKS;
#pragma unroll 1
    for (int first = 0; first < experts; first += AT_ONCE * WARP) {
        Mail<float> mail[AT_ONCE];
        await_logits(mail, op.logits.row, first, experts);
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            if (const int expert = first + i * WARP + lane_id(); expert < experts) {
                logits[expert] = mail[i].value;
            }
        }
    }
    __syncwarp();
    route_token(op.args, logits, logits + experts, ids, weights);
    __syncwarp();
    if (lane_id() < op.args.top_k) {
        publish(op.ids.row + lane_id(), __int_as_float(ids[lane_id()]));
        publish(op.weights.row + lane_id(), weights[lane_id()]);
    }
}

} // namespace mega
} // namespace hx

#endif
