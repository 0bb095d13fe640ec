/* The basic tier has no megakernel, so it holds no operation back, and its graphs own no programs.
 */
#include "kernel/cuda/launch.cuh"

namespace hx {

hx_status flush_run(hx_queue *) {
    return HX_OK;
}

void close_recorder(Gpu &) {}

hx_status end_graph_programs(Gpu &, void **programs) {
    *programs = nullptr;
    return HX_OK;
}

} // namespace hx
