/* The settings and files that Hugging Face's own tools keep, found as huggingface_hub finds them.
 * Nothing here writes to them. */
#ifndef HX_HUB_HUGGINGFACE_H
#define HX_HUB_HUGGINGFACE_H

#include "hub/cache.h"
#include "hub/listing.h"

/* The name of the variable that forbids the network, or NULL. */
const char *hx_offline_variable(void);

typedef struct hx_token {
    hx_path value; /* empty if there is none */
    bool from_login;
} hx_token;

hx_status hx_read_token(hx_token *token);

/* These folders need not exist. */
hx_status hx_huggingface_cache(hx_path *folder);
hx_status hx_huggingface_folder(const char *repository, hx_path *folder);

/* The repository that a folder of that cache holds, or false. */
bool hx_huggingface_repository(const char *folder_name, hx_path *repository);

/* Where the main branch was when that cache last looked, or false. */
bool hx_huggingface_main_commit(const char *repository, hx_commit *commit);

#endif
