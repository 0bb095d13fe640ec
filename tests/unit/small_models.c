#include "small_models.h"

#include <stdlib.h>
#include <unistd.h>

#include "convert/family.h"
#include "convert/synthetic.h"

// clang-format off
#define SMALL .hidden_size = HIDDEN_SIZE, .vocabulary = VOCABULARY, .heads = 2, .kv_heads = 1, \
    .key_length = 16, .intermediate_size = 8, .context = 1 << 20, .norm_epsilon = 1e-6

static const hx_blueprint BLUEPRINTS[SMALL_FILES] = {
    [PLAIN] = {&hx_family_llama, {&hx_llama, .blocks = 2, SMALL}},
    [LATENT] = {&hx_family_deepseek, {&hx_deepseek2, .blocks = 2, SMALL, .rotary_dim = 8,
        .kv_rank = 16, .mla_key_length = 16, .mla_value_length = 8,
        .experts = 2, .experts_used = 1}},
    [RECURRENT] = {&hx_family_qwen35, {&hx_qwen35, .blocks = 3, SMALL, .full_interval = 2,
        .delta_key_heads = 1, .delta_value_heads = 2, .delta_head_size = 16, .delta_taps = 4}},
    [WINDOWED] = {&hx_family_gpt_oss, {&hx_gpt_oss, .blocks = 2, SMALL, .window = WINDOW,
        .experts = 2, .experts_used = 1}, .has_bias = {[HX_ROUTER] = true, [HX_UP_EXPS] = true}},
    [SHARED_KV] = {&hx_family_gemma4, {&hx_gemma4, .blocks = 4, SMALL, .full_interval = 2,
        .window = WINDOW, .swa_key_length = 8, .swa_rope_base = 1e3, .shared_kv_layers = 2,
        .layer_input_size = 8, .has[HX_ATTN_V] = true}, .swa_kv_heads = 2},
    [SPARSE] = {&hx_family_qwen4, {&hx_qwen4exp, .blocks = 3, SMALL, .full_interval = 2,
        .delta_key_heads = 1, .delta_value_heads = 2, .delta_head_size = 16, .delta_taps = 4,
        .streams = 2, .mixer_rank = 4, .index_heads = 2, .index_size = 32, .index_tokens = 68,
        .block_size = 4, .ngram_size = 3, .heads_per_ngram = 1, .ngram_taps = 3,
        .layer_input_size = 4, .ngram.end_token = 7}},
    [LOOPED] = {&hx_family_inkling, {&hx_inkling2_loop, .blocks = 3, SMALL, .full_interval = 2,
        .window = WINDOW, .experts = 2, .experts_used = 1, .expert_size = 8, .routed_scale = 1,
        .gate_cap = 4, .up_cap = 25, .conv_taps = 4, .bias_rank = 16, .bias_extent = 8,
        .qk_clip = 4, .bias_clip = 4, .log_from = 8, .log_gain = 0.1, .depth_block = 1,
        .loop_start = 1, .loop_end = 2, .passes = 2, .gate_rank = 4}},
    [ASSISTANT] = {&hx_family_gemma4, {&hx_gemma4_assistant, .blocks = 2, SMALL, .full_interval = 2,
        .window = WINDOW, .swa_key_length = 8, .swa_rope_base = 1e3, .trunk_size = HIDDEN_SIZE},
        .swa_kv_heads = 2},
};
// clang-format on

hx_model *small_models[SMALL_FILES];

hx_status small_model_open(int kind, int64_t layers, hx_model **model) {
    char path[] = "/tmp/hexpert-small-XXXXXX";
    close(mkstemp(path));
    const hx_convert_options options = {.mix = "f32", .threads = 1};
    hx_blueprint blueprint = BLUEPRINTS[kind == FEWER_TOKENS ? PLAIN : kind];
    blueprint.h.vocabulary -= kind == FEWER_TOKENS;
    blueprint.h.blocks = layers ? layers : blueprint.h.blocks;
    hx_blueprint_add_head(&blueprint);
    hx_status status = hx_synthesize_blueprint(&blueprint, NULL, path, &options);
    status = status == HX_OK ? hx_model_open(path, model) : status;
    unlink(path);
    return status;
}

int small_models_set_up(void **state) {
    (void)state;
    hx_status status = HX_OK;
    for (int kind = 0; kind < SMALL_FILES && status == HX_OK; kind++) {
        status = small_model_open(kind, 0, &small_models[kind]);
    }
    return (int)status;
}

int small_models_tear_down(void **state) {
    (void)state;
    for (int kind = 0; kind < SMALL_FILES; kind++) {
        hx_model_close(small_models[kind]);
    }
    return 0;
}
