/* A model's dimensions, and the GGUF keys and tensors that follow from them, named as llama.cpp
 * names them. A config.json gives a blueprint, and so does the name of a shape. */
#ifndef HX_CONVERT_BLUEPRINT_H
#define HX_CONVERT_BLUEPRINT_H

#include "gguf/writer.h"

/* ---- Dimensions, where 0 means that the model has no such thing ----------------------------- */

typedef enum hx_blueprint_scaling {
    HX_SCALING_NONE,
    HX_SCALING_LINEAR,
    HX_SCALING_YARN,
    HX_SCALING_LLAMA3,       /* these two are stored as a tensor of divisors, with no keys */
    HX_SCALING_PROPORTIONAL, /* only the fastest pairs turn */
} hx_blueprint_scaling;

typedef struct hx_blueprint_rope {
    double base;
    int64_t size; /* 0 means the whole head */
    hx_blueprint_scaling scaling;
    double factor;
    int64_t original_context;
    double magnitude;    /* YaRN's, over what the other keys imply */
    double score_weight; /* DeepSeek's mscale_all_dim */
    double beta_fast;
    double beta_slow;
    double low_frequency_factor; /* Llama 3's */
    double high_frequency_factor;
    int64_t turning_pairs; /* if proportional */
} hx_blueprint_rope;

typedef struct hx_blueprint_routing {
    bool is_sigmoid; /* and then it has a bias */
    bool renormalizes;
    double scale;
    int64_t groups;
    int64_t groups_used;
} hx_blueprint_routing;

/* The layers with a window, where their heads differ from the others'. */
typedef struct hx_blueprint_window {
    int64_t tokens;
    int64_t kv_heads;
    int64_t head_size;
    double rope_base;
} hx_blueprint_window;

typedef struct hx_blueprint {
    const struct hx_family *family;
    const char *architecture;
    int64_t layers;
    int64_t width;
    int64_t heads;
    int64_t kv_heads;
    int64_t head_size;
    int64_t hidden_width; /* of the feed-forward block */
    int64_t experts;
    int64_t experts_used;
    int64_t expert_width; /* 0 where hidden_width stands for it */
    int64_t shared_width; /* of all shared experts together */
    int64_t dense_layers; /* before the first with experts */
    int64_t vocabulary;
    int64_t context;
    double norm_epsilon;
    hx_blueprint_rope rope;
    hx_blueprint_routing routing;

    int64_t full_interval; /* every so many layers attend in full */
    hx_blueprint_window window;
    struct {
        int64_t q_rank, kv_rank, value_size;
    } latent;
    struct {
        int64_t key_heads, value_heads, head_size, taps;
    } delta_net;
    int64_t borrowing_layers;  /* the last ones, which read earlier layers' keys and values */
    int64_t layer_input_width; /* of each layer's own embedding */
    int64_t prediction_layers; /* that a checkpoint has after the others, and a file leaves out */

    bool is_tied;           /* the embedding is the output matrix too */
    bool has_centred_norms; /* a checkpoint holds their weights less 1 */
    bool has_qk_norm;
    bool has_qkv_bias;
    bool has_output_bias;
    bool interleaves_pairs; /* RoPE turns neighbours, so rows of Q and K are reordered */
    bool has_mxfp4_experts;
    bool has_keys_as_values;  /* in the layers that attend in full */
    bool has_wider_borrowers; /* their feed-forward blocks are twice as wide */

    double embedding_scale;
    double residual_scale;
    double attention_scale;
    double logit_divisor;
    double logit_cap;
} hx_blueprint;

/* ---- Tensors -------------------------------------------------------------------------------- */

/* What a mix or a made-up model needs to know of a tensor. */
typedef enum hx_role {
    HX_ROLE_MATRIX,
    HX_ROLE_EMBEDDING,
    HX_ROLE_OUTPUT,
    HX_ROLE_K,
    HX_ROLE_V,
    HX_ROLE_ATTENTION_OUTPUT,
    HX_ROLE_DOWN,
    /* The rest are always F32. */
    HX_ROLE_ROUTER,
    HX_ROLE_CONVOLUTION,
    HX_ROLE_BIAS,
    HX_ROLE_NORM, /* or any other multiplier that is near 1 */
    HX_ROLE_RESULT_NORM,
    HX_ROLE_OUTPUT_NORM,
    HX_ROLE_DECAY,         /* a checkpoint holds log(-x) */
    HX_ROLE_ROPE_DIVISORS, /* has no source */
} hx_role;

/* One way in which a checkpoint may hold a tensor. */
typedef struct hx_source {
    /* In a layer it follows "model.layers.N.". With a # in it, each expert has its own tensor. */
    const char *name;

    /* Where it is not simply the tensor itself: its shape, the row length last, and where in it the
     * tensor's first value stands, and the next along a row, down a column and among experts. */
    int64_t shape[3];
    int64_t first;
    int64_t steps[3];
} hx_source;

/* From `first` on, a checkpoint has runs of [outer, inner, unit] where a file has
 * [inner, outer, unit]. */
typedef struct hx_reordering {
    int64_t first;
    int64_t outer; /* 0 if there is none */
    int64_t inner;
    int64_t unit;
} hx_reordering;

enum { HX_MAX_SOURCES = 5 };

typedef struct hx_planned_tensor {
    char name[HX_GGUF_NAME_CAPACITY];
    hx_role role;
    int64_t layer; /* -1 for the model's own */
    hx_type type;
    bool keeps_type; /* whatever the mix */
    int32_t dims;
    int64_t shape[3]; /* row length, rows, experts; 1 beyond `dims` */

    hx_source sources[HX_MAX_SOURCES];
    hx_reordering row_order;
    hx_reordering column_order;
    float addend; /* to each of the checkpoint's values */
} hx_planned_tensor;

void hx_blueprint_put_keys(const hx_blueprint *model, hx_gguf_writer *writer);

/* Lists the tensors in the order of the file. The caller frees `tensors`. */
hx_status hx_blueprint_tensors(const hx_blueprint *model, hx_planned_tensor **tensors,
                               int64_t *count);

/* The values of the tensor in that role. */
void hx_fill_rope_divisors(const hx_blueprint *model, float *divisors);

#endif
