/* Notices allocations that fail, so that the code that builds and writes JSON need not check each
 * call. */
#ifndef HX_API_ALLOCATION_H
#define HX_API_ALLOCATION_H

#include <jansson.h>

#include "api/fault.h"

/* Takes over those of Jansson and libevent. Neither may hold any memory yet. */
void hx_watch_allocations(void);

/* The memory is zeroed, and goes back to free(). */
void *hx_watched_alloc(size_t bytes);

/* If one has failed on this thread since the last call, a 503 replaces any other fault. Gives
 * whether it has. */
bool hx_fault_if_out_of_memory(hx_fault *fault);

/* json_loadb, for any value, with NULs allowed in strings. `error` may be NULL. */
json_t *hx_parse_json(const char *text, size_t length, json_error_t *error);

#endif
