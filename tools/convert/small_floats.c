/* Four conventions name the tensors beside a matrix X:
 *     transformers' FP8     X_scale_inv, which multiplies despite its name
 *     ModelOpt              X_scale, and in NVFP4 the factor X_scale_2
 *     compressed-tensors    X_scale, and in NVFP4 X_packed for X and the divisor X_global_scale
 *     Inkling's             X_scale, which in MXFP8 is an exponent, and in NVFP4 the factor X_amax
 *                           over X_outer_scale_denominator */
#include "convert/small_floats.h"

#include <inttypes.h>
#include <stdio.h>

#include "format/float8.h"
#include "format/format.h"

enum { RUN_VALUES = 4096, MXFP8_RUN = 32 };

/* ---- The configuration ---------------------------------------------------------------------- */

/* The size of a block is inferred from the count of scales, which only powers of two allow. */
static hx_status check_block_size(const json_t *given) {
    int64_t size = 0;
    if (!hx_json_whole(given, 1, INT32_MAX, &size) || (size & (size - 1))) {
        return HX_FAIL(HX_ERROR_UNSUPPORTED,
                       "the block and group sizes of quantization_config must be powers of two");
    }
    return HX_OK;
}

static hx_status check_block_sizes(const json_t *sizes) {
    for (size_t i = 0; i < json_array_size(sizes); i++) {
        HX_TRY(check_block_size(json_array_get(sizes, i)));
    }
    return HX_OK;
}

hx_status hx_check_quantization(const json_t *config) {
    static const char METHODS[] = "|fp8|fbgemm_fp8|modelopt|compressed-tensors|";
    const char *method = json_string_value(json_object_get(config, "quant_method"));
    char listed[64];
    method = method ? method : json_object_get(config, "quant_algo") ? "modelopt" : "(missing)";
    snprintf(listed, sizeof listed, "|%.40s|", method);
    if (!strstr(METHODS, listed)) {
        return HX_FAIL(HX_ERROR_UNSUPPORTED,
                       "quantization_config's method %.40s is not supported; convert the model's "
                       "F32, F16, BF16, FP8 or NVFP4 weights",
                       method);
    }
    if (json_object_size(json_object_get(config, "transform_config")) > 0) {
        return HX_FAIL(HX_ERROR_UNSUPPORTED,
                       "quantization_config's transform_config is not supported");
    }
    json_t *groups = json_object_get(config, "config_groups");
    for (void *at = json_object_iter(groups); at; at = json_object_iter_next(groups, at)) {
        const json_t *weights = json_object_get(json_object_iter_value(at), "weights");
        HX_TRY(check_block_sizes(json_object_get(weights, "block_structure")));
        const json_t *group_size = json_object_get(weights, "group_size"); /* -1 is a whole row */
        HX_TRY(json_number_value(group_size) > 0 ? check_block_size(group_size) : HX_OK);
    }
    return check_block_sizes(json_object_get(config, "weight_block_size"));
}

/* ---- Finding the scales --------------------------------------------------------------------- */

static bool is_fp8(const hx_stored_tensor *stored) {
    return strcmp(stored->type_name, "F8_E4M3") == 0;
}

static bool is_bytes(const hx_stored_tensor *stored) {
    return strcmp(stored->type_name, "U8") == 0;
}

bool hx_holds_small_floats(const hx_stored_tensor *stored) {
    return is_fp8(stored) || is_bytes(stored);
}

static const hx_stored_tensor *beside(const hx_checkpoint *checkpoint,
                                      const hx_stored_tensor *codes, const char *ending) {
    char name[2 * HX_STORED_NAME_CAPACITY];
    const char *packed = strstr(codes->name, "_packed");
    const int stem = (int)(packed ? (size_t)(packed - codes->name) : strlen(codes->name));
    snprintf(name, sizeof name, "%.*s%s", stem, codes->name, ending);
    return hx_checkpoint_find(checkpoint, name);
}

/* The shards of a table, TABLE.shard_N.weight, may share one factor under the table's name. */
static const hx_stored_tensor *beside_or_shared(const hx_checkpoint *checkpoint,
                                                const hx_stored_tensor *codes, const char *ending) {
    const hx_stored_tensor *own = beside(checkpoint, codes, ending);
    const char *shard = strstr(codes->name, ".shard_");
    if (own || !shard) {
        return own;
    }
    char name[2 * HX_STORED_NAME_CAPACITY];
    snprintf(name, sizeof name, "%.*s.weight%s", (int)(shard - codes->name), codes->name, ending);
    const hx_stored_tensor *shared = hx_checkpoint_find(checkpoint, name);
    return shared && shared->values == 1 ? shared : NULL;
}

static hx_status refuse_scales(const hx_small_floats *found, const hx_stored_tensor *scales) {
    return HX_FAIL(HX_ERROR_UNSUPPORTED, "tensor %s, of type %s, can't be the scales of %s in %s",
                   scales->name, scales->type_name, found->codes->name, hx_type_name(found->type));
}

/* Scales may lack the last dimensions, as those of rows do. ModelOpt's have a 1 after each. */
static hx_status lay_out_blocks(hx_small_floats *found, const hx_stored_tensor *scales) {
    const int dims = found->codes->dims;
    const int step = scales->dims == 2 * dims ? 2 : 1;
    for (int i = 0; i < 3; i++) {
        const int own = (i - (3 - dims)) * step;
        found->blocks[i] = own >= 0 && own < scales->dims ? scales->shape[own] : 1;
        int64_t *size = &found->block_shape[i];
        for (*size = 1; *size * hx_max(found->blocks[i], 1) < found->shape[i];) {
            *size *= 2;
        }
        if (hx_ceil_div(found->shape[i], *size) != found->blocks[i]) {
            return refuse_scales(found, scales);
        }
    }
    const int64_t count = found->blocks[0] * found->blocks[1] * found->blocks[2];
    found->block_scales = scales;
    return scales->values == count ? HX_OK : refuse_scales(found, scales);
}

static bool is_one_for_each_matrix(const hx_small_floats *found, const hx_stored_tensor *scales) {
    return scales->values == 1 || (found->codes->dims == 3 && scales->values == found->shape[0] &&
                                   scales->shape[0] == scales->values);
}

static hx_status find_fp8_scales(const hx_checkpoint *checkpoint, hx_small_floats *found) {
    const hx_stored_tensor *scales = beside(checkpoint, found->codes, "_scale_inv");
    scales = scales ? scales : beside_or_shared(checkpoint, found->codes, "_scale");
    if (!scales) {
        return HX_FAIL(HX_ERROR_DATA, "tensor %s is F8_E4M3, and has no scales beside it",
                       found->codes->name);
    }
    if (is_bytes(scales)) {
        HX_TRY(lay_out_blocks(found, scales));
        const bool fits = found->block_shape[1] == 1 && found->block_shape[2] == MXFP8_RUN;
        return fits ? HX_OK : refuse_scales(found, scales);
    }
    if (!scales->is_readable) {
        return refuse_scales(found, scales);
    }
    if (!is_one_for_each_matrix(found, scales)) {
        return lay_out_blocks(found, scales);
    }
    found->factors = scales;
    return HX_OK;
}

static hx_status find_nvfp4_scales(const hx_checkpoint *checkpoint, hx_small_floats *found) {
    const hx_stored_tensor *scales = beside(checkpoint, found->codes, "_scale");
    const hx_stored_tensor *divisors = beside(checkpoint, found->codes, "_global_scale");
    found->divides = divisors != NULL;
    found->factors = divisors ? divisors : beside_or_shared(checkpoint, found->codes, "_scale_2");
    found->denominator = beside(checkpoint, found->codes, "_outer_scale_denominator");
    if (found->denominator) {
        found->factors = beside(checkpoint, found->codes, "_amax");
    }
    if (found->denominator &&
        (!found->denominator->is_readable || found->denominator->values != 1)) {
        return refuse_scales(found, found->denominator);
    }
    if (!scales || !found->factors) {
        return HX_FAIL(HX_ERROR_DATA, "tensor %s is bytes, and lacks the scales of NVFP4",
                       found->codes->name);
    }
    if (!found->factors->is_readable || !is_one_for_each_matrix(found, found->factors)) {
        return refuse_scales(found, found->factors);
    }
    HX_TRY(lay_out_blocks(found, scales));
    const bool fits = is_fp8(scales) && scales->values * HX_NVFP4_RUN == 2 * found->codes->values &&
                      found->block_shape[2] == HX_NVFP4_RUN;
    return fits ? HX_OK : refuse_scales(found, scales);
}

hx_status hx_find_small_floats(const hx_checkpoint *checkpoint, const hx_stored_tensor *codes,
                               int32_t dims, const int64_t *shape, hx_small_floats *found) {
    *found = (hx_small_floats){is_fp8(codes) ? HX_F8_E4M3 : HX_NVFP4, codes, .shape = {1, 1, 1}};
    memcpy(found->shape + 3 - dims, shape, (size_t)dims * sizeof *shape);
    int64_t in_bytes[3];
    memcpy(in_bytes, shape, (size_t)dims * sizeof *shape);
    in_bytes[dims - 1] = hx_ceil_div(in_bytes[dims - 1], is_fp8(codes) ? 1 : 2);
    HX_TRY(hx_check_stored_shape(codes, dims, in_bytes));
    return (is_fp8(codes) ? find_fp8_scales : find_nvfp4_scales)(checkpoint, found);
}

/* ---- Reading -------------------------------------------------------------------------------- */

static hx_status read_floats(const hx_stored_tensor *stored, int64_t first, int64_t count,
                             float *values) {
    float raw[RUN_VALUES];
    return hx_read_stored_floats(stored, first, count, raw, values);
}

/* Of the block that holds a value. */
static int64_t block_of(const hx_small_floats *from, int64_t place) {
    const int64_t row = place / from->shape[2];
    const int64_t matrix = row / from->shape[1] / from->block_shape[0];
    return (matrix * from->blocks[1] + row % from->shape[1] / from->block_shape[1]) *
               from->blocks[2] +
           place % from->shape[2] / from->block_shape[2];
}

static hx_status refuse_nan(const hx_stored_tensor *stored) {
    return HX_FAIL(HX_ERROR_DATA, "tensor %s holds NaN, so the checkpoint is damaged",
                   stored->name);
}

/* MXFP8's are powers of two, as exponents with a bias. */
static hx_status read_block_scales(const hx_stored_tensor *stored, int64_t first, int64_t count,
                                   float *scales) {
    if (!is_bytes(stored)) {
        return read_floats(stored, first, count, scales);
    }
    uint8_t exponents[RUN_VALUES];
    HX_TRY(hx_read_stored(stored, first, count, exponents));
    for (int64_t i = 0; i < count; i++) {
        if (exponents[i] == UINT8_MAX) {
            return refuse_nan(stored);
        }
        scales[i] = ldexpf(1, exponents[i] - 127);
    }
    return HX_OK;
}

/* These two read within one row. */
static hx_status read_fp8(const hx_small_floats *from, bool as_codes, int64_t first, int64_t count,
                          float *values) {
    uint8_t codes[RUN_VALUES];
    HX_TRY(hx_read_stored(from->codes, first, count, codes));
    for (int64_t i = 0; i < count; i++) {
        if ((codes[i] & 0x7f) == HX_E4M3_NAN) {
            return refuse_nan(from->codes);
        }
        values[i] = as_codes ? (float)codes[i] : hx_e4m3_to_float(codes[i]);
    }
    if (!from->block_scales) {
        return HX_OK;
    }
    float scales[RUN_VALUES];
    const int64_t block = block_of(from, first);
    HX_TRY(read_block_scales(from->block_scales, block,
                             block_of(from, first + count - 1) - block + 1, scales));
    const int64_t skipped = first % from->shape[2] % from->block_shape[2];
    const int size_bits = __builtin_ctzll((uint64_t)from->block_shape[2]);
    for (int64_t i = 0; i < count; i++) {
        values[i] *= scales[(skipped + i) >> size_bits];
    }
    return HX_OK;
}

/* A byte holds two neighbours, the first lowest. */
static hx_status read_nvfp4(const hx_small_floats *from, bool as_codes, int64_t first,
                            int64_t count, float *values) {
    static const float LEVELS[] = {0,     0.5F,  1,  1.5F,  2,  3,  4,  6,
                                   -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
    uint8_t pairs[RUN_VALUES / 2 + 1];
    uint8_t scales[RUN_VALUES / HX_NVFP4_RUN + 1];
    const int64_t last = first + count - 1;
    HX_TRY(hx_read_stored(from->codes, first / 2, last / 2 - first / 2 + 1, pairs));
    HX_TRY(hx_read_stored(from->block_scales, first / HX_NVFP4_RUN,
                          last / HX_NVFP4_RUN - first / HX_NVFP4_RUN + 1, scales));
    for (int64_t place = first; place <= last; place++) {
        const int code = pairs[place / 2 - first / 2] >> place % 2 * 4 & 15;
        const uint8_t scale = scales[place / HX_NVFP4_RUN - first / HX_NVFP4_RUN];
        if ((scale & 0x7f) == HX_E4M3_NAN) {
            return refuse_nan(from->block_scales);
        }
        *values++ = as_codes ? (float)(code + 16 * scale) : LEVELS[code] * hx_e4m3_to_float(scale);
    }
    return HX_OK;
}

hx_status hx_read_small_floats(const hx_small_floats *from, bool as_codes, int64_t first,
                               int64_t count, float *values) {
    for (const int64_t end = first + count; first < end; first += count, values += count) {
        count = hx_min(hx_min(end - first, RUN_VALUES), from->shape[2] - first % from->shape[2]);
        HX_TRY(
            (from->type == HX_NVFP4 ? read_nvfp4 : read_fp8)(from, as_codes, first, count, values));
    }
    return HX_OK;
}

hx_status hx_read_factor(const hx_small_floats *from, int64_t place, float *factor) {
    *factor = 1;
    if (!from->factors) {
        return HX_OK;
    }
    const int64_t matrix = place / (from->shape[1] * from->shape[2]);
    HX_TRY(read_floats(from->factors, matrix % from->factors->values, 1, factor));
    float denominator = 1;
    HX_TRY(from->denominator ? read_floats(from->denominator, 0, 1, &denominator) : HX_OK);
    *factor = (from->divides ? 1 / *factor : *factor) / denominator;
    return isfinite(*factor)
               ? HX_OK
               : HX_FAIL(HX_ERROR_DATA,
                         "tensor %s holds no usable scale, so the checkpoint is damaged",
                         from->factors->name);
}

/* ---- Writing -------------------------------------------------------------------------------- */

/* A file's scales have no sign, so a negative one gives its own to the codes. */
static void pack_nvfp4(const float *codes, hx_block_nvfp4 *block) {
    for (int run = 0; run < 4; run++, codes += HX_NVFP4_RUN) {
        const int scale = (int)codes[0] >> 4;
        block->scale[run] = (uint8_t)(scale & 0x7f);
        for (int i = 0; i < HX_NVFP4_RUN / 2; i++) {
            const int pair = ((int)codes[i] & 15) | ((int)codes[i + HX_NVFP4_RUN / 2] & 15) << 4;
            block->nibbles[run][i] = (uint8_t)(scale & 0x80 ? pair ^ 0x88 : pair);
        }
    }
}

void hx_pack_codes(hx_type type, const float *codes, int64_t count, void *blocks) {
    for (int64_t i = 0; type == HX_F8_E4M3 && i < count; i++) {
        ((uint8_t *)blocks)[i] = (uint8_t)codes[i];
    }
    for (int64_t i = 0; type == HX_NVFP4 && i < count / 64; i++) {
        pack_nvfp4(codes + 64 * i, (hx_block_nvfp4 *)blocks + i);
    }
}
