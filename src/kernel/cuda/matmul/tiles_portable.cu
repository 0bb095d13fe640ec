/* The portable tier's tiles: each warp multiplies by itself, with mma.sync. */
#include "kernel/cuda/matmul/tiles_tensor.cuh"

namespace hx {
namespace {

struct WarpCores {

    static HX_DEVICE void publish_input() {}

    template <typename F, int PAIRS>
    static HX_DEVICE void multiply_step(Sums<PAIRS> &sums,
                                        const LaneWeights<F> (&weights)[LANE_ROWS],
                                        const char *input, int count) {
        constexpr int BATCH = (PAIRS / 8 + 3) / 4; /* a quarter of the pairs is skipped at a time */
#pragma unroll
        for (int fragment = 0; fragment < FRAGMENTS; fragment += 2) {
            uint32_t a[2][2][4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                make_fragment(a[i / 2][i % 2], weights, i % 2, fragment + i / 2);
            }
            const char *own = input + swizzled<PAIRS>(lane_id() % 8, 2 * fragment + lane_id() / 8);
#pragma unroll
            for (int first = 0; first < PAIRS / 8; first += BATCH) {
                if (first > 0 && 8 * first >= count) {
                    break;
                }
                uint32_t b[BATCH][4];
#pragma unroll
                for (int n = 0; n < BATCH; n++) {
                    load_matrices(b[n], own + (first + n) * 8 * 128);
                }
#pragma unroll
                for (int i = 0; i < 4 * BATCH; i++) {
                    const int k = i / (2 * BATCH), n = i / 2 % BATCH, half = i % 2;
                    multiply_add<false>(sums[half][first + n], a[k][half], b[n][2 * k],
                                        b[n][2 * k + 1]);
                }
            }
        }
    }
};

} // namespace

hx_status multiply_by_warps(hx_queue *queue, const Tiled &job, hx_type type) {
    return launch_type<WarpCores>(queue, job, type);
}

} // namespace hx
