/* Qwen3 with a mixture of experts in every layer. MiniMax-M2 has the same layer and tensors, but it
 * routes by the sigmoid, and its QK-norm spans all heads at once. */
#include "model/blocks.h"

static void run_layer(hx_pass *pass, const hx_layer *layer) {
    hx_grouped_query_attention(pass, &layer->attention);
    hx_mixture_of_experts(pass, &layer->feed_forward);
}

// clang-format off
static const hx_tensor_row TENSORS[] = {
    HX_MODEL_TENSORS,
    {HX_ATTN_NORM}, HX_QKV_TENSORS(NULL),
    {HX_ATTN_Q_NORM}, {HX_ATTN_K_NORM}, {HX_ATTN_OUTPUT},
    {HX_FFN_NORM}, HX_EXPERT_TENSORS(NULL),
    {0},
};

const hx_architecture hx_qwen3moe = {"qwen3moe", hx_plain_keys, TENSORS, run_layer, HX_ROPE_NEOX};

static const hx_key_row MINIMAX_KEYS[] = {
    HX_COMMON_KEYS, HX_UNIFORM_KEYS, {HX_KEY(gating)}, {HX_KEY(routed_scale)},
    {0},
};

const hx_architecture hx_minimax_m2 = {"minimax-m2", MINIMAX_KEYS, TENSORS, run_layer, HX_ROPE_NEOX,
    .has_whole_qk_norm = true, .amend = hx_settle_sigmoid_routing};
// clang-format on
