#include "convert/settings.h"

#include <inttypes.h>
#include <math.h>

const json_t *hx_setting(hx_settings from, const char *key) {
    const json_t *value = json_object_get(from.object, key);
    return json_is_null(value) ? NULL : value;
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
    if ((hx_setting(from, key) || fallback == HX_SETTING_REQUIRED) &&
        !hx_json_whole(hx_setting(from, key), 1, limit, &value)) {
        HX_REFUSE(from, HX_ERROR_DATA, "%s must be a whole number from 1 to %" PRId64, key, limit);
        return 1;
    }
    return value;
}

int64_t hx_setting_count_or_zero(hx_settings from, const char *key, int64_t fallback,
                                 int64_t limit) {
    const json_t *value = hx_setting(from, key);
    const bool is_zero = json_is_number(value) && json_number_value(value) == 0;
    return is_zero ? 0 : hx_setting_count(from, key, fallback, limit);
}

double hx_setting_positive(hx_settings from, const char *key, double fallback) {
    const double value = json_number_value(hx_setting(from, key));
    if (!hx_setting(from, key) && fallback != HX_SETTING_REQUIRED) {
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

static void read_yarn(hx_settings scaling, hx_blueprint *model, hx_rope_options options) {
    hx_blueprint_rope *rope = &model->rope;
    rope->scaling = HX_SCALING_YARN;
    rope->original_context =
        hx_setting_count(scaling, "original_max_position_embeddings", model->context, INT32_MAX);
    rope->factor = hx_setting_positive(scaling, "factor",
                                       (double)model->context / (double)rope->original_context);
    rope->beta_fast = hx_setting_positive(scaling, "beta_fast", 0);
    rope->beta_slow = hx_setting_positive(scaling, "beta_slow", 0);
    hx_refuse_if(scaling, hx_setting_flag(scaling, "truncate", true) == options.is_unrounded,
                 options.is_unrounded ? "YaRN with truncate true" : "YaRN with truncate false");

    if (options.has_score_gain && json_number_value(hx_setting(scaling, "mscale_all_dim")) != 0) {
        rope->score_weight = hx_setting_positive(scaling, "mscale_all_dim", HX_SETTING_REQUIRED);
    }
    double wanted = yarn_magnitude(rope->factor, 1);
    const double usual = rope->score_weight != 0 ? 1 : wanted;
    if (json_number_value(hx_setting(scaling, "mscale")) != 0 &&
        json_number_value(hx_setting(scaling, "mscale_all_dim")) != 0) {
        wanted = yarn_magnitude(rope->factor,
                                hx_setting_positive(scaling, "mscale", HX_SETTING_REQUIRED)) /
                 yarn_magnitude(rope->factor, hx_setting_positive(scaling, "mscale_all_dim",
                                                                  HX_SETTING_REQUIRED));
    }
    wanted = hx_setting_positive(scaling, "attention_factor", wanted);
    rope->magnitude = wanted != usual ? wanted / usual : 0;
}

static void read_llama3(hx_settings scaling, hx_blueprint *model) {
    hx_blueprint_rope *rope = &model->rope;
    rope->scaling = HX_SCALING_LLAMA3;
    rope->factor = hx_setting_positive(scaling, "factor", HX_SETTING_REQUIRED);
    rope->low_frequency_factor =
        hx_setting_positive(scaling, "low_freq_factor", HX_SETTING_REQUIRED);
    rope->high_frequency_factor =
        hx_setting_positive(scaling, "high_freq_factor", HX_SETTING_REQUIRED);
    rope->original_context =
        hx_setting_count(scaling, "original_max_position_embeddings", model->context, INT32_MAX);
    hx_refuse_if(scaling, !model->interleaves_pairs, "rope_type llama3");
}

/* transformers 5 moved rope_scaling and rope_theta into rope_parameters. */
void hx_read_rope_settings(hx_settings config, hx_blueprint *model, hx_rope_options options) {
    const char *key = hx_setting(config, "rope_scaling") ? "rope_scaling" : "rope_parameters";
    const hx_settings scaling = hx_setting_group(config, key);
    model->rope.base = hx_setting_positive(
        scaling, "rope_theta", hx_setting_positive(config, "rope_theta", model->rope.base));
    const char *part = "partial_rotary_factor";
    const double usual_share = options.rotary_share != 0 ? options.rotary_share : 1;
    const double share =
        hx_setting_positive(scaling, part, hx_setting_positive(config, part, usual_share));
    hx_refuse_if(config, share > 1 || (share != 1 && options.rotary_share == 0), part);
    if (share < 1) {
        model->rope.size = (int64_t)(share * (double)model->head_size);
        hx_refuse_if(config, model->rope.size == 0 || model->rope.size % 2 != 0,
                     "a partial_rotary_factor that leaves an odd size");
    }

    const char *type =
        hx_setting_text(scaling, "rope_type", hx_setting_text(scaling, "type", "default"));
    if (strcmp(type, "linear") == 0) {
        model->rope.scaling = HX_SCALING_LINEAR;
        model->rope.factor = hx_setting_positive(scaling, "factor", HX_SETTING_REQUIRED);
    } else if (strcmp(type, "yarn") == 0) {
        read_yarn(scaling, model, options);
    } else if (strcmp(type, "llama3") == 0) {
        read_llama3(scaling, model);
    } else if (strcmp(type, "default") != 0) {
        HX_REFUSE(config, HX_ERROR_UNSUPPORTED,
                  "rope_type %.40s is not supported; linear, yarn and llama3 are", type);
    }
}

/* ---- Layers --------------------------------------------------------------------------------- */

void hx_read_expert_settings(hx_settings config, hx_blueprint *model) {
    const char *key = hx_setting(config, "num_experts") ? "num_experts" : "num_local_experts";
    key = hx_setting(config, "n_routed_experts") ? "n_routed_experts" : key;
    model->experts = hx_setting_count(config, key, HX_SETTING_REQUIRED, HX_MOST_EXPERTS);
    key = hx_setting(config, "top_k_experts") ? "top_k_experts" : "num_experts_per_tok";
    model->experts_used = hx_setting_count(config, key, HX_SETTING_REQUIRED, model->experts);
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
    return given && strcmp(given, type) == 0;
}

void hx_read_layer_types(hx_settings config, hx_blueprint *model, const char *other,
                         bool ends_in_full) {
    const json_t *types = hx_setting(config, "layer_types");
    if (!types) {
        return;
    }
    model->full_interval = 1;
    while (layer_is(types, model->full_interval - 1, other)) {
        model->full_interval++;
    }
    for (int64_t layer = 0; layer < model->layers; layer++) {
        const bool is_full =
            (layer + 1) % model->full_interval == 0 || (ends_in_full && layer == model->layers - 1);
        if (!layer_is(types, layer, is_full ? "full_attention" : other)) {
            HX_REFUSE(config, HX_ERROR_UNSUPPORTED,
                      "layer_types must have full_attention at a fixed interval, and %s in between",
                      other);
        }
    }
}
