/* The host as a device: ordinary memory, and operations that finish before they return. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/limits.h"
#include "base/spin.h"
#include "base/units.h"
#include "kernel/backend.h"

static hx_status host_alloc(hx_queue *queue, size_t bytes, void **memory) {
    (void)queue;
    if (posix_memalign(memory, HX_ALIGNMENT, bytes) != 0) {
        return HX_FAIL(HX_ERROR_MEMORY, "could not allocate %s of RAM",
                       hx_in_units((int64_t)bytes).text);
    }
    return HX_OK;
}

static void host_free(hx_queue *queue, void *memory) {
    (void)queue;
    free(memory);
}

static hx_status host_copy(hx_queue *queue, void *target, const void *source, size_t bytes) {
    const bool apart = (uintptr_t)target - (uintptr_t)source >= bytes &&
                       (uintptr_t)source - (uintptr_t)target >= bytes;
    if (apart && queue->backend->copy_in_pieces) {
        queue->backend->copy_in_pieces(queue, target, source, bytes);
    } else {
        memmove(target, source, bytes);
    }
    return HX_OK;
}

static hx_status host_wait(hx_queue *queue) {
    (void)queue;
    return HX_OK;
}

/* Unlike the count of free pages, this includes the page cache that the kernel would give up. */
static uint64_t available_memory(uint64_t fallback) {
    static const char KEY[] = "MemAvailable:";
    FILE *file = fopen("/proc/meminfo", "re");
    if (!file) {
        return fallback;
    }
    uint64_t available = fallback;
    char line[128];
    while (fgets(line, sizeof line, file)) {
        if (strncmp(line, KEY, strlen(KEY)) == 0) {
            available = strtoull(line + strlen(KEY), NULL, 10) * 1024;
        }
    }
    fclose(file);
    return available;
}

static hx_status host_memory(const hx_queue *queue, uint64_t *total, uint64_t *available) {
    (void)queue;
    const uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    *total = page * (uint64_t)sysconf(_SC_PHYS_PAGES);
    *available = available_memory(page * (uint64_t)sysconf(_SC_AVPHYS_PAGES));
    const uint64_t limit = (uint64_t)hx_memory_limit();
    *total = limit > 0 && limit < *total ? limit : *total;
    *available = *available < *total ? *available : *total;
    return HX_OK;
}

static void host_clock_next(hx_queue *queue, uint64_t *nanoseconds) {
    (void)queue;
    *nanoseconds = (uint64_t)hx_nanoseconds();
}

const hx_device_functions hx_host_device = {
    .alloc = host_alloc,
    .free = host_free,
    .alloc_pinned = host_alloc,
    .free_pinned = host_free,
    .copy = host_copy,
    .wait = host_wait,
    .memory = host_memory,
    .clock_next = host_clock_next,
};
