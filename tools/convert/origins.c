#include "convert/origins.h"

#include <inttypes.h>
#include <stdlib.h>

#include "convert/parts.h"
#include "format/format.h"

enum { MXFP4_VALUES = 32 };

typedef struct words {
    char text[HX_STORED_NAME_CAPACITY + 64];
} words;

/* ---- Names ---------------------------------------------------------------------------------- */

const hx_stored_tensor *hx_find_stored(const hx_checkpoint *checkpoint, const char *name) {
    words outside;
    words inside;
    snprintf(outside.text, sizeof outside.text, "language_model.%.180s", name);
    snprintf(inside.text, sizeof inside.text, "model.language_model.%.180s",
             strncmp(name, "model.", strlen("model.")) == 0 ? name + strlen("model.") : name);
    const hx_stored_tensor *found = hx_checkpoint_find(checkpoint, name);
    found = found ? found : hx_checkpoint_find(checkpoint, outside.text);
    return found ? found : hx_checkpoint_find(checkpoint, inside.text);
}

static words spell(const char *source, const hx_file_tensor *tensor, int64_t expert,
                   const char *ending) {
    words name;
    const hx_name bias = hx_bias_name(source);
    const char *form = tensor->is_bias ? bias.text : source;
    const char *mark = strchr(form, '#');
    hx_name start = tensor->source_prefix;
    char *prefix = start.text;
    if (!*prefix && tensor->layer >= 0) {
        snprintf(prefix, sizeof start, "model.layers.%" PRId64 ".", tensor->layer);
    }
    if (mark) {
        snprintf(name.text, sizeof name.text, "%.99s%.*s%" PRId64 "%s%s", prefix,
                 (int)(mark - form), form, expert, mark + 1, ending);
    } else {
        snprintf(name.text, sizeof name.text, "%.99s%.99s%s", prefix, form, ending);
    }
    return name;
}

/* ---- One tensor ----------------------------------------------------------------------------- */

/* Gives the source its shape and steps, if it is simply the tensor or one expert of it. */
static hx_source settle(hx_source source, const hx_file_tensor *tensor) {
    const bool is_one_expert = strchr(source.name, '#');
    const int32_t dims = is_one_expert ? 2 : tensor->dims;
    if (source.shape[0] == 0) {
        for (int32_t i = 0; i < dims; i++) {
            source.shape[i] = tensor->shape[dims - 1 - i];
        }
    }
    if (source.steps[0] == 0) {
        source.steps[0] = 1;
        source.steps[1] = tensor->shape[0];
        source.steps[2] = is_one_expert ? 0 : tensor->shape[0] * tensor->shape[1];
    }
    return source;
}

static int32_t dims_of(const hx_source *source) {
    return 1 + (source->shape[1] > 0) + (source->shape[2] > 0);
}

static hx_status check_wide_floats(const hx_stored_tensor *stored, const hx_source *source) {
    if (!stored->is_readable) {
        return HX_FAIL(HX_ERROR_UNSUPPORTED,
                       "tensor %s has type %s; convert the model's F32, F16 or BF16 weights",
                       stored->name, stored->type_name);
    }
    return hx_check_stored_shape(stored, dims_of(source), source->shape);
}

static hx_status check_floats(const hx_checkpoint *checkpoint, const hx_source *source,
                              hx_origin *origin) {
    return hx_holds_small_floats(origin->stored)
               ? hx_find_small_floats(checkpoint, origin->stored, dims_of(source), source->shape,
                                      &origin->small)
               : check_wide_floats(origin->stored, source);
}

/* The codes are [experts, rows, blocks, 16] and the scales [experts, rows, blocks], in bytes. */
static hx_status check_mxfp4(const hx_origin *origin, const hx_source *source) {
    const int64_t shape[] = {source->shape[0], source->shape[1], source->shape[2] / MXFP4_VALUES,
                             MXFP4_VALUES / 2};
    const int64_t blocks = shape[0] * shape[1] * shape[2];
    if (!origin->scales) {
        return HX_FAIL(HX_ERROR_DATA, "tensor %s has no scales beside it", origin->stored->name);
    }
    HX_TRY(hx_check_stored_shape(origin->stored, 4, shape));
    HX_TRY(hx_check_stored_shape(origin->scales, 3, shape));
    if (origin->scales->bytes != blocks || origin->stored->bytes != blocks * shape[3]) {
        return HX_FAIL(HX_ERROR_DATA, "tensor %s and its scales must be bytes",
                       origin->stored->name);
    }
    return HX_OK;
}

static hx_status find_middle_rows(const hx_checkpoint *checkpoint, const hx_file_tensor *tensor,
                                  const hx_source *source, hx_origin *origin) {
    const words name = spell(source->middle_rows, tensor, 0, "");
    origin->middle_rows = hx_find_stored(checkpoint, name.text);
    HX_TRY(check_wide_floats(origin->stored, source));
    return origin->middle_rows
               ? check_wide_floats(origin->middle_rows, source)
               : HX_FAIL(HX_ERROR_DATA, "the checkpoint lacks tensor %s", name.text);
}

hx_status hx_find_origin(const hx_checkpoint *checkpoint, const hx_file_tensor *tensor,
                         int64_t expert, hx_origin *origin) {
    const bool is_mxfp4 = tensor->type == HX_MXFP4;
    const char *ending = is_mxfp4 ? "_blocks" : "";
    for (int i = 0; i == 0 || (i < HX_MAX_SOURCES && tensor->sources[i].name); i++) {
        hx_source source = settle(tensor->sources[i], tensor);
        const words name = spell(source.name, tensor, expert, ending);
        const words packed = spell(source.name, tensor, expert, "_packed");
        const hx_stored_tensor *stored = hx_find_stored(checkpoint, name.text);
        *origin = (hx_origin){
            .stored = stored ? stored : hx_find_stored(checkpoint, packed.text),
            .as_codes = hx_type_needs_scale(tensor->type),
            .first = source.first + expert * source.steps[2],
            .column_step = source.steps[0],
            .row_step = source.steps[1],
        };
        if (origin->stored && tensor->may_have_more_rows) {
            source.shape[0] = hx_max(source.shape[0], origin->stored->shape[0]);
        }
        if (origin->stored && is_mxfp4) {
            const words scales = spell(source.name, tensor, expert, "_scales");
            origin->scales = hx_find_stored(checkpoint, scales.text);
            return check_mxfp4(origin, &source);
        }
        if (origin->stored) {
            return source.middle_rows ? find_middle_rows(checkpoint, tensor, &source, origin)
                                      : check_floats(checkpoint, &source, origin);
        }
    }
    const words missing = spell(tensor->sources[0].name, tensor, expert, ending);
    return HX_FAIL(HX_ERROR_DATA, "the checkpoint lacks tensor %s", missing.text);
}

/* A tensor comes from its parts, or else from a matrix for each expert. */
static int64_t origin_count(const hx_file_tensor *tensor) {
    const int64_t experts = tensor->role == HX_ROLE_ROPE_DIVISORS ? 0 : tensor->shape[2];
    return hx_part_count(tensor) > 0 ? hx_part_count(tensor) : experts;
}

static hx_status find_any_origin(const hx_checkpoint *checkpoint, const hx_file_tensor *tensor,
                                 int64_t index, hx_origin *origin) {
    return (hx_part_count(tensor) > 0 ? hx_find_part : hx_find_origin)(checkpoint, tensor, index,
                                                                       origin);
}

/* A file has no scales for blocks of FP8, and NVFP4's runs must stay whole along the rows. */
static bool can_keep_codes(const hx_origin *origin, const hx_file_tensor *tensor) {
    const hx_reordering order = tensor->column_order;
    if (!hx_takes_scale(tensor->id) || hx_part_count(tensor) > 0 ||
        hx_type_bytes(origin->small.type, tensor->shape[0]) < 0) {
        return false;
    }
    return origin->small.type == HX_F8_E4M3
               ? !origin->small.block_scales
               : origin->column_step == 1 &&
                     (origin->first | origin->row_step | order.first | order.unit) % HX_NVFP4_RUN ==
                         0;
}

hx_type hx_faithful_type(const hx_checkpoint *checkpoint, const hx_file_tensor *tensor,
                         hx_type otherwise) {
    hx_type common = otherwise;
    for (int64_t i = 0; i < origin_count(tensor); i++) {
        hx_origin origin;
        hx_type own = otherwise;
        if (find_any_origin(checkpoint, tensor, i, &origin) == HX_OK && origin.small.type) {
            own = can_keep_codes(&origin, tensor) ? origin.small.type : HX_Q8_0;
        }
        common = i == 0 || own == common ? own : HX_Q8_0;
    }
    return common;
}

/* ---- The whole checkpoint ------------------------------------------------------------------- */

static hx_status mark_used(const hx_checkpoint *checkpoint, const hx_file_tensor *tensors,
                           int64_t count, bool *is_used) {
    for (const hx_file_tensor *tensor = tensors; tensor < tensors + count; tensor++) {
        for (int64_t i = 0; i < origin_count(tensor); i++) {
            hx_origin origin;
            HX_TRY(find_any_origin(checkpoint, tensor, i, &origin));
            const hx_stored_tensor *all[] = {origin.stored,        origin.scales,
                                             origin.middle_rows,   origin.small.block_scales,
                                             origin.small.factors, origin.small.denominator};
            for (size_t j = 0; j < HX_COUNT_OF(all); j++) {
                if (all[j]) {
                    is_used[all[j] - checkpoint->tensors] = true;
                }
            }
        }
    }
    return HX_OK;
}

static bool has_any(const char *name, const char *const *parts) {
    while (*parts && !strstr(name, *parts)) {
        parts++;
    }
    return *parts != NULL;
}

static bool is_needless(const char *name, const hx_blueprint *model) {
    const hx_hparams *h = &model->h;
    /* Older checkpoints hold RoPE's frequencies, which follow from the configuration. */
    static const char *const UNUSED_FOR_TEXT[] = {
        "rotary_emb.inv_freq", "visual.",         "vision", "audio", "_projector.", "mtp.",
        "masked_embedding.",   ".ple_embedding.", NULL,
    };
    /* These serve programs that round activations or the KV cache to the weights' few bits. */
    static const char *const CALIBRATION[] = {
        "input_scale", "input_global_scale", "activation_scale", ".q_scale", ".k_scale", ".v_scale",
        NULL,
    };
    static const char *const OWN_KV[] = {".k_proj.", ".v_proj.", ".k_norm.", NULL};
    const char *layers = strstr(name, ".layers.");
    const int64_t layer = layers ? strtol(layers + strlen(".layers."), NULL, 10) : -1;
    const int64_t trunk = h->blocks - h->mtp_layers;
    if (layer >= trunk && layer - trunk < model->checkpoint_mtp_layers) {
        return true;
    }
    const bool shares_kv = layer >= h->blocks - h->shared_kv_layers && layer < h->blocks;
    return has_any(name, UNUSED_FOR_TEXT) || has_any(name, CALIBRATION) ||
           (shares_kv && has_any(name, OWN_KV));
}

static hx_status refuse_unused(const hx_checkpoint *checkpoint, const hx_blueprint *model,
                               const bool *is_used) {
    for (int64_t i = 0; i < checkpoint->tensor_count; i++) {
        const char *name = checkpoint->tensors[i].name;
        if (!is_used[i] && !is_needless(name, model)) {
            return HX_FAIL(HX_ERROR_UNSUPPORTED,
                           "tensor %s has no place in the model that config.json describes", name);
        }
    }
    return HX_OK;
}

hx_status hx_check_origins(const hx_checkpoint *checkpoint, const hx_blueprint *model) {
    hx_file_tensor *tensors = NULL;
    int64_t count = 0;
    bool *is_used = calloc((size_t)checkpoint->tensor_count + 1, sizeof *is_used);
    hx_status status = is_used ? hx_blueprint_tensors(model, &tensors, &count)
                               : HX_FAIL(HX_ERROR_MEMORY, "out of memory for the list of tensors");
    status = status == HX_OK ? mark_used(checkpoint, tensors, count, is_used) : status;
    status = status == HX_OK ? refuse_unused(checkpoint, model, is_used) : status;
    free(is_used);
    free(tensors);
    return status;
}
