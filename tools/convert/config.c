#include "convert/config.h"

#include <inttypes.h>
#include <math.h>

#include "convert/convert.h"

enum { MAX_WIDTH = 1 << 20, MAX_HEADS = 1024, MAX_EXPERTS = 4096, MAX_VOCABULARY = 1 << 22 };

/* ---- Settings ------------------------------------------------------------------------------- */

/* The getters keep the first failure in `status` and go on with a harmless value, so that a
 * family's settings read as a plain list. */
typedef struct settings {
    const json_t *object;
    hx_status *status;
} settings;

enum { REQUIRED = -1 }; /* in place of a default */

#define REFUSE(from, kind, ...)                                                                    \
    (*(from).status = *(from).status == HX_OK ? HX_FAIL((kind), __VA_ARGS__) : *(from).status)

/* Python's None means the default, like a setting left out. */
static const json_t *setting(settings from, const char *key) {
    const json_t *value = json_object_get(from.object, key);
    return json_is_null(value) ? NULL : value;
}

static int64_t count(settings from, const char *key, int64_t fallback, int64_t limit) {
    int64_t value = fallback;
    if ((setting(from, key) || fallback == REQUIRED) &&
        !hx_json_whole(setting(from, key), 1, limit, &value)) {
        REFUSE(from, HX_ERROR_DATA, "%s must be a whole number from 1 to %" PRId64, key, limit);
        return 1;
    }
    return value;
}

static double positive(settings from, const char *key, double fallback) {
    const double value = json_number_value(setting(from, key));
    if (!setting(from, key) && fallback != REQUIRED) {
        return fallback;
    }
    if (value < 1e-30 || value > 1e30) {
        REFUSE(from, HX_ERROR_DATA, "%s must be a positive number", key);
        return 1;
    }
    return value;
}

static bool flag(settings from, const char *key, bool fallback) {
    const json_t *value = setting(from, key);
    if (value && !json_is_boolean(value)) {
        REFUSE(from, HX_ERROR_DATA, "%s must be true or false", key);
    }
    return value ? json_is_true(value) : fallback;
}

static const char *text(settings from, const char *key, const char *fallback) {
    const json_t *value = setting(from, key);
    if (value && !json_is_string(value)) {
        REFUSE(from, HX_ERROR_DATA, "%s must be a string", key);
    }
    return json_is_string(value) ? json_string_value(value) : fallback;
}

static void refuse_if(settings from, bool condition, const char *what) {
    if (condition) {
        REFUSE(from, HX_ERROR_UNSUPPORTED, "%s is not supported for this architecture", what);
    }
}

/* ---- RoPE ----------------------------------------------------------------------------------- */

static double yarn_magnitude(double factor, double weight) {
    return factor > 1 ? 1 + 0.1 * weight * log(factor) : 1;
}

static void read_yarn(settings scaling, hx_blueprint *model) {
    hx_blueprint_rope *rope = &model->rope;
    rope->scaling = HX_SCALING_YARN;
    rope->original_context =
        count(scaling, "original_max_position_embeddings", model->context, INT32_MAX);
    rope->factor =
        positive(scaling, "factor", (double)model->context / (double)rope->original_context);
    rope->beta_fast = positive(scaling, "beta_fast", 0);
    rope->beta_slow = positive(scaling, "beta_slow", 0);
    refuse_if(scaling, !flag(scaling, "truncate", true), "YaRN with truncate false");

    const double usual = yarn_magnitude(rope->factor, 1);
    double wanted = usual;
    if (json_number_value(setting(scaling, "mscale")) != 0 &&
        json_number_value(setting(scaling, "mscale_all_dim")) != 0) {
        wanted = yarn_magnitude(rope->factor, positive(scaling, "mscale", REQUIRED)) /
                 yarn_magnitude(rope->factor, positive(scaling, "mscale_all_dim", REQUIRED));
    }
    wanted = positive(scaling, "attention_factor", wanted);
    rope->magnitude = wanted != usual ? wanted / usual : 0;
}

static void read_llama3(settings scaling, hx_blueprint *model) {
    hx_blueprint_rope *rope = &model->rope;
    rope->scaling = HX_SCALING_LLAMA3;
    rope->factor = positive(scaling, "factor", REQUIRED);
    rope->low_frequency_factor = positive(scaling, "low_freq_factor", REQUIRED);
    rope->high_frequency_factor = positive(scaling, "high_freq_factor", REQUIRED);
    rope->original_context =
        count(scaling, "original_max_position_embeddings", model->context, INT32_MAX);
    refuse_if(scaling, !model->interleaves_pairs, "rope_type llama3");
}

/* transformers 5 moved rope_scaling and rope_theta into rope_parameters. */
static void read_rope(settings config, hx_blueprint *model) {
    const char *key = setting(config, "rope_scaling") ? "rope_scaling" : "rope_parameters";
    const settings scaling = {setting(config, key), config.status};
    if (scaling.object && !json_is_object(scaling.object)) {
        REFUSE(config, HX_ERROR_DATA, "%s must be an object", key);
    }
    model->rope.base =
        positive(scaling, "rope_theta", positive(config, "rope_theta", model->rope.base));
    const char *part = "partial_rotary_factor";
    refuse_if(config, positive(scaling, part, positive(config, part, 1)) != 1, part);

    const char *type = text(scaling, "rope_type", text(scaling, "type", "default"));
    if (strcmp(type, "linear") == 0) {
        model->rope.scaling = HX_SCALING_LINEAR;
        model->rope.factor = positive(scaling, "factor", REQUIRED);
    } else if (strcmp(type, "yarn") == 0) {
        read_yarn(scaling, model);
    } else if (strcmp(type, "llama3") == 0) {
        read_llama3(scaling, model);
    } else if (strcmp(type, "default") != 0) {
        REFUSE(config, HX_ERROR_UNSUPPORTED,
               "rope_type %.40s is not supported; linear, yarn and llama3 are", type);
    }
}

/* ---- Families ------------------------------------------------------------------------------- */

static void read_experts(settings config, hx_blueprint *model) {
    const char *key = setting(config, "num_experts") ? "num_experts" : "num_local_experts";
    model->experts = count(config, key, REQUIRED, MAX_EXPERTS);
    model->experts_used = count(config, "num_experts_per_tok", REQUIRED, model->experts);
}

static void read_llama(settings config, hx_blueprint *model) {
    model->has_qkv_bias = model->has_output_bias = flag(config, "attention_bias", false);
    refuse_if(config, flag(config, "mlp_bias", false), "mlp_bias");
}

/* GGUF's llama has no sliding window. Full attention is the same thing up to the window's length,
 * so that is the context that the file can promise. */
static void read_mistral(settings config, hx_blueprint *model) {
    model->context = hx_min(model->context, count(config, "sliding_window", INT32_MAX, INT32_MAX));
}

static void read_mixtral(settings config, hx_blueprint *model) {
    read_mistral(config, model);
    read_experts(config, model);
}

static void read_granite(settings config, hx_blueprint *model) {
    read_llama(config, model);
    read_experts(config, model);
    model->embedding_scale = positive(config, "embedding_multiplier", 1);
    model->residual_scale = positive(config, "residual_multiplier", 1);
    model->attention_scale = positive(config, "attention_multiplier", 1);
    model->logit_divisor = positive(config, "logits_scaling", 1);
}

static void refuse_qwen_window(settings config) {
    refuse_if(config, flag(config, "use_sliding_window", false), "use_sliding_window");
}

static void read_qwen2(settings config, hx_blueprint *model) {
    refuse_qwen_window(config);
    model->has_qkv_bias = true;
}

static void read_qwen3(settings config, hx_blueprint *model) {
    refuse_qwen_window(config);
    refuse_if(config, flag(config, "attention_bias", false), "attention_bias");
    model->has_qk_norm = true;
}

static void read_qwen3_moe(settings config, hx_blueprint *model) {
    read_qwen3(config, model);
    read_experts(config, model);
    model->expert_width = count(config, "moe_intermediate_size", REQUIRED, MAX_WIDTH);
    refuse_if(config, !flag(config, "norm_topk_prob", false), "norm_topk_prob false");
    refuse_if(config, count(config, "decoder_sparse_step", 1, INT32_MAX) != 1,
              "a decoder_sparse_step other than 1");
    refuse_if(config, json_array_size(setting(config, "mlp_only_layers")) > 0, "mlp_only_layers");
}

/* The numbers are transformers' defaults; a head size of 0 is the width over the heads. */
typedef struct family {
    const char *model_type;
    const char *architecture;
    bool interleaves_pairs;
    int64_t head_size;
    double rope_base;
    double norm_epsilon;
    void (*read)(settings config, hx_blueprint *model);
} family;

static const family families[] = {
    {"llama", "llama", true, 0, 1e4, 1e-6, read_llama},
    {"mistral", "llama", true, 0, 1e4, 1e-6, read_mistral},
    {"mixtral", "llama", true, 0, 1e6, 1e-5, read_mixtral},
    {"granitemoe", "granitemoe", true, 0, 1e4, 1e-6, read_granite},
    {"qwen2", "qwen2", false, 0, 1e4, 1e-6, read_qwen2},
    {"qwen3", "qwen3", false, 128, 1e4, 1e-6, read_qwen3},
    {"qwen3_moe", "qwen3moe", false, 0, 1e4, 1e-6, read_qwen3_moe},
};

static hx_status find_family(settings config, const family **found) {
    const char *type = text(config, "model_type", "(missing)");
    char known[256] = "";
    for (*found = families; *found < families + HX_COUNT_OF(families); ++*found) {
        if (strcmp(type, (*found)->model_type) == 0) {
            return HX_OK;
        }
        snprintf(known + strlen(known), sizeof known - strlen(known), " %s", (*found)->model_type);
    }
    return HX_FAIL(HX_ERROR_UNSUPPORTED, "model_type %.40s is not supported; these are:%s", type,
                   known);
}

static void read_heads(settings config, const family *kind, hx_blueprint *model) {
    model->heads = count(config, "num_attention_heads", REQUIRED, MAX_HEADS);
    model->kv_heads = count(config, "num_key_value_heads", model->heads, model->heads);
    const int64_t usual_size = kind->head_size ? kind->head_size : model->width / model->heads;
    model->head_size = count(config, "head_dim", usual_size, MAX_WIDTH / model->heads);
    if (model->heads % model->kv_heads != 0) {
        REFUSE(config, HX_ERROR_DATA, "num_key_value_heads must divide num_attention_heads");
    }
    if (model->head_size == 0 || model->head_size % 2 != 0) {
        REFUSE(config, HX_ERROR_DATA, "head_dim is %" PRId64 "; RoPE needs an even one",
               model->head_size);
    }
}

hx_status hx_config_read(const json_t *config, hx_blueprint *model) {
    hx_status status = HX_OK;
    const settings from = {config, &status};
    const family *kind = NULL;
    HX_TRY(find_family(from, &kind));
    if (setting(from, "quantization_config")) {
        return HX_FAIL(HX_ERROR_UNSUPPORTED, "quantization_config is not supported; convert the "
                                             "model's original F32, F16 or BF16 weights");
    }
    const char *activation = text(from, "hidden_act", "silu");
    if (strcmp(activation, "silu") != 0 && strcmp(activation, "swish") != 0) {
        return HX_FAIL(HX_ERROR_UNSUPPORTED, "hidden_act `%.40s` is not supported; silu is",
                       activation);
    }

    *model = (hx_blueprint){.architecture = kind->architecture,
                            .interleaves_pairs = kind->interleaves_pairs,
                            .rope.base = kind->rope_base};
    model->layers = count(from, "num_hidden_layers", REQUIRED, HX_CONVERT_MAX_LAYERS);
    model->width = count(from, "hidden_size", REQUIRED, MAX_WIDTH);
    model->hidden_width = count(from, "intermediate_size", REQUIRED, MAX_WIDTH);
    model->vocabulary = count(from, "vocab_size", REQUIRED, MAX_VOCABULARY);
    model->context = count(from, "max_position_embeddings", REQUIRED, INT32_MAX);
    model->norm_epsilon = positive(from, "rms_norm_eps", kind->norm_epsilon);
    model->is_tied = flag(from, "tie_word_embeddings", false);
    read_heads(from, kind, model);
    read_rope(from, model);
    kind->read(from, model);
    return status;
}
