/* The dense Qwens. Qwen2 and Qwen2.5 are Llama with NeoX pairs, and with biases on Q, K and V.
 * Qwen3 has QK-norm in their place: an RMSNorm on every query and key head before RoPE. */
#include "model/blocks.h"

static void run_layer(hx_pass *pass, const hx_layer *layer) {
    hx_grouped_query_attention(pass, &layer->attention);
    hx_gated_feed_forward(pass, &layer->feed_forward);
}

// clang-format off
static const hx_tensor_row QWEN2[] = {
    HX_MODEL_TENSORS,
    {HX_ATTN_NORM}, HX_QKV_TENSORS(NULL), {HX_ATTN_OUTPUT},
    {HX_FFN_NORM}, HX_DENSE_TENSORS(NULL),
    {0},
};

static const hx_tensor_row QWEN3[] = {
    HX_MODEL_TENSORS,
    {HX_ATTN_NORM}, HX_QKV_TENSORS(NULL),
    {HX_ATTN_Q_NORM}, {HX_ATTN_K_NORM}, {HX_ATTN_OUTPUT},
    {HX_FFN_NORM}, HX_DENSE_TENSORS(NULL),
    {0},
};

const hx_architecture hx_qwen2 = {"qwen2", hx_plain_keys, QWEN2, run_layer, HX_ROPE_NEOX};
const hx_architecture hx_qwen3 = {"qwen3", hx_plain_keys, QWEN3, run_layer, HX_ROPE_NEOX};
// clang-format on
