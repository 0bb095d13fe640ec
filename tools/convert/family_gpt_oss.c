/* gpt-oss, whose experts are published in MXFP4 and stay that way. */
#include "convert/family.h"

static void read_config(hx_settings config, hx_blueprint *model) {
    hx_hparams *h = &model->h;
    hx_read_rope_settings(config, model, (hx_rope_options){0});
    hx_read_expert_settings(config, model);
    h->intermediate_size = h->expert_size =
        hx_setting_count(config, "intermediate_size", HX_REQUIRED, HX_MAX_SIZE);
    hx_read_attention_bias(config, model, true);
    bool *has = model->has_bias;
    has[HX_ROUTER] = has[HX_GATE_EXPS] = has[HX_UP_EXPS] = has[HX_DOWN_EXPS] = true;
    h->window = hx_setting_count(config, "sliding_window", 128, INT32_MAX);

    /* A file has no keys for these. */
    const int64_t interval = hx_read_layer_types(config, h->blocks, "sliding_attention", 2, false);
    hx_refuse_if(config, interval != 2, "layer_types that do not alternate");
    hx_refuse_if(config, hx_setting_positive(config, "swiglu_limit", 7) != 7,
                 "a swiglu_limit other than 7");
    hx_refuse_if(config, hx_setting_positive(config, "swiglu_alpha", 1.702) != 1.702,
                 "a swiglu_alpha other than 1.702");

    const hx_settings quantization = hx_setting_group(config, "quantization_config");
    model->has_mxfp4_experts =
        strcmp(hx_setting_text(quantization, "quant_method", ""), "mxfp4") == 0;
    hx_refuse_if(config,
                 model->has_mxfp4_experts && (h->hidden_size % 32 || h->intermediate_size % 32),
                 "MXFP4 in rows that are no multiple of 32");
}

/* A checkpoint interleaves the rows of gate and up. In floats, its matrices are transposed. */
static void locate(const hx_blueprint *model, const hx_hparams *h, hx_file_tensor *tensor) {
    if (tensor->id != HX_GATE_EXPS && tensor->id != HX_UP_EXPS && tensor->id != HX_DOWN_EXPS) {
        return;
    }
    hx_source *source = &tensor->sources[0];
    const int64_t first = tensor->id == HX_UP_EXPS;
    const int64_t step = tensor->id == HX_DOWN_EXPS ? 1 : 2;
    const int64_t columns = tensor->shape[0];
    const int64_t rows = step * tensor->shape[tensor->is_bias ? 0 : 1];
    if (tensor->is_bias) {
        *source = (hx_source){source->name, {h->experts, rows}, first, {step, rows}};
    } else if (model->has_mxfp4_experts) {
        tensor->type = HX_MXFP4;
        tensor->keeps_type = true;
        *source = (hx_source){source->name,
                              {h->experts, rows, columns},
                              first * columns,
                              {1, step * columns, rows * columns}};
    } else {
        *source = (hx_source){
            source->name, {h->experts, columns, rows}, first, {rows, step, rows * columns}};
    }
}

static const hx_model_type types[] = {{"gpt_oss", &hx_gpt_oss, read_config, 64, 1.5e5, 1e-5}, {0}};

// clang-format off
#define GPT_OSS(layers, expert_count) {&hx_family_gpt_oss, {&hx_gpt_oss, \
        .blocks = (layers), .hidden_size = 2880, .vocabulary = 201088, \
        .heads = 64, .kv_heads = 8, .key_length = 64, .window = 128, .intermediate_size = 2880, \
        .experts = (expert_count), .experts_used = 4, .expert_size = 2880, \
        .context = 131072, .norm_epsilon = 1e-5, .rope_base = 1.5e5, \
        .rope_scaling = HX_ROPE_YARN, .rope_factor = 32, .original_context = 4096}, \
        .has_bias = {[HX_ATTN_Q] = 1, [HX_ATTN_K] = 1, [HX_ATTN_V] = 1, [HX_ATTN_OUTPUT] = 1, \
            [HX_ROUTER] = 1, [HX_GATE_EXPS] = 1, [HX_UP_EXPS] = 1, [HX_DOWN_EXPS] = 1}, \
        .has_mxfp4_experts = true}

static const hx_named_shape shapes[] = {
    {"gpt-oss-20b", GPT_OSS(24, 32)},
    {"gpt-oss-120b", GPT_OSS(36, 128)},
    {0},
};
// clang-format on

const hx_family hx_family_gpt_oss = {types, shapes, .locate = locate};
