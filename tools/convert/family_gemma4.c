/* Gemma 4's language models. A blueprint's heads and RoPE are those of the layers that attend in
 * full. */
#include <math.h>

#include "convert/convert.h"
#include "convert/family.h"

enum { REQUIRED = HX_SETTING_REQUIRED, MOST_HEAD_SIZE = 512 };

/* Newer versions of transformers list what differs for each such layer. */
static void read_full_heads(hx_settings config, hx_blueprint *model) {
    json_t *listed = (json_t *)hx_setting_group(config, "per_layer_config").object;
    const hx_settings layer = {json_object_iter_value(json_object_iter(listed)), config.status};
    if (listed) {
        model->head_size = hx_setting_count(layer, "head_dim", model->head_size, MOST_HEAD_SIZE);
        model->kv_heads =
            hx_setting_count(layer, "num_key_value_heads", model->kv_heads, model->heads);
        return;
    }
    model->head_size = hx_setting_count(config, "global_head_dim", 512, MOST_HEAD_SIZE);
    if (model->has_keys_as_values) {
        model->kv_heads =
            hx_setting_count(config, "num_global_key_value_heads", model->kv_heads, model->heads);
    }
}

static void read_rope(hx_settings config, hx_blueprint *model) {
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
                     hx_setting_positive(full, "factor", 1) != 1 || share > 1 ||
                     model->head_size % 2,
                 "RoPE other than plain proportional in full_attention");
    model->window.rope_base = hx_setting_positive(window, "rope_theta", 1e4);
    model->rope.base = hx_setting_positive(full, "rope_theta", 1e6);
    model->rope.scaling = HX_SCALING_PROPORTIONAL;
    model->rope.turning_pairs = (int64_t)(fmin(share, 1) * (double)model->head_size) / 2;
}

static void read_unified(hx_settings config, hx_blueprint *model) {
    const char *activation = "gelu_pytorch_tanh";
    hx_refuse_if(config,
                 strcmp(hx_setting_text(config, "hidden_activation", activation), activation) != 0,
                 "a hidden_activation other than gelu_pytorch_tanh");
    hx_refuse_if(config,
                 strcmp(hx_setting_text(config, "use_bidirectional_attention", ""), "all") == 0,
                 "use_bidirectional_attention all");
    hx_refuse_if(config, hx_setting_flag(config, "attention_bias", false), "attention_bias");
    model->has_qk_norm = true;
    model->has_keys_as_values = hx_setting_flag(config, "attention_k_eq_v", false);
    model->window.tokens = hx_setting_count(config, "sliding_window", 512, INT32_MAX);
    model->window.kv_heads = model->kv_heads;
    model->window.head_size = model->head_size;
    model->full_interval = 6;
    hx_read_layer_types(config, model, "sliding_attention", true);
    read_full_heads(config, model);
    read_rope(config, model);

    model->hidden_width =
        hx_setting_count(config, "intermediate_size", REQUIRED, HX_MOST_WIDTH / 2);
    if (hx_setting_flag(config, "enable_moe_block", false)) {
        const char *key = hx_setting(config, "expert_intermediate_size")
                              ? "expert_intermediate_size"
                              : "moe_intermediate_size";
        hx_read_expert_settings(config, model);
        model->expert_width = hx_setting_count(config, key, REQUIRED, HX_MOST_WIDTH);
    }
    model->borrowing_layers =
        hx_setting_count_or_zero(config, "num_kv_shared_layers", 0, model->layers);
    model->has_wider_borrowers = hx_setting_flag(config, "use_double_wide_mlp", false);
    model->logit_cap = hx_setting_positive(config, "final_logit_softcapping", 0);
}

static void read_gemma4(hx_settings config, hx_blueprint *model) {
    read_unified(config, model);
    model->layer_input_width = hx_setting_count_or_zero(config, "hidden_size_per_layer_input", 256,
                                                        HX_MOST_WIDTH / model->layers);
}

static bool has_window(const hx_blueprint *model, int64_t layer) {
    return (layer + 1) % model->full_interval != 0 && layer != model->layers - 1;
}

static bool borrows(const hx_blueprint *model, int64_t layer) {
    return layer >= model->layers - model->borrowing_layers;
}

static int64_t kv_heads_in(const hx_blueprint *model, int64_t layer) {
    return has_window(model, layer) ? model->window.kv_heads : model->kv_heads;
}

static int64_t hidden_width_in(const hx_blueprint *model, int64_t layer) {
    return model->hidden_width * (model->has_wider_borrowers && borrows(model, layer) ? 2 : 1);
}

static void put_keys(hx_keys *keys, const hx_blueprint *model) {
    hx_gguf_writer *writer = keys->writer;
    bool windows[HX_CONVERT_MAX_LAYERS];
    int32_t kv_heads[HX_CONVERT_MAX_LAYERS];
    int32_t hidden_widths[HX_CONVERT_MAX_LAYERS];
    for (int64_t layer = 0; layer < model->layers; layer++) {
        windows[layer] = has_window(model, layer);
        kv_heads[layer] = (int32_t)kv_heads_in(model, layer);
        hidden_widths[layer] = (int32_t)hidden_width_in(model, layer);
    }
    hx_gguf_put_bools(writer, hx_full_key(keys, "attention.sliding_window_pattern"), windows,
                      model->layers);
    hx_gguf_put_i32s(writer, hx_full_key(keys, "attention.head_count_kv"), kv_heads, model->layers);
    hx_gguf_put_i32s(writer, hx_full_key(keys, "feed_forward_length"), hidden_widths,
                     model->layers);
    hx_gguf_put_u32(writer, hx_full_key(keys, "attention.shared_kv_layers"),
                    (uint32_t)model->borrowing_layers);
    hx_gguf_put_u32(writer, hx_full_key(keys, "embedding_length_per_layer_input"),
                    (uint32_t)model->layer_input_width);
    hx_put_count(keys, "attention.key_length", model->head_size);
    hx_put_count(keys, "attention.value_length", model->head_size);
    hx_put_count(keys, "attention.key_length_swa", model->window.head_size);
    hx_put_count(keys, "attention.value_length_swa", model->window.head_size);
    hx_put_count(keys, "rope.dimension_count_swa", model->window.head_size);
    hx_put_real(keys, "rope.freq_base_swa", model->window.rope_base);
    /* llama.cpp takes a cap that is left out for 30. */
    hx_gguf_put_f32(writer, hx_full_key(keys, "final_logit_softcapping"), (float)model->logit_cap);
}

static void plan_layer_embedding(hx_planner *p) {
    const hx_blueprint *m = p->model;
    const int64_t all = m->layers * m->layer_input_width;
    if (all > 0) {
        hx_plan(p, HX_ROLE_EMBEDDING, "per_layer_token_embd.weight",
                "model.embed_tokens_per_layer.weight", all, m->vocabulary, 0);
        hx_plan(p, HX_ROLE_MATRIX, "per_layer_model_proj.weight",
                "model.per_layer_model_projection.weight", m->width, all, 0);
        hx_plan_norm(p, "per_layer_proj_norm.weight", "model.per_layer_projection_norm.weight",
                     m->layer_input_width);
    }
}

static void plan_result_norm(hx_planner *p, const char *name, const char *source) {
    hx_plan(p, HX_ROLE_RESULT_NORM, name, source, p->model->width, 0, 0);
}

static void plan_attention(hx_planner *p) {
    const hx_blueprint *m = p->model;
    const bool is_windowed = has_window(m, p->layer);
    hx_attention_rows rows = {.head_size = is_windowed ? m->window.head_size : m->head_size};
    rows.q = m->heads * rows.head_size;
    rows.k = borrows(m, p->layer) ? 0 : kv_heads_in(m, p->layer) * rows.head_size;
    rows.v = m->has_keys_as_values && !is_windowed ? 0 : rows.k;
    hx_plan_norm(p, "attn_norm.weight", "input_layernorm.weight", m->width);
    hx_plan_attention(p, rows);
    plan_result_norm(p, "post_attention_norm.weight", "post_attention_layernorm.weight");
}

static void plan_experts(hx_planner *p) {
    const hx_blueprint *m = p->model;
    hx_plan_norm(p, "post_ffw_norm_1.weight", "post_feedforward_layernorm_1.weight", m->width);
    hx_plan_norm(p, "ffn_gate_inp.scale", "router.scale", m->width);
    hx_plan(p, HX_ROLE_ROUTER, "ffn_gate_inp.weight", "router.proj.weight", m->width, m->experts,
            0);
    hx_plan_norm(p, "pre_ffw_norm_2.weight", "pre_feedforward_layernorm_2.weight", m->width);
    hx_plan(p, HX_ROLE_MATRIX, "ffn_gate_up_exps.weight", "experts.gate_up_proj", m->width,
            2 * m->expert_width, m->experts);
    hx_plan(p, HX_ROLE_DOWN, "ffn_down_exps.weight", "experts.down_proj", m->expert_width, m->width,
            m->experts);
    hx_plan_norm(p, "ffn_down_exps.scale", "router.per_expert_scale", m->experts);
    hx_plan_norm(p, "post_ffw_norm_2.weight", "post_feedforward_layernorm_2.weight", m->width);
}

static void plan_layer(hx_planner *p) {
    const hx_blueprint *m = p->model;
    plan_attention(p);
    hx_plan_norm(p, "ffn_norm.weight", "pre_feedforward_layernorm.weight", m->width);
    hx_plan_feed_forward(p, hidden_width_in(m, p->layer));
    if (m->experts > 0) {
        plan_experts(p);
    }
    plan_result_norm(p, "post_ffw_norm.weight", "post_feedforward_layernorm.weight");
    if (m->layer_input_width > 0) {
        hx_plan(p, HX_ROLE_MATRIX, "inp_gate.weight", "per_layer_input_gate.weight", m->width,
                m->layer_input_width, 0);
        hx_plan(p, HX_ROLE_MATRIX, "proj.weight", "per_layer_projection.weight",
                m->layer_input_width, m->width, 0);
        plan_result_norm(p, "post_norm.weight", "post_per_layer_input_norm.weight");
    }
    hx_plan_norm(p, "layer_output_scale.weight", "layer_scalar", 1);
}

static const hx_model_type types[] = {
    {"gemma4_text", "gemma4", read_gemma4, 256, 1e6, 1e-6},
    {"gemma4_unified_text", "gemma4", read_unified, 256, 1e6, 1e-6},
    {0},
};

// clang-format off
#define GEMMA4 \
        .architecture = "gemma4", .vocabulary = 262144, .is_tied = true, .logit_cap = 30, \
        .head_size = 512, .has_qk_norm = true, .full_interval = 6, .norm_epsilon = 1e-6, \
        .rope = {1e6, .scaling = HX_SCALING_PROPORTIONAL, .turning_pairs = 64}

/* The embedding's scale is the root of the width. */
static const hx_named_shape shapes[] = {
    {"gemma-4-26b-a4b", {GEMMA4, .layers = 30, .width = 2816, .embedding_scale = 53.07,
        .heads = 16, .kv_heads = 2, .has_keys_as_values = true, .window = {1024, 8, 256, 1e4},
        .hidden_width = 2112, .experts = 128, .experts_used = 8, .expert_width = 704,
        .context = 262144}},
    {"gemma-4-e4b", {GEMMA4, .layers = 42, .width = 2560, .embedding_scale = 50.6,
        .heads = 8, .kv_heads = 2, .window = {512, 2, 256, 1e4}, .borrowing_layers = 18,
        .hidden_width = 10240, .layer_input_width = 256, .context = 131072}},
    {0},
};
// clang-format on

const hx_family hx_family_gemma4 = {types, shapes, put_keys, plan_layer, plan_layer_embedding};
