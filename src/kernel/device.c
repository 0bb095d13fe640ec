#include "kernel/backend.h"

bool hx_queue_is_gpu(const hx_queue *queue) {
    return queue->device != HX_DEVICE_CPU;
}

bool hx_queue_is_measuring(const hx_queue *queue) {
    return queue->measured != NULL;
}

hx_driver_memory hx_driver_memory_of(const hx_queue *queue) {
    return queue->driver_memory;
}

hx_gpu_traits hx_gpu_traits_of(const hx_queue *queue) {
    return queue->traits;
}

hx_status hx_alloc_pinned(hx_queue *queue, size_t bytes, void **memory) {
    return queue->backend->device->alloc_pinned(queue, bytes, memory);
}

void hx_free_pinned(hx_queue *queue, void *memory) {
    if (memory) {
        queue->backend->device->free_pinned(queue, memory);
    }
}

void hx_clock_next(hx_queue *queue, uint64_t *nanoseconds) {
    queue->backend->device->clock_next(queue, nanoseconds);
}

hx_status hx_read_through(hx_queue *queue, const void *memory, size_t bytes) {
    return queue->backend->read_through(queue, memory, bytes);
}

hx_status hx_begin_fusing(hx_queue *queue, int least_operations) {
    const hx_device_functions *device = queue->backend->device;
    return device->begin_fusing ? device->begin_fusing(queue, least_operations) : HX_OK;
}

hx_status hx_end_fusing(hx_queue *queue) {
    const hx_device_functions *device = queue->backend->device;
    return device->end_fusing ? device->end_fusing(queue) : HX_OK;
}

int64_t hx_fused_operations(const hx_queue *queue) {
    return queue->fused_operations;
}

hx_status hx_begin_graph(hx_queue *queue) {
    return queue->backend->device->begin_graph(queue);
}

hx_status hx_end_graph(hx_queue *queue, hx_graph **graph) {
    return queue->backend->device->end_graph(queue, graph);
}

hx_status hx_launch_graph(hx_queue *queue, hx_graph *graph) {
    return queue->backend->device->launch_graph(queue, graph);
}

void hx_free_graph(hx_queue *queue, hx_graph *graph) {
    if (graph) {
        queue->backend->device->free_graph(graph);
    }
}

hx_status hx_queue_open_side(const hx_queue *queue, hx_queue **side) {
    return queue->backend->device->open_side(queue, side);
}

hx_status hx_queue_follow(hx_queue *queue, hx_queue *other) {
    return queue->backend->device->follow(queue, other);
}

hx_status hx_queue_poll(hx_queue *queue, bool *is_idle) {
    return queue->backend->device->poll(queue, is_idle);
}

hx_status hx_pin(hx_queue *queue, void *memory, size_t bytes, void **on_device) {
    return queue->backend->device->pin(queue, memory, bytes, on_device);
}

void hx_unpin(hx_queue *queue, void *memory) {
    queue->backend->device->unpin(queue, memory);
}

hx_status hx_post_handoff(hx_queue *queue, const hx_handoff *handoff) {
    return queue->backend->post_handoff(queue, handoff);
}

hx_status hx_receive_fetch_ids(hx_queue *queue, const hx_handoff *handoff) {
    return queue->backend->receive_fetch_ids(queue, handoff);
}

hx_status hx_collect_handoff(hx_queue *queue, const hx_handoff *handoff) {
    return queue->backend->collect_handoff(queue, handoff);
}

hx_status hx_fetch_experts(hx_queue *queue, const hx_fetch *fetch) {
    return queue->backend->fetch_experts(queue, fetch);
}
