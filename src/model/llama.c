/* Llama and its many relatives, such as Mistral and SmolLM. With experts, it is Mixtral.
 * Ministral 3 and Devstral 2 also scale their queries by the position. */
#include <math.h>

#include "model/blocks.h"

void hx_llama_layer(hx_pass *pass, const hx_layer *layer) {
    hx_grouped_query_attention(pass, &layer->attention);
    hx_dense_or_experts(pass, &layer->feed_forward);
}

/* Its log multiplier weighs the divisor of YaRN's magnitude, where DeepSeek's scales the scores. */
static hx_status amend_mistral3(hx_hparams *h) {
    HX_CHECK_KEY(h, HX_KEY(temperature_scale), h->temperature_scale == 0 || hx_has_yarn(h),
                 "that needs YaRN's original context, and %s is not yarn",
                 HX_KEY_NAME(rope_scaling));
    if (h->yarn_magnitude == 0 && h->yarn_log_multiplier != 0) {
        const double growth = 0.1 * log(fmax(h->rope_factor, 1));
        h->yarn_magnitude = (1 + growth) / (1 + h->yarn_log_multiplier * growth);
    }
    h->yarn_log_multiplier = 0;
    return HX_OK;
}

// clang-format off
static const hx_tensor_row TENSORS[] = {
    HX_MODEL_TENSORS,
    {HX_ATTN_NORM}, HX_QKV_TENSORS(NULL), {HX_ATTN_OUTPUT},
    {HX_FFN_NORM}, HX_DENSE_TENSORS(hx_is_dense), HX_EXPERT_TENSORS(hx_is_moe),
    {0},
};

const hx_architecture hx_llama = {"llama", hx_plain_keys, TENSORS, hx_llama_layer,
    HX_ROPE_INTERLEAVED};

static const hx_key_row MISTRAL3_KEYS[] = {
    HX_COMMON_KEYS, HX_UNIFORM_KEYS,
    {HX_KEY(temperature_scale)}, {HX_KEY(yarn_log_multiplier), hx_has_yarn},
    {0},
};

const hx_architecture hx_mistral3 = {"mistral3", MISTRAL3_KEYS, TENSORS, hx_llama_layer,
    HX_ROPE_INTERLEAVED, .amend = amend_mistral3};
// clang-format on
