/* DeepSeek V2 and V3, and the models built like them. A blueprint's head size is a whole key's. */
#include "convert/family.h"

enum { REQUIRED = HX_SETTING_REQUIRED, MOST_HEAD_SIZE = 512, SOFTMAX = 1, SIGMOID = 2 };

static void read_attention(hx_settings config, hx_blueprint *model) {
    /* Here None is no default: it means that the queries have no latent. */
    const bool is_stated = json_object_get(config.object, "q_lora_rank");
    model->latent.q_rank =
        hx_setting_count(config, "q_lora_rank", is_stated ? 0 : REQUIRED, HX_MOST_WIDTH);
    model->latent.kv_rank = hx_setting_count(config, "kv_lora_rank", 512, MOST_HEAD_SIZE);
    model->latent.value_size = hx_setting_count(config, "v_head_dim", REQUIRED, MOST_HEAD_SIZE);
    hx_read_rope_settings(config, model, (hx_rope_options){.has_score_gain = true});
    model->rope.size = hx_setting_count(config, "qk_rope_head_dim", 64, MOST_HEAD_SIZE);
    model->head_size =
        hx_setting_count(config, "qk_nope_head_dim", REQUIRED, MOST_HEAD_SIZE) + model->rope.size;
    hx_refuse_if(config, !hx_setting_flag(config, "rope_interleave", true),
                 "rope_interleave false");
    hx_refuse_if(config, hx_setting_flag(config, "attention_bias", false), "attention_bias");
}

static void read_common(hx_settings config, hx_blueprint *model, int64_t dense_layers) {
    hx_require_silu(config);
    read_attention(config, model);
    hx_read_expert_settings(config, model);
    model->hidden_width = hx_setting_count(config, "intermediate_size", REQUIRED, HX_MOST_WIDTH);
    model->expert_width =
        hx_setting_count(config, "moe_intermediate_size", REQUIRED, HX_MOST_WIDTH);
    model->shared_width =
        model->expert_width * hx_setting_count_or_zero(config, "n_shared_experts", 0,
                                                       HX_MOST_WIDTH / model->expert_width);
    model->dense_layers =
        hx_setting_count_or_zero(config, "first_k_dense_replace", dense_layers, INT32_MAX);
    model->prediction_layers =
        hx_setting_count_or_zero(config, "num_nextn_predict_layers", 0, INT32_MAX);
    model->routing.scale = hx_setting_positive(config, "routed_scaling_factor", REQUIRED);
    hx_refuse_if(config, hx_setting_count(config, "moe_layer_freq", 1, INT32_MAX) != 1,
                 "a moe_layer_freq other than 1");
}

static void read_groups(hx_settings config, hx_blueprint *model) {
    hx_blueprint_routing *routing = &model->routing;
    routing->groups = hx_setting_count(config, "n_group", REQUIRED, model->experts);
    routing->groups_used = hx_setting_count(config, "topk_group", REQUIRED, routing->groups);
}

static void read_v2(hx_settings config, hx_blueprint *model) {
    read_common(config, model, 0);
    hx_refuse_if(config, hx_setting_flag(config, "norm_topk_prob", false), "norm_topk_prob");
    const char *method = hx_setting_text(config, "topk_method", "greedy");
    if (strcmp(method, "group_limited_greedy") == 0) {
        read_groups(config, model);
    } else {
        hx_refuse_if(config, strcmp(method, "greedy") != 0, "this topk_method");
    }
}

static void read_sigmoid_routing(hx_settings config, hx_blueprint *model) {
    read_groups(config, model);
    model->routing.is_sigmoid = true;
    model->routing.renormalizes = hx_setting_flag(config, "norm_topk_prob", true);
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

/* The plain keys describe the cache. llama.cpp wants some keys even where they are 0. */
static void put_keys(hx_keys *keys, const hx_blueprint *model) {
    const hx_blueprint_routing *routing = &model->routing;
    hx_gguf_writer *writer = keys->writer;
    hx_put_count(keys, "feed_forward_length", model->hidden_width);
    hx_put_count(keys, "attention.head_count_kv", 1);
    hx_put_count(keys, "attention.key_length", model->latent.kv_rank + model->rope.size);
    hx_put_count(keys, "attention.value_length", model->latent.kv_rank);
    hx_put_count(keys, "attention.key_length_mla", model->head_size);
    hx_put_count(keys, "attention.value_length_mla", model->latent.value_size);
    hx_put_count(keys, "attention.kv_lora_rank", model->latent.kv_rank);
    hx_gguf_put_u32(writer, hx_full_key(keys, "attention.q_lora_rank"),
                    (uint32_t)model->latent.q_rank);
    hx_gguf_put_u32(writer, hx_full_key(keys, "leading_dense_block_count"),
                    (uint32_t)model->dense_layers);
    hx_gguf_put_u32(writer, hx_full_key(keys, "expert_shared_count"),
                    (uint32_t)(model->shared_width / model->expert_width));
    hx_put_count(keys, "expert_gating_func", routing->is_sigmoid ? SIGMOID : SOFTMAX);
    hx_put_count(keys, "expert_group_count", routing->groups);
    hx_put_count(keys, "expert_group_used_count", routing->groups_used);
    hx_put_real(keys, "expert_weights_scale", routing->scale);
    hx_gguf_put_bool(writer, hx_full_key(keys, "expert_weights_norm"), routing->renormalizes);
}

/* A checkpoint has each head's key rows, then its value rows. A file has the former transposed. */
static void plan_up_projections(hx_planner *p) {
    const hx_blueprint *m = p->model;
    const int64_t rank = m->latent.kv_rank;
    const int64_t plain = m->head_size - m->rope.size;
    const int64_t rows = plain + m->latent.value_size;
    const char *name = "self_attn.kv_b_proj.weight";
    hx_plan(p, HX_ROLE_MATRIX, "attn_k_b.weight", NULL, plain, rank, m->heads)->sources[0] =
        (hx_source){name, {m->heads * rows, rank}, 0, {rank, 1, rows * rank}};
    hx_plan(p, HX_ROLE_MATRIX, "attn_v_b.weight", NULL, rank, rows - plain, m->heads)->sources[0] =
        (hx_source){name, {m->heads * rows, rank}, plain * rank, {1, rank, rows * rank}};
}

static void plan_attention(hx_planner *p) {
    const hx_blueprint *m = p->model;
    const int64_t q_rank = m->latent.q_rank;
    const int64_t queries = m->heads * m->head_size;
    if (q_rank > 0) {
        hx_plan(p, HX_ROLE_MATRIX, "attn_q_a.weight", "self_attn.q_a_proj.weight", m->width, q_rank,
                0);
        hx_plan_norm(p, "attn_q_a_norm.weight", "self_attn.q_a_layernorm.weight", q_rank);
        hx_plan(p, HX_ROLE_MATRIX, "attn_q_b.weight", "self_attn.q_b_proj.weight", q_rank, queries,
                0);
    } else {
        hx_plan(p, HX_ROLE_MATRIX, "attn_q.weight", "self_attn.q_proj.weight", m->width, queries,
                0);
    }
    hx_plan(p, HX_ROLE_MATRIX, "attn_kv_a_mqa.weight", "self_attn.kv_a_proj_with_mqa.weight",
            m->width, m->latent.kv_rank + m->rope.size, 0);
    hx_plan_norm(p, "attn_kv_a_norm.weight", "self_attn.kv_a_layernorm.weight", m->latent.kv_rank);
    plan_up_projections(p);
    hx_plan(p, HX_ROLE_ATTENTION_OUTPUT, "attn_output.weight", "self_attn.o_proj.weight",
            m->heads * m->latent.value_size, m->width, 0);
}

static void plan_layer(hx_planner *p) {
    static const char *const SHARED[] = {"mlp.shared_experts.gate_proj.weight",
                                         "mlp.shared_experts.up_proj.weight",
                                         "mlp.shared_experts.down_proj.weight"};
    const hx_blueprint *m = p->model;
    hx_plan_norm(p, "attn_norm.weight", "input_layernorm.weight", m->width);
    plan_attention(p);
    hx_plan_norm(p, "ffn_norm.weight", "post_attention_layernorm.weight", m->width);
    if (p->layer < m->dense_layers) {
        hx_plan_feed_forward(p, m->hidden_width);
        return;
    }
    hx_plan_experts(p);
    if (m->routing.is_sigmoid) {
        hx_plan(p, HX_ROLE_BIAS, "exp_probs_b.bias", "mlp.gate.e_score_correction_bias", m->experts,
                0, 0);
    }
    if (m->shared_width > 0) {
        hx_plan_shared_expert(p, SHARED);
    }
}

static const hx_model_type types[] = {
    {"deepseek_v2", "deepseek2", read_v2, 64, 1e4, 1e-6},
    {"deepseek_v3", "deepseek2", read_v3, 64, 1e4, 1e-6},
    {"kimi_k2", "deepseek2", read_v3, 64, 1e4, 1e-6},
    {"glm4_moe_lite", "deepseek2", read_glm, 64, 1e4, 1e-5},
    {0},
};

// clang-format off
static const hx_named_shape shapes[] = {
    {"deepseek-v2-lite", {
        .architecture = "deepseek2", .layers = 27, .width = 2048, .vocabulary = 102400,
        .heads = 16, .head_size = 192, .latent = {0, 512, 128},
        .hidden_width = 10944, .dense_layers = 1, .experts = 64, .experts_used = 6,
        .expert_width = 1408, .shared_width = 2816, .routing.scale = 1,
        .context = 163840, .norm_epsilon = 1e-6,
        .rope = {1e4, 64, HX_SCALING_YARN, 40, 4096, .score_weight = 0.707}}},
    {"glm-4.7-flash", {
        .architecture = "deepseek2", .layers = 47, .width = 2048, .vocabulary = 154880,
        .heads = 20, .head_size = 256, .latent = {768, 512, 256},
        .hidden_width = 10240, .dense_layers = 1, .experts = 64, .experts_used = 4,
        .expert_width = 1536, .shared_width = 1536, .routing = {true, true, 1.8, 1, 1},
        .context = 202752, .rope = {.base = 1e6, .size = 64}, .norm_epsilon = 1e-5}},
    {0},
};
// clang-format on

const hx_family hx_family_deepseek = {types, shapes, put_keys, plan_layer, NULL};
