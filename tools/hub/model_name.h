/* Reads the MODEL of a command line: a path, a repository's name, or its address on the web. */
#ifndef HX_HUB_MODEL_NAME_H
#define HX_HUB_MODEL_NAME_H

#include "hub/cache.h"

typedef struct hx_model_name {
    hx_path place;      /* a path, or owner/name */
    hx_path tag;        /* a type or a file within it; may be empty */
    bool has_vague_tag; /* such as :latest, which leaves `tag` empty and yet means one model */
    bool may_be_path;
    bool may_be_repository;
} hx_model_name;

/* What exists as a path is taken whole, colons and all. */
hx_status hx_read_model_name(const char *argument, hx_model_name *name);

static inline const char *hx_quant_of(const hx_model_name *name) {
    return name->tag.text[0] ? name->tag.text : NULL;
}

/* Whether it has the form owner/name. */
bool hx_is_repository_name(const char *name);

#endif
