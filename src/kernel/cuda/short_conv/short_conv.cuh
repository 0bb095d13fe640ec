/* What the kernels that begin with a short convolution share. A thread takes four columns. */
#ifndef HX_KERNEL_CUDA_SHORT_CONV_SHORT_CONV_CUH
#define HX_KERNEL_CUDA_SHORT_CONV_SHORT_CONV_CUH

#include "kernel/cuda/launch.cuh"
#include "kernel/cuda/values.cuh"

namespace hx {

/* Bypasses L1, which before the PDL wait may hold what an earlier kernel left there. */
HX_DEVICE Quad load_fresh_quad(const float *values) {
    return bit_cast<Quad>(__ldcg(reinterpret_cast<const float4 *>(values)));
}

HX_DEVICE Quad &quad_at(float *values) {
    return *reinterpret_cast<Quad *>(values);
}

HX_DEVICE Quad load_input(const hx_conv_batch &batch, const hx_short_conv &conv,
                          const hx_conv_token &token, int lag, int column) {
    const float *row = hx_conv_input(&batch, &conv, token, lag);
    return row ? load_fresh_quad(row + column) : Quad{};
}

/* In decode, only one thread reads its columns of a history, so it can also write them. */
HX_SHARED bool keeps_own_history(const hx_conv_batch &batch) {
    return batch.tokens == batch.sequences && !batch.checkpoint_indices;
}

/* Otherwise this follows the kernel that reads them. */
hx_status keep_history(hx_queue *queue, const hx_conv_batch &batch, const hx_short_conv &conv);

/* All three go by lag. Each of `more_taps` is added to the taps of all four columns. */
HX_DEVICE Quad convolve(const Quad (&taps)[HX_CONV_TAPS], const Quad &more_taps,
                        const Quad (&inputs)[HX_CONV_TAPS]) {
    Quad sum = {};
#pragma unroll
    for (int lag = 0; lag < HX_CONV_TAPS; lag++) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            sum.at[i] = fmaf(taps[lag].at[i] + more_taps.at[lag], inputs[lag].at[i], sum.at[i]);
        }
    }
    return sum;
}

class Convolution {
    Quad taps[HX_CONV_TAPS];

  public:
    /* May come before the PDL wait. */
    HX_DEVICE void load_taps(const hx_conv_batch &batch, const hx_short_conv &conv,
                             const hx_conv_token &token, int column) {
#pragma unroll
        for (int lag = 0; lag < HX_CONV_TAPS; lag++) {
            taps[lag] = load_aligned_quad(conv.taps + lag * conv.columns, HX_F32, column);
            if (lag < HX_CONV_HISTORY && token.earlier == 0) {
                prefetch(hx_conv_history(&batch, &conv, token.state, lag) + column);
            }
        }
    }

    HX_DEVICE Quad run(const hx_conv_batch &batch, const hx_short_conv &conv,
                       const hx_conv_token &token, int column, const Quad &more_taps = {}) const {
        Quad inputs[HX_CONV_TAPS];
#pragma unroll
        for (int lag = 0; lag < HX_CONV_TAPS; lag++) {
            inputs[lag] = load_input(batch, conv, token, lag, column);
        }
#pragma unroll
        for (int lag = 0; lag < HX_CONV_HISTORY && keeps_own_history(batch); lag++) {
            quad_at(hx_conv_history(&batch, &conv, token.state, lag) + column) = inputs[lag];
        }
        return convolve(taps, more_taps, inputs);
    }
};

/* What a row adds to an online softmax over depth, whose top score and total it brings up to date.
 */
class DepthWeight {
    float shrink, weight;

  public:
    /* The first two are the row's products with the query and with itself. */
    HX_DEVICE DepthWeight(float product, float squares, int width, bool counts, float &top,
                          float &total) {
        const float factor = rsqrtf(__fdividef(squares, (float)width) + HX_DEPTH_EPSILON);
        const float score = counts ? product * factor * (LOG2_E * rsqrtf((float)width)) : -INFINITY;
        const float new_top = fmaxf(top, score), share = fast_exp2(score - new_top);
        shrink = fast_exp2(top - new_top), weight = share * factor;
        top = new_top, total = total * shrink + share;
    }

    HX_DEVICE Quad mix(const Quad &so_far, const Quad &row) const {
        return so_far * shrink + row * weight;
    }
};

HX_DEVICE float clipped_gain(float gain, float log_gain, int position, float log_from) {
    return gain * (1 + log_gain * logf(fmaxf(((float)position + 1) / log_from, 1)));
}

/* The warp holds a head. */
HX_DEVICE Quad clipped(const Quad &values, float longest, float gain) {
    const float length = sqrtf(sum_lanes(dot(values, values))) + HX_CLIP_EPSILON;
    return values * ((longest > 0 ? fminf(__fdividef(longest, length), 1) : 1) * gain);
}

} // namespace hx

#endif
