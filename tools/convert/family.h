/* What the converter knows of a family beyond its architectures' tables is in its family_NAME.c:
 * how to read its config.json, how its checkpoints lay tensors out, and its published shapes. */
#ifndef HX_CONVERT_FAMILY_H
#define HX_CONVERT_FAMILY_H

#include "convert/blueprint.h"
#include "convert/safetensors.h"
#include "convert/settings.h"

/* A model_type of config.json. The numbers are transformers' defaults; a head size of 0 is the
 * hidden size over the heads. */
typedef struct hx_model_type {
    const char *name;
    const hx_architecture *architecture;
    void (*read)(hx_settings config, hx_blueprint *model); /* after the settings that all have */
    int64_t head_size;
    double rope_base;
    double norm_epsilon;
} hx_model_type;

typedef struct hx_named_shape {
    const char *name;
    hx_blueprint model;
} hx_named_shape;

/* Both lists end with an entry that has no name. The functions are optional. */
typedef struct hx_family {
    const hx_model_type *types;
    const hx_named_shape *shapes;

    /* Sets the keys that follow from others, or from the layer. */
    void (*derive_keys)(const hx_blueprint *model, hx_hparams *h);

    /* Amends a tensor that a checkpoint holds in another order, shape or form. */
    void (*locate)(const hx_blueprint *model, const hx_hparams *h, hx_file_tensor *tensor);

    /* Writes the keys that no table lists. */
    void (*put_keys)(const hx_blueprint *model, hx_gguf_writer *writer);

    /* Completes a blueprint with what the checkpoint says, and config.json does not. */
    hx_status (*read_checkpoint)(const hx_checkpoint *checkpoint, hx_blueprint *model);
} hx_family;

#define HX_FAMILIES(X)                                                                             \
    X(llama) X(deepseek) X(minimax) X(qwen35) X(qwen4) X(gpt_oss) X(gemma4) X(inkling)

#define HX_DECLARE_FAMILY(name) extern const hx_family hx_family_##name;
HX_FAMILIES(HX_DECLARE_FAMILY)

extern const hx_family *const hx_families[]; /* ended by NULL */

#endif
