/* Qwen3.5 and 3.6: Gated DeltaNet, with gated attention in every fourth layer. The feed-forward
 * block is dense, or has experts beside a shared one with a gate of its own. Their RoPE has three
 * axes for images (M-RoPE), which all agree in a text. Qwen3-Next came before them, with the same
 * blocks and with DeltaNet's projections packed key head by key head. */
#include "model/qwen35.h"

void hx_delta_net_or_attention(hx_pass *pass, const hx_layer *layer) {
    if (layer->cache.kind == HX_CACHE_RECURRENT) {
        hx_gated_delta_net(pass, &layer->delta_net);
    } else {
        hx_grouped_query_attention(pass, &layer->attention);
    }
}

static void run_layer(hx_pass *pass, const hx_layer *layer) {
    hx_delta_net_or_attention(pass, layer);
    hx_dense_or_experts(pass, &layer->feed_forward);
}

// clang-format off
#define QWEN35_TENSORS \
    HX_MODEL_TENSORS, {HX_ATTN_NORM}, HX_QWEN35_ATTENTION_TENSORS, \
    {HX_ATTN_QKV, hx_is_recurrent}, {HX_ATTN_GATE, hx_is_recurrent}, \
    {HX_SSM_ALPHA, hx_is_recurrent}, {HX_SSM_BETA, hx_is_recurrent}, HX_DELTA_RULE_TENSORS, \
    HX_MTP_TENSORS, {HX_FFN_NORM, .named_as = HX_POST_ATTN_NORM}

static const hx_key_row KEYS[] = {HX_COMMON_KEYS, {HX_KEY(mrope_pairs)}, HX_QWEN35_SIZE_KEYS, {0}};
static const hx_tensor_row DENSE_TENSORS[] = {QWEN35_TENSORS, HX_DENSE_TENSORS(NULL), {0}};
static const hx_tensor_row MOE_TENSORS[] = {QWEN35_TENSORS, HX_QWEN35_EXPERT_TENSORS(NULL), {0}};

static const hx_key_row NEXT_KEYS[] = {HX_COMMON_KEYS, HX_QWEN35_SIZE_KEYS, {0}};
static const hx_tensor_row NEXT_TENSORS[] = {
    HX_MODEL_TENSORS, {HX_ATTN_NORM}, HX_QWEN35_ATTENTION_TENSORS,
    {HX_SSM_IN, hx_is_recurrent, .is_optional = true}, /* in early files */
    {HX_ATTN_QKV, hx_is_recurrent, .unless = HX_SSM_IN},
    {HX_ATTN_GATE, hx_is_recurrent, .unless = HX_SSM_IN},
    {HX_SSM_BETA_ALPHA, hx_is_recurrent}, HX_DELTA_RULE_TENSORS,
    {HX_FFN_NORM, .named_as = HX_POST_ATTN_NORM}, HX_QWEN35_EXPERT_TENSORS(NULL),
    {0},
};

const hx_architecture hx_qwen35 = {"qwen35", KEYS, DENSE_TENSORS, run_layer, HX_ROPE_NEOX,
    .has_attention_gate = true, .has_cycling_key_heads = true};
const hx_architecture hx_qwen35moe = {"qwen35moe", KEYS, MOE_TENSORS, run_layer, HX_ROPE_NEOX,
    .has_attention_gate = true, .has_cycling_key_heads = true};
const hx_architecture hx_qwen3next = {"qwen3next", NEXT_KEYS, NEXT_TENSORS, run_layer, HX_ROPE_NEOX,
    .has_attention_gate = true};
// clang-format on
