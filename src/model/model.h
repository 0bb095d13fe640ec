/* A model as its file describes it: sizes, settings and weights, tied to no device. */
#ifndef HX_MODEL_MODEL_H
#define HX_MODEL_MODEL_H

#include "base/status.h"
#include "gguf/gguf.h"
#include "hexpert/engine.h"
#include "kernel/shapes.h"
#include "kernel/short_conv.h"
#include "model/ngram_hash.h"

/* ---- Weights -------------------------------------------------------------------------------- */

/* How much of a weight one token reads. */
typedef enum hx_weight_use {
    HX_USE_ALL,
    HX_USE_ONE_ROW,
    HX_USE_SOME_EXPERTS,
    HX_USE_IN_PREFILL,
    HX_USE_ELSEWHERE, /* in a part of a model: only other parts read it */
} hx_weight_use;

typedef struct hx_weight hx_weight;

/* Computes one [rows, columns] matrix of a derived weight, which the file holds in another form. */
typedef void hx_recipe(const hx_model *model, const hx_weight *weight, int64_t matrix,
                       float *values);

/* A handle on a weight. Each engine keeps its own address for it, under `index`. */
struct hx_weight {
    int64_t index;
    hx_type type;
    int64_t rows;
    int64_t columns;
    int64_t bytes;
    hx_weight_use use;
    int64_t layer; /* that it was loaded for, or -1 */

    /* One, or in old files one for each expert. With a recipe, these are its ingredients. */
    const hx_gguf_tensor **pieces;
    int64_t piece_count;
    hx_recipe *recipe;
};

typedef struct hx_linear {
    const hx_weight *weight;
    const hx_weight *bias;  /* or NULL */
    const hx_weight *scale; /* of each expert's weights, or NULL */

    /* Unless `rows` is 0, it is this slice of every `expert_rows` rows of the weight. */
    int64_t first_row;
    int64_t rows;
    int64_t expert_rows;
} hx_linear;

/* ---- Blocks, whose weights are NULL where a model lacks them -------------------------------- */

/* The output projection of attention or DeltaNet, which adds to the residual stream. */
typedef struct hx_mixer_output {
    int64_t layer;
    hx_linear projection;
    const hx_weight *norm;
} hx_mixer_output;

/* It picks the `top_blocks` blocks of keys that a token attends to. Without one, `heads` is 0. */
typedef struct hx_indexer {
    hx_linear q, k;
    const hx_weight *q_norm, *k_norm;
    int64_t heads;
    int64_t head_size;
    int64_t block_size;
    int64_t top_blocks;
} hx_indexer;

typedef struct hx_attention_block {
    int64_t head_size;
    int64_t kv_heads;
    int64_t window;
    const hx_rope_args *rope;
    bool is_gated;
    bool has_whole_qk_norm;
    const struct hx_attention_block *kv_owner; /* an earlier block whose KV cache it shares */

    const hx_weight *norm;
    hx_linear q, k, v; /* where they are fused, `q` is all three */
    const hx_weight *q_norm, *k_norm, *v_norm;
    const hx_weight *sinks;
    hx_indexer indexer;
    hx_mixer_output output;
} hx_attention_block;

/* A short convolution. */
typedef struct hx_conv_block {
    const hx_weight *taps;
    int64_t history_at; /* in the layer's recurrent state, in floats */
} hx_conv_block;

typedef struct hx_biased_block {
    hx_attention_block attention; /* first, where a layer has it */
    const hx_weight *norms[3];    /* of the inputs of Q, K and V */
    hx_linear gate, bias_and_sinks;
    hx_conv_block convs[2]; /* of K and V, as is the next */
    hx_linear token_taps[2];
    const hx_weight *q_scales, *bias_scales, *profiles;
    float qk_clip, bias_clip, log_gain;
    int64_t log_from;
} hx_biased_block;

typedef struct hx_latent_block {
    const hx_weight *norm;
    hx_linear q_down; /* where the queries too pass through a latent */
    const hx_weight *q_norm;
    hx_linear q;
    hx_linear kv_down;
    const hx_weight *kv_norm;
    hx_linear absorb; /* a head's query to the latent's space */
    hx_linear v_up;   /* a head's result from there */
    hx_linear expand; /* a cached token to a head's key and value */
    hx_mixer_output output;
} hx_latent_block;

typedef struct hx_delta_net_block {
    const hx_weight *norm;
    hx_linear qkv, gate, alpha_beta;
    const hx_weight *convolution, *decay_rates, *decay_biases, *head_norm;
    hx_mixer_output output;
} hx_delta_net_block;

/* down(activation(gate x) * up x), between two RMSNorms. */
typedef struct hx_gated_unit {
    const hx_weight *norm;
    hx_linear gate, up, down;
    const hx_weight *output_norm;
} hx_gated_unit;

typedef struct hx_feed_forward_block {
    hx_gated_unit dense; /* alone, or shared by all tokens beside the experts */
    hx_linear dense_gate;
    hx_gated_unit experts;
    const hx_weight *router_norm; /* if it is not the experts' */
    hx_linear router;
    const hx_weight *selection_bias, *expert_scales;
    const hx_weight *output_norm;
} hx_feed_forward_block;

/* Gemma's small models give each layer an embedding of its own. */
typedef struct hx_layer_input_block {
    int64_t layer;
    hx_linear gate, projection;
    const hx_weight *norm;
} hx_layer_input_block;

/* Makes a block's input of several residual streams, and says how its result will join them. */
typedef struct hx_stream_mixer {
    const hx_weight *norm;
    hx_linear down, inject; /* where they are merged, `down` is both */
    hx_linear up;
    bool is_last; /* it gives the final hidden state */
} hx_stream_mixer;

typedef struct hx_ngram_block {
    hx_linear key, value;
    const hx_weight *key_norm, *query_norm, *convolution_norm, *convolution;
    int64_t state_offset; /* of the convolution's history, in the layer's recurrent state */
} hx_ngram_block;

typedef struct hx_gate_block {
    hx_linear down, forget, gain;
} hx_gate_block;

/* A layer's part of attention over depth. */
typedef struct hx_depth_block {
    int64_t layer; /* of the file */
    int64_t pass;  /* of the loop; after it, the last */
    const hx_weight *attention_queries, *feed_forward_query, *message_queries;
    hx_gate_block gates[HX_DEPTH_QUERIES + 1]; /* of Q, K, V and the experts */

    /* A layer's last result is convolved by the next layer, if there is one. */
    hx_conv_block earlier_conv, attention_conv, last_conv;
    const hx_gguf_tensor **stored_last_taps;
} hx_depth_block;

/* ---- Layers --------------------------------------------------------------------------------- */

typedef enum hx_cache_kind {
    HX_CACHE_NONE,
    HX_CACHE_FULL,
    HX_CACHE_WINDOW,
    HX_CACHE_LATENT, /* one head of keys, which begin with the values */
    HX_CACHE_RECURRENT,
} hx_cache_kind;

typedef struct hx_cache_shape {
    hx_cache_kind kind;
    int64_t heads;
    int64_t head_size;
    int64_t state_bytes; /* a layer of any kind may have a recurrent state */
    int64_t index_bytes; /* of a page, for an indexer */
    int64_t block_size;  /* that indexer's */
} hx_cache_shape;

typedef struct hx_layer {
    hx_cache_shape cache;
    union {
        hx_attention_block attention;
        hx_biased_block biased;
        hx_latent_block latent;
        hx_delta_net_block delta_net;
    };
    hx_feed_forward_block feed_forward;
    hx_layer_input_block layer_input;
    hx_stream_mixer attention_mixer, feed_forward_mixer;
    hx_ngram_block ngram;
    hx_depth_block depth;
    float scale; /* of the whole residual stream, at the layer's end */

    /* No stage may begin here, since this or a later layer reads an earlier one's cache or weights.
     * Activations are no reason: hx_crossing_of lists those that cross. */
    bool is_joined;

    /* A looped layer stands here once for each visit. This counts back to the first. */
    int64_t since_first_visit;
} hx_layer;

/* ---- The model ------------------------------------------------------------------------------ */

/* Multipliers, as the kernels take them: 0 leaves the usual value. */
typedef struct hx_scales {
    float embedding;
    float attention;
    float router;
    float residual;
    float logits;
    float logit_cap;
} hx_scales;

/* A head's key is `nope_size` values from the latent, without RoPE, then the rotary ones. */
typedef struct hx_latent_shape {
    int64_t q_rank;
    int64_t kv_rank;
    int64_t nope_size;
    int64_t value_size;
} hx_latent_shape;

/* Attention over depth. The layers form groups, of which some may be looped. */
typedef struct hx_depth_shape {
    int64_t group_size;
    int64_t groups; /* 0 in a model with a plain residual stream */
    int64_t first_looped;
    int64_t looped;
    int64_t gate_rank;
    const hx_weight *embedding_norm, *output_query, *ones;
} hx_depth_shape;

typedef struct hx_layer_embedding {
    int64_t size; /* in one layer */
    const hx_weight *table;
    hx_linear projection;
    const hx_weight *norm;
} hx_layer_embedding;

/* Hyper-connections. With one plain residual stream, `count` is 0. */
typedef struct hx_streams {
    int64_t count;
    int64_t rank;
    hx_stream_mixer output; /* in place of the output's norm */
} hx_streams;

/* How a head takes in a token and the trunk's hidden state from before it, and gives a new state.
 */
typedef struct hx_head_ends {
    const hx_weight *embedding_norm, *state_norm;
    hx_linear input;
    hx_linear output; /* only in Gemma's assistant, which is narrower than its trunk */
} hx_head_ends;

/* The floats that a token needs in each of hx_activations' arrays. Binding raises them. */
typedef struct hx_row_sizes {
    int64_t qkv;
    int64_t absorbed;
    int64_t attended;
    int64_t intermediate;
    int64_t branch;
    int64_t block_table;
    int64_t depth_sums;
} hx_row_sizes;

struct hx_model {
    hx_gguf *file;
    struct hx_tokenizer *tokenizer; /* NULL if the file has no vocabulary */
    const struct hx_architecture *architecture;

    hx_model_info info;
    float epsilon;
    hx_scales scales;
    hx_activation activation;
    hx_latent_shape latent;
    hx_depth_shape depth;
    hx_row_sizes row_sizes;

    /* Arguments with the fields that are the same in every call. */
    hx_route_args routing;
    hx_delta_net_args delta_net;
    hx_rope_args rope;
    hx_rope_args swa_rope; /* where the layers with a window have their own */
    float rope_divisors[HX_MAX_ROTARY_DIM / 2];

    const hx_weight *embedding;
    hx_layer_embedding layer_embedding;
    hx_ngram_table ngrams;
    hx_streams streams;
    hx_layer *layers;
    const hx_weight *output_norm;
    hx_linear output;

    hx_weight *weights; /* all of the above, in the order of the table */
    int64_t weight_count;
    const hx_gguf_tensor **pieces; /* of all weights */
    int64_t piece_count;
    int64_t reread_dense_bytes; /* what a loop's later passes add to the two counts in `info` */
    int64_t reread_expert_bytes;
    int64_t kv_owners[2]; /* the last layers with their own keys: full, and with a window; or -1 */

    /* The file's head for multi-token prediction, as a model of its own. One that is broken leaves
     * the trunk usable. A head has no embedding, and may lack the output and its norm. */
    hx_model *head;
    hx_failure head_failure;
    hx_head_ends ends; /* in a head */

    /* In a part of a model (part.h), how many layers other parts run. */
    int64_t layers_before;
    int64_t layers_after;
};

static inline bool hx_holds_only_head(const hx_model *model) {
    return model->info.layers == 0;
}

/* The floats that a head takes from the trunk for each token. */
static inline int64_t hx_state_size(const hx_model *model) {
    return hx_max(model->streams.count, 1) * model->info.width;
}

/* A row of the activations' `low`. */
static inline int64_t hx_low_size(const hx_model *model) {
    return model->streams.rank + model->streams.count;
}

/* Its info, with the bytes of a looped layer's weights counted for each visit. */
static inline hx_model_info hx_info_as_read(const hx_model *model) {
    hx_model_info info = model->info;
    info.dense_bytes += model->reread_dense_bytes;
    info.expert_bytes += model->reread_expert_bytes;
    return info;
}

static inline int64_t hx_first_visit(const hx_model *model, int64_t layer) {
    return layer - model->layers[layer].since_first_visit;
}

static inline int64_t hx_end_layer(const hx_model *model) {
    return model->info.layers - model->layers_after;
}

/* Refuses a file that holds only a head. */
hx_status hx_check_trunk(const hx_model *model);

#endif
