/* GLM-4.5, 4.5-Air, 4.6 and 4.7: DeepSeek V3's experts after grouped-query attention with
 * partial RoPE. The larger models have QK-norm. */
#include "model/blocks.h"

// clang-format off
static const hx_key_row KEYS[] = {
    HX_COMMON_KEYS,
    {HX_KEY(intermediate_size)}, {HX_KEY(kv_heads)}, {HX_KEY(key_length)}, {HX_KEY(value_length)},
    HX_DEEPSEEK_MOE_KEYS,
    {0},
};

static const hx_tensor_row TENSORS[] = {
    HX_MODEL_TENSORS,
    {HX_ATTN_NORM}, HX_QKV_TENSORS(NULL),
    {HX_ATTN_Q_NORM, .is_optional = true}, {HX_ATTN_K_NORM, .is_optional = true}, {HX_ATTN_OUTPUT},
    {HX_FFN_NORM, .named_as = HX_POST_ATTN_NORM}, HX_DEEPSEEK_MOE_TENSORS,
    HX_MTP_TENSORS,
    {0},
};

const hx_architecture hx_glm4moe = {"glm4moe", KEYS, TENSORS, hx_llama_layer, HX_ROPE_NEOX,
    .amend = hx_settle_sigmoid_routing};
// clang-format on
