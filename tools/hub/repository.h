/* Gets a repository's model from our cache, from Hugging Face's, or else from the server. */
#ifndef HX_HUB_REPOSITORY_H
#define HX_HUB_REPOSITORY_H

#include "hub/cache.h"
#include "hub/choose.h"

/* Gives the path of a GGUF file, or for HX_WANT_CHECKPOINT of a folder. It uses the network only if
 * the caches lack what is wanted. */
hx_status hx_get_repository(const char *name, hx_want want, const char *quant, hx_path *local);

/* Gives the path of a cached model's MTP head, or an empty one. */
hx_status hx_get_repository_head(const char *name, const char *quant, bool may_download,
                                 hx_path *head);

/* Gets the model as the main branch has it now, and then removes the copy that it replaces. */
hx_status hx_update_repository(const char *name, const char *quant, hx_path *gguf);

#endif
