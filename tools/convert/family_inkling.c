/* Inkling 2's language models. A blueprint's `h.full_interval` is no key, and gives the pattern of
 * windows. */
#include <stdio.h>

#include "convert/family.h"

static bool is_listed(const json_t *numbers, int64_t number) {
    for (size_t i = 0; i < json_array_size(numbers); i++) {
        int64_t entry = 0;
        if (hx_json_whole(json_array_get(numbers, i), number, number, &entry)) {
            return true;
        }
    }
    return false;
}

static bool has_window(hx_settings config, int64_t layer) {
    const json_t *types = hx_setting(config, "layer_types");
    const json_t *local = hx_setting(config, "local_layer_ids");
    const char *type = json_string_value(json_array_get(types, (size_t)layer));
    if (types) {
        return type && strcmp(type, "hybrid_sliding") == 0;
    }
    return local ? is_listed(local, layer) : (layer + 1) % 6 != 0;
}

static void read_windows(hx_settings config, hx_hparams *h) {
    const char *window = hx_setting_name(config, "sliding_window_size", "sliding_window");
    h->window = hx_setting_count(config, window, 1024, INT32_MAX);
    h->full_interval = 1;
    while (h->full_interval <= h->blocks && has_window(config, h->full_interval - 1)) {
        h->full_interval++;
    }
    for (int64_t layer = 0; layer < h->blocks; layer++) {
        hx_refuse_if(config, has_window(config, layer) == ((layer + 1) % h->full_interval == 0),
                     "full attention at uneven intervals");
    }
    const int64_t heads = hx_setting_count(config, "swa_num_attention_heads", h->heads, INT32_MAX);
    const int64_t kv_heads =
        hx_setting_count(config, "swa_num_key_value_heads", h->kv_heads, INT32_MAX);
    const int64_t size = hx_setting_count(config, "swa_head_dim", h->key_length, INT32_MAX);
    hx_refuse_if(config, heads != h->heads || kv_heads != h->kv_heads || size != h->key_length,
                 "other heads in the layers with a window");
}

static void read_attention(hx_settings config, hx_hparams *h, int64_t default_log_from) {
    const char *taps = hx_setting_name(config, "conv_kernel_size", "sconv_kernel_size");
    h->conv_taps = hx_setting_count(config, taps, 4, INT32_MAX);
    h->bias_rank = hx_setting_count(config, "d_rel", 16, INT32_MAX);
    h->bias_extent = hx_setting_count(config, "rel_extent", 1024, INT32_MAX);
    h->qk_clip = hx_setting_positive(config, "qk_l2_clip_threshold", 22.627416997969522);
    h->bias_clip = hx_setting_positive(config, "rel_l2_clip_threshold", 8);
    h->log_from = hx_setting_count(config, "log_scaling_n_floor", default_log_from, INT32_MAX);
    const char *gain = "log_scaling_alpha";
    h->log_gain = hx_setting_is_zero(config, gain) ? 0 : hx_setting_positive(config, gain, 0.1);
}

static void read_experts(hx_settings config, hx_blueprint *model) {
    hx_hparams *h = &model->h;
    hx_read_expert_settings(config, model);
    const char *size = hx_setting_name(config, "moe_intermediate_size", "intermediate_size");
    h->expert_size = hx_setting_count(config, size, HX_REQUIRED, HX_MAX_SIZE);
    const char *scale = hx_setting_name(config, "route_scale", "routed_scaling_factor");
    h->routed_scale = hx_setting_positive(config, scale, 8);
    h->gate_cap = hx_setting_positive(config, "mlp_gate_softcap", 4);
    h->up_cap = hx_setting_positive(config, "mlp_up_softcap", 25);
    h->has[HX_SELECTION_BIAS] = hx_setting_flag(config, "use_gate_bias", true);
    hx_refuse_if(config, strcmp(hx_setting_text(config, "scoring_func", "sigmoid"), "sigmoid") != 0,
                 "a scoring_func other than sigmoid");
}

/* These would change the arithmetic, and leave no trace in the tensors. */
static void refuse_variants(hx_settings config) {
    hx_refuse_if(config, !hx_setting_flag(config, "use_value_norm_no_gamma", true),
                 "use_value_norm_no_gamma false");
    hx_refuse_if(config, !hx_setting_flag(config, "attn_res_normalize_values", true),
                 "attn_res_normalize_values false");
    static const char *const OFF[] = {"pre_norm_pre_affine", "final_norm_pre_affine"};
    for (size_t i = 0; i < HX_COUNT_OF(OFF); i++) {
        hx_refuse_if(config, hx_setting_flag(config, OFF[i], false), OFF[i]);
    }
}

static void read_blocks(hx_settings config, hx_blueprint *model, int64_t default_log_from) {
    hx_hparams *h = &model->h;
    h->used_vocabulary =
        hx_setting_count(config, "unpadded_vocab_size", h->vocabulary, h->vocabulary);
    h->logit_cap = hx_setting_positive(config, "final_logit_softcapping", 30);
    h->depth_block = hx_setting_count(config, "n_layers_per_attn_res_block", 6, HX_MAX_LAYERS);
    read_windows(config, h);
    read_attention(config, h, default_log_from);
    read_experts(config, model);
    refuse_variants(config);
}

static void read_plain(hx_settings config, hx_blueprint *model) {
    read_blocks(config, model, 128000);
}

static int64_t loop_setting(hx_settings config, const char *key, const char *flat_key,
                            int64_t fallback) {
    return hx_setting_count(hx_setting_group(config, "loop_config"), key,
                            hx_setting_count(config, flat_key, fallback, INT32_MAX), INT32_MAX);
}

static void read_looped(hx_settings config, hx_blueprint *model) {
    hx_hparams *h = &model->h;
    read_blocks(config, model, 8192);
    h->loop_start = loop_setting(config, "core_start", "loop_layer_index_start", 6);
    h->loop_end = loop_setting(config, "core_end", "loop_layer_index_end", 18);
    hx_refuse_if(config, h->loop_end > h->blocks, "a loop that ends after the last layer");
    h->passes = loop_setting(config, "num_passes", "loop_num_passes", 3);
    h->gate_rank = loop_setting(config, "gate_rank", "loop_gate_rank", 64);
}

/* A shape that is cut short loses the end of its loop, or all of it. */
static void derive_keys(const hx_blueprint *model, hx_hparams *h) {
    (void)model;
    h->is_swa = (h->layer + 1) % h->full_interval != 0;
    h->intermediate_size = h->expert_size;
    if (h->blocks > 0 && h->loop_end > h->blocks) {
        h->loop_end = h->blocks / h->depth_block * h->depth_block;
        h->architecture = h->loop_end > h->loop_start ? h->architecture : &hx_inkling2;
    }
}

/* ---- Tensors -------------------------------------------------------------------------------- */

/* A full layer's taps are stored by lag, so the last is the first. */
static void locate_taps(const hx_hparams *h, hx_file_tensor *tensor) {
    const int64_t taps = tensor->shape[0], columns = tensor->shape[1];
    if (h->is_swa || (tensor->id != HX_K_CONV && tensor->id != HX_V_CONV)) {
        tensor->sources[0] = (hx_source){tensor->sources[0].name, {columns, 1, taps}};
        return;
    }
    tensor->sources[0] =
        (hx_source){tensor->id == HX_K_CONV ? "attn.k_sconv.static_w" : "attn.v_sconv.static_w",
                    {taps, columns},
                    .first = (taps - 1) * columns,
                    .steps = {-columns, 1}};
}

/* The queries over depth are stored apart from their layers. Those of a layer's messages are two
 * rows of each of two tensors: for Q and the experts, and for K and V. */
static void locate_queries(const hx_hparams *h, hx_file_tensor *tensor) {
    const int64_t width = tensor->shape[0];
    hx_source *source = &tensor->sources[0];
    if (tensor->id == HX_MESSAGE_QUERIES) {
        tensor->source_prefix = (hx_name){"model.llm.middle_cycle_cross_pass_"};
        *source = (hx_source){"queries",
                              {2 * (h->loop_end - h->loop_start), width},
                              .first = 2 * (h->layer - h->loop_start) * width,
                              .middle_rows = "kv_queries"};
        return;
    }
    const bool is_of_attention = tensor->id == HX_ATTN_QUERIES;
    snprintf(tensor->source_prefix.text, sizeof(hx_name), "model.llm.attn_res.%s_queries.%d",
             is_of_attention ? "attn" : "mlp", (int)h->layer - is_of_attention);
    source->shape[0] = tensor->shape[1] == 1 ? width : 0;
}

static void locate(const hx_blueprint *model, const hx_hparams *h, hx_file_tensor *tensor) {
    (void)model;
    if (h->layer >= 0) {
        snprintf(tensor->source_prefix.text, sizeof(hx_name), "model.llm.layers.%d.",
                 (int)h->layer);
    }
    if (tensor->role == HX_ROLE_CONVOLUTION) {
        locate_taps(h, tensor);
    } else if (tensor->id == HX_BIAS_PROFILES) {
        const int64_t extent = tensor->shape[1];
        tensor->sources[0] =
            (hx_source){tensor->sources[0].name, {tensor->shape[0], extent}, .steps = {extent, 1}};
    } else if (tensor->id == HX_GATE_UP_EXPS) { /* their rows take turns */
        tensor->row_order = (hx_reordering){0, h->expert_size, 2, 1};
    } else if (tensor->id == HX_ATTN_QUERIES || tensor->id == HX_FFN_QUERY ||
               tensor->id == HX_MESSAGE_QUERIES) {
        locate_queries(h, tensor);
    }
}

static const hx_model_type types[] = {
    {"inkling2_text", &hx_inkling2, read_plain, 128, 0, 1e-6},
    {"inkling2", &hx_inkling2, read_plain, 128, 0, 1e-6},
    {"inkling2_loop_text", &hx_inkling2_loop, read_looped, 128, 0, 1e-6},
    {"inkling2_loop", &hx_inkling2_loop, read_looped, 128, 0, 1e-6},
    {0},
};

// clang-format off
#define INKLING_KEYS .vocabulary = 201024, .used_vocabulary = 200058, .context = 1048576, \
        .norm_epsilon = 1e-6, .logit_cap = 30, .depth_block = 6, .conv_taps = 4, \
        .kv_heads = 8, .key_length = 128, .window = 1024, .full_interval = 6, \
        .bias_rank = 16, .bias_extent = 1024, .qk_clip = 22.627417, .bias_clip = 8, \
        .log_gain = 0.1, .experts_used = 8, .routed_scale = 8, .gate_cap = 4, .up_cap = 25, \
        .has[HX_SELECTION_BIAS] = true

static const hx_named_shape shapes[] = {
    {"inkling-2-mini", {&hx_family_inkling, .h = {&hx_inkling2_loop, INKLING_KEYS,
        .blocks = 24, .hidden_size = 2304, .heads = 24, .log_from = 8192,
        .experts = 128, .expert_size = 1152,
        .loop_start = 6, .loop_end = 18, .passes = 3, .gate_rank = 64}}},
    {"inkling-2-small", {&hx_family_inkling, .h = {&hx_inkling2, INKLING_KEYS,
        .blocks = 48, .hidden_size = 4608, .heads = 48, .log_from = 128000,
        .experts = 384, .expert_size = 2304}}},
    {0},
};
// clang-format on

const hx_family hx_family_inkling = {types, shapes, derive_keys, locate};
