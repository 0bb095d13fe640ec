#include "convert/settings.h"

#include <inttypes.h>
#include <math.h>

const json_t *hx_setting(hx_settings from, const char *key) {
    const json_t *value = json_object_get(from.object, key);
    return json_is_null(value) ? NULL : value;
}

bool hx_setting_is_zero(hx_settings from, const char *key) {
    const json_t *value = hx_setting(from, key);
    return json_is_number(value) && json_number_value(value) == 0;
}

const char *hx_setting_name(hx_settings from, const char *key, const char *alias) {
    return !hx_setting(from, key) && hx_setting(from, alias) ? alias : key;
}

hx_settings hx_setting_group(hx_settings from, const char *key) {
    const hx_settings group = {hx_setting(from, key), from.status};
    if (group.object && !json_is_object(group.object)) {
        HX_REFUSE(from, HX_ERROR_DATA, "%s must be an object", key);
    }
    return group;
}

int64_t hx_setting_count(hx_settings from, const char *key, int64_t fallback, int64_t limit) {
    int64_t value = fallback;
    if ((hx_setting(from, key) || fallback == HX_REQUIRED) &&
        !hx_json_whole(hx_setting(from, key), 1, limit, &value)) {
        HX_REFUSE(from, HX_ERROR_DATA, "%s must be a whole number from 1 to %" PRId64, key, limit);
        return 1;
    }
    return value;
}

int64_t hx_setting_count_or_zero(hx_settings from, const char *key, int64_t fallback,
                                 int64_t limit) {
    return hx_setting_is_zero(from, key) ? 0 : hx_setting_count(from, key, fallback, limit);
}

double hx_setting_positive(hx_settings from, const char *key, double fallback) {
    const double value = json_number_value(hx_setting(from, key));
    if (!hx_setting(from, key) && fallback != HX_REQUIRED) {
        return fallback;
    }
    if (value < 1e-30 || value > 1e30) {
        HX_REFUSE(from, HX_ERROR_DATA, "%s must be a positive number", key);
        return 1;
    }
    return value;
}

bool hx_setting_flag(hx_settings from, const char *key, bool fallback) {
    const json_t *value = hx_setting(from, key);
    if (value && !json_is_boolean(value)) {
        HX_REFUSE(from, HX_ERROR_DATA, "%s must be true or false", key);
    }
    return value ? json_is_true(value) : fallback;
}

const char *hx_setting_text(hx_settings from, const char *key, const char *fallback) {
    const json_t *value = hx_setting(from, key);
    if (value && !json_is_string(value)) {
        HX_REFUSE(from, HX_ERROR_DATA, "%s must be a string", key);
    }
    return json_is_string(value) ? json_string_value(value) : fallback;
}

void hx_refuse_if(hx_settings from, bool condition, const char *what) {
    if (condition) {
        HX_REFUSE(from, HX_ERROR_UNSUPPORTED, "%s is not supported for this architecture", what);
    }
}

/* ---- RoPE ----------------------------------------------------------------------------------- */

static double yarn_magnitude(double factor, double weight) {
    return factor > 1 ? 1 + 0.1 * weight * log(factor) : 1;
}

static void read_yarn(hx_settings scaling, hx_hparams *h, hx_rope_options options) {
    const bool is_unrounded = h->architecture->has_unrounded_yarn;
    h->rope_scaling = HX_ROPE_YARN;
    h->original_context =
        hx_setting_count(scaling, "original_max_position_embeddings", h->context, INT32_MAX);
    h->rope_factor =
        hx_setting_positive(scaling, "factor", (double)h->context / (double)h->original_context);
    h->yarn_beta_fast = hx_setting_positive(scaling, "beta_fast", 0);
    h->yarn_beta_slow = hx_setting_positive(scaling, "beta_slow", 0);
    hx_refuse_if(scaling, hx_setting_flag(scaling, "truncate", true) == is_unrounded,
                 is_unrounded ? "YaRN with truncate true" : "YaRN with truncate false");

    if (options.has_score_gain && json_number_value(hx_setting(scaling, "mscale_all_dim")) != 0) {
        h->yarn_log_multiplier = 0.1 * hx_setting_positive(scaling, "mscale_all_dim", HX_REQUIRED);
    }
    double wanted = yarn_magnitude(h->rope_factor, 1);
    const double usual = h->yarn_log_multiplier != 0 ? 1 : wanted;
    if (json_number_value(hx_setting(scaling, "mscale")) != 0 &&
        json_number_value(hx_setting(scaling, "mscale_all_dim")) != 0) {
        wanted =
            yarn_magnitude(h->rope_factor, hx_setting_positive(scaling, "mscale", HX_REQUIRED)) /
            yarn_magnitude(h->rope_factor,
                           hx_setting_positive(scaling, "mscale_all_dim", HX_REQUIRED));
    }
    wanted = hx_setting_positive(scaling, "attention_factor", wanted);
    h->rope_magnitude = wanted != usual ? wanted / usual : 0;
}

static void read_llama3(hx_settings scaling, hx_blueprint *model) {
    hx_rope_divisors *rope = &model->divisors;
    rope->kind = HX_LLAMA3_DIVISORS;
    rope->factor = hx_setting_positive(scaling, "factor", HX_REQUIRED);
    rope->low_frequency_factor = hx_setting_positive(scaling, "low_freq_factor", HX_REQUIRED);
    rope->high_frequency_factor = hx_setting_positive(scaling, "high_freq_factor", HX_REQUIRED);
    rope->original_context =
        hx_setting_count(scaling, "original_max_position_embeddings", model->h.context, INT32_MAX);
    hx_refuse_if(scaling, !hx_permutes_qk(&model->h), "rope_type llama3");
}

/* transformers 5 moved rope_scaling and rope_theta into rope_parameters. */
void hx_read_rope_settings(hx_settings config, hx_blueprint *model, hx_rope_options options) {
    hx_hparams *h = &model->h;
    const char *key = hx_setting_name(config, "rope_scaling", "rope_parameters");
    const hx_settings scaling = hx_setting_group(config, key);
    h->rope_base = hx_setting_positive(scaling, "rope_theta",
                                       hx_setting_positive(config, "rope_theta", h->rope_base));
    const char *part = "partial_rotary_factor";
    const double usual_share = options.rotary_share != 0 ? options.rotary_share : 1;
    const double share =
        hx_setting_positive(scaling, part, hx_setting_positive(config, part, usual_share));
    hx_refuse_if(config, share > 1 || (share != 1 && options.rotary_share == 0), part);
    if (share < 1) {
        h->rotary_dim = (int64_t)(share * (double)h->key_length);
        hx_refuse_if(config, h->rotary_dim == 0 || h->rotary_dim % 2 != 0,
                     "a partial_rotary_factor that leaves an odd size");
    }

    const char *type =
        hx_setting_text(scaling, "rope_type", hx_setting_text(scaling, "type", "default"));
    if (strcmp(type, "linear") == 0) {
        h->rope_scaling = HX_ROPE_LINEAR;
        h->rope_factor = hx_setting_positive(scaling, "factor", HX_REQUIRED);
    } else if (strcmp(type, "yarn") == 0) {
        read_yarn(scaling, h, options);
    } else if (strcmp(type, "llama3") == 0) {
        read_llama3(scaling, model);
    } else if (strcmp(type, "default") != 0) {
        HX_REFUSE(config, HX_ERROR_UNSUPPORTED,
                  "rope_type %.40s is not supported; linear, yarn and llama3 are", type);
    }
}

/* ---- Layers --------------------------------------------------------------------------------- */

void hx_read_expert_settings(hx_settings config, hx_blueprint *model) {
    hx_hparams *h = &model->h;
    const char *key = hx_setting(config, "num_experts") ? "num_experts" : "num_local_experts";
    key = hx_setting(config, "n_routed_experts") ? "n_routed_experts" : key;
    h->experts = hx_setting_count(config, key, HX_REQUIRED, HX_MAX_EXPERTS);
    key = hx_setting(config, "top_k_experts") ? "top_k_experts" : "num_experts_per_tok";
    h->experts_used = hx_setting_count(config, key, HX_REQUIRED, h->experts);
}

void hx_require_qwen_routing(hx_settings config, bool renormalizes_by_default) {
    hx_refuse_if(config, !hx_setting_flag(config, "norm_topk_prob", renormalizes_by_default),
                 "norm_topk_prob false");
    hx_refuse_if(config, hx_setting_count(config, "decoder_sparse_step", 1, INT32_MAX) != 1,
                 "a decoder_sparse_step other than 1");
    hx_refuse_if(config, json_array_size(hx_setting(config, "mlp_only_layers")) > 0,
                 "mlp_only_layers");
}

void hx_read_attention_bias(hx_settings config, hx_blueprint *model, bool fallback) {
    bool *has = model->has_bias;
    has[HX_ATTN_Q] = has[HX_ATTN_K] = has[HX_ATTN_V] = has[HX_ATTN_OUTPUT] =
        hx_setting_flag(config, "attention_bias", fallback);
}

void hx_require_silu(hx_settings config) {
    const char *activation = hx_setting_text(config, "hidden_act", "silu");
    if (strcmp(activation, "silu") != 0 && strcmp(activation, "swish") != 0) {
        HX_REFUSE(config, HX_ERROR_UNSUPPORTED, "hidden_act `%.40s` is not supported; silu is",
                  activation);
    }
}

static bool layer_is(const json_t *types, int64_t layer, const char *type) {
    const char *given = json_string_value(json_array_get(types, (size_t)layer));
    given = given && strcmp(given, "indexed_attention") == 0 ? "full_attention" : given;
    return given && strcmp(given, type) == 0;
}

int64_t hx_read_layer_types(hx_settings config, int64_t layers, const char *other, int64_t fallback,
                            bool ends_in_full) {
    const json_t *types = hx_setting(config, "layer_types");
    if (!types) {
        return fallback;
    }
    int64_t interval = 1;
    while (layer_is(types, interval - 1, other)) {
        interval++;
    }
    for (int64_t layer = 0; layer < layers; layer++) {
        const bool is_full = (layer + 1) % interval == 0 || (ends_in_full && layer == layers - 1);
        if (!layer_is(types, layer, is_full ? "full_attention" : other)) {
            HX_REFUSE(config, HX_ERROR_UNSUPPORTED,
                      "layer_types must have full_attention at a fixed interval, and %s in between",
                      other);
        }
    }
    return interval;
}
