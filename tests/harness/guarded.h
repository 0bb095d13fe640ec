/* Device memory that gives away an access beyond its ends.
 *
 * On the CPU it lies between two inaccessible pages, touching one of them, and poison fills the
 * rest of its own pages. On a GPU an output has poison on both sides, and an input is an allocation
 * of exactly its size, which compute-sanitizer watches. */
#ifndef HX_HARNESS_GUARDED_H
#define HX_HARNESS_GUARDED_H

#include "trial.h"

typedef struct hx_guarded {
    hx_queue *queue;
    char *data;
    size_t bytes;
    size_t before; /* bytes of poison on each side */
    size_t after;
} hx_guarded;

hx_status hx_guarded_allocate(hx_guarded *memory, hx_queue *queue, size_t bytes, hx_role role,
                              bool touch_end);

/* Complains if the poison around it has changed. */
hx_status hx_guarded_inspect(const hx_guarded *memory, const char *name);

void hx_guarded_free(hx_guarded *memory);

/* Address space that takes memory only where it is touched. */
void *hx_map_pages(size_t bytes);
void hx_unmap_pages(void *pages, size_t bytes);

#endif
