/* Qwen3.5 and 3.6, dense or with experts, and Qwen3-Next. */
#include "convert/family_qwen35.h"

static void read_mixers(hx_settings config, hx_blueprint *model) {
    hx_hparams *h = &model->h;
    hx_require_silu(config);
    const double usual_share = h->architecture == &hx_qwen4exp ? 1 : 0.25;
    hx_read_rope_settings(config, model, (hx_rope_options){.rotary_share = usual_share});
    hx_refuse_if(config, hx_setting_flag(config, "attention_bias", false), "attention_bias");
    const int64_t interval = hx_setting_count(config, "full_attention_interval", 4, INT32_MAX);
    h->full_interval = hx_read_layer_types(config, h->blocks, "linear_attention", interval, false);

    h->delta_key_heads = hx_setting_count(config, "linear_num_key_heads", 16, HX_MAX_HEADS);
    h->delta_value_heads = hx_setting_count(config, "linear_num_value_heads", 32, HX_MAX_HEADS);
    h->delta_head_size = hx_setting_count(config, "linear_key_head_dim", 128, HX_MAX_VALUE_SIZE);
    h->delta_taps = hx_setting_count(config, "linear_conv_kernel_dim", 4, HX_MAX_VALUE_SIZE);
    hx_refuse_if(config, h->delta_value_heads % h->delta_key_heads != 0,
                 "a linear_num_key_heads that does not divide linear_num_value_heads");
    hx_refuse_if(config,
                 hx_setting_count(config, "linear_value_head_dim", 128, HX_MAX_VALUE_SIZE) !=
                     h->delta_head_size,
                 "a linear_value_head_dim other than linear_key_head_dim");
}

void hx_read_qwen35_dense(hx_settings config, hx_blueprint *model) {
    read_mixers(config, model);
    model->h.intermediate_size =
        hx_setting_count(config, "intermediate_size", HX_REQUIRED, HX_MAX_SIZE);
}

void hx_read_qwen35_moe(hx_settings config, hx_blueprint *model) {
    read_mixers(config, model);
    hx_read_expert_settings(config, model);
    model->h.expert_size =
        hx_setting_count(config, "moe_intermediate_size", HX_REQUIRED, HX_MAX_SIZE);
    model->h.shared_size =
        hx_setting_count(config, "shared_expert_intermediate_size", HX_REQUIRED, HX_MAX_SIZE);
}

static void read_next(hx_settings config, hx_blueprint *model) {
    hx_read_qwen35_moe(config, model);
    hx_require_qwen_routing(config, true);
}

static void derive_keys(const hx_blueprint *model, hx_hparams *h) {
    (void)model;
    h->mrope_pairs = h->rotary_dim / 2;
    h->delta_inner_size = h->delta_value_heads * h->delta_head_size;
}

/* In a checkpoint the value heads of one key head are neighbours; in a file the key heads cycle. */
static void cycle_key_heads(const hx_hparams *h, hx_file_tensor *tensor) {
    const int64_t keys = h->delta_key_heads;
    const int64_t values = h->delta_value_heads;
    const int64_t size = h->delta_head_size;
    switch (tensor->id) {
    case HX_ATTN_QKV:
    case HX_SSM_CONV:
        tensor->row_order = (hx_reordering){2 * keys * size, keys, values / keys, size};
        break;
    case HX_ATTN_GATE:
    case HX_SSM_ALPHA:
    case HX_SSM_BETA:
        tensor->row_order = (hx_reordering){0, keys, values / keys, tensor->shape[1] / values};
        break;
    case HX_SSM_A:
    case HX_SSM_DT:
    case HX_SSM_OUT:
        tensor->column_order = (hx_reordering){0, keys, values / keys, tensor->shape[0] / values};
        break;
    default:
        break;
    }
}

/* Qwen3-Next's checkpoints have one matrix, with each key head's Q, K, V and gate in turn. */
static void locate_in_packed(const hx_hparams *h, hx_file_tensor *tensor) {
    const int64_t keys = h->delta_key_heads;
    const int64_t key_rows = h->delta_head_size;
    const int64_t value_rows = h->delta_inner_size / keys;
    const int64_t rows = 2 * key_rows + 2 * value_rows;
    tensor->sources[0] =
        (hx_source){hx_tensor_specs[HX_SSM_IN].source, {keys * rows, h->hidden_size}};
    tensor->packing = tensor->id == HX_ATTN_QKV
                          ? (hx_packing){keys, rows, 0, {key_rows, key_rows, value_rows}}
                          : (hx_packing){keys, rows, rows - value_rows, {value_rows}};
}

static void locate_in_head(hx_file_tensor *tensor) {
    static const char *const NAMES[HX_TENSOR_COUNT] = {
        [HX_MTP_PROJECTION] = "fc.weight",
        [HX_MTP_EMBEDDING_NORM] = "pre_fc_norm_embedding.weight",
        [HX_MTP_STATE_NORM] = "pre_fc_norm_hidden.weight",
        [HX_MTP_OUTPUT_NORM] = "norm.weight",
    };
    tensor->source_prefix = NAMES[tensor->id] ? (hx_name){"mtp."} : (hx_name){"mtp.layers.0."};
    tensor->sources[0].name = NAMES[tensor->id] ? NAMES[tensor->id] : tensor->sources[0].name;
}

static void locate(const hx_blueprint *model, const hx_hparams *h, hx_file_tensor *tensor) {
    (void)model;
    hx_source *source = &tensor->sources[0];
    if (hx_is_head(h)) {
        locate_in_head(tensor);
    }
    if (h->architecture->has_cycling_key_heads) {
        cycle_key_heads(h, tensor);
    }
    if (h->architecture == &hx_qwen3next &&
        (tensor->id == HX_ATTN_QKV || tensor->id == HX_ATTN_GATE)) {
        locate_in_packed(h, tensor);
    }
    switch (tensor->id) {
    case HX_SSM_CONV:
        *source = (hx_source){source->name, {tensor->shape[1], 1, tensor->shape[0]}};
        break;
    case HX_ROUTER_SHEXP:
        *source = (hx_source){source->name, {1, tensor->shape[0]}};
        break;
    case HX_SSM_NORM:
        break;
    default: /* every other RMSNorm is zero-centred: a checkpoint holds its weights less 1 */
        tensor->adds_one = tensor->role == HX_ROLE_NORM || tensor->role == HX_ROLE_OUTPUT_NORM;
    }
}

static const hx_model_type types[] = {
    {"qwen3_5_text", &hx_qwen35, hx_read_qwen35_dense, 256, 1e4, 1e-6},
    {"qwen3_5_moe_text", &hx_qwen35moe, hx_read_qwen35_moe, 256, 1e4, 1e-6},
    {"qwen3_next", &hx_qwen3next, read_next, 256, 1e4, 1e-6},
    {0},
};

// clang-format off
static const hx_named_shape shapes[] = {
    {"qwen3.5-35b-a3b", {&hx_family_qwen35, {&hx_qwen35moe, HX_QWEN35_MIXERS(16, 32),
        .vocabulary = 248320, .blocks = 40, .hidden_size = 2048, .kv_heads = 2,
        .experts = 256, .experts_used = 8, .expert_size = 512, .shared_size = 512}}},
    {"qwen3.5-9b", {&hx_family_qwen35, {&hx_qwen35, HX_QWEN35_MIXERS(16, 32),
        .vocabulary = 248320, .blocks = 32, .hidden_size = 4096, .kv_heads = 4, .intermediate_size = 12288}}},
    {"qwen3.8-27b", {&hx_family_qwen35, {&hx_qwen35, HX_QWEN35_MIXERS(24, 48),
        .vocabulary = 248320, .blocks = 64, .hidden_size = 5120, .kv_heads = 4, .intermediate_size = 17408}}},
    {"qwen3-next-80b-a3b", {&hx_family_qwen35, {&hx_qwen3next, HX_QWEN35_MIXERS(16, 32),
        .vocabulary = 151936, .blocks = 48, .hidden_size = 2048, .kv_heads = 2,
        .experts = 512, .experts_used = 10, .expert_size = 512, .shared_size = 512}}},
    {0},
};
// clang-format on

const hx_family hx_family_qwen35 = {types, shapes, derive_keys, locate};
