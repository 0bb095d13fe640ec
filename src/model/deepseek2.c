/* DeepSeek V2, V3 and R1, Kimi K2 and GLM-4.7-Flash: multi-head latent attention, and after a few
 * dense layers many small experts beside some that all tokens share. */
#include "model/blocks.h"

static void run_layer(hx_pass *pass, const hx_layer *layer) {
    hx_latent_attention(pass, &layer->latent);
    hx_dense_or_experts(pass, &layer->feed_forward);
}

static hx_status amend(hx_hparams *h) {
    /* Early files of GLM-4.7-Flash leave the function out, but only the sigmoid has a bias. */
    if (h->gating == 0 && hx_find_tensor(h->file, HX_SELECTION_BIAS, h->layers - 1)) {
        h->gating = HX_GATING_SIGMOID;
    }
    HX_CHECK_KEY(h, HX_KEY(temperature_scale), h->temperature_scale == 0,
                 "hexpert supports only 0");
    return hx_check_key_range(h, HX_KEY(experts), 1, 0, HX_MAX_SCORED_EXPERTS);
}

static bool has_q_latent(const hx_hparams *h) {
    return h->q_rank > 0;
}

static bool has_plain_q(const hx_hparams *h) {
    return h->q_rank == 0;
}

// clang-format off
static const hx_key_row KEYS[] = {
    HX_COMMON_KEYS, {HX_KEY(yarn_log_multiplier)}, {HX_KEY(temperature_scale)},
    {HX_KEY(intermediate_size)}, {HX_KEY(kv_heads)}, {HX_KEY(key_length)}, {HX_KEY(value_length)},
    {HX_KEY(mla_key_length)}, {HX_KEY(mla_value_length)},
    {HX_KEY(kv_rank)}, {HX_KEY(q_rank), .keeps_zero = true},
    HX_DEEPSEEK_MOE_KEYS,
    {0},
};

static const hx_tensor_row TENSORS[] = {
    HX_MODEL_TENSORS,
    {HX_ATTN_NORM},
    {HX_ATTN_Q, has_plain_q},
    {HX_ATTN_Q_A, has_q_latent}, {HX_ATTN_Q_A_NORM, has_q_latent}, {HX_ATTN_Q_B, has_q_latent},
    {HX_ATTN_KV_A}, {HX_ATTN_KV_A_NORM},
    {HX_ATTN_KV_B, .is_optional = true},
    {HX_ATTN_K_B, .unless = HX_ATTN_KV_B}, {HX_ATTN_V_B, .unless = HX_ATTN_KV_B},
    {HX_ATTN_OUTPUT},
    {HX_FFN_NORM}, HX_DEEPSEEK_MOE_TENSORS,
    HX_MTP_TENSORS,
    {0},
};

const hx_architecture hx_deepseek2 = {"deepseek2", KEYS, TENSORS, run_layer, HX_ROPE_INTERLEAVED,
    .amend = amend};
// clang-format on
