/* Llama and the architectures that differ from it in details: Mixtral, Granite MoE, Qwen2, Qwen3.
 */
#include "convert/family.h"

static void read_common(hx_settings config, hx_blueprint *model, bool interleaves_pairs) {
    hx_require_silu(config);
    model->interleaves_pairs = interleaves_pairs;
    model->hidden_width =
        hx_setting_count(config, "intermediate_size", HX_SETTING_REQUIRED, HX_MOST_WIDTH);
    hx_read_rope_settings(config, model, (hx_rope_options){0});
}

static void read_llama(hx_settings config, hx_blueprint *model) {
    read_common(config, model, true);
    model->has_qkv_bias = model->has_output_bias = hx_setting_flag(config, "attention_bias", false);
    hx_refuse_if(config, hx_setting_flag(config, "mlp_bias", false), "mlp_bias");
}

/* GGUF's llama has no sliding window. Full attention is the same thing up to the window's length,
 * so that is the context that the file can promise. */
static void read_mistral(hx_settings config, hx_blueprint *model) {
    read_common(config, model, true);
    model->context =
        hx_min(model->context, hx_setting_count(config, "sliding_window", INT32_MAX, INT32_MAX));
}

static void read_mixtral(hx_settings config, hx_blueprint *model) {
    read_mistral(config, model);
    hx_read_expert_settings(config, model);
}

static void read_granite(hx_settings config, hx_blueprint *model) {
    read_llama(config, model);
    hx_read_expert_settings(config, model);
    model->embedding_scale = hx_setting_positive(config, "embedding_multiplier", 1);
    model->residual_scale = hx_setting_positive(config, "residual_multiplier", 1);
    model->attention_scale = hx_setting_positive(config, "attention_multiplier", 1);
    model->logit_divisor = hx_setting_positive(config, "logits_scaling", 1);
}

static void read_qwen(hx_settings config, hx_blueprint *model) {
    read_common(config, model, false);
    hx_refuse_if(config, hx_setting_flag(config, "use_sliding_window", false),
                 "use_sliding_window");
}

static void read_qwen2(hx_settings config, hx_blueprint *model) {
    read_qwen(config, model);
    model->has_qkv_bias = true;
}

static void read_qwen3(hx_settings config, hx_blueprint *model) {
    read_qwen(config, model);
    hx_refuse_if(config, hx_setting_flag(config, "attention_bias", false), "attention_bias");
    model->has_qk_norm = true;
}

static void read_qwen3_moe(hx_settings config, hx_blueprint *model) {
    read_qwen3(config, model);
    hx_read_expert_settings(config, model);
    model->expert_width =
        hx_setting_count(config, "moe_intermediate_size", HX_SETTING_REQUIRED, HX_MOST_WIDTH);
    hx_refuse_if(config, !hx_setting_flag(config, "norm_topk_prob", false), "norm_topk_prob false");
    hx_refuse_if(config, hx_setting_count(config, "decoder_sparse_step", 1, INT32_MAX) != 1,
                 "a decoder_sparse_step other than 1");
    hx_refuse_if(config, json_array_size(hx_setting(config, "mlp_only_layers")) > 0,
                 "mlp_only_layers");
}

static void put_keys(hx_keys *keys, const hx_blueprint *model) {
    hx_put_uniform_keys(keys, model);
    hx_put_real(keys, "embedding_scale", model->embedding_scale);
    hx_put_real(keys, "residual_scale", model->residual_scale);
    hx_put_real(keys, "attention.scale", model->attention_scale);
    hx_put_real(keys, "logit_scale", model->logit_divisor);
}

static void plan_layer(hx_planner *p) {
    const hx_blueprint *m = p->model;
    hx_plan_norm(p, "attn_norm.weight", "input_layernorm.weight", m->width);
    hx_plan_attention(p, hx_usual_attention_rows(m));
    hx_plan_norm(p, "ffn_norm.weight", "post_attention_layernorm.weight", m->width);
    if (m->experts > 0) {
        hx_plan_experts(p);
    } else {
        hx_plan_feed_forward(p, m->hidden_width);
    }
}

static const hx_model_type types[] = {
    {"llama", "llama", read_llama, 0, 1e4, 1e-6},
    {"mistral", "llama", read_mistral, 0, 1e4, 1e-6},
    {"mixtral", "llama", read_mixtral, 0, 1e6, 1e-5},
    {"granitemoe", "granitemoe", read_granite, 0, 1e4, 1e-6},
    {"qwen2", "qwen2", read_qwen2, 0, 1e4, 1e-6},
    {"qwen3", "qwen3", read_qwen3, 128, 1e4, 1e-6},
    {"qwen3_moe", "qwen3moe", read_qwen3_moe, 0, 1e4, 1e-6},
    {0},
};

// clang-format off
static const hx_named_shape shapes[] = {
    {"qwen3-30b-a3b", {
        .architecture = "qwen3moe", .layers = 48, .width = 2048, .vocabulary = 151936,
        .heads = 32, .kv_heads = 4, .head_size = 128, .has_qk_norm = true,
        .hidden_width = 6144, .experts = 128, .experts_used = 8, .expert_width = 768,
        .context = 40960, .rope.base = 1e6, .norm_epsilon = 1e-6}},
    {"qwen3-8b", {
        .architecture = "qwen3", .layers = 36, .width = 4096, .vocabulary = 151936,
        .heads = 32, .kv_heads = 8, .head_size = 128, .has_qk_norm = true,
        .hidden_width = 12288,
        .context = 40960, .rope.base = 1e6, .norm_epsilon = 1e-6}},
    {"qwen3-0.6b", {
        .architecture = "qwen3", .layers = 28, .width = 1024, .vocabulary = 151936,
        .heads = 16, .kv_heads = 8, .head_size = 128, .has_qk_norm = true,
        .hidden_width = 3072, .is_tied = true,
        .context = 40960, .rope.base = 1e6, .norm_epsilon = 1e-6}},
    {"qwen2.5-7b", {
        .architecture = "qwen2", .layers = 28, .width = 3584, .vocabulary = 152064,
        .heads = 28, .kv_heads = 4, .head_size = 128, .has_qkv_bias = true,
        .hidden_width = 18944,
        .context = 32768, .rope.base = 1e6, .norm_epsilon = 1e-6}},
    {"mixtral-8x7b", {
        .architecture = "llama", .layers = 32, .width = 4096, .vocabulary = 32000,
        .heads = 32, .kv_heads = 8, .head_size = 128,
        .hidden_width = 14336, .experts = 8, .experts_used = 2,
        .context = 32768, .rope.base = 1e6, .norm_epsilon = 1e-5}},
    {"granite-3.1-1b-a400m", {
        .architecture = "granitemoe", .layers = 24, .width = 1024, .vocabulary = 49155,
        .heads = 16, .kv_heads = 8, .head_size = 64,
        .hidden_width = 512, .experts = 32, .experts_used = 8, .is_tied = true,
        .context = 131072, .rope.base = 1.5e6, .norm_epsilon = 1e-6,
        .embedding_scale = 12, .residual_scale = 0.22, .attention_scale = 0.015625,
        .logit_divisor = 6}},
    {"smollm2-135m", {
        .architecture = "llama", .layers = 30, .width = 576, .vocabulary = 49152,
        .heads = 9, .kv_heads = 3, .head_size = 64,
        .hidden_width = 1536, .is_tied = true,
        .context = 8192, .rope.base = 1e5, .norm_epsilon = 1e-5}},
    {0},
};
// clang-format on

const hx_family hx_family_llama = {types, shapes, put_keys, plan_layer, NULL};
