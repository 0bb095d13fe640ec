/* Inkling 2: attention over depth in place of a residual stream, a bias by distance in place of
 * RoPE, and short convolutions on keys, values and each block's result. Most layers have a sliding
 * window. In inkling2_loop the middle layers run several times. */
#include "model/blocks.h"

static void run_layer(hx_pass *pass, const hx_layer *layer) {
    hx_biased_attention_of(pass, &layer->biased, hx_attention_inputs(pass, &layer->depth));
    hx_experts_of(pass, &layer->feed_forward, hx_feed_forward_input(pass, &layer->depth));
    if (layer->depth.last_conv.taps) {
        hx_end_depth(pass, &layer->depth);
    }
}

static hx_status check_loop(const hx_hparams *h) {
    HX_TRY(hx_check_key_range(h, HX_KEY(loop_start), h->depth_block, 1, h->layers - 1));
    HX_TRY(hx_check_key_range(h, HX_KEY(loop_end), h->depth_block, h->loop_start + 1, h->layers));
    HX_CHECK_KEY(h, HX_KEY(passes), hx_visits(h) <= HX_MAX_LAYERS, "that makes over %d layers",
                 HX_MAX_LAYERS);
    return hx_check_key_range(h, HX_KEY(gate_rank), 4, 4, HX_MAX_SIZE);
}

/* The limits are the kernels'. */
static hx_status amend(hx_hparams *h) {
    HX_TRY(hx_check_key_range(h, HX_KEY(hidden_size), 4, 4, HX_MAX_DEPTH_WIDTH));
    HX_TRY(hx_check_key_range(h, HX_KEY(key_length), 8, 8, HX_MAX_BIASED_HEAD_SIZE));
    HX_TRY(hx_check_key_range(h, HX_KEY(depth_block), 1, hx_ceil_div(h->layers, HX_MAX_DEPTH - 1),
                              HX_MAX_LAYERS));
    HX_TRY(hx_check_key_range(h, HX_KEY(used_vocabulary), 1, 0, h->vocabulary));
    HX_TRY(h->passes > 0 ? check_loop(h) : HX_OK);
    return hx_settle_sigmoid_routing(h);
}

static bool has_window(const hx_hparams *h) {
    return h->is_swa;
}

static bool is_full(const hx_hparams *h) {
    return !h->is_swa;
}

static bool is_not_first(const hx_hparams *h) {
    return h->layer > 0;
}

static bool is_looped(const hx_hparams *h) {
    return h->layer >= h->loop_start && h->layer < h->loop_end;
}

// clang-format off
#define INKLING_KEYS \
    {HX_KEY(blocks)}, {HX_KEY(context)}, {HX_KEY(hidden_size)}, \
    {HX_KEY(vocabulary)}, {HX_KEY(used_vocabulary)}, {HX_KEY(logit_cap)}, {HX_KEY(norm_epsilon)}, \
    {HX_KEY(experts)}, {HX_KEY(experts_used)}, {HX_KEY(expert_size)}, \
    {HX_KEY(gating)}, {HX_KEY(routed_scale)}, {HX_KEY(gate_cap)}, {HX_KEY(up_cap)}, \
    {HX_KEY(heads)}, HX_UNIFORM_KEYS, {HX_KEY(window)}, {HX_KEY(is_swa), .as_array = true}, \
    {HX_KEY(bias_rank)}, {HX_KEY(bias_extent)}, {HX_KEY(qk_clip)}, {HX_KEY(bias_clip)}, \
    {HX_KEY(log_from)}, {HX_KEY(log_gain), .keeps_zero = true, .fallback = HX_REQUIRED}, \
    {HX_KEY(conv_taps)}, {HX_KEY(depth_block)}

static const hx_key_row KEYS[] = {INKLING_KEYS, {0}};

static const hx_key_row LOOP_KEYS[] = {
    INKLING_KEYS, {HX_KEY(loop_start)}, {HX_KEY(loop_end)}, {HX_KEY(passes)}, {HX_KEY(gate_rank)},
    {0},
};

#define GATE_TENSORS(name) \
    {HX_LOOP_##name##_DOWN, is_looped}, {HX_LOOP_##name##_GAIN, is_looped}, \
    {HX_LOOP_##name##_FORGET, is_looped}

static const hx_tensor_row TENSORS[] = {
    {HX_TOKEN_EMBD, .source = "model.llm.embed.weight"}, {HX_TOKEN_EMBD_NORM}, {HX_OUTPUT_QUERY},
    {HX_OUTPUT_NORM, .source = "model.llm.norm.weight"},
    {HX_OUTPUT, .source = "model.llm.unembed.weight"},

    {HX_ATTN_QUERIES, is_not_first}, {HX_ATTN_NORM, has_window, "attn_norm.weight"},
    {HX_Q_INPUT_NORM, is_full}, {HX_K_INPUT_NORM, is_full}, {HX_V_INPUT_NORM, is_full},
    {HX_ATTN_Q, .source = "attn.wq_du.weight"}, {HX_ATTN_K, .source = "attn.wk_dv.weight"},
    {HX_ATTN_V, .source = "attn.wv_dv.weight"},
    {HX_ATTN_GATE, .source = "attn.gate_attn.weight"},
    {HX_BIAS_WEIGHTS}, {HX_SINK_PROJ}, {HX_BIAS_PROFILES}, {HX_Q_SCALES}, {HX_BIAS_SCALES},
    {HX_K_CONV}, {HX_V_CONV}, {HX_K_CONV_PROJ, is_full}, {HX_V_CONV_PROJ, is_full},
    {HX_ATTN_OUTPUT, .source = "attn.wo_ud.weight"}, {HX_POST_ATTN_CONV},

    {HX_FFN_QUERY}, {HX_FFN_NORM, .source = "mlp_norm.weight"},
    {HX_ROUTER}, {HX_SELECTION_BIAS, .source = "mlp.gate.bias", .is_optional = true},
    {HX_GATE_UP_EXPS, .source = "mlp.experts.w13_weight"},
    {HX_DOWN_EXPS, .source = "mlp.experts.w2_weight"}, {HX_POST_FFN_CONV},

    {HX_MESSAGE_QUERIES, is_looped},
    GATE_TENSORS(Q), GATE_TENSORS(K), GATE_TENSORS(V), GATE_TENSORS(FFN),
    {0},
};

const hx_architecture hx_inkling2 = {"inkling2", KEYS, TENSORS, run_layer,
    HX_ROPE_NEOX,
    .activation = HX_ACTIVATION_CAPPED_SILU, .has_swa = true, .has_value_norm = true,
    .amend = amend};

const hx_architecture hx_inkling2_loop = {"inkling2_loop", LOOP_KEYS, TENSORS, run_layer,
    HX_ROPE_NEOX,
    .activation = HX_ACTIVATION_CAPPED_SILU, .has_swa = true, .has_value_norm = true,
    .amend = amend};
// clang-format on
