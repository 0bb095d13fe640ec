/* The public life of a queue: choosing a back end, and its memory and workspace. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernel/backend.h"
#include "kernel/self_check/self_check.h"
#include "kernel/shapes.h"

static const char REFERENCE_TIER[] = "reference";

const char *hx_tier_name(hx_device device, int32_t index) {
    if (index < 0) {
        return NULL;
    }
    if (device == HX_DEVICE_CUDA || (device == HX_DEVICE_AUTO && hx_cuda_tier_name(0))) {
        return hx_cuda_tier_name(index);
    }
    return index == 0 ? REFERENCE_TIER : hx_cpu_tier_name(index - 1);
}

static hx_status check_or_close(hx_queue *queue) {
    const hx_status status = hx_self_check_once(queue);
    if (status != HX_OK) {
        queue->backend->close(queue);
        *queue = (hx_queue){0};
    }
    return status;
}

/* The CPU doesn't stand in for a tier that was named and that the GPU has. */
static hx_status open_backend(hx_queue *queue, const hx_queue_args *args, bool checks) {
    if (args->device != HX_DEVICE_CPU) {
        const hx_status opened = hx_cuda_open(queue, args);
        const hx_status status = opened == HX_OK && checks && queue->is_untried
                                     ? hx_cuda_outside_capture(check_or_close, queue)
                                     : opened;
        if (status == HX_OK || args->device == HX_DEVICE_CUDA || (opened == HX_OK && args->tier)) {
            return status;
        }
        if (!args->tier && hx_cuda_is_expected()) {
            snprintf(queue->gpu_failure, sizeof queue->gpu_failure, "%s", hx_last_error());
        }
    }
    if (args->tier && strcmp(args->tier, REFERENCE_TIER) == 0) {
        return hx_reference_open(queue);
    }
    return hx_cpu_open(queue, args);
}

static hx_status create(const hx_queue_args *args, bool checks, hx_queue **queue) {
    hx_queue_args own;
    HX_REQUIRE(queue, "hx_queue_create needs somewhere to put the queue");
    *queue = NULL;
    HX_TRY(hx_read_args(&own, sizeof own, args, "hx_queue_args"));
    HX_REQUIRE((unsigned)own.device <= HX_DEVICE_CUDA, "device %d is no hx_device", own.device);
    HX_REQUIRE(own.threads >= 0 && own.threads <= HX_MAX_THREADS,
               "%d threads were asked for; use 1 to %d, or 0 for the default", own.threads,
               HX_MAX_THREADS);

    hx_queue *created = calloc(1, sizeof *created);
    if (!created) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for a queue");
    }
    const hx_status status = open_backend(created, &own, checks);
    if (status != HX_OK) {
        free(created);
        return status;
    }
    *queue = created;
    return HX_OK;
}

hx_status hx_queue_create(const hx_queue_args *args, hx_queue **queue) {
    return create(args, true, queue);
}

hx_status hx_queue_create_unchecked(const hx_queue_args *args, hx_queue **queue) {
    return create(args, false, queue);
}

const char *hx_queue_details(const hx_queue *queue) {
    return queue->details;
}

void hx_queue_destroy(hx_queue *queue) {
    if (queue && queue->backend->close) {
        queue->backend->close(queue);
    }
    free(queue);
}

hx_status hx_queue_describe(const hx_queue *queue, hx_queue_info *info) {
    HX_REQUIRE(queue, "the queue is NULL");
    hx_queue_info own = {
        .device = queue->device,
        .threads = queue->threads,
        .name = queue->name,
        .tier = queue->tier,
        .gpu_failure = queue->gpu_failure[0] ? queue->gpu_failure : NULL,
    };
    /* An integrated GPU's driver counts the page cache as taken, though it would be given up. */
    const hx_device_functions *owner =
        queue->traits.is_integrated ? &hx_host_device : queue->backend->device;
    HX_TRY(owner->memory(queue, &own.total_memory, &own.free_memory));
    return hx_write_result(info, &own, sizeof own, "hx_queue_info");
}

hx_status hx_queue_set_stream(hx_queue *queue, void *stream) {
    HX_REQUIRE(queue && queue->backend->device->set_stream, "only a CUDA queue has a stream");
    queue->backend->device->set_stream(queue, stream);
    return HX_OK;
}

hx_status hx_queue_set_workspace(hx_queue *queue, void *workspace, size_t bytes) {
    HX_REQUIRE(queue, "the queue is NULL");
    HX_REQUIRE((uintptr_t)workspace % HX_ALIGNMENT == 0, "align the workspace to %d bytes",
               HX_ALIGNMENT);
    queue->workspace = (hx_arena){.base = workspace, .capacity = workspace ? bytes : 0};
    return HX_OK;
}

void hx_queue_measure(hx_queue *queue, size_t *bytes) {
    if (queue) {
        queue->measured = bytes;
    }
}

hx_status hx_queue_claim(const hx_queue *queue, const hx_arena *taken) {
    if (queue->measured) {
        *queue->measured = taken->used > *queue->measured ? taken->used : *queue->measured;
        return HX_ERROR_WORKSPACE;
    }
    if (taken->used > taken->capacity) {
        return HX_FAIL(HX_ERROR_WORKSPACE,
                       "the operation needs %zu bytes of workspace and the queue has %zu; see "
                       "hx_queue_measure and hx_queue_set_workspace",
                       taken->used, taken->capacity);
    }
    return HX_OK;
}

hx_status hx_queue_wait(hx_queue *queue) {
    HX_REQUIRE(queue, "the queue is NULL");
    return queue->backend->device->wait(queue);
}

hx_status hx_alloc(hx_queue *queue, size_t bytes, void **memory) {
    HX_REQUIRE(queue && memory, "hx_alloc needs a queue and somewhere to put the address");
    *memory = NULL;
    return bytes == 0 ? HX_OK : queue->backend->device->alloc(queue, bytes, memory);
}

void hx_free(hx_queue *queue, void *memory) {
    if (queue && memory) {
        queue->backend->device->free(queue, memory);
    }
}

hx_status hx_copy(hx_queue *queue, void *target, const void *source, size_t bytes) {
    HX_REQUIRE(queue, "the queue is NULL");
    if (bytes == 0 || queue->measured) {
        return HX_OK;
    }
    HX_REQUIRE(target && source, "hx_copy got a NULL address");
    return queue->backend->device->copy(queue, target, source, bytes);
}
