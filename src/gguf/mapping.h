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
    HX_PAGES_READ,  /* starts reading them from the disk, and does not wait */
    HX_PAGES_EVICT, /* frees their RAM, but for a page at either end that has other bytes too */
} hx_page_advice;

/* Does nothing unless the bytes lie in the mapping, which may be NULL. They stay valid. */
void hx_mapping_advise(const hx_mapping *mapping, const char *start, int64_t bytes,
                       hx_page_advice advice);

/* Where a mapped byte lies in its file. */
typedef struct hx_file_place {
    int descriptor; /* the mapping's own, for reads that bypass the page cache (O_DIRECT) */
    int64_t offset;
} hx_file_place;

/* False if the byte is not in the mapping, which may be NULL, or the file allows no such reads. */
bool hx_mapping_find_direct(const hx_mapping *mapping, const char *byte, hx_file_place *place);

/* Gives back its descriptor. Checks then notice only pages that were lost, advice no longer reaches
 * the page cache, and there are no direct reads. */
void hx_mapping_stop_watching(hx_mapping *mapping);

/* These two take NULL. Any thread may check. */
hx_status hx_mapping_check(hx_mapping *mapping);
void hx_mapping_close(hx_mapping *mapping);

#endif
