/* Reads a model's keys and tensors, and checks each against what is known so far.
 *
 * After a failure the other calls do nothing and give harmless values, so that loading code reads
 * as a plain list. Key names leave out the architecture, and tensor names the layer's "blk.N.". */
#ifndef HX_MODEL_LOADER_H
#define HX_MODEL_LOADER_H

#include "model/model.h"

enum { HX_MAX_WIDTH = 1 << 20 };

typedef struct hx_loader {
    hx_model *model;
    int64_t layer; /* -1 outside the layers */
    hx_status status;
} hx_loader;

/* Fails the load, unless `holds`. The message is prefixed with the key's full name. */
void hx_key_check(hx_loader *loader, bool holds, const char *key, const char *format, ...)
    __attribute__((format(printf, 4, 5)));

/* These refuse a value outside [low, high]. An absent key gives `fallback`, or fails if that is
 * HX_NO_DEFAULT. */
enum { HX_NO_DEFAULT = -1 };
int64_t hx_key_int(hx_loader *loader, const char *key, int64_t fallback, int64_t low, int64_t high);
double hx_key_real(hx_loader *loader, const char *key, double fallback, double low, double high);
hx_gguf_text hx_key_text(hx_loader *loader, const char *key, const char *fallback);

/* A tensor's expected length along one dimension, and the keys that an error should blame. */
typedef struct hx_extent {
    int64_t length;
    const char *keys;
} hx_extent;

hx_extent hx_model_width(const hx_loader *loader);

/* NULL if the file lacks NAME.SUFFIX. */
const hx_gguf_tensor *hx_peek_tensor(const hx_loader *loader, const char *name, const char *suffix);

/* NAME.weight as an F32 vector. */
const hx_weight *hx_load_vector(hx_loader *loader, const char *name, hx_extent length);

/* NAME.weight, and NAME.bias if the file has it. */
hx_linear hx_load_linear(hx_loader *loader, const char *name, hx_extent columns, hx_extent rows);

const hx_weight *hx_load_table(hx_loader *loader, const char *name, hx_extent columns,
                               hx_extent rows, hx_weight_use use);

/* NAME_exps.weight, or in old files NAME.0.weight, NAME.1.weight and so on. */
hx_linear hx_load_expert_linear(hx_loader *loader, const char *name, hx_extent columns,
                                hx_extent rows);

/* Fails if the file has a tensor that was not loaded: ignoring one would give wrong results. */
void hx_check_all_loaded(hx_loader *loader);

#endif
