/* The prefill shapes of attention that the Hopper tier multiplies by warpgroup. */
#include "kernel/cuda/attention_kernel.cuh"

namespace hx {

template <typename Shape>
hx_status attend_by_warpgroups(hx_queue *queue, const Grid &grid, const Attention &job) {
    return launch(queue, attention_kernel<Shape, false, true>, grid, job);
}

template hx_status attend_by_warpgroups<AttentionShape<64, 64, 128, 64>>(hx_queue *, const Grid &,
                                                                         const Attention &);
template hx_status attend_by_warpgroups<AttentionShape<128, 128, 128, 64>>(hx_queue *, const Grid &,
                                                                           const Attention &);
template hx_status attend_by_warpgroups<AttentionShape<192, 128, 64, 64>>(hx_queue *, const Grid &,
                                                                          const Attention &);

} // namespace hx
