/* Files carry many keys that are only notes, so an unknown key is no error. Those here change the
 * arithmetic in some other program, and leave no trace in the tensors' names or shapes. */
#include <math.h>

#include "model/architecture.h"

/* Namespaces of weights that work only if the activations are transformed to match. */
static const char *const TRANSFORMS[] = {"prism.hadamard."};

/* A key after "ARCHITECTURE.", and its one or two values that change nothing. */
typedef struct neutral_key {
    const char *name;
    double value, other;
} neutral_key;

static bool is_read(const hx_hparams *h, const char *name) {
    for (const hx_key_row *row = h->architecture->keys; row->key; row++) {
        if (strcmp(hx_key_specs[row->key].name, name) == 0) {
            return true;
        }
    }
    return false;
}

static bool is_near(double value, double expected) {
    return fabs(value - expected) <= 1e-6 * expected;
}

static hx_status check_neutral(const hx_hparams *h, neutral_key key) {
    const hx_name name = hx_prefixed_key(h, key.name);
    double value = key.value;
    HX_TRY(is_read(h, key.name) ? HX_OK
                                : hx_gguf_get_float(h->file, name.text, HX_GGUF_OPTIONAL, &value));
    if (!is_near(value, key.value) && !is_near(value, key.other)) {
        return HX_FAIL(HX_ERROR_UNSUPPORTED, "%s is %g; hexpert runs a %s model only with %g",
                       name.text, value, h->architecture->name, key.value);
    }
    return HX_OK;
}

static hx_status check_numbers(const hx_hparams *h) {
    const double score_scale =
        h->attention_scale ? h->attention_scale : 1 / sqrt((double)h->head_size);
    const double clamp = h->architecture->activation == HX_ACTIVATION_CLAMPED_SILU ? 7 : 0;
    const double key_heads_cycle = h->architecture->has_cycling_key_heads;
    const neutral_key keys[] = {
        {"attention.causal", 1, 1},
        {"attention.max_alibi_bias", 0, 0},
        {"attention.clamp_kqv", 0, 0},
        {"attention.output_scale", 1, 0},
        {"attention.value_scale", 1, 0},
        {HX_KEY_NAME(attention_scale), score_scale, 0},
        {HX_KEY_NAME(temperature_scale), 0, 0},
        {HX_KEY_NAME(embedding_scale), h->embedding_scale ? h->embedding_scale : 1, 0},
        {HX_KEY_NAME(residual_scale), 1, 0},
        {HX_KEY_NAME(logit_divisor), 1, 0},
        {HX_KEY_NAME(routed_scale), 1, 0},
        {HX_KEY_NAME(gating), HX_GATING_SOFTMAX, 0},
        {HX_KEY_NAME(groups), 1, 0},
        {"swiglu_clamp", clamp, 0},
        {"swiglu_clamp_exp", clamp, 0},
        {"swiglu_clamp_shexp", 0, 0},
        {"use_parallel_residual", 0, 0},
        {"num_loops", (double)hx_max(h->passes, 1), 0},
        {HX_KEY_NAME(passes), 1, 0},
        {"final_logit_sigmoid_capping", 0, 0},
        /* llama.cpp saves its unused defaults of these with any model that it fine-tunes. */
        {"attn_logit_softcapping", 0, 50},
        {"router_logit_softcapping", 0, 30},
        {HX_KEY_NAME(logit_cap), 0, 30},
        /* Ollama's */
        {"rope.scaling_beta", 0, 0},
        {"rope.scaling.mscale_all_dim", 0, 0},
        {"ssm.v_head_reordered", key_heads_cycle, key_heads_cycle},
        {"norm_top_k_prob", (double)h->renormalizes, !hx_has_experts(h) || h->renormalizes},
    };
    for (size_t i = 0; i < HX_COUNT_OF(keys); i++) {
        HX_TRY(check_neutral(h, keys[i]));
    }
    const neutral_key swa_base = {HX_KEY_NAME(swa_rope_base), h->rope_base, h->rope_base};
    return hx_has_swa(h) ? check_neutral(h, swa_base) : HX_OK;
}

hx_status hx_check_unread_keys(const hx_hparams *h) {
    for (size_t i = 0; i < HX_COUNT_OF(TRANSFORMS); i++) {
        const hx_gguf_text key = hx_gguf_key_starting(h->file, TRANSFORMS[i]);
        if (key.data) {
            return HX_FAIL(HX_ERROR_UNSUPPORTED,
                           "key %.*s says that the weights need a transform that hexpert lacks; "
                           "use an ordinary GGUF of the model",
                           HX_GGUF_TEXT_ARGS(key));
        }
    }
    return check_numbers(h);
}
