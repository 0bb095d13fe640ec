/* Qwen3.5 and 3.6: Gated DeltaNet, with gated attention in every fourth layer. The feed-forward
 * block is dense, or has experts beside a shared one with a gate of its own. Their RoPE has three
 * axes for images (M-RoPE), which all agree in a text. Qwen3-Next came before them, with the same
 * blocks and with DeltaNet's projections packed key head by key head. */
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
#define SIZE_KEYS \
    HX_UNIFORM_KEYS, {HX_KEY(shared_size), hx_has_experts}, \
    {HX_KEY(full_interval)}, {HX_KEY(delta_taps)}, {HX_KEY(delta_head_size)}, \
    {HX_KEY(delta_key_heads)}, {HX_KEY(delta_value_heads)}, {HX_KEY(delta_inner_size)}

#define ATTENTION_TENSORS \
    HX_QKV_TENSORS(hx_owns_kv), \
    {HX_ATTN_Q_NORM, hx_owns_kv}, {HX_ATTN_K_NORM, hx_owns_kv}, {HX_ATTN_OUTPUT, hx_owns_kv}

#define DELTA_RULE_TENSORS \
    {HX_SSM_CONV, hx_is_recurrent}, {HX_SSM_A, hx_is_recurrent}, {HX_SSM_DT, hx_is_recurrent}, \
    {HX_SSM_NORM, hx_is_recurrent}, {HX_SSM_OUT, hx_is_recurrent}

#define QWEN35_TENSORS \
    HX_MODEL_TENSORS, {HX_ATTN_NORM}, ATTENTION_TENSORS, \
    {HX_ATTN_QKV, hx_is_recurrent}, {HX_SSM_GATE, hx_is_recurrent}, \
    {HX_SSM_ALPHA, hx_is_recurrent}, {HX_SSM_BETA, hx_is_recurrent}, DELTA_RULE_TENSORS, \
    HX_MTP_TENSORS, {HX_FFN_NORM, .named_as = HX_POST_ATTN_NORM}

#define EXPERT_TENSORS \
    HX_EXPERT_TENSORS(NULL), \
    {HX_GATE_SHEXP, .source = "mlp.shared_expert.gate_proj.weight"}, \
    {HX_UP_SHEXP, .source = "mlp.shared_expert.up_proj.weight"}, \
    {HX_DOWN_SHEXP, .source = "mlp.shared_expert.down_proj.weight"}, \
    {HX_ROUTER_SHEXP}

static const hx_key_row KEYS[] = {HX_COMMON_KEYS, {HX_KEY(mrope_pairs)}, SIZE_KEYS, {0}};
static const hx_tensor_row DENSE_TENSORS[] = {QWEN35_TENSORS, HX_DENSE_TENSORS(NULL), {0}};
static const hx_tensor_row MOE_TENSORS[] = {QWEN35_TENSORS, EXPERT_TENSORS, {0}};

static const hx_key_row NEXT_KEYS[] = {HX_COMMON_KEYS, SIZE_KEYS, {0}};
static const hx_tensor_row NEXT_TENSORS[] = {
    HX_MODEL_TENSORS, {HX_ATTN_NORM}, ATTENTION_TENSORS,
    {HX_SSM_IN, hx_is_recurrent, .is_optional = true}, /* in early files */
    {HX_ATTN_QKV, hx_is_recurrent, .unless = HX_SSM_IN},
    {HX_SSM_GATE, hx_is_recurrent, .unless = HX_SSM_IN},
    {HX_SSM_BETA_ALPHA, hx_is_recurrent}, DELTA_RULE_TENSORS,
    {HX_FFN_NORM, .named_as = HX_POST_ATTN_NORM}, EXPERT_TENSORS,
    {0},
};

const hx_architecture hx_qwen35 = {"qwen35", KEYS, DENSE_TENSORS, run_layer, HX_ROPE_NEOX,
    .has_attention_gate = true, .has_cycling_key_heads = true};
const hx_architecture hx_qwen35moe = {"qwen35moe", KEYS, MOE_TENSORS, run_layer, HX_ROPE_NEOX,
    .has_attention_gate = true, .has_cycling_key_heads = true};
const hx_architecture hx_qwen3next = {"qwen3next", NEXT_KEYS, NEXT_TENSORS, run_layer, HX_ROPE_NEOX,
    .has_attention_gate = true};
// clang-format on
