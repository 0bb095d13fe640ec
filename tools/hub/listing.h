/* The files of a repository at one commit. */
#ifndef HX_HUB_LISTING_H
#define HX_HUB_LISTING_H

#include <jansson.h>

#include "base/status.h"

enum { HX_SHA1_DIGITS = 40, HX_SHA256_DIGITS = 64 };

typedef struct hx_remote_file {
    const char *path;
    int64_t size;
    const char *hash; /* SHA-256 of a large file; git's SHA-1 of a small one */
    bool wanted;
} hx_remote_file;

/* Start it zeroed, and free it even after a failure. Nothing in `files` is checked yet. */
typedef struct hx_listing {
    char commit[HX_SHA1_DIGITS + 1];
    json_t *entries;
    hx_remote_file *files;
    size_t count;
} hx_listing;

/* Asks the server about the main branch. */
hx_status hx_listing_fetch(hx_listing *listing, const char *repository);

hx_status hx_listing_read(hx_listing *listing, const char *path);
hx_status hx_listing_write(const hx_listing *listing, const char *path);
void hx_listing_free(hx_listing *listing);

bool hx_is_hex(const char *text, size_t digits);

/* Refuses a file whose name could lead out of its folder, or that could not be checked. */
hx_status hx_check_remote_file(const hx_remote_file *file);

#endif
