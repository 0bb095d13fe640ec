/* The blocks that architectures are built from. Each reads its keys once, loads its weights for
 * every layer, and when run adds its result to the residual stream. */
#ifndef HX_MODEL_BLOCKS_H
#define HX_MODEL_BLOCKS_H

#include "model/loader.h"
#include "model/pass.h"

typedef struct hx_architecture {
    const char *name; /* general.architecture */
    void (*read_keys)(hx_loader *loader);
    void (*load_layer)(hx_loader *loader, hx_layer *layer);
    void (*run_layer)(hx_pass *pass, const hx_layer *layer);
} hx_architecture;

/* Each NAME is defined as `const hx_architecture hx_NAME` in NAME.c. */
#define HX_ARCHITECTURES(X) X(llama) X(qwen2) X(qwen3) X(qwen3moe) X(granitemoe)

#define HX_DECLARE_ARCHITECTURE(name) extern const hx_architecture hx_##name;
HX_ARCHITECTURES(HX_DECLARE_ARCHITECTURE)

/* ---- Attention ------------------------------------------------------------------------------ */

void hx_read_attention_keys(hx_loader *loader);
void hx_read_rope_keys(hx_loader *loader, hx_rope_pairing pairing); /* after the above */
void hx_load_attention(hx_loader *loader, hx_attention_block *block);
void hx_load_head_norms(hx_loader *loader, hx_attention_block *block);
void hx_grouped_query_attention(hx_pass *pass, const hx_attention_block *block);

/* ---- Feed-forward --------------------------------------------------------------------------- */

void hx_read_feed_forward_keys(hx_loader *loader);
void hx_load_feed_forward(hx_loader *loader, hx_feed_forward_block *block);
void hx_gated_feed_forward(hx_pass *pass, const hx_feed_forward_block *block);

void hx_read_expert_keys(hx_loader *loader);
void hx_load_experts(hx_loader *loader, hx_feed_forward_block *block);
void hx_mixture_of_experts(hx_pass *pass, const hx_feed_forward_block *block);

/* ---- For writing blocks --------------------------------------------------------------------- */

/* Issues a kernel operation, given an initializer of its arguments, unless an earlier one failed.
 */
#define HX_RUN(pass, operation, ...)                                                               \
    do {                                                                                           \
        if ((pass)->status == HX_OK) {                                                             \
            operation##_args args_ = __VA_ARGS__;                                                  \
            args_.size = sizeof args_;                                                             \
            (pass)->status = operation((pass)->queue, &args_);                                     \
        }                                                                                          \
    } while (0)

static inline const void *hx_address(const hx_pass *pass, const hx_weight *weight) {
    return weight ? pass->addresses[weight->index] : NULL;
}

static inline hx_weights hx_linear_view(const hx_pass *pass, hx_linear linear) {
    return (hx_weights){
        .data = hx_address(pass, linear.weight),
        .type = linear.weight->type,
        .rows = linear.weight->rows,
        .bias = hx_address(pass, linear.bias),
    };
}

static inline double hx_linear_bytes(hx_linear linear) {
    return (double)linear.weight->bytes;
}

static inline hx_norm hx_norm_view(const hx_pass *pass, const hx_weight *weight) {
    return (hx_norm){.weight = hx_address(pass, weight), .epsilon = pass->model->epsilon};
}

static inline hx_matrix hx_rows(float *values) {
    return (hx_matrix){.data = values, .type = HX_F32};
}

/* Copies the rows that need logits from an array with a row for each token. */
void hx_pick_outputs(hx_pass *pass, const float *source, int64_t columns, float *target);

/* Narrows the residual stream to those rows. Once the last layer has stored its keys and values,
 * nothing depends on the others. */
void hx_keep_only_outputs(hx_pass *pass);

#endif
