#include "guarded.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernel/backend.h"

enum { GPU_MARGIN = 4096 };

static size_t page_bytes(void) {
    return (size_t)sysconf(_SC_PAGESIZE);
}

void *hx_map_pages(size_t bytes) {
    void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) {
        hx_must(HX_FAIL(HX_ERROR_MEMORY, "could not map %zu bytes", bytes));
    }
    return pages;
}

void hx_unmap_pages(void *pages, size_t bytes) {
    munmap(pages, bytes);
}

static hx_status allocate_on_cpu(hx_guarded *memory, bool touch_end) {
    const size_t page = page_bytes();
    const size_t inside = (size_t)hx_round_up((int64_t)memory->bytes, (int64_t)page);
    char *pages = hx_map_pages(inside + 2 * page);
    *(touch_end ? &memory->before : &memory->after) = inside - memory->bytes;
    memory->data = pages + page + memory->before;
    if (mprotect(pages, page, PROT_NONE) != 0 ||
        mprotect(pages + page + inside, page, PROT_NONE) != 0) {
        return HX_FAIL(HX_ERROR_MEMORY, "could not protect a guard page");
    }
    memset(memory->data - memory->before, HX_POISON, memory->before);
    memset(memory->data + memory->bytes, HX_POISON, memory->after);
    return HX_OK;
}

static hx_status allocate_on_gpu(hx_guarded *memory, hx_role role) {
    static char poison[GPU_MARGIN];
    memset(poison, HX_POISON, sizeof poison);
    const size_t margin = role == HX_OUTPUT ? GPU_MARGIN : 0;
    void *start = NULL;
    /* An empty input still needs an address. */
    HX_TRY(hx_alloc(memory->queue, (memory->bytes > 0 ? memory->bytes : 1) + 2 * margin, &start));
    memory->before = memory->after = margin;
    memory->data = (char *)start + margin;
    HX_TRY(hx_copy(memory->queue, start, poison, margin));
    return hx_copy(memory->queue, memory->data + memory->bytes, poison, margin);
}

hx_status hx_guarded_allocate(hx_guarded *memory, hx_queue *queue, size_t bytes, hx_role role,
                              bool touch_end) {
    *memory = (hx_guarded){.queue = queue, .bytes = bytes};
    return queue->device == HX_DEVICE_CPU ? allocate_on_cpu(memory, touch_end)
                                          : allocate_on_gpu(memory, role);
}

static hx_status inspect_margin(const hx_guarded *memory, const char *name, const char *margin,
                                size_t bytes) {
    if (bytes == 0) {
        return HX_OK;
    }
    uint8_t *seen = hx_must_allocate(bytes);
    hx_status status = hx_copy(memory->queue, seen, margin, bytes);
    status = status != HX_OK ? status : hx_queue_wait(memory->queue);
    for (size_t i = 0; status == HX_OK && i < bytes; i++) {
        if (seen[i] != HX_POISON) {
            hx_complain("wrote at byte %td of %s, which has %zu", margin + i - memory->data, name,
                        memory->bytes);
            break;
        }
    }
    free(seen);
    return status;
}

hx_status hx_guarded_inspect(const hx_guarded *memory, const char *name) {
    HX_TRY(inspect_margin(memory, name, memory->data - memory->before, memory->before));
    return inspect_margin(memory, name, memory->data + memory->bytes, memory->after);
}

void hx_guarded_free(hx_guarded *memory) {
    if (!memory->data) {
        return;
    }
    char *start = memory->data - memory->before;
    if (memory->queue->device == HX_DEVICE_CPU) {
        hx_unmap_pages(start - page_bytes(),
                       memory->before + memory->bytes + memory->after + 2 * page_bytes());
    } else {
        hx_free(memory->queue, start);
    }
    memory->data = NULL;
}
