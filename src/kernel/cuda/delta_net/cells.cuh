/* Gated DeltaNet's memory in registers, and its step for one token. */
#ifndef HX_KERNEL_CUDA_DELTA_NET_CELLS_CUH
#define HX_KERNEL_CUDA_DELTA_NET_CELLS_CUH

#include "kernel/cuda/delta_net/delta_net.cuh"

namespace hx {

/* A token's q, k and v after the convolution. */
using Mixed = float[HX_DELTA_PARTS][HX_DELTA_MAX_SIZE];

/* A lane's cells of the memory: four values of every few keys, where ROW_LANES lanes share a key.
 * Keys past the head's size are 0, as are their cells. */
template <int ROW_LANES>
struct Cells {
    static constexpr int WARP_VALUES = 4 * ROW_LANES, WARP_ROWS = WARP / ROW_LANES;
    static constexpr int LANE_ROWS = HX_DELTA_MAX_SIZE / WARP_ROWS;
    Quad rows[LANE_ROWS];

    static HX_DEVICE int first_value() {
        return warp_id() * WARP_VALUES + lane_id() % ROW_LANES * 4;
    }

    static HX_DEVICE Quad &stored(const hx_delta_run &run, int size, int i) {
        const int strip = first_value() / HX_DELTA_STRIP, key = lane_id() / ROW_LANES;
        float *first =
            run.memory + (strip * size + key) * HX_DELTA_STRIP + first_value() % HX_DELTA_STRIP;
        return *reinterpret_cast<Quad *>(first + i * WARP_ROWS * HX_DELTA_STRIP);
    }

    HX_DEVICE void load(const hx_delta_run &run, int size) {
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++) {
            rows[i] = i * WARP_ROWS < size && !run.fresh ? stored(run, size, i) : Quad{};
        }
    }

    HX_DEVICE void store(const hx_delta_run &run, int size) const {
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++) {
            if (i * WARP_ROWS < size) {
                stored(run, size, i) = rows[i];
            }
        }
    }

    /* The delta rule. Sums over the raw q and k come first, so that all share one round of
     * shuffles, and their lengths are divided out afterwards. Gives the lane's four outputs. */
    HX_DEVICE Quad step(const Mixed &mixed, int size, float decay, float beta) {
        float keys[LANE_ROWS];
        float qq = 0, kk = 0, qk = 0;
        Quad recalled = {}, answer = {};
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++) {
            const int row = i * WARP_ROWS + lane_id() / ROW_LANES;
            const float query = row < size ? mixed[HX_DELTA_Q][row] : 0;
            keys[i] = row < size ? mixed[HX_DELTA_K][row] : 0;
            qq += query * query, kk += keys[i] * keys[i], qk += query * keys[i];
            recalled = recalled + rows[i] * keys[i];
            answer = answer + rows[i] * query;
        }
        const float key_factor = rsqrtf(sum_rows<ROW_LANES>(kk) + HX_DELTA_EPSILON);
        const float query_factor =
            rsqrtf((sum_rows<ROW_LANES>(qq) + HX_DELTA_EPSILON) * (float)size);
        const Quad value = load_aligned_quad(mixed[HX_DELTA_V], HX_F32, first_value());
        const Quad change =
            (value + sum_rows<ROW_LANES>(recalled) * (-decay * key_factor)) * (beta * key_factor);
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++) {
            rows[i] = rows[i] * decay + change * keys[i];
        }
        return (sum_rows<ROW_LANES>(answer) * decay + change * sum_rows<ROW_LANES>(qk)) *
               query_factor;
    }
};

} // namespace hx

#endif
