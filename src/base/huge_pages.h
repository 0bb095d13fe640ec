/* Memory for weights that are copied out of their file. */
#ifndef HX_BASE_HUGE_PAGES_H
#define HX_BASE_HUGE_PAGES_H

#include <sys/mman.h>

#include "base/status.h"

/* Whole pages, since pinning and direct reads go by them, and huge ones where the system allows,
 * which both pin and read faster. `users` is a plural for the message. munmap frees them. */
static inline hx_status hx_map_huge_pages(size_t bytes, const char *users, void **memory) {
    void *mapped = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) {
        return HX_FAIL(HX_ERROR_MEMORY,
                       "%s need %zu MiB of RAM, which the system refused; use a smaller "
                       "quantization",
                       users, bytes >> 20);
    }
    madvise(mapped, bytes, MADV_HUGEPAGE);
    *memory = mapped;
    return HX_OK;
}

#endif
