/* Qwen3.5 and 3.6, dense or with experts. */
#include "convert/family.h"

enum { REQUIRED = HX_SETTING_REQUIRED, MOST_HEAD_SIZE = 512 };

static void read_mixers(hx_settings config, hx_blueprint *model) {
    hx_require_silu(config);
    hx_read_rope_settings(config, model, (hx_rope_options){.rotary_share = 0.25});
    hx_refuse_if(config, hx_setting_flag(config, "attention_bias", false), "attention_bias");
    model->has_qk_norm = model->has_centred_norms = true;
    model->full_interval = hx_setting_count(config, "full_attention_interval", 4, INT32_MAX);
    hx_read_layer_types(config, model, "linear_attention", false);

    model->delta_net.key_heads =
        hx_setting_count(config, "linear_num_key_heads", 16, HX_MOST_HEADS);
    model->delta_net.value_heads =
        hx_setting_count(config, "linear_num_value_heads", 32, HX_MOST_HEADS);
    model->delta_net.head_size =
        hx_setting_count(config, "linear_key_head_dim", 128, MOST_HEAD_SIZE);
    model->delta_net.taps = hx_setting_count(config, "linear_conv_kernel_dim", 4, MOST_HEAD_SIZE);
    hx_refuse_if(config, model->delta_net.value_heads % model->delta_net.key_heads != 0,
                 "a linear_num_key_heads that does not divide linear_num_value_heads");
    hx_refuse_if(config,
                 hx_setting_count(config, "linear_value_head_dim", 128, MOST_HEAD_SIZE) !=
                     model->delta_net.head_size,
                 "a linear_value_head_dim other than linear_key_head_dim");
}

static void read_dense(hx_settings config, hx_blueprint *model) {
    read_mixers(config, model);
    model->hidden_width = hx_setting_count(config, "intermediate_size", REQUIRED, HX_MOST_WIDTH);
}

static void read_moe(hx_settings config, hx_blueprint *model) {
    read_mixers(config, model);
    hx_read_expert_settings(config, model);
    model->expert_width =
        hx_setting_count(config, "moe_intermediate_size", REQUIRED, HX_MOST_WIDTH);
    model->shared_width =
        hx_setting_count(config, "shared_expert_intermediate_size", REQUIRED, HX_MOST_WIDTH);
}

static void put_keys(hx_keys *keys, const hx_blueprint *model) {
    /* The pairs of each axis of an image's positions, which take turns. A text needs none of it. */
    const int32_t pairs = (int32_t)(model->rope.size ? model->rope.size : model->head_size) / 2;
    const int32_t sections[] = {(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0};
    hx_gguf_put_i32s(keys->writer, hx_full_key(keys, "rope.dimension_sections"), sections,
                     HX_COUNT_OF(sections));
    hx_put_uniform_keys(keys, model);
    hx_put_count(keys, "expert_shared_feed_forward_length", model->shared_width);
    hx_put_count(keys, "full_attention_interval", model->full_interval);
    hx_put_count(keys, "ssm.conv_kernel", model->delta_net.taps);
    hx_put_count(keys, "ssm.state_size", model->delta_net.head_size);
    hx_put_count(keys, "ssm.group_count", model->delta_net.key_heads);
    hx_put_count(keys, "ssm.time_step_rank", model->delta_net.value_heads);
    hx_put_count(keys, "ssm.inner_size", model->delta_net.value_heads * model->delta_net.head_size);
}

/* In a checkpoint the value heads of one key head are neighbours; in a file the key heads cycle. */
static hx_reordering value_heads(const hx_blueprint *model, int64_t first, int64_t unit) {
    const int64_t keys = model->delta_net.key_heads;
    return (hx_reordering){first, keys, model->delta_net.value_heads / keys, unit};
}

static void plan_delta_net(hx_planner *p) {
    const hx_blueprint *m = p->model;
    const int64_t heads = m->delta_net.value_heads;
    const int64_t size = m->delta_net.head_size;
    const int64_t qk = 2 * m->delta_net.key_heads * size;
    const int64_t inner = heads * size;
    hx_plan(p, HX_ROLE_V, "attn_qkv.weight", "linear_attn.in_proj_qkv.weight", m->width, qk + inner,
            0)
        ->row_order = value_heads(m, qk, size);
    hx_plan(p, HX_ROLE_MATRIX, "attn_gate.weight", "linear_attn.in_proj_z.weight", m->width, inner,
            0)
        ->row_order = value_heads(m, 0, size);
    hx_plan(p, HX_ROLE_MATRIX, "ssm_alpha.weight", "linear_attn.in_proj_a.weight", m->width, heads,
            0)
        ->row_order = value_heads(m, 0, 1);
    hx_plan(p, HX_ROLE_MATRIX, "ssm_beta.weight", "linear_attn.in_proj_b.weight", m->width, heads,
            0)
        ->row_order = value_heads(m, 0, 1);
    hx_planned_tensor *convolution = hx_plan(p, HX_ROLE_CONVOLUTION, "ssm_conv1d.weight", NULL,
                                             m->delta_net.taps, qk + inner, 0);
    convolution->sources[0] =
        (hx_source){"linear_attn.conv1d.weight", .shape = {qk + inner, 1, m->delta_net.taps}};
    convolution->row_order = value_heads(m, qk, size);
    hx_plan(p, HX_ROLE_DECAY, "ssm_a", "linear_attn.A_log", heads, 0, 0)->column_order =
        value_heads(m, 0, 1);
    hx_plan(p, HX_ROLE_BIAS, "ssm_dt.bias", "linear_attn.dt_bias", heads, 0, 0)->column_order =
        value_heads(m, 0, 1);
    hx_plan(p, HX_ROLE_NORM, "ssm_norm.weight", "linear_attn.norm.weight", size, 0,
            0); /* not centred */
    hx_plan(p, HX_ROLE_ATTENTION_OUTPUT, "ssm_out.weight", "linear_attn.out_proj.weight", inner,
            m->width, 0)
        ->column_order = value_heads(m, 0, size);
}

static void plan_layer(hx_planner *p) {
    static const char *const SHARED[] = {"mlp.shared_expert.gate_proj.weight",
                                         "mlp.shared_expert.up_proj.weight",
                                         "mlp.shared_expert.down_proj.weight"};
    const hx_blueprint *m = p->model;
    hx_plan_norm(p, "attn_norm.weight", "input_layernorm.weight", m->width);
    if ((p->layer + 1) % m->full_interval == 0) {
        hx_attention_rows rows = hx_usual_attention_rows(m);
        rows.q *= 2; /* with the gates */
        hx_plan_attention(p, rows);
    } else {
        plan_delta_net(p);
    }
    hx_plan_norm(p, "post_attention_norm.weight", "post_attention_layernorm.weight", m->width);
    if (m->experts == 0) {
        hx_plan_feed_forward(p, m->hidden_width);
        return;
    }
    hx_plan_experts(p);
    hx_plan_shared_expert(p, SHARED);
    hx_plan(p, HX_ROLE_ROUTER, "ffn_gate_inp_shexp.weight", NULL, m->width, 0, 0)->sources[0] =
        (hx_source){"mlp.shared_expert_gate.weight", .shape = {1, m->width}};
}

static const hx_model_type types[] = {
    {"qwen3_5_text", "qwen35", read_dense, 256, 1e4, 1e-6},
    {"qwen3_5_moe_text", "qwen35moe", read_moe, 256, 1e4, 1e-6},
    {0},
};

// clang-format off
static const hx_named_shape shapes[] = {
    {"qwen3.5-35b-a3b", {
        .architecture = "qwen35moe", .layers = 40, .width = 2048, .vocabulary = 248320,
        .heads = 16, .kv_heads = 2, .head_size = 256, .has_qk_norm = true,
        .full_interval = 4, .delta_net = {16, 32, 128, 4},
        .experts = 256, .experts_used = 8, .expert_width = 512, .shared_width = 512,
        .context = 262144, .rope = {.base = 1e7, .size = 64}, .norm_epsilon = 1e-6}},
    {"qwen3.5-9b", {
        .architecture = "qwen35", .layers = 32, .width = 4096, .vocabulary = 248320,
        .heads = 16, .kv_heads = 4, .head_size = 256, .has_qk_norm = true,
        .full_interval = 4, .delta_net = {16, 32, 128, 4}, .hidden_width = 12288,
        .context = 262144, .rope = {.base = 1e7, .size = 64}, .norm_epsilon = 1e-6}},
    {0},
};
// clang-format on

const hx_family hx_family_qwen35 = {types, shapes, put_keys, plan_layer, NULL};
