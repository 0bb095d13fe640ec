/* A model of random weights that loads a machine as the real one would: its activations stay near
 * unit size, and its tokens spread evenly over the experts in every layer. */
#include "convert/synthetic.h"

#include <math.h>
#include <stdio.h>
#include <strings.h>

#include "base/status.h"
#include "convert/family.h"
#include "convert/model_file.h"
#include "format/format.h"
#include "kernel/random.h"

/* A few dozen tokens then hold most of the probability, as in real text. */
static const double LOGIT_DEVIATION = 5;

/* Of a matrix that has a scale tensor, before that: most of the range of an 8-bit float. */
static const double UNSCALED_DEVIATION = 128;

/* ---- Shapes --------------------------------------------------------------------------------- */

static const hx_named_shape *shape_at(size_t index) {
    for (const hx_family *const *family = hx_families; *family; family++) {
        for (const hx_named_shape *shape = (*family)->shapes; shape->name; shape++) {
            if (index-- == 0) {
                return shape;
            }
        }
    }
    return NULL;
}

const char *hx_shape_name(size_t index) {
    return shape_at(index) ? shape_at(index)->name : NULL;
}

const hx_blueprint *hx_shape_find(const char *name) {
    for (size_t i = 0; shape_at(i); i++) {
        if (strcasecmp(name, shape_at(i)->name) == 0) {
            return &shape_at(i)->model;
        }
    }
    return NULL;
}

/* ---- Weights -------------------------------------------------------------------------------- */

static double or_one(double scale) {
    return scale != 0 ? scale : 1;
}

static double embedding_deviation(const hx_blueprint *model) {
    return 1 / or_one(model->h.embedding_scale);
}

/* Attention averages, so it adds what the tokens have in common. At full gain that part would take
 * over within a few layers, and all tokens would pick the same experts. */
static double attention_gain(const hx_blueprint *model) {
    return fmin(0.1, 1 / sqrt(2 * (double)hx_max(model->h.blocks - model->h.mtp_layers, 1)));
}

static double deviation_of(const hx_blueprint *model, const hx_file_tensor *tensor) {
    const double unit_gain = 1 / sqrt((double)tensor->shape[0]);
    switch (tensor->role) {
    case HX_ROLE_EMBEDDING:
    case HX_ROLE_OUTPUT:
        return embedding_deviation(model);
    case HX_ROLE_ATTENTION_OUTPUT:
        return unit_gain * attention_gain(model) / or_one(model->h.residual_scale);
    case HX_ROLE_BIAS:
        return 0.003;
    case HX_ROLE_DOWN:
        return 0.5 * unit_gain / or_one(model->h.residual_scale);
    default:
        return unit_gain;
    }
}

/* Random signs, in pairs that cancel, keep a tied model from favouring the token it was given. */
static void fill_output_norm(const hx_blueprint *model, int64_t count, float *weights) {
    const double gain = LOGIT_DEVIATION * or_one(model->h.logit_divisor) /
                        (embedding_deviation(model) * sqrt((double)model->h.hidden_size));
    for (int64_t i = 0; i < count; i++) {
        const uint64_t place = (uint64_t)(i % model->h.hidden_size); /* in its residual stream */
        weights[i] = (float)((hx_random_mix(0, place / 2) + place) % 2 ? gain : -gain);
    }
}

static void fill_with(float *values, int64_t count, double value) {
    for (int64_t i = 0; i < count; i++) {
        values[i] = (float)value;
    }
}

static hx_status fill_piece(const void *context, const hx_piece *piece) {
    const hx_blueprint *model = context;
    const hx_file_tensor *tensor = piece->tensor;
    const int64_t count = piece->rows * tensor->shape[0];
    uint64_t seed = hx_random_mix((uint64_t)piece->expert, (uint64_t)piece->first_row);
    for (const char *letter = tensor->name.text; *letter; letter++) {
        seed = hx_random_mix(seed, (uint8_t)*letter);
    }
    switch (tensor->role) {
    case HX_ROLE_OUTPUT_NORM:
        fill_output_norm(model, count, piece->blocks);
        break;
    case HX_ROLE_NORM:
        fill_with(piece->blocks, count,
                  tensor->scaled ? deviation_of(model, tensor->scaled) / UNSCALED_DEVIATION : 1);
        break;
    case HX_ROLE_POST_NORM:
        fill_with(piece->blocks, count, attention_gain(model));
        break;
    case HX_ROLE_DECAY:
        fill_with(piece->blocks, count, -0.1);
        break;
    case HX_ROLE_ROPE_DIVISORS:
        hx_fill_rope_divisors(model, count, piece->blocks);
        break;
    default:
        hx_random_blocks(tensor->type, seed,
                         (float)(hx_type_needs_scale(tensor->type) ? UNSCALED_DEVIATION
                                                                   : deviation_of(model, tensor)),
                         count, piece->scratch, piece->blocks);
    }
    return HX_OK;
}

static hx_status put_vocabulary(const void *context, hx_gguf_writer *writer) {
    return hx_put_synthetic_vocabulary(hx_token_count(&((const hx_blueprint *)context)->h), writer);
}

hx_status hx_synthesize_blueprint(const hx_blueprint *model, const char *name, const char *out_path,
                                  const hx_convert_options *options) {
    hx_model_source source = {
        .name = name,
        .model = model,
        .context = model,
        .put_vocabulary = put_vocabulary,
        .fill = fill_piece,
    };
    HX_TRY(hx_mix_find(options->mix ? options->mix : "q4_k_m", HX_SYNTH_MIXES, &source.mix));
    return hx_write_model_file(&source, out_path, options);
}

hx_status hx_synthesize(const char *shape, int64_t layers, bool with_head, const char *out_path,
                        const hx_convert_options *options) {
    const hx_blueprint *whole = hx_shape_find(shape);
    HX_REQUIRE(whole, "there is no shape `%s`", shape);
    HX_REQUIRE(layers >= 0 && layers <= HX_MAX_LAYERS, "a model has 1 to %d layers", HX_MAX_LAYERS);
    hx_blueprint model = *whole;
    model.h.blocks = layers > 0 ? layers : whole->h.blocks;
    if (whole->h.shared_kv_layers > 0) { /* cutting a model short takes these first */
        const int64_t owners = whole->h.blocks - whole->h.shared_kv_layers;
        model.h.shared_kv_layers = hx_max(model.h.blocks - owners, 0);
    }
    model.h.mtp_layers = hx_is_assistant(&model.h) ? model.h.blocks : 0;
    HX_REQUIRE(!with_head || hx_blueprint_add_head(&model),
               "%s has no block for multi-token prediction; the Qwen3.5 and 3.8, DeepSeek and "
               "GLM shapes do, and Gemma's assistant is a shape of its own",
               shape);

    char name[HX_GGUF_NAME_CAPACITY];
    snprintf(name, sizeof name, "%s (random weights)", shape);
    return hx_synthesize_blueprint(&model, name, out_path, options);
}
