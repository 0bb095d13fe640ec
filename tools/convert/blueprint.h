/* A model's dimensions, and the GGUF keys and tensors that follow from them, named as llama.cpp
 * names them. A config.json gives a blueprint, and so does the name of a shape. */
#ifndef HX_CONVERT_BLUEPRINT_H
#define HX_CONVERT_BLUEPRINT_H

#include "gguf/writer.h"

typedef enum hx_blueprint_scaling {
    HX_SCALING_NONE,
    HX_SCALING_LINEAR,
    HX_SCALING_YARN,
    HX_SCALING_LLAMA3, /* stored as a tensor of divisors, with no keys */
} hx_blueprint_scaling;

typedef struct hx_blueprint_rope {
    double base;
    hx_blueprint_scaling scaling;
    double factor;
    int64_t original_context;
    double magnitude; /* YaRN's, over what `factor` alone implies */
    double beta_fast;
    double beta_slow;
    double low_frequency_factor; /* Llama 3's */
    double high_frequency_factor;
} hx_blueprint_rope;

typedef struct hx_blueprint {
    const char *architecture;
    int64_t layers;
    int64_t width;
    int64_t heads;
    int64_t kv_heads;
    int64_t head_size;
    int64_t hidden_width; /* of the feed-forward block */
    int64_t experts;      /* 0 in a dense model */
    int64_t experts_used;
    int64_t expert_width; /* 0 where hidden_width stands for it */
    int64_t vocabulary;
    int64_t context;
    double norm_epsilon;
    hx_blueprint_rope rope;

    bool is_tied; /* the embedding is the output matrix too */
    bool has_qk_norm;
    bool has_qkv_bias;
    bool has_output_bias;
    bool interleaves_pairs; /* RoPE turns neighbours, so rows of Q and K are reordered */

    /* Granite's; 0 in other models. */
    double embedding_scale;
    double residual_scale;
    double attention_scale;
    double logit_divisor;
} hx_blueprint;

/* The model's own tensors, then a layer's, in the order of the file. */
typedef enum hx_role {
    HX_ROLE_ROPE_DIVISORS,
    HX_ROLE_EMBEDDING,
    HX_ROLE_OUTPUT_NORM,
    HX_ROLE_OUTPUT,
    HX_ROLE_ATTENTION_NORM,
    HX_ROLE_Q,
    HX_ROLE_K,
    HX_ROLE_V,
    HX_ROLE_Q_BIAS,
    HX_ROLE_K_BIAS,
    HX_ROLE_V_BIAS,
    HX_ROLE_Q_NORM,
    HX_ROLE_K_NORM,
    HX_ROLE_ATTENTION_OUTPUT,
    HX_ROLE_ATTENTION_OUTPUT_BIAS,
    HX_ROLE_HIDDEN_NORM,
    HX_ROLE_ROUTER,
    HX_ROLE_GATE,
    HX_ROLE_UP,
    HX_ROLE_DOWN,
    HX_ROLE_COUNT,
} hx_role;

typedef struct hx_planned_tensor {
    char name[HX_GGUF_NAME_CAPACITY];
    hx_role role;
    int64_t layer; /* -1 for the model's own */
    hx_type type;
    int32_t dims;
    int64_t shape[3]; /* row length, rows, experts; 1 beyond `dims` */
} hx_planned_tensor;

void hx_blueprint_put_keys(const hx_blueprint *model, hx_gguf_writer *writer);

/* Lists the tensors, all as F32. The caller frees `tensors`. */
hx_status hx_blueprint_tensors(const hx_blueprint *model, hx_planned_tensor **tensors,
                               int64_t *count);

#endif
