/* Paths, folders and locks in the cache. docs/downloads.md has its layout. */
#ifndef HX_HUB_CACHE_H
#define HX_HUB_CACHE_H

#include <jansson.h>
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

static inline const char *hx_base_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

/* Leaves the folder that a path lies in. */
void hx_path_to_parent(hx_path *path);

static inline hx_status hx_no_memory(void) {
    return HX_FAIL(HX_ERROR_MEMORY, "out of memory while looking for a model's files");
}

/* NULL if the variable is unset or empty. */
const char *hx_environment(const char *name);

/* A top-level folder of the cache, which may not exist yet. */
hx_status hx_cache_folder(const char *name, hx_path *folder);

/* Makes the folders that lead to a file. */
hx_status hx_make_parents(const char *path);

/* -1 unless it is a plain file. */
int64_t hx_file_size(const char *path);

bool hx_is_folder(const char *path);

/* Whether a file was written later than another. A missing one is the oldest. */
bool hx_is_newer(const char *path, const char *other);

/* Like realpath, but its last parts need not exist. */
hx_status hx_absolute_path(const char *path, hx_path *absolute);

/* The sorted names in a folder, less the hidden ones, as a list of strings that the caller
 * releases. A folder that cannot be read has none. */
hx_status hx_folder_names(const char *folder, json_t **names);

static inline const char *hx_name_at(const json_t *names, size_t index) {
    const char *name = json_string_value(json_array_get(names, index));
    return name ? name : "";
}

/* False if the file cannot be read, or is too long for `text`. */
bool hx_read_small_file(const char *path, hx_path *text);

/* Writes under a temporary name first. The caller holds the lock. */
hx_status hx_write_small_file(const char *path, const char *text);

/* Makes the folder, and waits until no other process works in it. Closing `lock`, as dying does,
 * lets the next one in. */
hx_status hx_lock_folder(const char *folder, int *lock);

/* Reports the failure in `errno`. */
hx_status hx_cache_failure(const char *path);

#endif
