/* Keeps conversions of checkpoints in the cache. */
#ifndef HX_HUB_CONVERTED_H
#define HX_HUB_CONVERTED_H

#include "hub/cache.h"

/* Both give the path of a GGUF file, and convert only if the folder has changed since they last
 * did. A NULL `quant` keeps the checkpoint's own type. */
hx_status hx_get_converted_model(const char *folder, const char *quant, hx_path *gguf);
hx_status hx_get_converted_vocabulary(const char *folder, hx_path *gguf);

/* Tries all that needs no weights, so that they are not downloaded in vain. */
hx_status hx_check_convertible(const char *folder);

#endif
