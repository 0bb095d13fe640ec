/* Turns what a user names on the command line into local files, downloading and converting into
 * the cache where needed. Progress goes to stderr. */
#ifndef HX_HUB_RESOLVE_H
#define HX_HUB_RESOLVE_H

#include "base/status.h"

/* `model` is a GGUF file, a folder with one or with safetensors, or owner/name[:quant] or an
 * address on Hugging Face. Gives the path of a GGUF file (the first shard of a split one), which
 * the caller frees. */
hx_status hx_resolve_model(const char *model, char **gguf_path);

/* The same, but first gets a repository's newer files, or converts a folder again. */
hx_status hx_resolve_updated_model(const char *model, char **gguf_path);

/* Like hx_resolve_model, but the file may hold nothing else than the tokenizer. */
hx_status hx_resolve_vocabulary(const char *model, char **gguf_path);

/* Gives the path of the side file that holds a resolved model's head for multi-token prediction
 * (MTP), which the caller frees, or NULL if there is none. It lies beside a local model, or is
 * downloaded from the model's repository. It is chosen by its name, so its shape is still to be
 * checked. */
hx_status hx_download_draft_head(const char *model, char **gguf_path);

/* The same for a head that nobody asked for. A cached model must start without the network, so it
 * is downloaded only if the model needed the network too. If that fails, it warns and gives NULL.
 */
hx_status hx_resolve_draft_head(const char *model, char **gguf_path);

/* `source` is a folder of safetensors, or owner/name on Hugging Face. Gives the path of the
 * folder, which the caller frees. */
hx_status hx_resolve_source(const char *source, char **folder);

#endif
