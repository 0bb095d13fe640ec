/* Llama and its near relatives: Mistral, Ministral, Mixtral, Granite MoE, Qwen2 and Qwen3. */
#include "convert/family.h"

static void read_common(hx_settings config, hx_blueprint *model) {
    hx_require_silu(config);
    model->h.intermediate_size =
        hx_setting_count(config, "intermediate_size", HX_REQUIRED, HX_MAX_SIZE);
    hx_read_rope_settings(config, model, (hx_rope_options){0});
}

static void read_llama(hx_settings config, hx_blueprint *model) {
    read_common(config, model);
    hx_read_attention_bias(config, model, false);
    hx_refuse_if(config, hx_setting_flag(config, "mlp_bias", false), "mlp_bias");
}

/* GGUF's llama has no sliding window. Full attention is the same thing up to the window's length,
 * so that is the context that the file can promise. */
static void read_mistral(hx_settings config, hx_blueprint *model) {
    read_common(config, model);
    model->h.context =
        hx_min(model->h.context, hx_setting_count(config, "sliding_window", INT32_MAX, INT32_MAX));
}

static void read_ministral3(hx_settings config, hx_blueprint *model) {
    const hx_settings rope = hx_setting_group(config, "rope_parameters");
    const char *beta = "llama_4_scaling_beta";
    read_mistral(config, model);
    hx_refuse_if(config, !rope.object, "a configuration without rope_parameters");
    if (json_number_value(hx_setting(rope, beta)) != 0) {
        model->h.temperature_scale = hx_setting_positive(rope, beta, HX_REQUIRED);
    }
}

static void read_mixtral(hx_settings config, hx_blueprint *model) {
    read_mistral(config, model);
    hx_read_expert_settings(config, model);
}

static void read_granite(hx_settings config, hx_blueprint *model) {
    hx_hparams *h = &model->h;
    read_llama(config, model);
    hx_read_expert_settings(config, model);
    h->embedding_scale = hx_setting_positive(config, "embedding_multiplier", 1);
    h->residual_scale = hx_setting_positive(config, "residual_multiplier", 1);
    h->attention_scale = hx_setting_positive(config, "attention_multiplier", 1);
    h->logit_divisor = hx_setting_positive(config, "logits_scaling", 1);
}

static void read_qwen(hx_settings config, hx_blueprint *model) {
    read_common(config, model);
    hx_refuse_if(config, hx_setting_flag(config, "use_sliding_window", false),
                 "use_sliding_window");
}

static void read_qwen2(hx_settings config, hx_blueprint *model) {
    read_qwen(config, model);
    model->has_bias[HX_ATTN_Q] = model->has_bias[HX_ATTN_K] = model->has_bias[HX_ATTN_V] = true;
}

static void read_qwen3(hx_settings config, hx_blueprint *model) {
    read_qwen(config, model);
    hx_refuse_if(config, hx_setting_flag(config, "attention_bias", false), "attention_bias");
}

static void read_qwen3_moe(hx_settings config, hx_blueprint *model) {
    read_qwen3(config, model);
    hx_read_expert_settings(config, model);
    model->h.expert_size =
        hx_setting_count(config, "moe_intermediate_size", HX_REQUIRED, HX_MAX_SIZE);
    hx_require_qwen_routing(config, false);
}

static const hx_model_type types[] = {
    {"llama", &hx_llama, read_llama, 0, 1e4, 1e-6},
    {"mistral", &hx_llama, read_mistral, 0, 1e4, 1e-6},
    {"ministral3", &hx_mistral3, read_ministral3, 128, 1e6, 1e-5},
    {"mixtral", &hx_llama, read_mixtral, 0, 1e6, 1e-5},
    {"granitemoe", &hx_granitemoe, read_granite, 0, 1e4, 1e-6},
    {"qwen2", &hx_qwen2, read_qwen2, 0, 1e4, 1e-6},
    {"qwen3", &hx_qwen3, read_qwen3, 128, 1e4, 1e-6},
    {"qwen3_moe", &hx_qwen3moe, read_qwen3_moe, 0, 1e4, 1e-6},
    {0},
};

// clang-format off
static const hx_named_shape shapes[] = {
    {"qwen3-30b-a3b", {&hx_family_llama, {&hx_qwen3moe,
        .blocks = 48, .hidden_size = 2048, .vocabulary = 151936,
        .heads = 32, .kv_heads = 4, .key_length = 128,
        .intermediate_size = 6144, .experts = 128, .experts_used = 8, .expert_size = 768,
        .context = 40960, .rope_base = 1e6, .norm_epsilon = 1e-6}}},
    {"qwen3-8b", {&hx_family_llama, {&hx_qwen3,
        .blocks = 36, .hidden_size = 4096, .vocabulary = 151936,
        .heads = 32, .kv_heads = 8, .key_length = 128, .intermediate_size = 12288,
        .context = 40960, .rope_base = 1e6, .norm_epsilon = 1e-6}}},
    {"qwen3-0.6b", {&hx_family_llama, {&hx_qwen3,
        .blocks = 28, .hidden_size = 1024, .vocabulary = 151936,
        .heads = 16, .kv_heads = 8, .key_length = 128, .intermediate_size = 3072,
        .context = 40960, .rope_base = 1e6, .norm_epsilon = 1e-6}, .is_tied = true}},
    {"qwen2.5-7b", {&hx_family_llama, {&hx_qwen2,
        .blocks = 28, .hidden_size = 3584, .vocabulary = 152064,
        .heads = 28, .kv_heads = 4, .key_length = 128, .intermediate_size = 18944,
        .context = 32768, .rope_base = 1e6, .norm_epsilon = 1e-6},
        .has_bias = {[HX_ATTN_Q] = true, [HX_ATTN_K] = true, [HX_ATTN_V] = true}}},
    {"ministral-3-8b", {&hx_family_llama, {&hx_mistral3,
        .blocks = 34, .hidden_size = 4096, .vocabulary = 131072,
        .heads = 32, .kv_heads = 8, .key_length = 128, .intermediate_size = 14336,
        .rope_scaling = HX_ROPE_YARN, .rope_factor = 16, .original_context = 16384,
        .yarn_log_multiplier = 1, .temperature_scale = 0.1,
        .context = 262144, .rope_base = 1e6, .norm_epsilon = 1e-5}}},
    {"mixtral-8x7b", {&hx_family_llama, {&hx_llama,
        .blocks = 32, .hidden_size = 4096, .vocabulary = 32000,
        .heads = 32, .kv_heads = 8, .key_length = 128,
        .intermediate_size = 14336, .experts = 8, .experts_used = 2,
        .context = 32768, .rope_base = 1e6, .norm_epsilon = 1e-5}}},
    {"granite-3.1-1b-a400m", {&hx_family_llama, {&hx_granitemoe,
        .blocks = 24, .hidden_size = 1024, .vocabulary = 49155,
        .heads = 16, .kv_heads = 8, .key_length = 64,
        .intermediate_size = 512, .experts = 32, .experts_used = 8,
        .embedding_scale = 12, .residual_scale = 0.22, .attention_scale = 0.015625,
        .logit_divisor = 6,
        .context = 131072, .rope_base = 1.5e6, .norm_epsilon = 1e-6}, .is_tied = true}},
    {"smollm2-135m", {&hx_family_llama, {&hx_llama,
        .blocks = 30, .hidden_size = 576, .vocabulary = 49152,
        .heads = 9, .kv_heads = 3, .key_length = 64, .intermediate_size = 1536,
        .context = 8192, .rope_base = 1e5, .norm_epsilon = 1e-5}, .is_tied = true}},
    {0},
};
// clang-format on

const hx_family hx_family_llama = {types, shapes};
