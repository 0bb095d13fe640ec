/* Every tensor that an architecture can have: its GGUF and Hugging Face names, and its shape. */
#ifndef HX_MODEL_TENSORS_H
#define HX_MODEL_TENSORS_H

#include "gguf/gguf.h"

typedef struct hx_hparams hx_hparams;

typedef struct hx_name {
    char text[HX_GGUF_NAME_CAPACITY];
} hx_name;

// clang-format off
typedef enum hx_tensor_id {
    HX_NO_TENSOR,
    HX_ROPE_FREQS, HX_TOKEN_EMBD, HX_OUTPUT_NORM,
    HX_OUTPUT_HC_NORM, HX_OUTPUT_HC_DOWN, HX_OUTPUT_HC_UP, HX_NGRAM_EMBD, HX_OUTPUT,
    HX_PER_LAYER_EMBD, HX_PER_LAYER_PROJ, HX_PER_LAYER_NORM, HX_PRE_PROJECTION, HX_POST_PROJECTION,
    HX_TOKEN_EMBD_NORM, HX_OUTPUT_QUERY,

    /* The rest are in each layer. */
    HX_ATTN_NORM, HX_ATTN_QKV, HX_ATTN_Q, HX_ATTN_K, HX_ATTN_V, HX_ATTN_Q_NORM, HX_ATTN_K_NORM,
    HX_ATTN_SINKS, HX_ATTN_OUTPUT, HX_POST_ATTN_NORM,
    HX_ATTN_Q_A, HX_ATTN_Q_A_NORM, HX_ATTN_Q_B, HX_ATTN_KV_A, HX_ATTN_KV_A_NORM, HX_ATTN_KV_B,
    HX_ATTN_K_B, HX_ATTN_V_B,
    HX_SSM_IN, HX_ATTN_GATE, HX_SSM_ALPHA, HX_SSM_BETA, HX_SSM_BETA_ALPHA, HX_SSM_CONV, HX_SSM_A,
    HX_SSM_DT, HX_SSM_NORM, HX_SSM_OUT, HX_SSM_QKV_GATE, HX_SSM_BETA_ON_ALPHA,
    HX_FFN_NORM, HX_FFN_GATE, HX_FFN_UP, HX_FFN_DOWN, HX_POST_DENSE_NORM, HX_POST_FFN_NORM,
    HX_ROUTER_NORM, HX_ROUTER, HX_SELECTION_BIAS, HX_EXPS_NORM, HX_GATE_UP_EXPS, HX_GATE_EXPS,
    HX_UP_EXPS, HX_DOWN_EXPS, HX_EXPS_SCALE, HX_POST_EXPS_NORM,
    HX_GATE_SHEXP, HX_UP_SHEXP, HX_DOWN_SHEXP, HX_ROUTER_SHEXP,
    HX_LAYER_INPUT_GATE, HX_LAYER_INPUT_PROJ, HX_LAYER_INPUT_NORM, HX_LAYER_SCALE,
    HX_MTP_PROJECTION, HX_MTP_EMBEDDING_NORM, HX_MTP_STATE_NORM, HX_MTP_OUTPUT_NORM,
    HX_MTP_HC_NORM, HX_MTP_HC_DOWN, HX_MTP_HC_UP,
    HX_ATTN_HC_NORM, HX_ATTN_HC_DOWN, HX_ATTN_HC_UP, HX_ATTN_HC_INJECT, HX_ATTN_HC_DOWN_INJECT,
    HX_FFN_HC_NORM, HX_FFN_HC_DOWN, HX_FFN_HC_UP, HX_FFN_HC_INJECT, HX_FFN_HC_DOWN_INJECT,
    HX_INDEX_Q, HX_INDEX_K, HX_INDEX_Q_NORM, HX_INDEX_K_NORM,
    HX_NGRAM_KEY, HX_NGRAM_VALUE, HX_NGRAM_KEY_NORM, HX_NGRAM_QUERY_NORM, HX_NGRAM_CONV_NORM,
    HX_NGRAM_CONV,
    HX_Q_INPUT_NORM, HX_K_INPUT_NORM, HX_V_INPUT_NORM, HX_BIAS_WEIGHTS, HX_SINK_PROJ,
    HX_BIAS_PROFILES, HX_Q_SCALES, HX_BIAS_SCALES,
    HX_K_CONV, HX_V_CONV, HX_K_CONV_PROJ, HX_V_CONV_PROJ, HX_POST_ATTN_CONV, HX_POST_FFN_CONV,
    HX_ATTN_QUERIES, HX_FFN_QUERY, HX_MESSAGE_QUERIES,
    HX_LOOP_Q_DOWN, HX_LOOP_Q_FORGET, HX_LOOP_Q_GAIN, HX_LOOP_K_DOWN, HX_LOOP_K_FORGET, HX_LOOP_K_GAIN,
    HX_LOOP_V_DOWN, HX_LOOP_V_FORGET, HX_LOOP_V_GAIN,
    HX_LOOP_FFN_DOWN, HX_LOOP_FFN_FORGET, HX_LOOP_FFN_GAIN,
    HX_TENSOR_COUNT
} hx_tensor_id;
// clang-format on

/* What a tensor is for. It decides the format that a mix gives it, and its made-up values. */
typedef enum hx_role {
    HX_ROLE_MATRIX,
    HX_ROLE_EMBEDDING,
    HX_ROLE_OUTPUT,
    HX_ROLE_K,
    HX_ROLE_V,
    HX_ROLE_ATTENTION_OUTPUT,
    HX_ROLE_DOWN,
    HX_ROLE_ROUTER, /* is written in F32, and read in any format */
    /* The rest must be F32. */
    HX_ROLE_CONVOLUTION,
    HX_ROLE_BIAS,
    HX_ROLE_NORM, /* an RMSNorm's weights, or any other multiplier that is near 1 */
    HX_ROLE_POST_NORM,
    HX_ROLE_OUTPUT_NORM,
    HX_ROLE_DECAY,
    HX_ROLE_ROPE_DIVISORS,
} hx_role;

typedef enum hx_tensor_form {
    HX_LINEAR,       /* if it is a matrix, a file may hold a bias beside it */
    HX_UNBIASED,     /* this and the next two have none */
    HX_PREFILL_ONLY, /* decode reads little of it */
    HX_INGREDIENT, /* only the host reads it, as for a derived weight, so it stays off the device */
} hx_tensor_form;

typedef struct hx_tensor_spec {
    const char *name;   /* in a layer, after "blk.N." */
    const char *source; /* Hugging Face's usual name; in a layer, after "model.layers.N." */
    uint8_t dims[3];    /* for hx_tensor_shape */
    hx_role role;
    hx_tensor_form form;
} hx_tensor_spec;

extern const hx_tensor_spec hx_tensor_specs[HX_TENSOR_COUNT];

hx_name hx_tensor_name(hx_tensor_id id, int64_t layer);
hx_name hx_bias_name(const char *weight_name); /* in GGUF or at Hugging Face */

/* A file may hold a factor for a matrix, or for each expert's, in a tensor beside it. */
bool hx_takes_scale(hx_tensor_id id);
hx_name hx_scale_name(const char *weight_name);

/* NULL if the file lacks it. */
const hx_gguf_tensor *hx_find_tensor(const hx_gguf *file, hx_tensor_id id, int64_t layer);

/* A tensor's length along one dimension, and the keys that it follows from, for error messages. */
typedef struct hx_extent {
    int64_t length;
    int key;
    const char *relation; /* optional, as is the other key */
    int other_key;
} hx_extent;

/* Row length, rows and experts. Beyond `dims`, the lengths are 1. */
typedef struct hx_shape {
    int32_t dims;
    hx_extent extents[3];
} hx_shape;

hx_shape hx_tensor_shape(const hx_hparams *h, hx_tensor_id id);
hx_shape hx_bias_shape(hx_shape weight);
hx_shape hx_scale_shape(hx_shape weight);

#endif
