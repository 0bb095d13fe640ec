/* Turns a file's rotary-position keys into the settings of hx_rope. */
#include <inttypes.h>
#include <math.h>

#include "model/blocks.h"

static const double LEAST = 1e-6, MOST = 1e9;

/* DeepSeek magnifies whole scores, and not just the part that turns. */
double hx_yarn_score_gain(hx_loader *loader) {
    const hx_rope_args *rope = &loader->model->rope;
    const double multiplier = hx_key_real(loader, "rope.scaling.yarn_log_multiplier", 0, 0, 100);
    return rope->scaling == HX_ROPE_YARN ? pow(1 + multiplier * log(fmax(rope->factor, 1)), 2) : 1;
}

static void read_yarn(hx_loader *loader, hx_rope_args *rope) {
    rope->original_context = hx_key_int(loader, "rope.scaling.original_context_length",
                                        loader->model->info.context, 1, INT32_MAX);
    rope->slow_turns = hx_key_real(loader, "rope.scaling.yarn_beta_slow", 1, LEAST, MOST);
    rope->fast_turns = hx_key_real(loader, "rope.scaling.yarn_beta_fast", 32, LEAST, MOST);
    hx_key_check(loader, rope->fast_turns >= rope->slow_turns, "rope.scaling.yarn_beta_fast",
                 "is %g, which is under rope.scaling.yarn_beta_slow", rope->fast_turns);
    const bool scores_gain = loader->model->latent.kv_rank > 0 && hx_yarn_score_gain(loader) != 1;
    const double usual = scores_gain ? 1 : 1 + 0.1 * log(fmax(rope->factor, 1));
    rope->magnitude *=
        (float)hx_key_real(loader, "rope.scaling.yarn_attn_factor", usual, LEAST, MOST);
}

static void read_scaling(hx_loader *loader, hx_rope_args *rope) {
    /* Old files give a linear factor under another name and no type; some write 0 for "none". */
    const double old_factor = hx_key_real(loader, "rope.scale_linear", 0, 0, MOST);
    const double factor = hx_key_real(loader, "rope.scaling.factor", old_factor, 0, MOST);
    hx_key_check(loader, factor == 0 || factor >= LEAST, "rope.scaling.factor",
                 "is %g, which is too small", factor);
    rope->factor = factor == 0 ? 1 : factor;
    rope->magnitude = (float)hx_key_real(loader, "rope.scaling.attn_factor", 1, LEAST, MOST);

    const hx_gguf_text type = hx_key_text(loader, "rope.scaling.type", "linear");
    if (hx_gguf_text_is(type, "linear")) {
        rope->scaling = rope->factor == 1 ? HX_ROPE_UNSCALED : HX_ROPE_LINEAR;
    } else if (hx_gguf_text_is(type, "yarn")) {
        rope->scaling = HX_ROPE_YARN;
        read_yarn(loader, rope);
    } else {
        hx_key_check(loader, hx_gguf_text_is(type, "none"), "rope.scaling.type",
                     "is \"%.*s\"; hexpert supports none, linear and yarn",
                     HX_GGUF_TEXT_ARGS(type));
    }
}

/* Llama 3 scaling is stored as its result: a divisor for each pair's frequency. */
static void read_divisors(hx_loader *loader, hx_rope_args *rope) {
    const hx_extent pairs = {rope->rotary_dim / 2, "rope.dimension_count"};
    const hx_weight *weight = hx_load_vector(loader, "rope_freqs", pairs);
    if (!weight) {
        return;
    }
    float *divisors = loader->model->rope_divisors;
    memcpy(divisors, weight->pieces[0]->data, (size_t)weight->bytes);
    rope->frequency_divisors = divisors;
    for (int64_t i = 0; i < pairs.length; i++) {
        if (!(divisors[i] >= LEAST)) {
            loader->status = HX_FAIL(
                HX_ERROR_DATA, "tensor rope_freqs.weight holds %g; its values must be positive",
                divisors[i]);
        }
    }
}

static int64_t read_rotary_dim(hx_loader *loader, const char *key, int64_t head_size) {
    const int64_t size = hx_key_int(loader, key, head_size, 2, head_size);
    hx_key_check(loader, size % 2 == 0 && size <= HX_MAX_ROTARY_DIM, key,
                 "is %" PRId64 "; it must be even, up to %d", size, HX_MAX_ROTARY_DIM);
    return size;
}

void hx_read_rope_keys(hx_loader *loader, hx_rope_pairing pairing) {
    hx_rope_args *rope = &loader->model->rope;
    *rope = (hx_rope_args){.size = sizeof *rope, .pairing = pairing};
    rope->rotary_dim =
        read_rotary_dim(loader, "rope.dimension_count", loader->model->info.head_size);
    rope->base = hx_key_real(loader, "rope.freq_base", 10000, 1.001, 1e30);
    read_scaling(loader, rope);
    if (hx_peek_tensor(loader, "rope_freqs", "weight")) {
        read_divisors(loader, rope);
    }
}

void hx_read_window_rope_keys(hx_loader *loader, int64_t head_size) {
    hx_rope_args *rope = &loader->model->window_rope;
    *rope = (hx_rope_args){.size = sizeof *rope, .pairing = loader->model->rope.pairing};
    rope->rotary_dim = read_rotary_dim(loader, "rope.dimension_count_swa", head_size);
    rope->base = hx_key_real(loader, "rope.freq_base_swa", 10000, 1.001, 1e30);
}

/* The fractional number of the pair that makes this many turns over the original context. */
static double pair_with_turns(const hx_rope_args *rope, double turns) {
    const double slowness = (double)rope->original_context / (2 * M_PI * turns);
    return (double)rope->rotary_dim / 2 * log(slowness) / log(rope->base);
}

void hx_leave_yarn_unrounded(hx_loader *loader) {
    hx_rope_args *rope = &loader->model->rope;
    if (loader->status != HX_OK || rope->scaling != HX_ROPE_YARN) {
        return;
    }
    const double first = fmax(pair_with_turns(rope, rope->fast_turns), 0);
    const double last = fmin(pair_with_turns(rope, rope->slow_turns), (double)rope->rotary_dim - 1);
    float *divisors = loader->model->rope_divisors;
    for (int64_t pair = 0; pair < rope->rotary_dim / 2; pair++) {
        const double slowed = fmin(fmax(((double)pair - first) / fmax(last - first, 1e-3), 0), 1);
        const double earlier = rope->frequency_divisors ? divisors[pair] : 1;
        divisors[pair] = (float)(earlier / (1 - slowed + slowed / rope->factor));
    }
    rope->frequency_divisors = divisors;
    rope->scaling = HX_ROPE_UNSCALED;
}
