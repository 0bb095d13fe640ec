/* A model as its file describes it: sizes, settings and weights, tied to no device. */
#ifndef HX_MODEL_MODEL_H
#define HX_MODEL_MODEL_H

#include "base/status.h"
#include "gguf/gguf.h"
#include "hexpert/engine.h"
#include "kernel/shapes.h"

/* How much of a weight one token reads. */
typedef enum hx_weight_use { HX_USE_ALL, HX_USE_ONE_ROW, HX_USE_SOME_EXPERTS } hx_weight_use;

/* A handle on a weight. Each engine keeps its own address for it, under `index`. */
typedef struct hx_weight {
    int64_t index;
    hx_type type;
    int64_t rows;
    int64_t columns;
    int64_t bytes;
    hx_weight_use use;
    const hx_gguf_tensor **pieces; /* one, or in old files one for each expert */
    int64_t piece_count;
} hx_weight;

typedef struct hx_linear {
    const hx_weight *weight;
    const hx_weight *bias; /* or NULL */
} hx_linear;

typedef struct hx_attention_block {
    int64_t layer;
    const hx_weight *norm;
    hx_linear q, k, v, output;
    const hx_weight *q_norm, *k_norm; /* or NULL */
} hx_attention_block;

typedef struct hx_feed_forward_block {
    const hx_weight *norm;
    hx_linear router; /* of a mixture of experts */
    hx_linear gate, up, down;
} hx_feed_forward_block;

typedef struct hx_layer {
    hx_attention_block attention;
    hx_feed_forward_block feed_forward;
} hx_layer;

/* Multipliers, as the kernels take them: 0 leaves the usual value. */
typedef struct hx_scales {
    float embedding;
    float attention;
    float residual;
    float logits;
} hx_scales;

struct hx_model {
    hx_gguf *file;
    struct hx_tokenizer *tokenizer; /* NULL if the file has no vocabulary */
    const struct hx_architecture *architecture;

    hx_model_info info;
    float epsilon;
    hx_scales scales;
    bool renormalizes_experts;
    hx_rope_args rope; /* with the fields that are the same in every call */
    float rope_divisors[HX_MAX_ROTARY_DIM / 2];

    const hx_weight *embedding;
    hx_layer *layers;
    const hx_weight *output_norm;
    hx_linear output;

    hx_weight *weights; /* all of the above, in order of use */
    int64_t weight_count;
    const hx_gguf_tensor **pieces; /* of all weights */
    int64_t piece_count;
};

#endif
