/* What the kernels of hyper-connections share. */
#ifndef HX_KERNEL_CUDA_STREAMS_STREAMS_CUH
#define HX_KERNEL_CUDA_STREAMS_STREAMS_CUH

#include "kernel/cuda/values.cuh"
#include "kernel/streams.h"

namespace hx {

HX_DEVICE Quad *quads_of(float *values) {
    return reinterpret_cast<Quad *>(values);
}

HX_DEVICE const Quad *quads_of(const float *values) {
    return reinterpret_cast<const Quad *>(values);
}

/* Four values of a stream, with their share of the result. */
HX_DEVICE Quad injected_quad(const hx_inject_streams_args &args, int token, int stream, int index) {
    const int64_t quads = args.width / 4;
    const bool is_replaced = args.result && !args.injection;
    const Quad own = is_replaced
                         ? Quad{}
                         : quads_of(args.streams)[(token * args.count + stream) * quads + index];
    const Quad result = args.result ? quads_of(args.result)[token * quads + index] : Quad{};
    const float logit = args.injection ? args.injection[token * args.injection_stride + stream] : 0;
    return own + result * (args.injection ? activate(HX_ACTIVATION_SIGMOID, logit, 2) : 1);
}

} // namespace hx

#endif
