/* The dimensions of some published models. */
#include <strings.h>

#include "base/common.h"
#include "convert/convert.h"
#include "convert/synthetic.h"

// clang-format off
static const struct {
    const char *name;
    hx_blueprint model;
} shapes[] = {
    {"qwen3-30b-a3b", {
        .architecture = "qwen3moe", .layers = 48, .width = 2048, .vocabulary = 151936,
        .heads = 32, .kv_heads = 4, .head_size = 128, .has_qk_norm = true,
        .hidden_width = 6144, .experts = 128, .experts_used = 8, .expert_width = 768,
        .context = 40960, .rope.base = 1e6, .norm_epsilon = 1e-6}},
    {"qwen3-8b", {
        .architecture = "qwen3", .layers = 36, .width = 4096, .vocabulary = 151936,
        .heads = 32, .kv_heads = 8, .head_size = 128, .has_qk_norm = true,
        .hidden_width = 12288,
        .context = 40960, .rope.base = 1e6, .norm_epsilon = 1e-6}},
    {"qwen3-0.6b", {
        .architecture = "qwen3", .layers = 28, .width = 1024, .vocabulary = 151936,
        .heads = 16, .kv_heads = 8, .head_size = 128, .has_qk_norm = true,
        .hidden_width = 3072, .is_tied = true,
        .context = 40960, .rope.base = 1e6, .norm_epsilon = 1e-6}},
    {"qwen2.5-7b", {
        .architecture = "qwen2", .layers = 28, .width = 3584, .vocabulary = 152064,
        .heads = 28, .kv_heads = 4, .head_size = 128, .has_qkv_bias = true,
        .hidden_width = 18944,
        .context = 32768, .rope.base = 1e6, .norm_epsilon = 1e-6}},
    {"mixtral-8x7b", {
        .architecture = "llama", .layers = 32, .width = 4096, .vocabulary = 32000,
        .heads = 32, .kv_heads = 8, .head_size = 128,
        .hidden_width = 14336, .experts = 8, .experts_used = 2,
        .context = 32768, .rope.base = 1e6, .norm_epsilon = 1e-5}},
    {"granite-3.1-1b-a400m", {
        .architecture = "granitemoe", .layers = 24, .width = 1024, .vocabulary = 49155,
        .heads = 16, .kv_heads = 8, .head_size = 64,
        .hidden_width = 512, .experts = 32, .experts_used = 8, .is_tied = true,
        .context = 131072, .rope.base = 1.5e6, .norm_epsilon = 1e-6,
        .embedding_scale = 12, .residual_scale = 0.22, .attention_scale = 0.015625,
        .logit_divisor = 6}},
    {"smollm2-135m", {
        .architecture = "llama", .layers = 30, .width = 576, .vocabulary = 49152,
        .heads = 9, .kv_heads = 3, .head_size = 64,
        .hidden_width = 1536, .is_tied = true,
        .context = 8192, .rope.base = 1e5, .norm_epsilon = 1e-5}},
};
// clang-format on

const char *hx_shape_name(size_t index) {
    return index < HX_COUNT_OF(shapes) ? shapes[index].name : NULL;
}

const hx_blueprint *hx_shape_find(const char *name) {
    for (size_t i = 0; i < HX_COUNT_OF(shapes); i++) {
        if (strcasecmp(name, shapes[i].name) == 0) {
            return &shapes[i].model;
        }
    }
    return NULL;
}
