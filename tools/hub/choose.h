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
 * be NULL. It names a side file only if it ends in .gguf. */
hx_status hx_choose_files(hx_listing *listing, hx_want want, const char *quant,
                          const hx_remote_file **gguf);

/* The same for a user's folder, where no type is usual. `gguf` gets NULL if it has no model. */
hx_status hx_choose_local_gguf(hx_listing *listing, const char *quant, const hx_remote_file **gguf);

/* The file that `quant` names, or NULL. */
const hx_remote_file *hx_find_quant(const hx_listing *listing, const char *quant);

/* The type that release 0.1.0 took from this listing when none was named, or NULL. */
const char *hx_released_usual_quant(const hx_listing *listing);

/* Marks the shards of one GGUF file alone, and fails if the listing lacks some. */
hx_status hx_want_shards(hx_listing *listing, const hx_remote_file *shard);

/* Marks a checkpoint's files alone, and tells whether there is one. */
bool hx_want_checkpoint(hx_listing *listing, bool with_weights);

/* How well a file would do as the model's MTP head: 0 if not at all, and else more is better. In a
 * repository, a head need not have the model's name; in a user's folder, it must. */
int hx_rank_head(const hx_remote_file *file, const hx_remote_file *model, bool in_repository);

#endif
