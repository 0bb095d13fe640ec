#include "model/tensors.h"

#include <stdio.h>

#include "model/architecture.h"

// clang-format off
typedef enum dim {
    NONE, ONE, HIDDEN, VOCABULARY, ROTARY_PAIRS, LAYER_INPUT, LAYER_INPUTS,
    HEADS, QUERIES, KEYS, Q_NORM, K_NORM, QKV, ATTENDED,
    Q_RANK, KV_RANK, CACHED, NOPE, VALUE, EXPANDED,
    DELTA_HEADS, DELTA_HEAD, DELTA_VALUES, QKV_AND_GATE, BETA_AND_ALPHA, TAPS,
    INTERMEDIATE, EXPERTS, EXPERT, GATE_AND_UP, SHARED,
    TRUNK, JOINED, HEAD, GATED,
    STREAMS, ALL_STREAMS, RANK, RANK_AND_STREAMS, INDEX_HEAD, INDEX_QUERIES,
    NGRAM_ROWS, NGRAM_EMBEDDING, NGRAM_TAPS,
    BIAS_RANK, BIAS_WEIGHTS, DISTANCES, CONV_TAPS, TOKEN_TAPS, INPUTS, MESSAGES, GATE_RANK,
} dim;

/* The tensors of a mixer of residual streams, given the start of their ids and of their names. */
#define MIXER(id, name, source, norm_role) \
    [id##_NORM] = {name "_norm.weight", source ".hc_norm.weight", {ALL_STREAMS}, norm_role}, \
    [id##_DOWN] = {name "_down.weight", source ".input_mix_weight_down.weight", \
        {ALL_STREAMS, RANK}, .form = HX_UNBIASED}, \
    [id##_UP] = {name "_up.weight", source ".input_mix_weight_up.weight", \
        {RANK, ALL_STREAMS}, .form = HX_UNBIASED}

#define INJECTING_MIXER(id, name, source) \
    MIXER(id, name, source, HX_ROLE_NORM), \
    [id##_INJECT] = {name "_inject.weight", source ".block_inject_weight.weight", \
        {ALL_STREAMS, STREAMS}, .form = HX_UNBIASED}, \
    [id##_DOWN_INJECT] = {name "_down_inject.weight", NULL, \
        {ALL_STREAMS, RANK_AND_STREAMS}, .form = HX_UNBIASED}

#define MESSAGE_GATE(ID, name, source) \
    [HX_LOOP_##ID##_DOWN] = {"loop_" name "_ctrl_down.weight", "controllers." source ".down_weight", \
        {JOINED, GATE_RANK}, HX_ROLE_ROUTER, HX_UNBIASED}, \
    [HX_LOOP_##ID##_FORGET] = {"loop_" name "_ctrl_forget.weight", \
        "controllers." source ".forget_weight", {GATE_RANK, HIDDEN}, HX_ROLE_ROUTER, HX_UNBIASED}, \
    [HX_LOOP_##ID##_GAIN] = {"loop_" name "_ctrl_gain.weight", "controllers." source ".gain_weight", \
        {GATE_RANK, HIDDEN}, HX_ROLE_ROUTER, HX_UNBIASED}

/* In a Hugging Face name, # stands for an expert's number. */
const hx_tensor_spec hx_tensor_specs[HX_TENSOR_COUNT] = {
    [HX_ROPE_FREQS] = {"rope_freqs.weight", NULL, {ROTARY_PAIRS}, HX_ROLE_ROPE_DIVISORS},
    [HX_TOKEN_EMBD] = {"token_embd.weight", "model.embed_tokens.weight",
        {HIDDEN, VOCABULARY}, HX_ROLE_EMBEDDING, HX_UNBIASED},
    [HX_OUTPUT_NORM] = {"output_norm.weight", "model.norm.weight", {HIDDEN}, HX_ROLE_OUTPUT_NORM},
    [HX_OUTPUT] = {"output.weight", "lm_head.weight", {HIDDEN, VOCABULARY}, HX_ROLE_OUTPUT},

    /* Attention */
    [HX_ATTN_NORM] = {"attn_norm.weight", "input_layernorm.weight", {HIDDEN}, HX_ROLE_NORM},
    [HX_ATTN_QKV] = {"attn_qkv.weight", "linear_attn.in_proj_qkv.weight", {HIDDEN, QKV}, HX_ROLE_V},
    [HX_ATTN_Q] = {"attn_q.weight", "self_attn.q_proj.weight", {HIDDEN, QUERIES}},
    [HX_ATTN_K] = {"attn_k.weight", "self_attn.k_proj.weight", {HIDDEN, KEYS}, HX_ROLE_K},
    [HX_ATTN_V] = {"attn_v.weight", "self_attn.v_proj.weight", {HIDDEN, KEYS}, HX_ROLE_V},
    [HX_ATTN_Q_NORM] = {"attn_q_norm.weight", "self_attn.q_norm.weight", {Q_NORM}, HX_ROLE_NORM},
    [HX_ATTN_K_NORM] = {"attn_k_norm.weight", "self_attn.k_norm.weight", {K_NORM}, HX_ROLE_NORM},
    [HX_ATTN_SINKS] = {"attn_sinks.weight", "self_attn.sinks", {HEADS}, HX_ROLE_BIAS},
    [HX_ATTN_OUTPUT] = {"attn_output.weight", "self_attn.o_proj.weight",
        {ATTENDED, HIDDEN}, HX_ROLE_ATTENTION_OUTPUT},
    [HX_POST_ATTN_NORM] = {"post_attention_norm.weight", "post_attention_layernorm.weight",
        {HIDDEN}, HX_ROLE_POST_NORM},

    /* Multi-head latent attention */
    [HX_ATTN_Q_A] = {"attn_q_a.weight", "self_attn.q_a_proj.weight", {HIDDEN, Q_RANK}},
    [HX_ATTN_Q_A_NORM] = {"attn_q_a_norm.weight", "self_attn.q_a_layernorm.weight",
        {Q_RANK}, HX_ROLE_NORM},
    [HX_ATTN_Q_B] = {"attn_q_b.weight", "self_attn.q_b_proj.weight", {Q_RANK, QUERIES}},
    [HX_ATTN_KV_A] = {"attn_kv_a_mqa.weight", "self_attn.kv_a_proj_with_mqa.weight",
        {HIDDEN, CACHED}},
    [HX_ATTN_KV_A_NORM] = {"attn_kv_a_norm.weight", "self_attn.kv_a_layernorm.weight",
        {KV_RANK}, HX_ROLE_NORM},
    [HX_ATTN_KV_B] = {"attn_kv_b.weight", "self_attn.kv_b_proj.weight",
        {KV_RANK, EXPANDED}, .form = HX_PREFILL_ONLY},
    [HX_ATTN_K_B] = {"attn_k_b.weight", NULL, {NOPE, KV_RANK, HEADS}, .form = HX_UNBIASED},
    [HX_ATTN_V_B] = {"attn_v_b.weight", NULL, {KV_RANK, VALUE, HEADS}, .form = HX_UNBIASED},

    /* Gated DeltaNet */
    [HX_SSM_IN] = {"ssm_in.weight", "linear_attn.in_proj_qkvz.weight",
        {HIDDEN, QKV_AND_GATE}, .form = HX_INGREDIENT},
    [HX_ATTN_GATE] = {"attn_gate.weight", "linear_attn.in_proj_z.weight", {HIDDEN, GATED}},
    [HX_SSM_ALPHA] = {"ssm_alpha.weight", "linear_attn.in_proj_a.weight",
        {HIDDEN, DELTA_HEADS}, .form = HX_INGREDIENT},
    [HX_SSM_BETA] = {"ssm_beta.weight", "linear_attn.in_proj_b.weight",
        {HIDDEN, DELTA_HEADS}, .form = HX_INGREDIENT},
    [HX_SSM_BETA_ALPHA] = {"ssm_ba.weight", "linear_attn.in_proj_ba.weight",
        {HIDDEN, BETA_AND_ALPHA}, .form = HX_INGREDIENT},
    [HX_SSM_QKV_GATE] = {"attn_qkv_gate.weight", NULL,
        {HIDDEN, QKV_AND_GATE}, .form = HX_UNBIASED},
    [HX_SSM_BETA_ON_ALPHA] = {"ssm_beta_alpha.weight", NULL,
        {HIDDEN, BETA_AND_ALPHA}, .form = HX_INGREDIENT},
    [HX_SSM_CONV] = {"ssm_conv1d.weight", "linear_attn.conv1d.weight",
        {TAPS, QKV}, HX_ROLE_CONVOLUTION},
    [HX_SSM_A] = {"ssm_a", "linear_attn.A_log", {DELTA_HEADS}, HX_ROLE_DECAY},
    [HX_SSM_DT] = {"ssm_dt.bias", "linear_attn.dt_bias", {DELTA_HEADS}, HX_ROLE_BIAS},
    [HX_SSM_NORM] = {"ssm_norm.weight", "linear_attn.norm.weight", {DELTA_HEAD}, HX_ROLE_NORM},
    [HX_SSM_OUT] = {"ssm_out.weight", "linear_attn.out_proj.weight",
        {DELTA_VALUES, HIDDEN}, HX_ROLE_ATTENTION_OUTPUT},

    /* The dense feed-forward block */
    [HX_FFN_NORM] = {"ffn_norm.weight", "post_attention_layernorm.weight", {HIDDEN}, HX_ROLE_NORM},
    [HX_FFN_GATE] = {"ffn_gate.weight", "mlp.gate_proj.weight", {HIDDEN, INTERMEDIATE}},
    [HX_FFN_UP] = {"ffn_up.weight", "mlp.up_proj.weight", {HIDDEN, INTERMEDIATE}},
    [HX_FFN_DOWN] = {"ffn_down.weight", "mlp.down_proj.weight",
        {INTERMEDIATE, HIDDEN}, HX_ROLE_DOWN},
    [HX_POST_DENSE_NORM] = {"post_ffw_norm_1.weight", "post_feedforward_layernorm_1.weight",
        {HIDDEN}, HX_ROLE_NORM},
    [HX_POST_FFN_NORM] = {"post_ffw_norm.weight", "post_feedforward_layernorm.weight",
        {HIDDEN}, HX_ROLE_POST_NORM},

    /* Routed experts */
    [HX_ROUTER_NORM] = {"ffn_gate_inp.scale", "router.scale", {HIDDEN}, HX_ROLE_NORM},
    [HX_ROUTER] = {"ffn_gate_inp.weight", "mlp.gate.weight", {HIDDEN, EXPERTS}, HX_ROLE_ROUTER},
    [HX_SELECTION_BIAS] = {"exp_probs_b.bias", "mlp.gate.e_score_correction_bias",
        {EXPERTS}, HX_ROLE_BIAS},
    [HX_EXPS_NORM] = {"pre_ffw_norm_2.weight", "pre_feedforward_layernorm_2.weight",
        {HIDDEN}, HX_ROLE_NORM},
    [HX_GATE_UP_EXPS] = {"ffn_gate_up_exps.weight", "experts.gate_up_proj",
        {HIDDEN, GATE_AND_UP, EXPERTS}, .form = HX_UNBIASED},
    [HX_GATE_EXPS] = {"ffn_gate_exps.weight", "mlp.experts.#.gate_proj.weight",
        {HIDDEN, EXPERT, EXPERTS}},
    [HX_UP_EXPS] = {"ffn_up_exps.weight", "mlp.experts.#.up_proj.weight",
        {HIDDEN, EXPERT, EXPERTS}},
    [HX_DOWN_EXPS] = {"ffn_down_exps.weight", "mlp.experts.#.down_proj.weight",
        {EXPERT, HIDDEN, EXPERTS}, HX_ROLE_DOWN},
    [HX_EXPS_SCALE] = {"ffn_down_exps.scale", "router.per_expert_scale", {EXPERTS}, HX_ROLE_NORM},
    [HX_POST_EXPS_NORM] = {"post_ffw_norm_2.weight", "post_feedforward_layernorm_2.weight",
        {HIDDEN}, HX_ROLE_NORM},

    /* Shared experts */
    [HX_GATE_SHEXP] = {"ffn_gate_shexp.weight", "mlp.shared_experts.gate_proj.weight",
        {HIDDEN, SHARED}},
    [HX_UP_SHEXP] = {"ffn_up_shexp.weight", "mlp.shared_experts.up_proj.weight", {HIDDEN, SHARED}},
    [HX_DOWN_SHEXP] = {"ffn_down_shexp.weight", "mlp.shared_experts.down_proj.weight",
        {SHARED, HIDDEN}, HX_ROLE_DOWN},
    [HX_ROUTER_SHEXP] = {"ffn_gate_inp_shexp.weight", "mlp.shared_expert_gate.weight",
        {HIDDEN}, HX_ROLE_ROUTER, HX_UNBIASED},

    /* Per-layer embeddings */
    [HX_PER_LAYER_EMBD] = {"per_layer_token_embd.weight", "model.embed_tokens_per_layer.weight",
        {LAYER_INPUTS, VOCABULARY}, HX_ROLE_EMBEDDING, HX_UNBIASED},
    [HX_PER_LAYER_PROJ] = {"per_layer_model_proj.weight", "model.per_layer_model_projection.weight",
        {HIDDEN, LAYER_INPUTS}},
    [HX_PER_LAYER_NORM] = {"per_layer_proj_norm.weight", "model.per_layer_projection_norm.weight",
        {LAYER_INPUT}, HX_ROLE_NORM},
    [HX_LAYER_INPUT_GATE] = {"inp_gate.weight", "per_layer_input_gate.weight",
        {HIDDEN, LAYER_INPUT}},
    [HX_LAYER_INPUT_PROJ] = {"proj.weight", "per_layer_projection.weight", {LAYER_INPUT, HIDDEN}},
    [HX_LAYER_INPUT_NORM] = {"post_norm.weight", "post_per_layer_input_norm.weight",
        {HIDDEN}, HX_ROLE_POST_NORM},
    [HX_LAYER_SCALE] = {"layer_output_scale.weight", "layer_scalar", {ONE}, HX_ROLE_NORM},

    /* Hyper-connections */
    MIXER(HX_OUTPUT_HC, "output_hc", "model.hyper_connection_mixer", HX_ROLE_OUTPUT_NORM),
    MIXER(HX_MTP_HC, "nextn.hc_head", "hyper_connection_mixer", HX_ROLE_OUTPUT_NORM),
    INJECTING_MIXER(HX_ATTN_HC, "hc_attn", "attn_hyper_connection"),
    INJECTING_MIXER(HX_FFN_HC, "hc_ffn", "mlp_hyper_connection"),

    /* The indexer of block-sparse attention */
    [HX_INDEX_Q] = {"indexer.q_proj.weight", "self_attn.indexer.index_qk_proj.weight",
        {HIDDEN, INDEX_QUERIES}},
    [HX_INDEX_K] = {"indexer.k_proj.weight", "self_attn.indexer.index_qk_proj.weight",
        {HIDDEN, INDEX_HEAD}},
    [HX_INDEX_Q_NORM] = {"indexer.q_norm.weight", "self_attn.indexer.q_layernorm.weight",
        {INDEX_HEAD}, HX_ROLE_NORM},
    [HX_INDEX_K_NORM] = {"indexer.k_norm.weight", "self_attn.indexer.k_layernorm.weight",
        {INDEX_HEAD}, HX_ROLE_NORM},

    /* The n-gram embedding. A file names its table as it does Gemma's. */
    [HX_NGRAM_EMBD] = {"ngram_embd.weight", NULL,
        {LAYER_INPUT, NGRAM_ROWS}, HX_ROLE_EMBEDDING, HX_INGREDIENT},
    [HX_NGRAM_KEY] = {"ple_key.weight", "ple.key_proj.weight", {NGRAM_EMBEDDING, ALL_STREAMS}},
    [HX_NGRAM_VALUE] = {"ple_value.weight", "ple.value_proj.weight", {NGRAM_EMBEDDING, HIDDEN}},
    [HX_NGRAM_KEY_NORM] = {"ple_norm_key.weight", "ple.norm_key.weight",
        {ALL_STREAMS}, HX_ROLE_NORM},
    [HX_NGRAM_QUERY_NORM] = {"ple_norm_query.weight", "ple.norm_query.weight",
        {ALL_STREAMS}, HX_ROLE_NORM},
    [HX_NGRAM_CONV_NORM] = {"ple_norm_conv.weight", "ple.norm_conv.weight",
        {ALL_STREAMS}, HX_ROLE_NORM},
    [HX_NGRAM_CONV] = {"ple_conv1d.weight", "ple.conv1d.weight",
        {NGRAM_TAPS, ALL_STREAMS}, HX_ROLE_CONVOLUTION},

    /* Attention with a bias by distance */
    [HX_Q_INPUT_NORM] = {"attn_q_inp_norm.weight", "q_input_norm.weight", {HIDDEN}, HX_ROLE_NORM},
    [HX_K_INPUT_NORM] = {"attn_k_inp_norm.weight", "k_input_norm.weight", {HIDDEN}, HX_ROLE_NORM},
    [HX_V_INPUT_NORM] = {"attn_v_inp_norm.weight", "v_input_norm.weight", {HIDDEN}, HX_ROLE_NORM},
    [HX_BIAS_WEIGHTS] = {"attn_rel.weight", "attn.wr_du.weight",
        {HIDDEN, BIAS_WEIGHTS}, .form = HX_INGREDIENT},
    [HX_SINK_PROJ] = {"attn_sink_proj.weight", "attn.attn_sink_proj.weight",
        {HIDDEN, HEADS}, .form = HX_INGREDIENT},
    [HX_BIAS_PROFILES] = {"attn_rel_bias.weight", "attn.rel_logits_proj.proj",
        {BIAS_RANK, DISTANCES}, HX_ROLE_BIAS},
    [HX_Q_SCALES] = {"attn_q_clip.weight", "attn.q_l2_clip.scale", {HEAD, HEADS}, HX_ROLE_NORM},
    [HX_BIAS_SCALES] = {"attn_rel_clip.weight", "attn.rel_l2_clip.scale",
        {BIAS_RANK, HEADS}, HX_ROLE_NORM},

    /* Short convolutions */
    [HX_K_CONV] = {"attn_k_conv.weight", "attn.k_sconv.weight",
        {CONV_TAPS, KEYS}, HX_ROLE_CONVOLUTION, HX_INGREDIENT},
    [HX_V_CONV] = {"attn_v_conv.weight", "attn.v_sconv.weight",
        {CONV_TAPS, KEYS}, HX_ROLE_CONVOLUTION, HX_INGREDIENT},
    [HX_K_CONV_PROJ] = {"attn_k_conv_proj.weight", "attn.k_sconv.weight_proj", {HIDDEN, TOKEN_TAPS}},
    [HX_V_CONV_PROJ] = {"attn_v_conv_proj.weight", "attn.v_sconv.weight_proj", {HIDDEN, TOKEN_TAPS}},
    [HX_POST_ATTN_CONV] = {"attn_post_conv.weight", "attn_sconv.weight",
        {CONV_TAPS, HIDDEN}, HX_ROLE_CONVOLUTION, HX_INGREDIENT},
    [HX_POST_FFN_CONV] = {"ffn_post_conv.weight", "mlp_sconv.weight",
        {CONV_TAPS, HIDDEN}, HX_ROLE_CONVOLUTION, HX_INGREDIENT},

    /* Attention over depth, and a loop's messages */
    [HX_TOKEN_EMBD_NORM] = {"token_embd_norm.weight", "model.llm.embed_norm.weight",
        {HIDDEN}, HX_ROLE_NORM},
    [HX_OUTPUT_QUERY] = {"output_res_query.weight", "model.llm.attn_res.output_query",
        {HIDDEN}, HX_ROLE_BIAS},
    [HX_ATTN_QUERIES] = {"attn_res_query.weight", "", {HIDDEN, INPUTS}, HX_ROLE_BIAS},
    [HX_FFN_QUERY] = {"ffn_res_query.weight", "", {HIDDEN}, HX_ROLE_BIAS},
    [HX_MESSAGE_QUERIES] = {"loop_msg_query.weight", "", {HIDDEN, MESSAGES}, HX_ROLE_BIAS},
    MESSAGE_GATE(Q, "q", "attn"), MESSAGE_GATE(K, "k", "k"), MESSAGE_GATE(V, "v", "v"),
    MESSAGE_GATE(FFN, "ffn", "mlp"),

    /* Multi-token prediction */
    [HX_MTP_PROJECTION] = {"nextn.eh_proj.weight", "eh_proj.weight", {JOINED, HIDDEN}},
    [HX_MTP_EMBEDDING_NORM] = {"nextn.enorm.weight", "enorm.weight", {HIDDEN}, HX_ROLE_NORM},
    [HX_MTP_STATE_NORM] = {"nextn.hnorm.weight", "hnorm.weight", {ALL_STREAMS}, HX_ROLE_NORM},
    [HX_MTP_OUTPUT_NORM] = {"nextn.shared_head_norm.weight", "shared_head.norm.weight",
        {HIDDEN}, HX_ROLE_OUTPUT_NORM},
    [HX_PRE_PROJECTION] = {"nextn.pre_projection.weight", "pre_projection.weight", {JOINED, HIDDEN}},
    [HX_POST_PROJECTION] = {"nextn.post_projection.weight", "post_projection.weight",
        {HIDDEN, TRUNK}},
};
// clang-format on

/* ---- Shapes --------------------------------------------------------------------------------- */

/* Those that only qwen4exp or Inkling 2 has. */
static hx_extent rare_extent_of(const hx_hparams *h, dim which) {
    const hx_extent hidden = {h->hidden_size, HX_KEY(hidden_size)};
    const hx_extent all_streams = {h->streams * h->hidden_size, HX_KEY(streams), " times ",
                                   HX_KEY(hidden_size)};
    const hx_key distances = h->is_swa ? HX_KEY(window) : HX_KEY(bias_extent);
    const hx_extent extents[] = {
        [STREAMS] = {h->streams, HX_KEY(streams)},
        [ALL_STREAMS] = h->streams > 0 ? all_streams : hidden,
        [RANK] = {h->mixer_rank, HX_KEY(mixer_rank)},
        [RANK_AND_STREAMS] = {h->mixer_rank + h->streams, HX_KEY(mixer_rank), " plus ",
                              HX_KEY(streams)},
        [INDEX_HEAD] = {h->index_size, HX_KEY(index_size)},
        [INDEX_QUERIES] = {h->index_heads * h->index_size, HX_KEY(index_heads), " times ",
                           HX_KEY(index_size)},
        [NGRAM_ROWS] = {h->ngram.rows, HX_KEY(heads_per_ngram), " with " HX_NGRAM_SIZES_KEY},
        [NGRAM_EMBEDDING] = {hx_ngram_heads(h) * h->layer_input_size, HX_KEY(layer_input_size),
                             " times the heads of ", HX_KEY(heads_per_ngram)},
        [NGRAM_TAPS] = {h->ngram_taps, HX_KEY(ngram_taps)},
        [BIAS_RANK] = {h->bias_rank, HX_KEY(bias_rank)},
        [BIAS_WEIGHTS] = {h->heads * h->bias_rank, HX_KEY(heads), " times ", HX_KEY(bias_rank)},
        [DISTANCES] = {(int64_t)hx_key_value(h, distances), distances},
        [CONV_TAPS] = {h->conv_taps, HX_KEY(conv_taps)},
        [TOKEN_TAPS] = {h->kv_heads * h->conv_taps, HX_KEY(kv_heads), " times ", HX_KEY(conv_taps)},
        [INPUTS] = {h->is_swa ? 1 : HX_DEPTH_QUERIES, HX_KEY(is_swa)},
        [MESSAGES] = {HX_DEPTH_QUERIES + 1, HX_KEY(loop_start)},
        [GATE_RANK] = {h->gate_rank, HX_KEY(gate_rank)},
    };
    return extents[which];
}

static hx_extent extent_of(const hx_hparams *h, dim which) {
    const hx_key head = hx_head_size_key(h);
    const hx_key value = hx_value_size_key(h);
    const int64_t query = h->architecture->has_attention_gate ? 2 * h->head_size : h->head_size;
    const int64_t nope = h->head_size - h->rotary_dim;
    const hx_extent one_head = {h->head_size, head};
    const hx_extent queries = {h->heads * query, HX_KEY(heads), " times ", head};
    const hx_extent keys = {h->kv_heads * h->head_size, HX_KEY(kv_heads), " times ", head};
    const hx_extent shared = {h->shared_experts * h->expert_size, HX_KEY(shared_experts), " times ",
                              HX_KEY(expert_size)};
    const hx_extent qkv = {h->heads * query + 2 * h->kv_heads * h->head_size, HX_KEY(heads),
                           " with the K and V of ", HX_KEY(kv_heads)};
    const hx_extent delta_qkv = {h->delta_inner_size + 2 * h->delta_key_heads * h->delta_head_size,
                                 HX_KEY(delta_inner_size), " plus the Q and K of ",
                                 HX_KEY(delta_key_heads)};
    const hx_key trunk = h->trunk_size ? HX_KEY(trunk_size) : HX_KEY(hidden_size);
    const hx_extent attended = {h->heads * h->value_size, HX_KEY(heads), " times ", value};
    const hx_extent delta_values = {h->delta_inner_size, HX_KEY(delta_inner_size)};
    const hx_extent extents[] = {
        [NONE] = {1},
        [ONE] = {1},
        [HIDDEN] = {h->hidden_size, HX_KEY(hidden_size)},
        [VOCABULARY] = {h->vocabulary, HX_KEY(vocabulary), " (by default the embedding's rows)"},
        [ROTARY_PAIRS] = {h->rotary_dim / 2, HX_KEY(rotary_dim)},
        [LAYER_INPUT] = {h->layer_input_size, HX_KEY(layer_input_size)},
        [LAYER_INPUTS] = {h->layer_input_size * h->layers, HX_KEY(layer_input_size), " times ",
                          HX_KEY(blocks)},
        [HEADS] = {h->heads, HX_KEY(heads)},
        [QUERIES] = queries,
        [KEYS] = keys,
        [Q_NORM] = h->architecture->has_whole_qk_norm ? queries : one_head,
        [K_NORM] = h->architecture->has_whole_qk_norm ? keys : one_head,
        [QKV] = hx_is_recurrent(h) ? delta_qkv : qkv,
        [ATTENDED] = attended,
        [Q_RANK] = {h->q_rank, HX_KEY(q_rank)},
        [KV_RANK] = {h->kv_rank, HX_KEY(kv_rank)},
        [CACHED] = {h->kv_rank + h->rotary_dim, HX_KEY(kv_rank), " plus ", HX_KEY(rotary_dim)},
        [NOPE] = {nope, head, " less ", HX_KEY(rotary_dim)},
        [VALUE] = {h->value_size, value},
        [EXPANDED] = {h->heads * (nope + h->value_size), HX_KEY(heads),
                      " times the heads' lengths"},
        [DELTA_HEADS] = {h->delta_value_heads, HX_KEY(delta_value_heads)},
        [DELTA_HEAD] = {h->delta_head_size, HX_KEY(delta_head_size)},
        [DELTA_VALUES] = delta_values,
        [QKV_AND_GATE] = {delta_qkv.length + h->delta_inner_size, HX_KEY(delta_inner_size),
                          " twice plus the Q and K of ", HX_KEY(delta_key_heads)},
        [BETA_AND_ALPHA] = {2 * h->delta_value_heads, HX_KEY(delta_value_heads), " times 2"},
        [TAPS] = {h->delta_taps, HX_KEY(delta_taps)},
        [INTERMEDIATE] = {h->intermediate_size, HX_KEY(intermediate_size)},
        [EXPERTS] = {h->experts, HX_KEY(experts)},
        [EXPERT] = {h->expert_size, HX_KEY(expert_size), " or else ", HX_KEY(intermediate_size)},
        [GATE_AND_UP] = {2 * h->expert_size, HX_KEY(expert_size), " times 2"},
        [SHARED] = h->shared_size ? (hx_extent){h->shared_size, HX_KEY(shared_size)} : shared,
        [TRUNK] = {h->trunk_size, HX_KEY(trunk_size)},
        [JOINED] = {2 * (int64_t)hx_key_value(h, trunk), trunk, " times 2"},
        [HEAD] = one_head,
        [GATED] = h->delta_inner_size ? delta_values : attended,
    };
    return which < STREAMS ? extents[which] : rare_extent_of(h, which);
}

hx_shape hx_tensor_shape(const hx_hparams *h, hx_tensor_id id) {
    hx_shape shape = {0};
    for (size_t i = 0; i < HX_COUNT_OF(shape.extents); i++) {
        shape.extents[i] = extent_of(h, hx_tensor_specs[id].dims[i]);
        shape.dims += hx_tensor_specs[id].dims[i] != NONE;
    }
    return shape;
}

hx_shape hx_bias_shape(hx_shape weight) {
    return (hx_shape){weight.dims - 1, {weight.extents[1], weight.extents[2], {1}}};
}

hx_shape hx_scale_shape(hx_shape weight) {
    return (hx_shape){1, {weight.extents[2], {1}, {1}}};
}

/* ---- Names ---------------------------------------------------------------------------------- */

hx_name hx_tensor_name(hx_tensor_id id, int64_t layer) {
    hx_name name;
    if (layer < 0) {
        snprintf(name.text, sizeof name.text, "%s", hx_tensor_specs[id].name);
    } else {
        snprintf(name.text, sizeof name.text, "blk.%d.%s", (int)layer, hx_tensor_specs[id].name);
    }
    return name;
}

hx_name hx_bias_name(const char *weight_name) {
    hx_name name;
    const char *suffix = strstr(weight_name, ".weight");
    const int stem = (int)(suffix ? (size_t)(suffix - weight_name) : strlen(weight_name));
    snprintf(name.text, sizeof name.text, "%.*s%s", stem, weight_name, suffix ? ".bias" : "_bias");
    return name;
}

bool hx_takes_scale(hx_tensor_id id) {
    const hx_tensor_spec *spec = &hx_tensor_specs[id];
    const bool is_mixers = spec->dims[0] == ALL_STREAMS || spec->dims[1] == ALL_STREAMS;
    return spec->role < HX_ROLE_ROUTER &&
           (spec->form == HX_LINEAR || spec->form == HX_INGREDIENT || id == HX_GATE_UP_EXPS ||
            id == HX_SSM_QKV_GATE || is_mixers);
}

hx_name hx_scale_name(const char *weight_name) {
    hx_name name;
    const char *suffix = strstr(weight_name, ".weight");
    const int stem = (int)(suffix ? (size_t)(suffix - weight_name) : strlen(weight_name));
    snprintf(name.text, sizeof name.text, "%.*s.scale", stem, weight_name);
    return name;
}

const hx_gguf_tensor *hx_find_tensor(const hx_gguf *file, hx_tensor_id id, int64_t layer) {
    const hx_name name = hx_tensor_name(id, layer);
    return hx_gguf_find_tensor(file, name.text);
}
