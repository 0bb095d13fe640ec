/* Decides which of a repository's files to download. */
#ifndef HX_HUB_CHOOSE_H
#define HX_HUB_CHOOSE_H

#include "hub/listing.h"

typedef enum hx_want {
    HX_WANT_MODEL,      /* GGUF if there is one, or else safetensors */
    HX_WANT_VOCABULARY, /* the same, but of a checkpoint only the tokenizer */
    HX_WANT_CHECKPOINT, /* safetensors */
} hx_want;

/* Marks the wanted files. `gguf` gets the first of them if they are GGUF, or else NULL. `quant` may
 * be NULL. */
hx_status hx_choose_files(hx_listing *listing, hx_want want, const char *quant,
                          const hx_remote_file **gguf);

#endif
