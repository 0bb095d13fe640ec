/* gpt-oss: attention with sinks, a sliding window in every other layer, and clamped experts. */
#include "model/blocks.h"

static void run_layer(hx_pass *pass, const hx_layer *layer) {
    hx_grouped_query_attention(pass, &layer->attention);
    hx_mixture_of_experts(pass, &layer->feed_forward);
}

// clang-format off
static const hx_tensor_row TENSORS[] = {
    HX_MODEL_TENSORS,
    {HX_ATTN_NORM}, HX_QKV_TENSORS(NULL), {HX_ATTN_OUTPUT}, {HX_ATTN_SINKS},
    {HX_FFN_NORM, .named_as = HX_POST_ATTN_NORM}, {HX_ROUTER, .source = "mlp.router.weight"},
    HX_EXPERT_TENSORS_FROM(NULL, "mlp.experts.gate_up_proj", "mlp.experts.gate_up_proj",
                           "mlp.experts.down_proj"),
    {0},
};

const hx_architecture hx_gpt_oss = {"gpt-oss", hx_plain_keys, TENSORS, run_layer, HX_ROPE_NEOX,
    .activation = HX_ACTIVATION_CLAMPED_SILU, .has_swa = true, .has_unrounded_yarn = true};
// clang-format on
