/* Turns a model's RoPE keys into the settings of hx_rope. */
#include <math.h>

#include "model/blocks.h"

/* DeepSeek's YaRN scales whole scores, and not just their rotary part. */
double hx_yarn_score_gain(const hx_hparams *h) {
    return hx_has_yarn(h) ? pow(1 + h->yarn_log_multiplier * log(fmax(h->rope_factor, 1)), 2) : 1;
}

static double yarn_magnitude(const hx_hparams *h) {
    if (h->yarn_magnitude != 0) {
        return h->yarn_magnitude;
    }
    return hx_has_yarn(h) && hx_yarn_score_gain(h) == 1 ? 1 + 0.1 * log(fmax(h->rope_factor, 1))
                                                        : 1;
}

/* Llama 3 scaling is stored as its result: a divisor for each pair's frequency. */
static hx_status bind_divisors(hx_model *model, const hx_gguf_tensor *tensor) {
    memcpy(model->rope_divisors, tensor->data, (size_t)tensor->bytes);
    model->rope.frequency_divisors = model->rope_divisors;
    for (int64_t i = 0; i < tensor->shape[0]; i++) {
        if (!(model->rope_divisors[i] >= 1e-6)) {
            return HX_FAIL(HX_ERROR_DATA, "tensor %s holds %g; its values must be positive",
                           tensor->name, model->rope_divisors[i]);
        }
    }
    return HX_OK;
}

/* The fractional number of the pair that makes this many turns over the original context. */
static double pair_with_turns(const hx_rope_args *rope, double turns) {
    const double slowness = (double)rope->original_context / (2 * M_PI * turns);
    return (double)rope->rotary_dim / 2 * log(slowness) / log(rope->base);
}

/* hx_rope rounds the ends of YaRN's ramp, so an unrounded ramp is given to it as divisors. */
static void replace_yarn_by_divisors(hx_rope_args *rope, float *divisors) {
    const double first = fmax(pair_with_turns(rope, rope->fast_turns), 0);
    const double last = fmin(pair_with_turns(rope, rope->slow_turns), (double)rope->rotary_dim - 1);
    for (int64_t pair = 0; pair < rope->rotary_dim / 2; pair++) {
        const double slowed = fmin(fmax(((double)pair - first) / fmax(last - first, 1e-3), 0), 1);
        const double earlier = rope->frequency_divisors ? divisors[pair] : 1;
        divisors[pair] = (float)(earlier / (1 - slowed + slowed / rope->factor));
    }
    rope->frequency_divisors = divisors;
    rope->scaling = HX_ROPE_UNSCALED;
}

hx_status hx_bind_rope(hx_loader *loader) {
    hx_model *model = loader->model;
    const hx_hparams *h = &loader->hparams;
    const bool is_plain = h->rope_scaling == HX_ROPE_LINEAR && h->rope_factor == 1;
    model->rope = (hx_rope_args){
        .pairing = h->architecture->pairing,
        .rotary_dim = h->rotary_dim,
        .base = h->rope_base,
        .scaling = is_plain ? HX_ROPE_UNSCALED : (hx_rope_scaling)h->rope_scaling,
        .factor = h->rope_factor,
        .original_context = h->original_context,
        .slow_turns = h->yarn_beta_slow,
        .fast_turns = h->yarn_beta_fast,
        .magnitude = (float)h->rope_magnitude * (float)yarn_magnitude(h),
        .temperature_scale = h->temperature_scale,
    };
    model->swa_rope = (hx_rope_args){
        .pairing = h->architecture->pairing,
        .rotary_dim = h->swa_rotary_dim,
        .base = h->swa_rope_base,
    };
    if (h->has[HX_ROPE_FREQS]) {
        HX_TRY(bind_divisors(model, loader->pieces[HX_ROPE_FREQS][0]));
    }
    if (hx_has_yarn(h) && h->architecture->has_unrounded_yarn) {
        replace_yarn_by_divisors(&model->rope, model->rope_divisors);
    }
    return HX_OK;
}
