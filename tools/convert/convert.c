#include "convert/convert.h"

#include <float.h>
#include <math.h>
#include <sys/stat.h>

#include "convert/config.h"
#include "convert/family.h"
#include "convert/parts.h"
#include "convert/pieces.h"
#include "convert/quantize.h"
#include "convert/vocabulary.h"

#define CONFIG_FILE "config.json"

enum { MAX_CONFIG_BYTES = 1 << 20, LARGEST_HALF = 65504 };

typedef struct conversion {
    const char *folder;
    hx_blueprint model;
    hx_checkpoint checkpoint;
} conversion;

/* ---- Tensors -------------------------------------------------------------------------------- */

static hx_status check_range(const char *name, hx_type type, const float *values, int64_t count) {
    const float limit = type == HX_F32 || type == HX_BF16 ? FLT_MAX : LARGEST_HALF;
    for (int64_t i = 0; i < count; i++) {
        if (!(fabsf(values[i]) <= limit)) {
            return HX_FAIL(HX_ERROR_DATA, "tensor %s holds %g, %s", name, values[i],
                           isfinite(values[i]) ? "which is too large for this mix; use bf16 or f32"
                                               : "so the checkpoint is damaged");
        }
    }
    return HX_OK;
}

static hx_status fill_scales(const conversion *work, const hx_piece *piece) {
    const hx_file_tensor *tensor = piece->tensor;
    float *scales = piece->blocks;
    hx_origin origin;
    if (tensor->sources[0].name) {
        HX_TRY(hx_find_origin(&work->checkpoint, tensor, 0, &origin));
        HX_TRY(hx_read_piece(&origin, piece));
    }
    for (int64_t expert = 0; expert < tensor->shape[0]; expert++) {
        HX_TRY(hx_find_origin(&work->checkpoint, tensor->scaled, expert, &origin));
        HX_TRY(hx_read_factor(&origin.small, origin.first, &scales[expert]));
        scales[expert] *= tensor->sources[0].name ? piece->scratch[expert] : 1;
    }
    return check_range(tensor->name.text, HX_F32, scales, tensor->shape[0]);
}

static hx_status fill_piece(const void *context, const hx_piece *piece) {
    const conversion *work = context;
    const hx_file_tensor *tensor = piece->tensor;
    if (tensor->role == HX_ROLE_ROPE_DIVISORS) {
        hx_fill_rope_divisors(&work->model, tensor->shape[0], piece->blocks);
        return HX_OK;
    }
    if (tensor->scaled) {
        return fill_scales(work, piece);
    }
    const int64_t count = piece->rows * tensor->shape[0];
    hx_origin origin;
    if (hx_part_count(tensor) > 0) {
        HX_TRY(hx_read_parts(&work->checkpoint, piece, &origin));
    } else {
        HX_TRY(hx_find_origin(&work->checkpoint, tensor, piece->expert, &origin));
        if (origin.scales) {
            return hx_read_mxfp4_piece(&origin, piece);
        }
        HX_TRY(hx_read_piece(&origin, piece));
    }
    if (origin.as_codes) {
        hx_pack_codes(tensor->type, piece->scratch, count, piece->blocks);
        return HX_OK;
    }
    HX_TRY(check_range(origin.stored->name, tensor->type, piece->scratch, count));
    hx_quantize(tensor->type, piece->scratch, piece->blocks, count);
    return HX_OK;
}

/* ---- The model ------------------------------------------------------------------------------ */

static hx_type own_type_of(const void *context, const hx_file_tensor *tensor, hx_type usual) {
    return hx_faithful_type(&((const conversion *)context)->checkpoint, tensor, usual);
}

static hx_status put_vocabulary(const void *context, hx_gguf_writer *writer) {
    const conversion *work = context;
    return hx_convert_vocabulary(work->folder, hx_token_count(&work->model.h), writer);
}

static hx_status read_config(const char *folder, hx_blueprint *model) {
    struct stat about;
    if (stat(folder, &about) != 0 || !S_ISDIR(about.st_mode)) {
        return HX_FAIL(HX_ERROR_IO, "%s is not a folder; name the one that holds " CONFIG_FILE,
                       folder);
    }
    json_t *config = NULL;
    hx_status status = hx_json_load(folder, CONFIG_FILE, MAX_CONFIG_BYTES, &config);
    status = status == HX_OK ? hx_config_read(config, model) : status;
    json_decref(config);
    return hx_blame_file(folder, CONFIG_FILE, status);
}

/* Fine-tunes often leave the head out, or parts of it, whatever their configuration says. */
static void keep_head(conversion *work) {
    hx_blueprint with_head = work->model;
    if (hx_blueprint_add_head(&with_head) &&
        hx_check_origins(&work->checkpoint, &with_head) == HX_OK) {
        work->model = with_head;
    }
}

static hx_status convert(conversion *work, const char *out_path,
                         const hx_convert_options *options) {
    HX_TRY(read_config(work->folder, &work->model));
    HX_TRY(hx_checkpoint_open(work->folder, &work->checkpoint));
    /* An output matrix that is stored counts, even if the configuration calls it tied. */
    work->model.is_tied &= !hx_find_stored(&work->checkpoint, hx_tensor_specs[HX_OUTPUT].source);
    const hx_family *family = work->model.family;
    HX_TRY(family->read_checkpoint ? family->read_checkpoint(&work->checkpoint, &work->model)
                                   : HX_OK);
    keep_head(work);
    const hx_status status = hx_check_origins(&work->checkpoint, &work->model);
    if (status != HX_OK) {
        return HX_FAIL(status, "%s: %s", work->folder, hx_last_error());
    }
    const char *embedding = hx_find_row(&work->model.h, HX_TOKEN_EMBD)->source;
    embedding = embedding ? embedding : hx_tensor_specs[HX_TOKEN_EMBD].source;
    const hx_stored_tensor *stored = hx_find_stored(&work->checkpoint, embedding);
    const hx_type own_type = stored && stored->is_readable ? stored->type : HX_BF16;
    hx_model_source source = {
        .model = &work->model,
        .is_precious = true,
        .context = work,
        .put_vocabulary = put_vocabulary,
        .own_type = options->mix ? NULL : own_type_of,
        .fill = fill_piece,
    };
    HX_TRY(hx_mix_find(options->mix ? options->mix : hx_type_name(own_type), HX_CONVERT_MIXES,
                       &source.mix));
    return hx_write_model_file(&source, out_path, options);
}

hx_status hx_convert(const char *folder, const char *out_path, const hx_convert_options *options) {
    conversion work = {.folder = folder};
    const hx_status status = convert(&work, out_path, options);
    hx_checkpoint_close(&work.checkpoint);
    return status;
}
