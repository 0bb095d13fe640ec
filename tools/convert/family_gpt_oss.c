/* gpt-oss, whose experts are published in MXFP4 and stay that way. */
#include "convert/family.h"

enum { REQUIRED = HX_SETTING_REQUIRED };

static void read_config(hx_settings config, hx_blueprint *model) {
    hx_read_rope_settings(config, model, (hx_rope_options){.is_unrounded = true});
    hx_read_expert_settings(config, model);
    model->hidden_width = model->expert_width =
        hx_setting_count(config, "intermediate_size", REQUIRED, HX_MOST_WIDTH);
    model->has_qkv_bias = model->has_output_bias = hx_setting_flag(config, "attention_bias", true);
    model->window.tokens = hx_setting_count(config, "sliding_window", 128, INT32_MAX);
    model->full_interval = 2;
    hx_read_layer_types(config, model, "sliding_attention", false);

    /* A file has no keys for these. */
    hx_refuse_if(config, model->full_interval != 2, "layer_types that do not alternate");
    hx_refuse_if(config, hx_setting_positive(config, "swiglu_limit", 7) != 7,
                 "a swiglu_limit other than 7");
    hx_refuse_if(config, hx_setting_positive(config, "swiglu_alpha", 1.702) != 1.702,
                 "a swiglu_alpha other than 1.702");

    const hx_settings quantization = hx_setting_group(config, "quantization_config");
    model->has_mxfp4_experts =
        strcmp(hx_setting_text(quantization, "quant_method", ""), "mxfp4") == 0;
    hx_refuse_if(config,
                 model->has_mxfp4_experts && (model->width % 32 || model->hidden_width % 32),
                 "MXFP4 in rows that are no multiple of 32");
}

/* Takes every `step`th row of the source from `first` on. In floats, it is stored transposed. */
static void plan_expert_matrix(hx_planner *p, hx_planned_tensor *tensor, int64_t first,
                               int64_t step) {
    const char *name = tensor->sources[0].name;
    const int64_t columns = tensor->shape[0];
    const int64_t rows = step * tensor->shape[1];
    const int64_t experts = tensor->shape[2];
    if (p->model->has_mxfp4_experts) {
        tensor->type = HX_MXFP4;
        tensor->keeps_type = true;
        tensor->sources[0] = (hx_source){
            name, {experts, rows, columns}, first * columns, {1, step * columns, rows * columns}};
    } else {
        tensor->sources[0] =
            (hx_source){name, {experts, columns, rows}, first, {rows, step, rows * columns}};
    }
}

/* A checkpoint has the rows of gate and up in turns. */
static void plan_gate_or_up(hx_planner *p, const char *name, const char *bias_name, int64_t first) {
    const hx_blueprint *m = p->model;
    const int64_t hidden = m->expert_width;
    plan_expert_matrix(
        p,
        hx_plan(p, HX_ROLE_MATRIX, name, "mlp.experts.gate_up_proj", m->width, hidden, m->experts),
        first, 2);
    hx_plan(p, HX_ROLE_BIAS, bias_name, NULL, hidden, m->experts, 0)->sources[0] = (hx_source){
        "mlp.experts.gate_up_proj_bias", {m->experts, 2 * hidden}, first, {2, 2 * hidden}};
}

static void plan_layer(hx_planner *p) {
    const hx_blueprint *m = p->model;
    hx_plan_norm(p, "attn_norm.weight", "input_layernorm.weight", m->width);
    hx_plan_attention(p, hx_usual_attention_rows(m));
    hx_plan(p, HX_ROLE_BIAS, "attn_sinks.weight", "self_attn.sinks", m->heads, 0, 0);
    hx_plan_norm(p, "post_attention_norm.weight", "post_attention_layernorm.weight", m->width);
    hx_plan(p, HX_ROLE_ROUTER, "ffn_gate_inp.weight", "mlp.router.weight", m->width, m->experts, 0);
    hx_plan(p, HX_ROLE_BIAS, "ffn_gate_inp.bias", "mlp.router.bias", m->experts, 0, 0);
    plan_gate_or_up(p, "ffn_gate_exps.weight", "ffn_gate_exps.bias", 0);
    plan_gate_or_up(p, "ffn_up_exps.weight", "ffn_up_exps.bias", 1);
    plan_expert_matrix(p,
                       hx_plan(p, HX_ROLE_DOWN, "ffn_down_exps.weight", "mlp.experts.down_proj",
                               m->expert_width, m->width, m->experts),
                       0, 1);
    hx_plan(p, HX_ROLE_BIAS, "ffn_down_exps.bias", "mlp.experts.down_proj_bias", m->width,
            m->experts, 0);
}

static const hx_model_type types[] = {{"gpt_oss", "gpt-oss", read_config, 64, 1.5e5, 1e-5}, {0}};

// clang-format off
#define GPT_OSS(layer_count, expert_count) { \
        .architecture = "gpt-oss", .layers = (layer_count), .width = 2880, .vocabulary = 201088, \
        .heads = 64, .kv_heads = 8, .head_size = 64, .window.tokens = 128, \
        .has_qkv_bias = true, .has_output_bias = true, .has_mxfp4_experts = true, \
        .hidden_width = 2880, .experts = (expert_count), .experts_used = 4, .expert_width = 2880, \
        .context = 131072, .norm_epsilon = 1e-5, \
        .rope = {1.5e5, .scaling = HX_SCALING_YARN, .factor = 32, .original_context = 4096}}

static const hx_named_shape shapes[] = {
    {"gpt-oss-20b", GPT_OSS(24, 32)},
    {"gpt-oss-120b", GPT_OSS(36, 128)},
    {0},
};
// clang-format on

const hx_family hx_family_gpt_oss = {types, shapes, hx_put_uniform_keys, plan_layer, NULL};
