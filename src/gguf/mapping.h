/* A file mapped for reading, which another program may write to or cut short at any time. */
#ifndef HX_GGUF_MAPPING_H
#define HX_GGUF_MAPPING_H

#include "base/status.h"

typedef struct hx_mapping hx_mapping;

/* The caller closes `mapping` even if this fails. An empty file gives no bytes.
 *
 * While any mapping is open, SIGBUS is caught: a mapping whose pages can't be read turns into
 * zeros, and fails its next check. Any other SIGBUS goes to the handler that was there before. */
hx_status hx_mapping_open(const char *path, hx_mapping **mapping, const char **bytes, size_t *size);

typedef enum hx_page_advice {
    HX_PAGES_READ, /* starts reading them from the disk, and does not wait */
    /* These two leave a page at either end that has other bytes too. */
    HX_PAGES_UNMAP, /* makes them the first that the system takes when it needs RAM */
    HX_PAGES_EVICT, /* frees their RAM now */
} hx_page_advice;

/* Does nothing unless the bytes lie in the mapping, which may be NULL. They stay valid. */
void hx_mapping_advise(const hx_mapping *mapping, const char *start, int64_t bytes,
                       hx_page_advice advice);

/* Gives back its descriptor. Checks then notice only pages that were lost, and advice no longer
 * reaches the page cache. */
void hx_mapping_stop_watching(hx_mapping *mapping);

/* These two take NULL. Any thread may check. */
hx_status hx_mapping_check(hx_mapping *mapping);
void hx_mapping_close(hx_mapping *mapping);

#endif
