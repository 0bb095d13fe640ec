/* Keeps conversions of checkpoints in the cache. They outlive their safetensors, and the version of
 * the program that made them. */
#ifndef HX_HUB_CONVERTED_H
#define HX_HUB_CONVERTED_H

#include "hub/cache.h"
#include "hub/choose.h"

typedef struct hx_conversion {
    const char *source; /* the checkpoint's folder */
    hx_want want;       /* a model or a vocabulary, for which any conversion will do */
    const char *quant;  /* NULL keeps the checkpoint's own type */
    bool again;         /* converts even if that was done before */
} hx_conversion;

/* Gives the conversion of a user's folder. It converts if the folder has changed since it last
 * did. */
hx_status hx_convert_folder(const hx_conversion *conversion, hx_path *gguf);

/* The same for a commit, whose files never change. Its conversions go into `folder`. */
hx_status hx_convert_commit(const hx_conversion *conversion, const char *folder, hx_path *gguf);

/* Where the conversions of a user's folder are kept, even once it is gone. */
hx_status hx_conversions_folder(const char *source, hx_path *folder);

/* The reverse, or false if it is not known. */
bool hx_conversions_source(const char *folder, hx_path *source);

/* The newest conversion in `folder` that will do, whatever has become of its source. */
bool hx_find_conversion(const hx_conversion *conversion, const char *folder, hx_path *gguf);

/* Such as "q8_0". NULL if the file is not a whole converted model. */
const char *hx_conversion_quant(const char *path);

/* Reads config.json, and fails if that kind of model cannot be converted. */
hx_status hx_check_config(const char *source);

#endif
