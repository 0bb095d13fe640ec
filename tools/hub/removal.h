/* Removes models from our cache, and never a user's files or those of Hugging Face's cache. */
#ifndef HX_HUB_REMOVAL_H
#define HX_HUB_REMOVAL_H

#include "hub/inventory.h"

/* Sets `chosen` on what a MODEL argument names: without a type, all that comes from its repository
 * or folder. Fails if there is nothing of ours. */
hx_status hx_choose_to_remove(const hx_inventory *inventory, const char *argument);

/* The same for a repository's safetensors alone, which it must have a conversion of. */
hx_status hx_choose_safetensors_to_remove(const hx_inventory *inventory, const char *argument);

hx_status hx_remove_chosen(const hx_inventory *inventory);

#endif
