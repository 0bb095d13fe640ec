/* Keeps repositories' files in the cache. */
#ifndef HX_HUB_REPOSITORY_H
#define HX_HUB_REPOSITORY_H

#include "hub/cache.h"
#include "hub/choose.h"

/* Whether it has the form owner/name. */
bool hx_is_repository_name(const char *name);

/* Gives the path of a GGUF file or of a checkpoint's folder. It uses the network only if the cache
 * lacks what is wanted. */
hx_status hx_get_repository(const char *name, hx_want want, const char *quant, hx_path *local);

#endif
