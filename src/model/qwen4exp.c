/* Qwen3.8-Flash-Next and Qwen4: Qwen3.5's blocks on several residual streams, whose mixers take the
 * place of every RMSNorm. Attention is block-sparse, and one layer may begin by adding an embedding
 * of the last few tokens. */
#include "model/indexer.h"
#include "model/qwen35.h"
#include "model/streams.h"

/* A head has started its streams itself. */
static hx_residual_use residual_before(const hx_pass *pass) {
    if (pass->layer > 0) {
        return HX_RESIDUAL_JOINS_STREAMS;
    }
    return pass->trunk ? HX_RESIDUAL_IS_SPENT : HX_RESIDUAL_STARTS_STREAMS;
}

static void run_layer(hx_pass *pass, const hx_layer *layer) {
    const bool has_ngrams = layer->ngram.key.weight;
    if (has_ngrams) {
        hx_add_ngram_embedding(pass, layer, residual_before(pass));
    }
    hx_run_mixer(pass, &layer->attention_mixer,
                 has_ngrams ? HX_RESIDUAL_IS_SPENT : residual_before(pass));
    hx_delta_net_or_attention(pass, layer);
    if (pass->rows < pass->shape.tokens) {
        hx_keep_output_streams(pass);
    }
    hx_run_mixer(pass, &layer->feed_forward_mixer, HX_RESIDUAL_JOINS_STREAMS);
    hx_dense_or_experts(pass, &layer->feed_forward);
    if (pass->layer == pass->model->info.layers - 1) {
        hx_run_mixer(pass, &pass->model->streams.output, HX_RESIDUAL_JOINS_STREAMS);
    }
}

static hx_status amend(hx_hparams *h) {
    HX_TRY(hx_check_key_range(h, HX_KEY(hidden_size), 4, 4, HX_MAX_SIZE / h->streams));
    HX_TRY(hx_check_key_range(h, HX_KEY(mixer_rank), 1, 1, h->hidden_size));
    HX_TRY(hx_check_indexer(h));
    return hx_read_ngram_hash(h);
}

// clang-format off
static const hx_key_row KEYS[] = {
    HX_COMMON_KEYS, {HX_KEY(mrope_pairs)}, HX_QWEN35_SIZE_KEYS,
    {HX_KEY(streams)}, {HX_KEY(mixer_rank)},
    {HX_KEY(index_heads)}, {HX_KEY(index_size)}, {HX_KEY(index_tokens)},
    {HX_KEY(block_size), .as_array = true},
    {HX_KEY(ngram_size)}, {HX_KEY(heads_per_ngram), hx_has_ngrams},
    {HX_KEY(ngram_taps), hx_has_ngrams}, {HX_KEY(layer_input_size), hx_has_ngrams},
    {0},
};

/* Newer files merge matrices that read the same input. */
#define MIXER_TENSORS(block) \
    {HX_##block##_HC_NORM}, {HX_##block##_HC_DOWN_INJECT, .is_optional = true}, \
    {HX_##block##_HC_DOWN, .unless = HX_##block##_HC_DOWN_INJECT}, \
    {HX_##block##_HC_INJECT, .unless = HX_##block##_HC_DOWN_INJECT}, {HX_##block##_HC_UP}

static const hx_tensor_row TENSORS[] = {
    {HX_TOKEN_EMBD}, {HX_OUTPUT_HC_NORM}, {HX_OUTPUT_HC_DOWN}, {HX_OUTPUT_HC_UP},
    {HX_OUTPUT, .is_optional = true},
    {HX_NGRAM_EMBD, hx_has_ngrams, .named_as = HX_PER_LAYER_EMBD},

    {HX_NGRAM_KEY, hx_embeds_ngrams}, {HX_NGRAM_VALUE, hx_embeds_ngrams},
    {HX_NGRAM_KEY_NORM, hx_embeds_ngrams}, {HX_NGRAM_QUERY_NORM, hx_embeds_ngrams},
    {HX_NGRAM_CONV_NORM, hx_embeds_ngrams}, {HX_NGRAM_CONV, hx_embeds_ngrams},

    MIXER_TENSORS(ATTN), HX_QWEN35_ATTENTION_TENSORS,
    {HX_INDEX_Q, hx_has_indexer}, {HX_INDEX_K, hx_has_indexer},
    {HX_INDEX_Q_NORM, hx_has_indexer}, {HX_INDEX_K_NORM, hx_has_indexer},

    {HX_SSM_QKV_GATE, hx_is_recurrent, .is_optional = true},
    {HX_ATTN_QKV, hx_is_recurrent, .unless = HX_SSM_QKV_GATE},
    {HX_ATTN_GATE, hx_is_recurrent, .unless = HX_SSM_QKV_GATE},
    {HX_SSM_BETA_ON_ALPHA, hx_is_recurrent, .is_optional = true},
    {HX_SSM_ALPHA, hx_is_recurrent, .unless = HX_SSM_BETA_ON_ALPHA},
    {HX_SSM_BETA, hx_is_recurrent, .unless = HX_SSM_BETA_ON_ALPHA}, HX_DELTA_RULE_TENSORS,

    MIXER_TENSORS(FFN), HX_DENSE_TENSORS(hx_is_dense), HX_QWEN35_EXPERT_TENSORS(hx_is_moe),

    {HX_MTP_PROJECTION, hx_is_head}, {HX_MTP_EMBEDDING_NORM, hx_is_head},
    {HX_MTP_STATE_NORM, hx_is_head},
    {HX_MTP_HC_NORM, hx_is_head}, {HX_MTP_HC_DOWN, hx_is_head}, {HX_MTP_HC_UP, hx_is_head},
    {0},
};

const hx_architecture hx_qwen4exp = {"qwen4exp", KEYS, TENSORS, run_layer, HX_ROPE_NEOX,
    .has_attention_gate = true, .has_cycling_key_heads = true,
    .delta_gate = HX_ACTIVATION_SIGMOID, .amend = amend};
// clang-format on
