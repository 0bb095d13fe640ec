#include "model/loader.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "format/format.h"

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

int64_t hx_layer_key_int(hx_loader *loader, const char *key, int64_t fallback, int64_t low,
                         int64_t high) {
    const full_name name = key_name(loader, key);
    if (loader->status != HX_OK || !hx_gguf_has(loader->model->file, name.text)) {
        return hx_key_int(loader, key, fallback, low, high);
    }
    int32_t values[HX_MAX_LAYERS] = {0};
    loader->status =
        hx_gguf_get_ints(loader->model->file, name.text, HX_GGUF_REQUIRED, loader->blocks, values);
    const int64_t value = values[loader->layer];
    hx_key_check(loader, value >= low && value <= high, key,
                 "is %" PRId64 " in layer %" PRId64 "; it must be from %" PRId64 " to %" PRId64,
                 value, loader->layer, low, high);
    return loader->status == HX_OK ? value : low;
}

/* ---- Tensors -------------------------------------------------------------------------------- */

hx_extent hx_model_width(const hx_loader *loader) {
    return (hx_extent){loader->model->info.width, "embedding_length"};
}

hx_extent hx_model_vocabulary(const hx_loader *loader) {
    return (hx_extent){loader->model->info.vocabulary,
                       "vocab_size (by default the rows of token_embd.weight)"};
}

static full_name tensor_name(const hx_loader *loader, const char *name, const char *suffix) {
    full_name full;
    const char *dot = suffix[0] ? "." : "";
    if (loader->layer < 0) {
        snprintf(full.text, sizeof full.text, "%.64s%s%.32s", name, dot, suffix);
    } else {
        snprintf(full.text, sizeof full.text, "blk.%d.%.64s%s%.32s", (int)loader->layer, name, dot,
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
                             const hx_shape *shape) {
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
                   full.text, info->architecture, loader->blocks, info->architecture,
                   info->experts);
}

static void mark_taken(const hx_loader *loader, const hx_gguf_tensor *tensor) {
    loader->is_taken[tensor - hx_gguf_tensor_at(loader->model->file, 0)] = true;
}

/* Appends a tensor to the model's pieces. None is taken twice, so there is always room. */
static const hx_gguf_tensor *take_piece(hx_loader *loader, const char *name, const char *suffix,
                                        const hx_shape *shape) {
    if (loader->status != HX_OK) {
        return NULL;
    }
    const hx_gguf_tensor *tensor = hx_peek_tensor(loader, name, suffix);
    loader->status =
        tensor ? check_shape(loader, tensor, shape) : report_missing(loader, name, suffix);
    if (loader->status != HX_OK) {
        return NULL;
    }
    mark_taken(loader, tensor);
    loader->model->pieces[loader->model->piece_count++] = tensor;
    return tensor;
}

static const hx_weight *add_weight(hx_model *model, hx_weight weight) {
    weight.index = model->weight_count++;
    weight.pieces = model->pieces + model->piece_count - weight.piece_count;
    model->weights[weight.index] = weight;
    return &model->weights[weight.index];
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
    return add_weight(model, (hx_weight){
                                 .type = pieces[0]->type,
                                 .columns = pieces[0]->shape[0],
                                 .rows = pieces[0]->shape[1],
                                 .bytes = pieces[0]->bytes * count,
                                 .use = use,
                                 .piece_count = count,
                             });
}

static const hx_weight *load_floats(hx_loader *loader, const char *name, const char *suffix,
                                    const hx_shape *shape, hx_weight_use use) {
    const hx_gguf_tensor *tensor = take_piece(loader, name, suffix, shape);
    if (tensor && tensor->type != HX_F32) {
        loader->status = HX_FAIL(HX_ERROR_DATA, "tensor %s is %s; it must be F32", tensor->name,
                                 hx_type_name(tensor->type));
    }
    return join_pieces(loader, 1, use);
}

const hx_weight *hx_load_floats(hx_loader *loader, const char *name, const char *suffix,
                                hx_shape shape) {
    return load_floats(loader, name, suffix, &shape, HX_USE_ALL);
}

const hx_weight *hx_load_vector(hx_loader *loader, const char *name, hx_extent length) {
    return hx_load_floats(loader, name, "weight", (hx_shape){{length}});
}

const hx_weight *hx_load_weight(hx_loader *loader, const char *name, hx_shape shape,
                                hx_weight_use use) {
    take_piece(loader, name, "weight", &shape);
    return join_pieces(loader, 1, use);
}

hx_linear hx_load_linear(hx_loader *loader, const char *name, hx_extent columns, hx_extent rows) {
    hx_linear linear = {0};
    linear.weight = hx_load_weight(loader, name, (hx_shape){{columns, rows}}, HX_USE_ALL);
    if (hx_peek_tensor(loader, name, "bias")) {
        linear.bias = hx_load_floats(loader, name, "bias", (hx_shape){{rows}});
    }
    return linear;
}

hx_linear hx_load_expert_linear(hx_loader *loader, const char *name, hx_extent columns,
                                hx_extent rows) {
    const hx_extent experts = {loader->model->info.experts, "expert_count"};
    char word[64];
    if (hx_peek_tensor(loader, name, "0.weight")) {
        for (int64_t expert = 0; expert < experts.length; expert++) {
            snprintf(word, sizeof word, "%" PRId64 ".weight", expert);
            take_piece(loader, name, word, &(hx_shape){{columns, rows}});
        }
        return (hx_linear){.weight = join_pieces(loader, experts.length, HX_USE_SOME_EXPERTS)};
    }
    snprintf(word, sizeof word, "%s_exps", name);
    hx_linear linear = {0};
    linear.weight =
        hx_load_weight(loader, word, (hx_shape){{columns, rows, experts}}, HX_USE_SOME_EXPERTS);
    if (hx_peek_tensor(loader, word, "bias")) {
        linear.bias =
            load_floats(loader, word, "bias", &(hx_shape){{rows, experts}}, HX_USE_SOME_EXPERTS);
    }
    return linear;
}

/* ---- Derived weights ------------------------------------------------------------------------ */

void hx_load_ingredient(hx_loader *loader, const char *name, hx_shape shape) {
    take_piece(loader, name, "weight", &shape);
}

const hx_weight *hx_derive_weight(hx_loader *loader, hx_weight form, int64_t count) {
    if (loader->status != HX_OK) {
        return NULL;
    }
    form.bytes = count * form.rows * hx_type_bytes(form.type, form.columns);
    return add_weight(loader->model, form);
}

hx_type hx_derived_type(const hx_loader *loader, int64_t columns) {
    const hx_model *model = loader->model;
    const hx_type own = loader->status == HX_OK ? model->pieces[model->piece_count - 1]->type : 0;
    if (hx_type_is_float(own)) {
        return own;
    }
    return hx_type_bytes(HX_Q8_0, columns) > 0 ? HX_Q8_0 : HX_F16;
}

/* ---- What is left over ---------------------------------------------------------------------- */

void hx_ignore_tensor(hx_loader *loader, const char *name) {
    const hx_gguf_tensor *tensor = hx_peek_tensor(loader, name, "weight");
    if (tensor) {
        mark_taken(loader, tensor);
    }
}

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

static bool is_beside_text(const hx_loader *loader, const char *name) {
    static const char *const PREFIXES[] = {"v.", "a.", "mm.", "mtp."};
    for (size_t i = 0; i < HX_COUNT_OF(PREFIXES); i++) {
        if (starts_with(name, PREFIXES[i])) {
            return true;
        }
    }
    const long block = starts_with(name, "blk.") ? strtol(name + strlen("blk."), NULL, 10) : -1;
    return block >= loader->model->info.layers && block < loader->blocks;
}

void hx_check_all_loaded(hx_loader *loader) {
    const hx_model *model = loader->model;
    for (int64_t i = 0; loader->status == HX_OK && i < hx_gguf_tensor_count(model->file); i++) {
        const char *name = hx_gguf_tensor_at(model->file, i)->name;
        if (!loader->is_taken[i] && !is_beside_text(loader, name)) {
            loader->status =
                HX_FAIL(HX_ERROR_DATA,
                        "tensor %s has no place in a %s model whose %s.block_count is %" PRId64,
                        name, model->info.architecture, model->info.architecture, loader->blocks);
        }
    }
}
