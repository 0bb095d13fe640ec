/* Routing, with a warp for each token. */
#include "kernel/cuda/launch.cuh"
#include "kernel/cuda/routing/route.cuh"

namespace hx {
namespace {

constexpr int WARPS = 4;

__global__ void __launch_bounds__(WARPS *WARP, 4)
    route_kernel(const __grid_constant__ hx_route_args args, uint64_t *clock) {
    extern __shared__ float keys[];
    const int64_t token = blockIdx.x * WARPS + warp_id();
    const float *logits = args.logits + token * args.experts;
    int32_t *ids = args.expert_ids + token * args.top_k;
    float *weights = args.slot_weights + token * args.top_k;
    compute_now(logits, ids, weights);
    pdl_wait(args, clock);
    if (token < args.tokens) {
        route_token(args, logits, keys + warp_id() * args.experts, ids, weights);
    }
}

} // namespace

hx_status route(hx_queue *queue, const hx_route_args *args) {
    const size_t key_bytes = hx_ranks_by_score(args) ? WARPS * args->experts * sizeof(float) : 0;
    return launch(queue, route_kernel, {hx_ceil_div(args->tokens, WARPS), WARPS * WARP, key_bytes},
                  *args);
}

} // namespace hx
