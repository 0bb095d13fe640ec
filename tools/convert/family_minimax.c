/* MiniMax-M2 and its later versions. */
#include "convert/family.h"

static void read_m2(hx_settings config, hx_blueprint *model) {
    hx_hparams *h = &model->h;
    hx_require_silu(config);
    const int64_t rotary_dim = hx_setting_count(config, "rotary_dim", h->key_length, h->key_length);
    hx_read_rope_settings(
        config, model,
        (hx_rope_options){.rotary_share = (double)rotary_dim / (double)h->key_length});
    hx_read_expert_settings(config, model);
    h->intermediate_size = h->expert_size =
        hx_setting_count(config, "intermediate_size", HX_REQUIRED, HX_MAX_SIZE);
    h->gating = HX_GATING_SIGMOID;
    h->has[HX_SELECTION_BIAS] = true;
}

static void locate(const hx_blueprint *model, const hx_hparams *h, hx_file_tensor *tensor) {
    (void)model;
    (void)h;
    if (tensor->id == HX_SELECTION_BIAS) {
        tensor->sources[0].name = "block_sparse_moe.e_score_correction_bias";
        tensor->sources[1].name = "mlp.e_score_correction_bias";
    }
}

static const hx_model_type types[] = {
    {"minimax_m2", &hx_minimax_m2, read_m2, 128, 5e6, 1e-6},
    {0},
};

// clang-format off
static const hx_named_shape shapes[] = {
    {"minimax-m2", {&hx_family_minimax, {&hx_minimax_m2,
        .blocks = 62, .hidden_size = 3072, .vocabulary = 200064,
        .heads = 48, .kv_heads = 8, .key_length = 128,
        .intermediate_size = 1536, .experts = 256, .experts_used = 8, .expert_size = 1536,
        .gating = HX_GATING_SIGMOID, .has[HX_SELECTION_BIAS] = true,
        .context = 196608, .norm_epsilon = 1e-6, .rope_base = 5e6, .rotary_dim = 64}}},
    {0},
};
// clang-format on

const hx_family hx_family_minimax = {types, shapes, .locate = locate};
