/* Gemma 4: most layers have a sliding window, and the rest attend in full with larger heads. Every
 * block stands between two RMSNorms. 26B-A4B has experts beside its dense block; E2B and E4B have
 * per-layer embeddings, and their later layers share the KV cache of earlier ones.
 *
 * Its assistant is a head for multi-token prediction: a few such layers, all of which attend to the
 * KV cache of the model that they draft for. */
#include <math.h>

#include "model/blocks.h"

static void run_layer(hx_pass *pass, const hx_layer *layer) {
    const bool has_input = pass->model->layer_embedding.table;
    hx_grouped_query_attention(pass, &layer->attention);
    hx_normed_feed_forward(pass, &layer->feed_forward, has_input ? 1 : layer->scale);
    if (has_input) {
        hx_add_layer_input(pass, &layer->layer_input, layer->scale);
    }
}

static hx_status amend(hx_hparams *h) {
    h->embedding_scale = sqrtf((float)h->hidden_size);
    h->router_scale = 1 / sqrtf((float)h->hidden_size);
    h->attention_scale = 1;
    return HX_OK;
}

static bool has_inputs(const hx_hparams *h) {
    return h->layer_input_size > 0;
}

/* A layer that attends in full may use K as V. */
static bool owns_values(const hx_hparams *h) {
    return hx_owns_kv(h) && (h->is_swa || h->has[HX_ATTN_V]);
}

// clang-format off
#define LAYER_KEYS \
    {HX_KEY(is_swa), .as_array = true}, {HX_KEY(kv_heads), .as_array = true}, \
    {HX_KEY(intermediate_size), .as_array = true}, \
    {HX_KEY(shared_kv_layers), .keeps_zero = true}, {HX_KEY(layer_input_size), .keeps_zero = true}, \
    {HX_KEY(key_length)}, {HX_KEY(value_length)}, \
    {HX_KEY(swa_key_length)}, {HX_KEY(swa_value_length)}, \
    {HX_KEY(swa_rotary_dim)}, {HX_KEY(swa_rope_base)}

static const hx_key_row KEYS[] = {
    HX_COMMON_KEYS, {HX_KEY(renormalizes), hx_has_experts}, LAYER_KEYS,
    {HX_KEY(logit_cap), .keeps_zero = true, .fallback = 30},
    {0},
};

static const hx_tensor_row TENSORS[] = {
    HX_MODEL_TENSORS,
    {HX_PER_LAYER_EMBD, has_inputs}, {HX_PER_LAYER_PROJ, has_inputs},
    {HX_PER_LAYER_NORM, has_inputs},

    {HX_ATTN_NORM}, HX_QKV_TENSORS_WHEN(NULL, hx_owns_kv, owns_values),
    {HX_ATTN_Q_NORM}, {HX_ATTN_K_NORM, hx_owns_kv}, {HX_ATTN_OUTPUT}, {HX_POST_ATTN_NORM},

    {HX_FFN_NORM, .source = "pre_feedforward_layernorm.weight"}, HX_DENSE_TENSORS(NULL),
    {HX_POST_DENSE_NORM, hx_is_moe},
    {HX_ROUTER_NORM, hx_is_moe}, {HX_ROUTER, hx_is_moe, "router.proj.weight"},
    {HX_EXPS_NORM, hx_is_moe}, HX_EXPERT_TENSORS_FROM(hx_is_moe, NULL, NULL, "experts.down_proj"),
    {HX_POST_EXPS_NORM, hx_is_moe},
    {HX_POST_FFN_NORM},

    {HX_LAYER_INPUT_GATE, has_inputs}, {HX_LAYER_INPUT_PROJ, has_inputs},
    {HX_LAYER_INPUT_NORM, has_inputs},
    {HX_LAYER_SCALE, .is_optional = true},
    {0},
};

const hx_architecture hx_gemma4 = {"gemma4", KEYS, TENSORS, run_layer, HX_ROPE_NEOX,
    .activation = HX_ACTIVATION_GELU, .has_swa = true, .has_value_norm = true, .amend = amend};

static const hx_key_row ASSISTANT_KEYS[] = {
    HX_COMMON_KEYS, {HX_KEY(trunk_size)}, LAYER_KEYS, {0},
};

static const hx_tensor_row ASSISTANT_TENSORS[] = {
    HX_MODEL_TENSORS, {HX_PRE_PROJECTION}, {HX_POST_PROJECTION},
    {HX_ATTN_NORM}, {HX_ATTN_Q}, {HX_ATTN_Q_NORM}, {HX_ATTN_OUTPUT}, {HX_POST_ATTN_NORM},
    {HX_FFN_NORM, .source = "pre_feedforward_layernorm.weight"}, HX_DENSE_TENSORS(NULL),
    {HX_POST_FFN_NORM}, {HX_LAYER_SCALE, .is_optional = true},
    {0},
};

const hx_architecture hx_gemma4_assistant = {"gemma4-assistant", ASSISTANT_KEYS, ASSISTANT_TENSORS,
    run_layer, HX_ROPE_NEOX, .activation = HX_ACTIVATION_GELU, .has_swa = true, .amend = amend};
// clang-format on
