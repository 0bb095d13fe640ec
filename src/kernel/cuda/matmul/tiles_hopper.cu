/* The Hopper tier's tiles: the block is one warpgroup, which turns its next weights into F16 while
 * the tensor cores multiply the last. */
#include "kernel/cuda/matmul/tiles_tensor.cuh"
#include "kernel/cuda/wgmma.cuh"

namespace hx {
namespace {

struct WarpgroupCores {

    static HX_DEVICE void publish_input() {
        fence_async_proxy();
    }

    template <typename F, int PAIRS, int WIDTH>
    static HX_DEVICE void multiply_width(Sums<PAIRS> &sums,
                                         const LaneWeights<F> (&weights)[LANE_ROWS],
                                         const char *input) {
        const uint64_t b = wgmma::describe(input);
        uint32_t a[2][2][4];
        wgmma::pin(sums);
#pragma unroll
        for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
            auto &own = a[fragment % 2];
            make_fragment(own[0], weights, 0, fragment);
            make_fragment(own[1], weights, 1, fragment);
            const int offset = swizzled<PAIRS>(0, 2 * fragment) / 16;
            wgmma::begin();
            wgmma::multiply<WIDTH>(sums[0], own[0], b + offset);
            wgmma::multiply<WIDTH>(sums[1], own[1], b + offset);
            wgmma::commit();
            wgmma::await<1>();
        }
        wgmma::await<0>();
        wgmma::pin(sums);
    }

    template <typename F, int PAIRS>
    static HX_DEVICE void multiply_step(Sums<PAIRS> &sums,
                                        const LaneWeights<F> (&weights)[LANE_ROWS],
                                        const char *input, int count) {
        if (PAIRS == NARROW_TILE || count <= NARROW_TILE) {
            multiply_width<F, PAIRS, NARROW_TILE>(sums, weights, input);
        } else {
            multiply_width<F, PAIRS, PAIRS>(sums, weights, input);
        }
    }
};

} // namespace

hx_status multiply_by_warpgroups(hx_queue *queue, const Tiled &job, hx_type type) {
    return launch_type<WarpgroupCores>(queue, job, type);
}

} // namespace hx
