/* DeepSeek V2 and V3, and the models built like them. */
#include "convert/family.h"

static void read_latent_attention(hx_settings config, hx_blueprint *model) {
    hx_hparams *h = &model->h;
    /* Here None is no default: it means that the queries have no latent. */
    const bool is_stated = json_object_get(config.object, "q_lora_rank");
    h->q_rank = hx_setting_count(config, "q_lora_rank", is_stated ? 0 : HX_REQUIRED, HX_MAX_SIZE);
    h->kv_rank = hx_setting_count(config, "kv_lora_rank", 512, HX_MAX_VALUE_SIZE);
    h->mla_value_length = hx_setting_count(config, "v_head_dim", HX_REQUIRED, HX_MAX_VALUE_SIZE);
    hx_read_rope_settings(config, model, (hx_rope_options){.has_score_gain = true});
    h->rotary_dim = hx_setting_count(config, "qk_rope_head_dim", 64, HX_MAX_VALUE_SIZE);
    h->mla_key_length =
        hx_setting_count(config, "qk_nope_head_dim", HX_REQUIRED, HX_MAX_VALUE_SIZE) +
        h->rotary_dim;
    hx_refuse_if(config, !hx_setting_flag(config, "rope_interleave", true),
                 "rope_interleave false");
    hx_refuse_if(config, hx_setting_flag(config, "attention_bias", false), "attention_bias");
}

static void read_grouped_attention(hx_settings config, hx_blueprint *model) {
    hx_read_rope_settings(config, model, (hx_rope_options){.rotary_share = 0.5});
    hx_read_attention_bias(config, model, false);
    model->has_bias[HX_ATTN_OUTPUT] = false;
    model->h.has[HX_ATTN_Q_NORM] = model->h.has[HX_ATTN_K_NORM] =
        hx_setting_flag(config, "use_qk_norm", false);
}

static void read_common(hx_settings config, hx_blueprint *model, int64_t dense_layers) {
    hx_hparams *h = &model->h;
    hx_require_silu(config);
    if (h->architecture == &hx_deepseek2) {
        read_latent_attention(config, model);
    } else {
        read_grouped_attention(config, model);
    }
    hx_read_expert_settings(config, model);
    h->intermediate_size = hx_setting_count(config, "intermediate_size", HX_REQUIRED, HX_MAX_SIZE);
    h->expert_size = hx_setting_count(config, "moe_intermediate_size", HX_REQUIRED, HX_MAX_SIZE);
    h->shared_experts =
        hx_setting_count_or_zero(config, "n_shared_experts", 0, HX_MAX_SIZE / h->expert_size);
    h->dense_layers =
        hx_setting_count_or_zero(config, "first_k_dense_replace", dense_layers, INT32_MAX);
    model->checkpoint_mtp_layers =
        hx_setting_count_or_zero(config, "num_nextn_predict_layers", 0, INT32_MAX);
    h->routed_scale = hx_setting_positive(config, "routed_scaling_factor", HX_REQUIRED);
    hx_refuse_if(config, hx_setting_count(config, "moe_layer_freq", 1, INT32_MAX) != 1,
                 "a moe_layer_freq other than 1");
}

static void read_groups(hx_settings config, hx_hparams *h) {
    h->groups = hx_setting_count(config, "n_group", HX_REQUIRED, h->experts);
    h->groups_used = hx_setting_count(config, "topk_group", HX_REQUIRED, h->groups);
}

static void read_v2(hx_settings config, hx_blueprint *model) {
    read_common(config, model, 0);
    model->h.gating = HX_GATING_SOFTMAX;
    hx_refuse_if(config, hx_setting_flag(config, "norm_topk_prob", false), "norm_topk_prob");
    const char *method = hx_setting_text(config, "topk_method", "greedy");
    if (strcmp(method, "group_limited_greedy") == 0) {
        read_groups(config, &model->h);
    } else {
        hx_refuse_if(config, strcmp(method, "greedy") != 0, "this topk_method");
    }
}

static void read_sigmoid_routing(hx_settings config, hx_blueprint *model) {
    hx_hparams *h = &model->h;
    read_groups(config, h);
    h->gating = HX_GATING_SIGMOID;
    h->has[HX_SELECTION_BIAS] = true;
    h->renormalizes = hx_setting_flag(config, "norm_topk_prob", true);
}

static void read_v3(hx_settings config, hx_blueprint *model) {
    read_common(config, model, 3);
    read_sigmoid_routing(config, model);
}

/* Dense layers that do not lead show up as tensors that are missing. */
static void read_glm(hx_settings config, hx_blueprint *model) {
    const json_t *kinds = hx_setting(config, "mlp_layer_types");
    int64_t dense_layers = kinds ? 0 : 1;
    for (size_t i = 0; i < json_array_size(kinds); i++) {
        const char *kind = json_string_value(json_array_get(kinds, i));
        dense_layers += kind && strcmp(kind, "dense") == 0;
    }
    read_common(config, model, dense_layers);
    read_sigmoid_routing(config, model);
}

/* With latent attention, the plain keys describe the cache. */
static void derive_keys(const hx_blueprint *model, hx_hparams *h) {
    (void)model;
    if (h->kv_rank > 0) {
        h->kv_heads = 1;
        h->key_length = h->kv_rank + h->rotary_dim;
        h->value_length = h->kv_rank;
    }
}

/* A checkpoint has each head's key rows, then its value rows. A file has the former transposed. */
static void locate(const hx_blueprint *model, const hx_hparams *h, hx_file_tensor *tensor) {
    (void)model;
    const char *name = hx_tensor_specs[HX_ATTN_KV_B].source;
    const int64_t rank = h->kv_rank;
    const int64_t nope = h->head_size - h->rotary_dim;
    const int64_t rows = nope + h->value_size;
    if (tensor->id == HX_ATTN_K_B) {
        tensor->sources[0] = (hx_source){name, {h->heads * rows, rank}, 0, {rank, 1, rows * rank}};
    } else if (tensor->id == HX_ATTN_V_B) {
        tensor->sources[0] =
            (hx_source){name, {h->heads * rows, rank}, nope * rank, {1, rank, rows * rank}};
    }
}

static const hx_model_type types[] = {
    {"deepseek_v2", &hx_deepseek2, read_v2, 64, 1e4, 1e-6},
    {"deepseek_v3", &hx_deepseek2, read_v3, 64, 1e4, 1e-6},
    {"kimi_k2", &hx_deepseek2, read_v3, 64, 1e4, 1e-6},
    {"glm4_moe_lite", &hx_deepseek2, read_glm, 64, 1e4, 1e-5},
    {"glm4_moe", &hx_glm4moe, read_glm, 0, 1e4, 1e-5},
    {0},
};

// clang-format off
static const hx_named_shape shapes[] = {
    {"deepseek-v2-lite", {&hx_family_deepseek, {&hx_deepseek2,
        .blocks = 27, .hidden_size = 2048, .vocabulary = 102400,
        .heads = 16, .kv_rank = 512, .mla_key_length = 192, .mla_value_length = 128,
        .intermediate_size = 10944, .dense_layers = 1, .experts = 64, .experts_used = 6,
        .expert_size = 1408, .shared_experts = 2, .gating = HX_GATING_SOFTMAX, .routed_scale = 1,
        .context = 163840, .norm_epsilon = 1e-6, .rope_base = 1e4, .rotary_dim = 64,
        .rope_scaling = HX_ROPE_YARN, .rope_factor = 40, .original_context = 4096,
        .yarn_log_multiplier = 0.0707}}},
    {"glm-4.7-flash", {&hx_family_deepseek, {&hx_deepseek2,
        .blocks = 47, .hidden_size = 2048, .vocabulary = 154880,
        .heads = 20, .q_rank = 768, .kv_rank = 512, .mla_key_length = 256, .mla_value_length = 256,
        .intermediate_size = 10240, .dense_layers = 1, .experts = 64, .experts_used = 4,
        .expert_size = 1536, .shared_experts = 1, .gating = HX_GATING_SIGMOID, .routed_scale = 1.8,
        .has[HX_SELECTION_BIAS] = true, .renormalizes = true, .groups = 1, .groups_used = 1,
        .context = 202752, .norm_epsilon = 1e-5, .rope_base = 1e6, .rotary_dim = 64}}},
    {"glm-4.5-air", {&hx_family_deepseek, {&hx_glm4moe,
        .blocks = 46, .hidden_size = 4096, .vocabulary = 151552,
        .heads = 96, .kv_heads = 8, .key_length = 128,
        .intermediate_size = 10944, .dense_layers = 1, .experts = 128, .experts_used = 8,
        .expert_size = 1408, .shared_experts = 1, .gating = HX_GATING_SIGMOID, .routed_scale = 1,
        .has[HX_SELECTION_BIAS] = true, .renormalizes = true, .groups = 1, .groups_used = 1,
        .context = 131072, .norm_epsilon = 1e-5, .rope_base = 1e6, .rotary_dim = 64},
        .has_bias = {[HX_ATTN_Q] = true, [HX_ATTN_K] = true, [HX_ATTN_V] = true}}},
    {0},
};
// clang-format on

const hx_family hx_family_deepseek = {types, shapes, derive_keys, locate};
