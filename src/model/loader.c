#include "model/loader.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct full_name {
    char text[HX_GGUF_NAME_CAPACITY];
} full_name;

/* ---- Keys ----------------------------------------------------------------------------------- */

static full_name key_name(const hx_loader *loader, const char *key) {
    full_name name;
    snprintf(name.text, sizeof name.text, "%s.%s", loader->model->info.architecture, key);
    return name;
}

void hx_key_check(hx_loader *loader, bool holds, const char *key, const char *format, ...) {
    if (holds || loader->status != HX_OK) {
        return;
    }
    char problem[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(problem, sizeof problem, format, arguments);
    va_end(arguments);
    const full_name name = key_name(loader, key);
    loader->status = HX_FAIL(HX_ERROR_DATA, "%s %s", name.text, problem);
}

int64_t hx_key_int(hx_loader *loader, const char *key, int64_t fallback, int64_t low,
                   int64_t high) {
    const full_name name = key_name(loader, key);
    const hx_gguf_need need = fallback == HX_NO_DEFAULT ? HX_GGUF_REQUIRED : HX_GGUF_OPTIONAL;
    int64_t value = fallback;
    if (loader->status == HX_OK) {
        loader->status = hx_gguf_get_int(loader->model->file, name.text, need, low, high, &value);
    }
    return loader->status == HX_OK ? value : low;
}

double hx_key_real(hx_loader *loader, const char *key, double fallback, double low, double high) {
    const full_name name = key_name(loader, key);
    if (fallback != HX_NO_DEFAULT && !hx_gguf_has(loader->model->file, name.text)) {
        return fallback;
    }
    double value = low;
    if (loader->status == HX_OK) {
        loader->status =
            hx_gguf_get_float(loader->model->file, name.text, HX_GGUF_REQUIRED, &value);
    }
    hx_key_check(loader, value >= low && value <= high, key, "is %g; it must be from %g to %g",
                 value, low, high);
    return loader->status == HX_OK ? value : low;
}

hx_gguf_text hx_key_text(hx_loader *loader, const char *key, const char *fallback) {
    const full_name name = key_name(loader, key);
    hx_gguf_text value = {fallback, strlen(fallback)};
    if (loader->status == HX_OK) {
        loader->status = hx_gguf_get_text(loader->model->file, name.text, HX_GGUF_OPTIONAL, &value);
    }
    return value;
}

/* ---- Tensors -------------------------------------------------------------------------------- */

/* The row length first. Dimensions after the last have no `keys`. */
typedef struct tensor_shape {
    hx_extent extents[HX_GGUF_MAX_DIMS];
} tensor_shape;

hx_extent hx_model_width(const hx_loader *loader) {
    return (hx_extent){loader->model->info.width, "embedding_length"};
}

static full_name tensor_name(const hx_loader *loader, const char *name, const char *suffix) {
    full_name full;
    if (loader->layer < 0) {
        snprintf(full.text, sizeof full.text, "%.64s.%.32s", name, suffix);
    } else {
        snprintf(full.text, sizeof full.text, "blk.%d.%.64s.%.32s", (int)loader->layer, name,
                 suffix);
    }
    return full;
}

const hx_gguf_tensor *hx_peek_tensor(const hx_loader *loader, const char *name,
                                     const char *suffix) {
    const full_name full = tensor_name(loader, name, suffix);
    return hx_gguf_find_tensor(loader->model->file, full.text);
}

static hx_status check_shape(const hx_loader *loader, const hx_gguf_tensor *tensor,
                             const tensor_shape *shape) {
    for (int dim = 0; dim < HX_GGUF_MAX_DIMS; dim++) {
        const hx_extent extent = shape->extents[dim];
        if (!extent.keys && tensor->shape[dim] != 1) {
            return HX_FAIL(HX_ERROR_DATA, "tensor %s has %d dimensions, which is too many",
                           tensor->name, tensor->dims);
        }
        if (extent.keys && tensor->shape[dim] != extent.length) {
            return HX_FAIL(HX_ERROR_DATA,
                           "dimension %d of tensor %s is %" PRId64 ", but %s.%s makes it %" PRId64,
                           dim, tensor->name, tensor->shape[dim], loader->model->info.architecture,
                           extent.keys, extent.length);
        }
    }
    return HX_OK;
}

static hx_status report_missing(const hx_loader *loader, const char *name, const char *suffix) {
    const full_name full = tensor_name(loader, name, suffix);
    const hx_model_info *info = &loader->model->info;
    if (loader->layer < 0) {
        return HX_FAIL(HX_ERROR_DATA, "tensor %s is missing", full.text);
    }
    return HX_FAIL(HX_ERROR_DATA,
                   "tensor %s is missing, though %s.block_count is %" PRId64
                   " and %s.expert_count is %" PRId64,
                   full.text, info->architecture, info->layers, info->architecture, info->experts);
}

/* Appends a tensor to the model's pieces. None is taken twice, so there is always room. */
static const hx_gguf_tensor *take_piece(hx_loader *loader, const char *name, const char *suffix,
                                        const tensor_shape *shape) {
    if (loader->status != HX_OK) {
        return NULL;
    }
    const hx_gguf_tensor *tensor = hx_peek_tensor(loader, name, suffix);
    loader->status =
        tensor ? check_shape(loader, tensor, shape) : report_missing(loader, name, suffix);
    if (loader->status != HX_OK) {
        return NULL;
    }
    loader->model->pieces[loader->model->piece_count++] = tensor;
    return tensor;
}

/* Makes a weight of the last `count` pieces. */
static const hx_weight *join_pieces(hx_loader *loader, int64_t count, hx_weight_use use) {
    hx_model *model = loader->model;
    if (loader->status != HX_OK) {
        return NULL;
    }
    const hx_gguf_tensor **pieces = model->pieces + model->piece_count - count;
    for (int64_t i = 1; i < count; i++) {
        if (pieces[i]->type != pieces[0]->type) {
            loader->status = HX_FAIL(HX_ERROR_DATA, "tensors %s and %s must have the same type",
                                     pieces[0]->name, pieces[i]->name);
            return NULL;
        }
    }
    model->weights[model->weight_count] = (hx_weight){
        .index = model->weight_count,
        .type = pieces[0]->type,
        .columns = pieces[0]->shape[0],
        .rows = pieces[0]->shape[1],
        .bytes = pieces[0]->bytes * count,
        .use = use,
        .pieces = pieces,
        .piece_count = count,
    };
    return &model->weights[model->weight_count++];
}

static const hx_weight *load_floats(hx_loader *loader, const char *name, const char *suffix,
                                    hx_extent length) {
    const hx_gguf_tensor *tensor = take_piece(loader, name, suffix, &(tensor_shape){{length}});
    if (tensor && tensor->type != HX_F32) {
        loader->status = HX_FAIL(HX_ERROR_DATA, "tensor %s is %s; it must be F32", tensor->name,
                                 hx_type_name(tensor->type));
    }
    return join_pieces(loader, 1, HX_USE_ALL);
}

const hx_weight *hx_load_vector(hx_loader *loader, const char *name, hx_extent length) {
    return load_floats(loader, name, "weight", length);
}

const hx_weight *hx_load_table(hx_loader *loader, const char *name, hx_extent columns,
                               hx_extent rows, hx_weight_use use) {
    take_piece(loader, name, "weight", &(tensor_shape){{columns, rows}});
    return join_pieces(loader, 1, use);
}

hx_linear hx_load_linear(hx_loader *loader, const char *name, hx_extent columns, hx_extent rows) {
    hx_linear linear = {.weight = hx_load_table(loader, name, columns, rows, HX_USE_ALL)};
    if (hx_peek_tensor(loader, name, "bias")) {
        linear.bias = load_floats(loader, name, "bias", rows);
    }
    return linear;
}

hx_linear hx_load_expert_linear(hx_loader *loader, const char *name, hx_extent columns,
                                hx_extent rows) {
    const hx_extent experts = {loader->model->info.experts, "expert_count"};
    char word[64];
    if (!hx_peek_tensor(loader, name, "0.weight")) {
        snprintf(word, sizeof word, "%s_exps", name);
        take_piece(loader, word, "weight", &(tensor_shape){{columns, rows, experts}});
        return (hx_linear){.weight = join_pieces(loader, 1, HX_USE_SOME_EXPERTS)};
    }
    for (int64_t expert = 0; expert < experts.length; expert++) {
        snprintf(word, sizeof word, "%" PRId64 ".weight", expert);
        take_piece(loader, name, word, &(tensor_shape){{columns, rows}});
    }
    return (hx_linear){.weight = join_pieces(loader, experts.length, HX_USE_SOME_EXPERTS)};
}

static int compare_names(const void *a, const void *b) {
    return strcmp((*(const hx_gguf_tensor *const *)a)->name,
                  (*(const hx_gguf_tensor *const *)b)->name);
}

void hx_check_all_loaded(hx_loader *loader) {
    hx_model *model = loader->model;
    if (loader->status != HX_OK || model->piece_count == hx_gguf_tensor_count(model->file)) {
        return;
    }
    /* The model is given up, so its pieces may be put in the file's order to find the odd one. */
    qsort(model->pieces, (size_t)model->piece_count, sizeof(hx_gguf_tensor *), compare_names);
    int64_t i = 0;
    while (i < model->piece_count && model->pieces[i] == hx_gguf_tensor_at(model->file, i)) {
        i++;
    }
    loader->status = HX_FAIL(
        HX_ERROR_DATA, "tensor %s has no place in a %s model whose %s.block_count is %" PRId64,
        hx_gguf_tensor_at(model->file, i)->name, model->info.architecture, model->info.architecture,
        model->info.layers);
}
