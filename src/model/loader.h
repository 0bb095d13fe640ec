/* Loads the tensors that an architecture's table lists, a layer at a time, for blocks to bind. */
#ifndef HX_MODEL_LOADER_H
#define HX_MODEL_LOADER_H

#include "model/architecture.h"
#include "model/model.h"

typedef struct hx_loader {
    hx_model *model;
    hx_hparams hparams;
    int64_t first_block; /* of the file's, that the model's first layer is */
    int64_t repeats;     /* visits so far in a loop's later passes */
    bool *is_taken;      /* for each tensor of the file */

    /* What was loaded for the current layer; empty for a tensor that it lacks. */
    hx_linear loaded[HX_TENSOR_COUNT];
    const hx_gguf_tensor **pieces[HX_TENSOR_COUNT];
} hx_loader;

/* Where the layer that is being bound stands among the model's. */
static inline int64_t hx_layer_index(const hx_loader *loader) {
    return loader->hparams.layer - loader->first_block + loader->repeats;
}

/* Loads the tensors of the layer that `hparams` describes, and checks their shapes and types. */
hx_status hx_load_tensors(hx_loader *loader);

/* Adds a weight of `count` matrices, whose recipe, pieces, type, shape and use `form` gives. */
const hx_weight *hx_derive_weight(hx_loader *loader, hx_weight form, int64_t count);

/* For recipes: decodes `count` rows of a matrix from row `first` on, times its scale if any. */
void hx_read_ingredient(const hx_model *model, const hx_gguf_tensor *tensor, int64_t first,
                        int64_t count, float *values);

/* What its values are multiplied by: 1 unless the file has a scale beside it. */
float hx_ingredient_scale(const hx_model *model, const hx_gguf_tensor *tensor);

/* A row of ones, for an RMSNorm without weights. */
const hx_weight *hx_derive_ones(hx_loader *loader, int64_t columns);

/* Stacks an ingredient on the table's next row, so that they are one part of a matmul. If their
 * types differ, `leader` decides the result's. */
hx_linear hx_stack_with_next(hx_loader *loader, hx_tensor_id id, hx_tensor_id leader);

/* The smallest type that holds a tensor's rearranged values with next to no loss. */
hx_type hx_derived_type(const hx_loader *loader, hx_tensor_id id, int64_t columns);

/* Lets a tensor of the current layer, if the file has it, go unused. */
void hx_ignore_tensor(hx_loader *loader, hx_tensor_id id);

/* Fails if the file has a tensor that was not loaded, since ignoring one would give wrong results,
 * unless it is for images, sound, multi-token prediction or rounding activations. */
hx_status hx_check_all_loaded(const hx_loader *loader);

#endif
