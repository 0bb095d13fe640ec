#include "kernel/backend.h"

hx_status hx_cpu_open(hx_queue *queue, const hx_queue_args *args) {
    (void)args;
    return hx_reference_open(queue);
}

const char *hx_cpu_tier_name(int32_t index) {
    (void)index;
    return NULL;
}
