/* What Qwen4 takes over from Qwen3.5. */
#ifndef HX_MODEL_QWEN35_H
#define HX_MODEL_QWEN35_H

#include "model/blocks.h"

void hx_delta_net_or_attention(hx_pass *pass, const hx_layer *layer); /* as loaded */

// clang-format off
#define HX_QWEN35_SIZE_KEYS \
    HX_UNIFORM_KEYS, {HX_KEY(shared_size), hx_has_experts}, \
    {HX_KEY(full_interval)}, {HX_KEY(delta_taps)}, {HX_KEY(delta_head_size)}, \
    {HX_KEY(delta_key_heads)}, {HX_KEY(delta_value_heads)}, {HX_KEY(delta_inner_size)}

#define HX_QWEN35_ATTENTION_TENSORS \
    HX_QKV_TENSORS(hx_owns_kv), \
    {HX_ATTN_Q_NORM, hx_owns_kv}, {HX_ATTN_K_NORM, hx_owns_kv}, {HX_ATTN_OUTPUT, hx_owns_kv}

#define HX_DELTA_RULE_TENSORS \
    {HX_SSM_CONV, hx_is_recurrent}, {HX_SSM_A, hx_is_recurrent}, {HX_SSM_DT, hx_is_recurrent}, \
    {HX_SSM_NORM, hx_is_recurrent}, {HX_SSM_OUT, hx_is_recurrent}

#define HX_QWEN35_EXPERT_TENSORS(when) \
    HX_EXPERT_TENSORS(when), \
    {HX_GATE_SHEXP, when, "mlp.shared_expert.gate_proj.weight"}, \
    {HX_UP_SHEXP, when, "mlp.shared_expert.up_proj.weight"}, \
    {HX_DOWN_SHEXP, when, "mlp.shared_expert.down_proj.weight"}, \
    {HX_ROUTER_SHEXP, when}
// clang-format on

#endif
