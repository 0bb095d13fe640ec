/* Llama and its many relatives, such as Mistral and SmolLM. With experts, it is Mixtral. */
#include "model/blocks.h"

static void run_layer(hx_pass *pass, const hx_layer *layer) {
    hx_grouped_query_attention(pass, &layer->attention);
    hx_dense_or_experts(pass, &layer->feed_forward);
}

// clang-format off
static const hx_tensor_row TENSORS[] = {
    HX_MODEL_TENSORS,
    {HX_ATTN_NORM}, HX_QKV_TENSORS(NULL), {HX_ATTN_OUTPUT},
    {HX_FFN_NORM}, HX_DENSE_TENSORS(hx_is_dense), HX_EXPERT_TENSORS(hx_is_moe),
    {0},
};

const hx_architecture hx_llama = {"llama", hx_plain_keys, TENSORS, run_layer, HX_ROPE_INTERLEAVED};
// clang-format on
