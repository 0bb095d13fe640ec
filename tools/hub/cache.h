/* Paths, folders and locks in the cache. docs/downloads.md has its layout. */
#ifndef HX_HUB_CACHE_H
#define HX_HUB_CACHE_H

#include <limits.h>
#include <string.h>

#include "base/status.h"

typedef struct hx_path {
    char text[PATH_MAX];
} hx_path;

/* The arguments may include the path's own text. */
hx_status hx_path_set(hx_path *path, const char *format, ...) __attribute__((format(printf, 2, 3)));

static inline bool hx_starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

static inline bool hx_ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

/* NULL if the variable is unset or empty. */
const char *hx_environment(const char *name);

/* A top-level folder of the cache, which may not exist yet. */
hx_status hx_cache_folder(const char *name, hx_path *folder);

/* Makes the folders that lead to a file. */
hx_status hx_make_parents(const char *path);

/* -1 unless it is a plain file. */
int64_t hx_file_size(const char *path);

/* Makes the folder, and waits until no other process works in it. Closing `lock`, as dying does,
 * lets the next one in. */
hx_status hx_lock_folder(const char *folder, int *lock);

/* Reports the failure in `errno`. */
hx_status hx_cache_failure(const char *path);

#endif
