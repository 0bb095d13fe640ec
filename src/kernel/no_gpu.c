/* What stands for the GPU back end in a build without one. */
#include "kernel/backend.h"
#include "kernel/self_check/self_check.h"

#ifndef HX_WITH_CUDA
hx_status hx_cuda_open(hx_queue *queue, const hx_queue_args *args) {
    (void)queue;
    (void)args;
    return HX_FAIL(HX_ERROR_UNSUPPORTED,
                   "this build has no CUDA support; rebuild with `make CUDA=1`, or for an AMD card "
                   "`make HIP=1`, or use the CPU");
}

const char *hx_cuda_tier_name(int32_t index) {
    (void)index;
    return NULL;
}

hx_status hx_cuda_outside_capture(hx_status (*work)(hx_queue *), hx_queue *queue) {
    return work(queue);
}

bool hx_cuda_is_expected(void) {
    return false;
}
#endif
