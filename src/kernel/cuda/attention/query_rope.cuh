/* RMSNorm and RoPE of the queries, as a prefill kernel loads them. They are most of what RoPE would
 * otherwise read and write. */
#ifndef HX_KERNEL_CUDA_ATTENTION_QUERY_ROPE_CUH
#define HX_KERNEL_CUDA_ATTENTION_QUERY_ROPE_CUH

#include "kernel/cuda/attention/tiles.cuh"
#include "kernel/cuda/rope/rope.cuh"

namespace hx {

/* The loaders of a row take its quads in turns, so both values of any pair are in one lane. */
class QueryRope {
    static constexpr int SIZE = MOST_FUSED_ROTARY_DIM;
    static constexpr int QUADS = SIZE / 4 / ROW_LOADERS, PAIRS = 2 * QUADS;

    const FusedRope &rope;
    Quad weights[QUADS];
    uint64_t speeds[PAIRS];
    float2 turns[PAIRS];

    static HX_DEVICE int column_of(int value) {
        return 4 * (value / 4 * ROW_LOADERS + lane_id() % ROW_LOADERS) + value % 4;
    }

  public:
    HX_DEVICE explicit QueryRope(const FusedRope &rope) : rope(rope) {
#pragma unroll
        for (int i = 0; i < QUADS; i++) {
            weights[i] = rope.q_norm.weight
                             ? load_aligned_quad(rope.q_norm.weight, HX_F32, column_of(4 * i))
                             : Quad{1, 1, 1, 1};
        }
#pragma unroll
        for (int i = 0; i < PAIRS; i++) {
            speeds[i] = rope.speeds[rope.neox ? column_of(i) : column_of(2 * i) / 2];
        }
    }

    /* The hardware's sine is good to 2^-21, and the queries are about to become F16. */
    HX_DEVICE void go_to(int position) {
        constexpr float TWO_PI = 6.28318530717958648F;
        const float magnitude = rope.magnitude * hx_query_gain(rope.temperature, position);
#pragma unroll
        for (int i = 0; i < PAIRS; i++) {
            const float angle = TWO_PI * hx_rope_turns(speeds[i], position);
            turns[i] = {__cosf(angle) * magnitude, __sinf(angle) * magnitude};
        }
    }

    /* Whole warps call this. */
    HX_DEVICE void apply(Quad (&head)[QUADS]) const {
        float squares = 0;
#pragma unroll
        for (const Quad &quad : head) {
            squares = dot(quad, quad, squares);
        }
        const float factor = norm_factor(rope.q_norm, sum_lanes(squares, ROW_LOADERS), SIZE);
#pragma unroll
        for (int i = 0; i < QUADS; i++) {
            head[i] = head[i] * weights[i] * factor;
        }
        if (rope.neox) {
#pragma unroll
            for (int i = 0; i < PAIRS; i++) {
                rotate_pair(head[i / 4].at[i % 4], head[QUADS / 2 + i / 4].at[i % 4], turns[i]);
            }
        } else {
#pragma unroll
            for (int i = 0; i < PAIRS; i++) {
                rotate_pair(head[i / 2].at[i % 2 * 2], head[i / 2].at[i % 2 * 2 + 1], turns[i]);
            }
        }
    }
};

} // namespace hx

#endif
