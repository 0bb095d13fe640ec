/* The files of a repository at one commit, or of a folder. */
#ifndef HX_HUB_LISTING_H
#define HX_HUB_LISTING_H

#include <jansson.h>

#include "base/status.h"

enum { HX_SHA1_DIGITS = 40, HX_SHA256_DIGITS = 64 };

typedef enum hx_file_role {
    HX_FILE_OTHER,
    HX_FILE_MODEL, /* this and the next: a GGUF file, or the first shard of one */
    HX_FILE_SIDE,
} hx_file_role;

typedef struct hx_remote_file {
    const char *path;
    int64_t size;
    const char *hash; /* SHA-256 of a large file; git's SHA-1 of a small one */
    hx_file_role role;
    double parameters; /* of a model or side file, judged by its size and format */
    bool wanted;
} hx_remote_file;

/* Start it zeroed, and free it even after a failure. Nothing in `files` is checked yet. */
typedef struct hx_listing {
    json_t *entries; /* as the server gives them */
    hx_remote_file *files;
    size_t count;
} hx_listing;

typedef struct hx_commit {
    char text[HX_SHA1_DIGITS + 1];
} hx_commit;

/* These two ask the server. */
hx_status hx_fetch_main_commit(const char *repository, hx_commit *commit);
hx_status hx_listing_fetch(hx_listing *listing, const char *repository, const char *commit);

hx_status hx_listing_read(hx_listing *listing, const char *path);
hx_status hx_listing_write(const hx_listing *listing, const char *path);

/* Reads the listing that huggingface_hub keeps of a commit. */
hx_status hx_listing_read_tree(hx_listing *listing, const char *path);

/* Lists a folder's models, which then have no hashes. Unless `deep`, it enters only the folders
 * that publishers make, such as Q4_K_M and MTP. */
hx_status hx_listing_scan(hx_listing *listing, const char *folder, bool deep);

void hx_listing_free(hx_listing *listing);

/* NULL if there is none. */
hx_remote_file *hx_listing_find(const hx_listing *listing, const char *path);

bool hx_is_hex(const char *text, size_t digits);

/* Refuses a file whose name could lead out of its folder. */
hx_status hx_check_file_name(const hx_remote_file *file);

/* Also refuses one whose content could not be checked. */
hx_status hx_check_remote_file(const hx_remote_file *file);

#endif
