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

    /* `more_taps` go by lag, and are the same for the four columns. */
    HX_DEVICE Quad run(const hx_conv_batch &batch, const hx_short_conv &conv,
                       const hx_conv_token &token, int column, const Quad &more_taps = {}) const {
        Quad inputs[HX_CONV_TAPS];
#pragma unroll
        for (int lag = 0; lag < HX_CONV_TAPS; lag++) {
            inputs[lag] = load_input(batch, conv, token, lag, column);
        }
        Quad sum = {};
#pragma unroll
        for (int lag = 0; lag < HX_CONV_TAPS; lag++) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                sum.at[i] = fmaf(taps[lag].at[i] + more_taps.at[lag], inputs[lag].at[i], sum.at[i]);
            }
            if (lag < HX_CONV_HISTORY && keeps_own_history(batch)) {
                quad_at(hx_conv_history(&batch, &conv, token.state, lag) + column) = inputs[lag];
            }
        }
        return sum;
    }
};

} // namespace hx

#endif
