/* Turns what a user names on the command line into local files, downloading and converting into
 * the cache where needed. Progress goes to stderr. */
#ifndef HX_HUB_RESOLVE_H
#define HX_HUB_RESOLVE_H

#include "base/status.h"

/* `model` is a GGUF file, a folder of safetensors, or owner/name[:quant] on Hugging Face. Gives
 * the path of a GGUF file (the first shard of a split one), which the caller frees. */
hx_status hx_resolve_model(const char *model, char **gguf_path);

/* The same, but the file may hold nothing else than the tokenizer. */
hx_status hx_resolve_vocabulary(const char *model, char **gguf_path);

/* `source` is a folder of safetensors, or owner/name on Hugging Face. Gives the path of the
 * folder, which the caller frees. */
hx_status hx_resolve_source(const char *source, char **folder);

#endif
