/* A model of random weights that loads a machine as the real one would: its activations stay near
 * unit size, and its tokens spread evenly over the experts in every layer. */
#include "convert/synthetic.h"

#include <math.h>
#include <stdio.h>

#include "base/status.h"
#include "convert/model_file.h"
#include "kernel/random.h"

/* A few dozen tokens then hold most of the probability, as in real text. */
static const double LOGIT_DEVIATION = 5;

static double or_one(double scale) {
    return scale != 0 ? scale : 1;
}

static double embedding_deviation(const hx_blueprint *model) {
    return 1 / or_one(model->embedding_scale);
}

static double deviation_of(const hx_blueprint *model, const hx_planned_tensor *tensor) {
    const double unit_gain = 1 / sqrt((double)tensor->shape[0]);
    switch (tensor->role) {
    case HX_ROLE_EMBEDDING:
    case HX_ROLE_OUTPUT:
        return embedding_deviation(model);
    case HX_ROLE_ATTENTION_OUTPUT:
        /* Attention averages, so it adds what the tokens have in common. At full gain that part
         * would take over within a few layers, and all tokens would pick the same experts. */
        return unit_gain * fmin(0.1, 1 / sqrt(2 * (double)model->layers)) /
               or_one(model->residual_scale);
    case HX_ROLE_DOWN:
        return 0.5 * unit_gain / or_one(model->residual_scale);
    default:
        return unit_gain;
    }
}

/* The random signs keep a tied model from always predicting the token it was just given. */
static void fill_output_norm(const hx_blueprint *model, float *weights) {
    const double gain = LOGIT_DEVIATION * or_one(model->logit_divisor) /
                        (embedding_deviation(model) * sqrt((double)model->width));
    for (int64_t i = 0; i < model->width; i++) {
        weights[i] = (float)(hx_random_mix(0, (uint64_t)i) % 2 ? gain : -gain);
    }
}

static hx_status fill_piece(const void *context, const hx_piece *piece) {
    const hx_blueprint *model = context;
    const hx_planned_tensor *tensor = piece->tensor;
    const int64_t count = piece->rows * tensor->shape[0];
    const int64_t place[] = {tensor->role, tensor->layer, piece->expert, piece->first_row};
    uint64_t seed = 0;
    for (size_t i = 0; i < HX_COUNT_OF(place); i++) {
        seed = hx_random_mix(seed, (uint64_t)place[i]);
    }
    switch (tensor->role) {
    case HX_ROLE_OUTPUT_NORM:
        fill_output_norm(model, piece->blocks);
        break;
    case HX_ROLE_ATTENTION_NORM:
    case HX_ROLE_Q_NORM:
    case HX_ROLE_K_NORM:
    case HX_ROLE_HIDDEN_NORM:
        for (int64_t i = 0; i < count; i++) {
            ((float *)piece->blocks)[i] = 1;
        }
        break;
    default:
        hx_random_blocks(tensor->type, seed, (float)deviation_of(model, tensor), count,
                         piece->scratch, piece->blocks);
    }
    return HX_OK;
}

static hx_status put_vocabulary(const void *context, hx_gguf_writer *writer) {
    return hx_put_synthetic_vocabulary(((const hx_blueprint *)context)->vocabulary, writer);
}

hx_status hx_synthesize(const char *shape, int64_t layers, const char *out_path,
                        const hx_convert_options *options) {
    const hx_blueprint *whole = hx_shape_find(shape);
    HX_REQUIRE(whole, "there is no shape `%s`", shape);
    HX_REQUIRE(layers >= 0 && layers <= HX_CONVERT_MAX_LAYERS, "a model has 1 to %d layers",
               HX_CONVERT_MAX_LAYERS);
    hx_blueprint model = *whole;
    model.layers = layers > 0 ? layers : whole->layers;

    char name[HX_GGUF_NAME_CAPACITY];
    snprintf(name, sizeof name, "%s (random weights)", shape);
    hx_model_source source = {
        .name = name,
        .model = &model,
        .context = &model,
        .put_vocabulary = put_vocabulary,
        .fill = fill_piece,
    };
    HX_TRY(hx_mix_find(options->mix ? options->mix : "q4_k_m", HX_SYNTH_MIXES, &source.mix));
    return hx_write_model_file(&source, out_path, options);
}
