/* The models that our cache and Hugging Face's hold, for listing and removing them. */
#ifndef HX_HUB_INVENTORY_H
#define HX_HUB_INVENTORY_H

#include "hub/cache.h"

typedef enum hx_cached_kind {
    HX_CACHED_GGUF,
    HX_CACHED_CHECKPOINT,
    HX_CACHED_CONVERSION,
} hx_cached_kind;

typedef struct hx_cached_model {
    hx_cached_kind kind;
    hx_path source; /* a repository or a user's folder; the file itself if neither is known */
    hx_path tag;    /* SOURCE:TAG names the model; empty if SOURCE does */
    char format[32];
    int64_t bytes;   /* with its head */
    hx_path path;    /* of the GGUF file, or of the checkpoint's folder */
    hx_path head;    /* its MTP head, which other models may share; or empty */
    bool is_foreign; /* its weights lie in Hugging Face's cache */

    /* What removing it removes, all in our cache: these files, and each of these folders that no
     * other model has too. The first folder has the lock. */
    json_t *files;
    json_t *folders;
    bool chosen;
} hx_cached_model;

/* Start it zeroed, and free it even after a failure. */
typedef struct hx_inventory {
    hx_cached_model *models; /* in order of name */
    size_t count;
} hx_inventory;

hx_status hx_inventory_take(hx_inventory *inventory);

/* What a user calls the model. */
hx_status hx_cached_name(const hx_cached_model *model, hx_path *name);

void hx_inventory_free(hx_inventory *inventory);

#endif
