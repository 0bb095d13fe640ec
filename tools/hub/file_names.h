/* What the name of a model's file tells, by the conventions of those who publish them. */
#ifndef HX_HUB_FILE_NAMES_H
#define HX_HUB_FILE_NAMES_H

#include "hub/cache.h"

/* The files of a checkpoint that conversion reads. */
bool hx_is_settings_file(const char *path);
bool hx_is_weights_file(const char *path);

typedef struct hx_shard_name {
    size_t stem; /* the length of what all shards' names start with */
    long number;
    long count;
} hx_shard_name;

/* `path` ends in .gguf. An unsplit file is shard 1 of 1. */
hx_shard_name hx_read_shard_name(const char *path);

/* Leaves any other name as it is. */
hx_status hx_to_first_shard(hx_path *path);

/* Whether it is a whole word of the path, in either case: F16 is none of BF16, nor Q4_K of
 * Q4_K_M. */
bool hx_has_word(const char *path, const char *word);

typedef struct hx_quant_word {
    const char *start; /* NULL if there is none */
    int length;
    double bits; /* of a weight, roughly; a guess if there is no word */
} hx_quant_word;

/* Of several, as in model-BF16-Q4_K_M.gguf, the one with the fewest bits. */
hx_quant_word hx_find_quant_word(const char *path);

/* Side files are GGUF too, but no models: projectors for images, importance matrices, and heads
 * for speculative decoding. */
typedef enum hx_side_hint {
    HX_SIDE_NO,
    HX_SIDE_MAYBE, /* whole models have words such as MTP and imatrix in their names too */
    HX_SIDE_YES,
} hx_side_hint;

hx_side_hint hx_side_file_hint(const char *path);

/* Whether a side file of this name is a head for multi-token prediction (MTP). */
bool hx_is_head_name(const char *path);

/* The length of the model's name in a head's name, if `model` has that name too, or else -1.
 * mtp-gemma-Q8_0.gguf and gemma-assistant.gguf both go with gemma-Q4_0.gguf. */
int hx_shared_name_length(const char *head, const char *model);

#endif
