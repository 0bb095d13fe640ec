/* Granite MoE: Mixtral with four constant multipliers. */
#include "model/blocks.h"

static void run_layer(hx_pass *pass, const hx_layer *layer) {
    hx_grouped_query_attention(pass, &layer->attention);
    hx_mixture_of_experts(pass, &layer->feed_forward);
}

// clang-format off
static const hx_key_row KEYS[] = {
    HX_COMMON_KEYS, HX_UNIFORM_KEYS,
    {HX_KEY(embedding_scale)}, {HX_KEY(residual_scale)}, {HX_KEY(attention_scale)},
    {HX_KEY(logit_divisor)},
    {0},
};

static const hx_tensor_row TENSORS[] = {
    HX_MODEL_TENSORS,
    {HX_ATTN_NORM}, HX_QKV_TENSORS(NULL), {HX_ATTN_OUTPUT},
    {HX_FFN_NORM}, HX_EXPERT_TENSORS(NULL),
    {0},
};

const hx_architecture hx_granitemoe = {"granitemoe", KEYS, TENSORS, run_layer, HX_ROPE_INTERLEAVED};
// clang-format on
