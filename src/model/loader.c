#include "model/loader.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "format/format.h"

/* ---- The file's tensors --------------------------------------------------------------------- */

static hx_status check_shape(const hx_hparams *h, const hx_gguf_tensor *tensor, hx_shape shape) {
    if (shape.dims == 1 && shape.extents[0].key == HX_KEY(streams) && tensor->shape[1] > 1) {
        /* A norm of several residual streams may have a row for each. */
        shape =
            (hx_shape){2, {{h->hidden_size, HX_KEY(hidden_size)}, {h->streams, HX_KEY(streams)}}};
    }
    for (int dim = 0; dim < HX_GGUF_MAX_DIMS; dim++) {
        const hx_extent extent = dim < shape.dims ? shape.extents[dim] : (hx_extent){1};
        if (tensor->shape[dim] != extent.length && !extent.key) {
            return HX_FAIL(HX_ERROR_DATA,
                           "dimension %d of tensor %s is %" PRId64 "; it must be 1 or absent", dim,
                           tensor->name, tensor->shape[dim]);
        }
        if (tensor->shape[dim] != extent.length) {
            const hx_name key = hx_full_key_name(h, extent.key);
            return HX_FAIL(HX_ERROR_DATA,
                           "dimension %d of tensor %s is %" PRId64 ", but %s%s%s makes it %" PRId64,
                           dim, tensor->name, tensor->shape[dim], key.text,
                           extent.relation ? extent.relation : "",
                           hx_key_specs[extent.other_key].name, extent.length);
        }
    }
    return HX_OK;
}

static hx_status report_missing(const hx_hparams *h, const char *name) {
    if (h->layer < 0) {
        return HX_FAIL(HX_ERROR_DATA, "tensor %s is missing", name);
    }
    const hx_name blocks = hx_full_key_name(h, HX_KEY(blocks));
    return HX_FAIL(HX_ERROR_DATA,
                   "tensor %s is missing, though %s is %" PRId64 " and %s is %" PRId64, name,
                   blocks.text, h->blocks, HX_KEY_NAME(experts), h->experts);
}

static void mark_taken(const hx_loader *loader, const hx_gguf_tensor *tensor) {
    loader->is_taken[tensor - hx_gguf_tensor_at(loader->model->file, 0)] = true;
}

static hx_status take_tensor(const hx_loader *loader, const hx_gguf_tensor *tensor, hx_shape shape,
                             hx_role role) {
    HX_TRY(check_shape(&loader->hparams, tensor, shape));
    if (role > HX_ROLE_ROUTER && tensor->type != HX_F32) {
        return HX_FAIL(HX_ERROR_DATA, "tensor %s is %s; it must be F32", tensor->name,
                       hx_type_name(tensor->type));
    }
    mark_taken(loader, tensor);
    return HX_OK;
}

/* Appends a tensor to the model's pieces. None is taken twice, so there is always room. */
static hx_status take_piece(hx_loader *loader, const char *name, hx_shape shape, hx_role role) {
    const hx_gguf_tensor *tensor = hx_gguf_find_tensor(loader->model->file, name);
    if (!tensor) {
        return report_missing(&loader->hparams, name);
    }
    HX_TRY(take_tensor(loader, tensor, shape, role));
    loader->model->pieces[loader->model->piece_count++] = tensor;
    return HX_OK;
}

/* Early Mixtral files have NAME.0.weight, NAME.1.weight and so on in place of NAME_exps.weight. */
static hx_name expert_name(const char *name, int64_t expert) {
    hx_name own = {""};
    const char *suffix = strstr(name, "_exps.weight");
    if (suffix) {
        snprintf(own.text, sizeof own.text, "%.*s.%d.weight", (int)(suffix - name), name,
                 (int)expert);
    }
    return own;
}

static hx_status take_each_expert(hx_loader *loader, const char *name, hx_shape shape) {
    const hx_gguf_tensor **pieces = loader->model->pieces + loader->model->piece_count;
    shape.dims = 2;
    for (int64_t expert = 0; expert < loader->hparams.experts; expert++) {
        const hx_name own = expert_name(name, expert);
        HX_TRY(take_piece(loader, own.text, shape, HX_ROLE_MATRIX));
        if (pieces[expert]->type != pieces[0]->type) {
            return HX_FAIL(HX_ERROR_DATA, "tensors %s and %s must have the same type",
                           pieces[0]->name, own.text);
        }
    }
    return HX_OK;
}

/* ---- Weights -------------------------------------------------------------------------------- */

static const hx_weight *add_weight(const hx_loader *loader, hx_weight weight) {
    hx_model *model = loader->model;
    weight.layer = hx_max(hx_layer_index(loader), -1);
    weight.index = model->weight_count++;
    model->weights[weight.index] = weight;
    return &model->weights[weight.index];
}

/* Makes a weight of the last `count` pieces. */
static const hx_weight *join_pieces(const hx_loader *loader, int64_t count, hx_weight_use use) {
    const hx_gguf_tensor **pieces = loader->model->pieces + loader->model->piece_count - count;
    return add_weight(loader, (hx_weight){
                                  .type = pieces[0]->type,
                                  .columns = pieces[0]->shape[0],
                                  .rows = pieces[0]->shape[1],
                                  .bytes = pieces[0]->bytes * count,
                                  .use = use,
                                  .pieces = pieces,
                                  .piece_count = count,
                              });
}

static hx_weight_use use_of(const hx_hparams *h, hx_tensor_id id, hx_shape shape) {
    const bool is_output_too = id == HX_TOKEN_EMBD && !h->has[HX_OUTPUT];
    if (hx_tensor_specs[id].role == HX_ROLE_EMBEDDING && !is_output_too) {
        return HX_USE_ONE_ROW;
    }
    if (shape.extents[2].key == HX_KEY(experts)) {
        return HX_USE_SOME_EXPERTS;
    }
    return hx_tensor_specs[id].form == HX_PREFILL_ONLY ? HX_USE_IN_PREFILL : HX_USE_ALL;
}

static const hx_gguf_tensor *scale_of(const hx_gguf *file, const char *weight_name) {
    const hx_name name = hx_scale_name(weight_name);
    return hx_gguf_find_tensor(file, name.text);
}

/* An ingredient's scale is no piece, so that neighbours in the table stay neighbours. The experts'
 * down scales are left to HX_EXPS_SCALE, which the router applies, unless it would scale a bias. */
static hx_status load_scale(hx_loader *loader, hx_tensor_id id, const char *name, hx_shape shape) {
    const hx_gguf_tensor *scale = scale_of(loader->model->file, name);
    hx_linear *linear = &loader->loaded[id];
    const bool is_routers =
        id == HX_DOWN_EXPS && !linear->bias && hx_find_row(&loader->hparams, HX_EXPS_SCALE)->id;
    if (!scale || !hx_takes_scale(id) || is_routers) {
        return HX_OK;
    }
    if (!linear->weight) {
        return take_tensor(loader, scale, hx_scale_shape(shape), HX_ROLE_NORM);
    }
    HX_TRY(take_piece(loader, scale->name, hx_scale_shape(shape), HX_ROLE_NORM));
    linear->scale = join_pieces(loader, 1, linear->weight->use);
    return HX_OK;
}

static hx_status load_row(hx_loader *loader, const hx_tensor_row *row) {
    hx_model *model = loader->model;
    const hx_hparams *h = &loader->hparams;
    const hx_tensor_spec *spec = &hx_tensor_specs[row->id];
    const hx_name name = hx_row_name(row, h->layer);
    const hx_shape shape = hx_tensor_shape(h, row->id);
    const hx_weight_use use = use_of(h, row->id, shape);
    hx_linear *linear = &loader->loaded[row->id];
    loader->pieces[row->id] = model->pieces + model->piece_count;

    if (row->id == HX_EXPS_SCALE && loader->loaded[HX_DOWN_EXPS].scale) {
        return HX_OK;
    }
    const hx_name first_expert = expert_name(name.text, 0);
    if (use == HX_USE_SOME_EXPERTS && hx_gguf_find_tensor(model->file, first_expert.text)) {
        HX_TRY(take_each_expert(loader, name.text, shape));
        linear->weight = join_pieces(loader, h->experts, use);
        return HX_OK;
    }
    HX_TRY(take_piece(loader, name.text, shape, spec->role));
    linear->weight = spec->form == HX_INGREDIENT ? NULL : join_pieces(loader, 1, use);

    const hx_name bias = hx_bias_name(name.text);
    if (spec->role <= HX_ROLE_ROUTER && spec->form == HX_LINEAR &&
        hx_gguf_find_tensor(model->file, bias.text)) {
        HX_TRY(take_piece(loader, bias.text, hx_bias_shape(shape), HX_ROLE_BIAS));
        linear->bias = join_pieces(loader, 1, use);
    }
    return load_scale(loader, row->id, name.text, shape);
}

hx_status hx_load_tensors(hx_loader *loader) {
    memset(loader->loaded, 0, sizeof loader->loaded);
    memset(loader->pieces, 0, sizeof loader->pieces);
    for (const hx_tensor_row *row = loader->hparams.architecture->tensors; row->id; row++) {
        const bool is_trunks =
            loader->first_block > 0 && row->id >= HX_TOKEN_EMBD && row->id <= HX_OUTPUT;
        if (hx_row_applies(&loader->hparams, row) && !is_trunks) {
            HX_TRY(load_row(loader, row));
        }
    }
    return HX_OK;
}

const hx_weight *hx_derive_weight(hx_loader *loader, hx_weight form, int64_t count) {
    form.bytes = count * form.rows * hx_type_bytes(form.type, form.columns);
    return add_weight(loader, form);
}

float hx_ingredient_scale(const hx_model *model, const hx_gguf_tensor *tensor) {
    const hx_gguf_tensor *scale = scale_of(model->file, tensor->name);
    float factor = 1;
    if (scale) {
        memcpy(&factor, scale->data, sizeof factor);
    }
    return factor;
}

void hx_read_ingredient(const hx_model *model, const hx_gguf_tensor *tensor, int64_t first,
                        int64_t count, float *values) {
    const int64_t columns = tensor->shape[0];
    const char *rows = (const char *)tensor->data + first * hx_type_bytes(tensor->type, columns);
    const float factor = hx_ingredient_scale(model, tensor);
    hx_decode(tensor->type, rows, values, count * columns);
    for (int64_t i = 0; i < count * columns; i++) {
        values[i] *= factor;
    }
}

hx_type hx_derived_type(const hx_loader *loader, hx_tensor_id id, int64_t columns) {
    const hx_type own = loader->pieces[id][0]->type;
    if (hx_type_is_float(own)) {
        return own;
    }
    return hx_type_bytes(HX_Q8_0, columns) > 0 ? HX_Q8_0 : HX_F16;
}

static void fill_ones(const hx_model *model, const hx_weight *weight, int64_t matrix,
                      float *values) {
    (void)model;
    (void)matrix;
    for (int64_t i = 0; i < weight->columns; i++) {
        values[i] = 1;
    }
}

const hx_weight *hx_derive_ones(hx_loader *loader, int64_t columns) {
    return hx_derive_weight(loader, (hx_weight){.recipe = fill_ones, .rows = 1, .columns = columns},
                            1);
}

static void stack_rows(const hx_model *model, const hx_weight *weight, int64_t matrix,
                       float *values) {
    (void)matrix;
    for (int64_t i = 0; i < weight->piece_count; i++) {
        const int64_t rows = weight->pieces[i]->shape[1];
        hx_read_ingredient(model, weight->pieces[i], 0, rows, values);
        values += rows * weight->columns;
    }
}

/* Two of one type, without scales, are copied as they are. */
hx_linear hx_stack_with_next(hx_loader *loader, hx_tensor_id id, hx_tensor_id leader) {
    const hx_gguf *file = loader->model->file;
    const hx_gguf_tensor **pieces = loader->pieces[id];
    const bool are_alike = pieces[0]->type == pieces[1]->type && !scale_of(file, pieces[0]->name) &&
                           !scale_of(file, pieces[1]->name);
    const hx_weight form = {
        .recipe = are_alike ? NULL : stack_rows,
        .pieces = pieces,
        .piece_count = 2,
        .type = are_alike ? pieces[0]->type : hx_derived_type(loader, leader, pieces[0]->shape[0]),
        .rows = pieces[0]->shape[1] + pieces[1]->shape[1],
        .columns = pieces[0]->shape[0],
    };
    return (hx_linear){hx_derive_weight(loader, form, 1)};
}

/* ---- What is left over ---------------------------------------------------------------------- */

void hx_ignore_tensor(hx_loader *loader, hx_tensor_id id) {
    const hx_gguf_tensor *tensor = hx_find_tensor(loader->model->file, id, loader->hparams.layer);
    const hx_gguf_tensor *scale = tensor ? scale_of(loader->model->file, tensor->name) : NULL;
    if (tensor) {
        mark_taken(loader, tensor);
    }
    if (scale) {
        mark_taken(loader, scale);
    }
}

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

static bool is_unused_for_text(const hx_hparams *h, const char *name) {
    static const char *const PREFIXES[] = {"v.", "a.", "mm.", "model.vision_tower.", "mtp."};
    for (size_t i = 0; i < HX_COUNT_OF(PREFIXES); i++) {
        if (starts_with(name, PREFIXES[i])) {
            return true;
        }
    }
    const long block = starts_with(name, "blk.") ? strtol(name + strlen("blk."), NULL, 10) : -1;
    return block >= h->layers && block < h->blocks;
}

/* These serve programs that round activations or the KV cache to the weights' few bits. */
static bool is_calibration(const char *name) {
    const char *suffix = strrchr(name, '.');
    return suffix && (strcmp(suffix, ".input_scale") == 0 || strcmp(suffix, ".k_scale") == 0 ||
                      strcmp(suffix, ".v_scale") == 0);
}

hx_status hx_check_all_loaded(const hx_loader *loader) {
    const hx_hparams *h = &loader->hparams;
    for (int64_t i = 0; i < hx_gguf_tensor_count(h->file); i++) {
        const char *name = hx_gguf_tensor_at(h->file, i)->name;
        if (!loader->is_taken[i] && !is_unused_for_text(h, name) && !is_calibration(name)) {
            return HX_FAIL(HX_ERROR_DATA, "tensor %s has no place in a %s model whose %s is %d",
                           name, h->architecture->name, HX_KEY_NAME(blocks), (int)h->blocks);
        }
    }
    return HX_OK;
}
