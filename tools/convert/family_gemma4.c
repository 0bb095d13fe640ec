/* Gemma 4's language models. A blueprint's heads and RoPE are those of the layers that attend in
 * full. */
#include <math.h>

#include "convert/family.h"

/* Newer versions of transformers list what differs for each such layer. */
static void read_full_heads(hx_settings config, hx_hparams *h) {
    json_t *listed = (json_t *)hx_setting_group(config, "per_layer_config").object;
    const hx_settings layer = {json_object_iter_value(json_object_iter(listed)), config.status};
    if (listed) {
        h->key_length = hx_setting_count(layer, "head_dim", h->key_length, HX_MAX_VALUE_SIZE);
        h->kv_heads = hx_setting_count(layer, "num_key_value_heads", h->kv_heads, h->heads);
        return;
    }
    h->key_length = hx_setting_count(config, "global_head_dim", 512, HX_MAX_VALUE_SIZE);
    if (!h->has[HX_ATTN_V]) {
        h->kv_heads = hx_setting_count(config, "num_global_key_value_heads", h->kv_heads, h->heads);
    }
}

static void read_rope(hx_settings config, hx_blueprint *model) {
    hx_hparams *h = &model->h;
    const hx_settings both = hx_setting_group(config, "rope_parameters");
    const hx_settings window = hx_setting_group(both, "sliding_attention");
    const hx_settings full = hx_setting_group(both, "full_attention");
    const char *share_key = "partial_rotary_factor";
    const double share = hx_setting_positive(full, share_key, full.object ? 1 : 0.25);
    hx_refuse_if(config,
                 strcmp(hx_setting_text(window, "rope_type", "default"), "default") != 0 ||
                     hx_setting_positive(window, share_key, 1) != 1,
                 "scaled or partial RoPE in sliding_attention");
    hx_refuse_if(config,
                 strcmp(hx_setting_text(full, "rope_type", "proportional"), "proportional") != 0 ||
                     hx_setting_positive(full, "factor", 1) != 1 || share > 1,
                 "RoPE other than plain proportional in full_attention");
    h->swa_rope_base = hx_setting_positive(window, "rope_theta", 1e4);
    h->rope_base = hx_setting_positive(full, "rope_theta", 1e6);
    model->divisors.kind = HX_PROPORTIONAL_DIVISORS;
    model->divisors.turning_pairs = (int64_t)(fmin(share, 1) * (double)h->key_length) / 2;
}

static void read_unified(hx_settings config, hx_blueprint *model) {
    hx_hparams *h = &model->h;
    const char *activation = "gelu_pytorch_tanh";
    hx_refuse_if(config,
                 strcmp(hx_setting_text(config, "hidden_activation", activation), activation) != 0,
                 "a hidden_activation other than gelu_pytorch_tanh");
    hx_refuse_if(config,
                 strcmp(hx_setting_text(config, "use_bidirectional_attention", ""), "all") == 0,
                 "use_bidirectional_attention all");
    hx_refuse_if(config, hx_setting_flag(config, "attention_bias", false), "attention_bias");
    h->has[HX_GATE_UP_EXPS] = h->has[HX_EXPS_SCALE] = true;
    h->has[HX_LAYER_SCALE] = true;
    h->has[HX_ATTN_V] = !hx_setting_flag(config, "attention_k_eq_v", false);
    h->window = hx_setting_count(config, "sliding_window", 512, INT32_MAX);
    model->swa_kv_heads = h->kv_heads;
    h->swa_key_length = h->key_length;
    h->full_interval = hx_read_layer_types(config, h->blocks, "sliding_attention", 6, true);
    read_full_heads(config, h);
    read_rope(config, model);

    h->intermediate_size =
        hx_setting_count(config, "intermediate_size", HX_REQUIRED, HX_MAX_SIZE / 2);
    if (hx_setting_flag(config, "enable_moe_block", false)) {
        const char *key = hx_setting(config, "expert_intermediate_size")
                              ? "expert_intermediate_size"
                              : "moe_intermediate_size";
        hx_read_expert_settings(config, model);
        h->expert_size = hx_setting_count(config, key, HX_REQUIRED, HX_MAX_SIZE);
    }
    h->shared_kv_layers = hx_setting_count_or_zero(config, "num_kv_shared_layers", 0, h->blocks);
    model->has_double_wide_mlp = hx_setting_flag(config, "use_double_wide_mlp", false);
    h->logit_cap = hx_setting_positive(config, "final_logit_softcapping", 0);
}

static void read_gemma4(hx_settings config, hx_blueprint *model) {
    read_unified(config, model);
    model->h.layer_input_size = hx_setting_count_or_zero(config, "hidden_size_per_layer_input", 256,
                                                         HX_MAX_SIZE / model->h.blocks);
}

static void read_assistant(hx_settings config, hx_blueprint *model) {
    read_unified(config, model);
    model->h.mtp_layers = model->h.shared_kv_layers = model->h.blocks;
}

static void derive_keys(const hx_blueprint *model, hx_hparams *h) {
    const bool shares_kv = h->layer >= h->blocks - h->shared_kv_layers;
    h->is_swa = (h->layer + 1) % h->full_interval != 0 && h->layer != h->blocks - 1;
    h->kv_heads = h->is_swa ? model->swa_kv_heads : h->kv_heads;
    h->intermediate_size *= model->has_double_wide_mlp && shares_kv ? 2 : 1;
    h->swa_value_length = h->swa_rotary_dim = h->swa_key_length;
}

static const hx_model_type types[] = {
    {"gemma4_text", &hx_gemma4, read_gemma4, 256, 1e6, 1e-6},
    {"gemma4_unified_text", &hx_gemma4, read_unified, 256, 1e6, 1e-6},
    {"gemma4_assistant", &hx_gemma4_assistant, read_assistant, 256, 1e6, 1e-6},
    {"gemma4_unified_assistant", &hx_gemma4_assistant, read_assistant, 256, 1e6, 1e-6},
    {0},
};

// clang-format off
#define GEMMA4(...) {&hx_family_gemma4, .is_tied = true, \
        .divisors = {HX_PROPORTIONAL_DIVISORS, .turning_pairs = 64}, __VA_ARGS__}
#define GEMMA4_KEYS .vocabulary = 262144, .norm_epsilon = 1e-6, .logit_cap = 30, \
        .kv_heads = 2, .key_length = 512, .rope_base = 1e6, .full_interval = 6, \
        .swa_key_length = 256, .swa_rope_base = 1e4, .has[HX_LAYER_SCALE] = true

/* The embedding's scale, the root of the hidden size, is no key. It sizes the made-up values. */
static const hx_named_shape shapes[] = {
    {"gemma-4-26b-a4b", GEMMA4(.swa_kv_heads = 8, .h = {&hx_gemma4, GEMMA4_KEYS,
        .blocks = 30, .hidden_size = 2816, .embedding_scale = 53.07, .context = 262144,
        .heads = 16, .window = 1024, .intermediate_size = 2112,
        .experts = 128, .experts_used = 8, .expert_size = 704,
        .has[HX_GATE_UP_EXPS] = true, .has[HX_EXPS_SCALE] = true})},
    {"gemma-4-26b-a4b-assistant", GEMMA4(.swa_kv_heads = 8, .h = {&hx_gemma4_assistant, GEMMA4_KEYS,
        .blocks = 4, .mtp_layers = 4, .hidden_size = 1024, .trunk_size = 2816, .context = 262144,
        .heads = 16, .window = 1024, .intermediate_size = 8192})},
    {"gemma-4-e4b", GEMMA4(.swa_kv_heads = 2, .h = {&hx_gemma4, GEMMA4_KEYS,
        .blocks = 42, .hidden_size = 2560, .embedding_scale = 50.6, .context = 131072,
        .heads = 8, .window = 512, .intermediate_size = 10240,
        .shared_kv_layers = 18, .layer_input_size = 256, .has[HX_ATTN_V] = true})},
    {0},
};
// clang-format on

const hx_family hx_family_gemma4 = {types, shapes, derive_keys};
