/* Qwen3.5 and 3.6: Gated DeltaNet, with gated attention in every fourth layer. The feed-forward
 * block is dense, or has experts beside a shared one with a gate of its own. Their RoPE has three
 * axes for images (M-RoPE), which all agree in a text. */
#include "model/blocks.h"

static void run_layer(hx_pass *pass, const hx_layer *layer) {
    if (layer->cache.kind == HX_CACHE_RECURRENT) {
        hx_gated_delta_net(pass, &layer->delta_net);
    } else {
        hx_grouped_query_attention(pass, &layer->attention);
    }
    hx_dense_or_experts(pass, &layer->feed_forward);
}

// clang-format off
static const hx_key_row KEYS[] = {
    HX_COMMON_KEYS, {HX_KEY(mrope_pairs)}, HX_UNIFORM_KEYS, {HX_KEY(shared_size), hx_has_experts},
    {HX_KEY(full_interval)}, {HX_KEY(delta_taps)}, {HX_KEY(delta_head_size)},
    {HX_KEY(delta_key_heads)}, {HX_KEY(delta_value_heads)}, {HX_KEY(delta_inner_size)},
    {0},
};

#define MIXER_TENSORS \
    HX_MODEL_TENSORS, {HX_ATTN_NORM}, \
    HX_QKV_TENSORS(hx_owns_kv), \
    {HX_ATTN_Q_NORM, hx_owns_kv}, {HX_ATTN_K_NORM, hx_owns_kv}, {HX_ATTN_OUTPUT, hx_owns_kv}, \
    HX_DELTA_NET_TENSORS(hx_is_recurrent), HX_MTP_TENSORS, \
    {HX_FFN_NORM, .named_as = HX_POST_ATTN_NORM}

static const hx_tensor_row DENSE_TENSORS[] = {MIXER_TENSORS, HX_DENSE_TENSORS(NULL), {0}};

static const hx_tensor_row MOE_TENSORS[] = {
    MIXER_TENSORS,
    HX_EXPERT_TENSORS(NULL),
    {HX_GATE_SHEXP, .source = "mlp.shared_expert.gate_proj.weight"},
    {HX_UP_SHEXP, .source = "mlp.shared_expert.up_proj.weight"},
    {HX_DOWN_SHEXP, .source = "mlp.shared_expert.down_proj.weight"},
    {HX_ROUTER_SHEXP},
    {0},
};

const hx_architecture hx_qwen35 = {"qwen35", KEYS, DENSE_TENSORS, run_layer, HX_ROPE_NEOX,
    .has_attention_gate = true};
const hx_architecture hx_qwen35moe = {"qwen35moe", KEYS, MOE_TENSORS, run_layer, HX_ROPE_NEOX,
    .has_attention_gate = true};
// clang-format on
