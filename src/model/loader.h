/* Reads a model's keys and tensors, and checks each against what is known so far.
 *
 * After a failure the other calls do nothing and give harmless values, so that loading code reads
 * as a plain list. Key names leave out the architecture, and tensor names the layer's "blk.N.". */
#ifndef HX_MODEL_LOADER_H
#define HX_MODEL_LOADER_H

#include "model/model.h"

enum { HX_MAX_WIDTH = 1 << 20, HX_MAX_LAYERS = 1024, HX_MAX_HEADS = 1024 };

typedef struct hx_loader {
    hx_model *model;
    int64_t blocks; /* the layers, and after them any that only predict further tokens */
    int64_t layer;  /* -1 outside the layers */
    bool *is_taken; /* for each tensor of the file */
    hx_status status;
} hx_loader;

/* ---- Keys ----------------------------------------------------------------------------------- */

/* Fails the load, unless `holds`. The message is prefixed with the key's full name. */
void hx_key_check(hx_loader *loader, bool holds, const char *key, const char *format, ...)
    __attribute__((format(printf, 4, 5)));

/* These refuse a value outside [low, high]. An absent key gives `fallback`, or fails if that is
 * HX_NO_DEFAULT. */
enum { HX_NO_DEFAULT = -1 };
int64_t hx_key_int(hx_loader *loader, const char *key, int64_t fallback, int64_t low, int64_t high);
double hx_key_real(hx_loader *loader, const char *key, double fallback, double low, double high);
hx_gguf_text hx_key_text(hx_loader *loader, const char *key, const char *fallback);

/* The current layer's value of a key that holds one for each, or one for all. */
int64_t hx_layer_key_int(hx_loader *loader, const char *key, int64_t fallback, int64_t low,
                         int64_t high);

/* ---- Tensors -------------------------------------------------------------------------------- */

/* A tensor's expected length along one dimension, and the keys that an error should blame. */
typedef struct hx_extent {
    int64_t length;
    const char *keys;
} hx_extent;

/* The row length first. Dimensions after the last have no `keys`. */
typedef struct hx_shape {
    hx_extent extents[HX_GGUF_MAX_DIMS];
} hx_shape;

hx_extent hx_model_width(const hx_loader *loader);
hx_extent hx_model_vocabulary(const hx_loader *loader);

/* NULL if the file lacks NAME.SUFFIX, or with an empty suffix NAME. */
const hx_gguf_tensor *hx_peek_tensor(const hx_loader *loader, const char *name, const char *suffix);

/* NAME.SUFFIX in F32. */
const hx_weight *hx_load_floats(hx_loader *loader, const char *name, const char *suffix,
                                hx_shape shape);

/* NAME.weight as an F32 vector. */
const hx_weight *hx_load_vector(hx_loader *loader, const char *name, hx_extent length);

/* NAME.weight in any type. */
const hx_weight *hx_load_weight(hx_loader *loader, const char *name, hx_shape shape,
                                hx_weight_use use);

/* NAME.weight, and NAME.bias if the file has it. */
hx_linear hx_load_linear(hx_loader *loader, const char *name, hx_extent columns, hx_extent rows);

/* The same of NAME_exps, or in old files NAME.0.weight, NAME.1.weight and so on. */
hx_linear hx_load_expert_linear(hx_loader *loader, const char *name, hx_extent columns,
                                hx_extent rows);

/* Takes NAME.weight for a recipe to read, and leaves it off the device. */
void hx_load_ingredient(hx_loader *loader, const char *name, hx_shape shape);

/* Adds `count` matrices that follow from the last `piece_count` tensors taken. `form` also gives
 * the recipe, type, rows, columns and use. */
const hx_weight *hx_derive_weight(hx_loader *loader, hx_weight form, int64_t count);

/* The smallest type that holds rearranged values of the last tensor taken with next to no loss. */
hx_type hx_derived_type(const hx_loader *loader, int64_t columns);

/* Lets NAME.weight, if the file has it, go unused. */
void hx_ignore_tensor(hx_loader *loader, const char *name);

/* Fails if the file has a tensor that was not loaded, since ignoring one would give wrong results,
 * unless it is for images, sound or predicting further tokens. */
void hx_check_all_loaded(hx_loader *loader);

#endif
