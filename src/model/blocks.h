/* The blocks that architectures are built from. Each binds the weights that were loaded for its
 * layer, and when run adds its result to the residual stream. */
#ifndef HX_MODEL_BLOCKS_H
#define HX_MODEL_BLOCKS_H

#include "kernel/device.h"
#include "kernel/distance_bias.h"
#include "kernel/message_gates.h"
#include "model/loader.h"
#include "model/pass.h"

/* ---- Binding, which also settles a layer's cache and the sizes of the activations ----------- */

hx_status hx_bind_rope(hx_loader *loader);
void hx_bind_layer_embedding(hx_loader *loader);
void hx_bind_head_ends(hx_loader *loader); /* those that have just been loaded, if any */

void hx_bind_attention(hx_loader *loader, hx_layer *layer);
void hx_bind_latent_attention(hx_loader *loader, hx_layer *layer);
void hx_bind_delta_net(hx_loader *loader, hx_layer *layer);
void hx_bind_feed_forward(hx_loader *loader, hx_feed_forward_block *block);
void hx_bind_layer_input(hx_loader *loader, hx_layer_input_block *block);

void hx_bind_depth_ends(hx_loader *loader);
void hx_bind_biased_attention(hx_loader *loader, hx_layer *layer);
void hx_bind_depth(hx_loader *loader, hx_layer *layer);
void hx_bind_later_passes(hx_loader *loader); /* once a loop's last layer is bound */

double hx_yarn_score_gain(const hx_hparams *h);
hx_expansion hx_lay_out_expansion(const hx_model *model, int64_t context, hx_arena *arena);

/* ---- Running -------------------------------------------------------------------------------- */

void hx_grouped_query_attention(hx_pass *pass, const hx_attention_block *block);
void hx_latent_attention(hx_pass *pass, const hx_latent_block *block);
void hx_gated_delta_net(hx_pass *pass, const hx_delta_net_block *block);

void hx_gated_feed_forward(hx_pass *pass, const hx_feed_forward_block *block);
void hx_mixture_of_experts(hx_pass *pass, const hx_feed_forward_block *block);
void hx_dense_or_experts(hx_pass *pass, const hx_feed_forward_block *block); /* as loaded */

/* Grouped-query attention and then that: the layer of many architectures. */
void hx_llama_layer(hx_pass *pass, const hx_layer *layer);

/* The dense unit, and beside it any experts, with an RMSNorm on each result. Then the whole
 * residual stream is scaled. */
void hx_normed_feed_forward(hx_pass *pass, const hx_feed_forward_block *block, float scale);

/* Per-layer embeddings: look them up before the first layer, and add one at the end of each. */
void hx_embed_for_layers(hx_pass *pass);
void hx_add_layer_input(hx_pass *pass, const hx_layer_input_block *block, float scale);

/* With attention over depth, a block gets its input from one of the first two, and its result takes
 * the residual stream's place. The third ends the last layer. */
typedef struct hx_qkv_inputs {
    float *rows[3];
} hx_qkv_inputs;

hx_qkv_inputs hx_attention_inputs(hx_pass *pass, const hx_depth_block *block);
float *hx_feed_forward_input(hx_pass *pass, const hx_depth_block *block);
void hx_end_depth(hx_pass *pass, const hx_depth_block *block);

void hx_biased_attention_of(hx_pass *pass, const hx_biased_block *block, hx_qkv_inputs inputs);
void hx_experts_of(hx_pass *pass, const hx_feed_forward_block *block, float *input);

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

/* HX_RUN of hx_matmul_of_constants and of hx_run_overlapped, with the pass's `exact` in every
 * matmul. */
void hx_multiply(hx_pass *pass, hx_matmul_args args);
void hx_multiply_overlapped(hx_pass *pass, hx_leading_operation first, hx_matmul_args second);

static inline void hx_raise(int64_t *value, int64_t least) {
    *value = hx_max(*value, least);
}

static inline const void *hx_address(const hx_pass *pass, const hx_weight *weight) {
    return weight ? pass->addresses[weight->index] : NULL;
}

/* An absent one has no rows, which ends a matmul's parts. */
hx_weights hx_linear_view(const hx_pass *pass, hx_linear linear);
double hx_linear_bytes(hx_linear linear);

/* In an initializer of a matmul's arguments: the weights and the scale of one part. */
#define HX_PART(index, pass, linear)                                                               \
    .weights[index] = hx_linear_view(pass, linear),                                                \
    .weight_scales[index] = hx_address(pass, (linear).scale)

static inline hx_norm hx_norm_view(const hx_pass *pass, const hx_weight *weight) {
    return (hx_norm){.weight = hx_address(pass, weight), .epsilon = pass->model->epsilon};
}

static inline hx_matrix hx_rows(float *values) {
    return (hx_matrix){.data = values, .type = HX_F32};
}

/* The residual stream, or with several of them their mixer's output. */
static inline hx_matrix hx_block_input(const hx_pass *pass) {
    return hx_rows(pass->activations.mixed ? pass->activations.mixed : pass->residual);
}

/* These two take their steps in floats. */
static inline hx_matrix hx_spaced_rows(float *values, int64_t step) {
    return (hx_matrix){.data = values, .type = HX_F32, .row_stride = step * (int64_t)sizeof(float)};
}

static inline hx_tensor hx_heads(float *values, int64_t token_step, int64_t head_step) {
    return (hx_tensor){
        .data = values,
        .type = HX_F32,
        .token_stride = token_step * (int64_t)sizeof(float),
        .head_stride = head_step * (int64_t)sizeof(float),
    };
}

/* Applies RMSNorm to the residual stream, and writes up to three projections of it side by side. */
void hx_project(hx_pass *pass, const char *stage, const hx_weight *norm,
                const hx_linear parts[HX_MATMUL_MAX_PARTS], float *output);

/* Starts that stage, and gives its matmul to the caller to run. */
hx_matmul_args hx_projection(const hx_pass *pass, const char *stage, const hx_weight *norm,
                             const hx_linear parts[HX_MATMUL_MAX_PARTS], float *output);

/* Arguments with all that follows from the batch filled in. */
hx_rope_args hx_rope_on_batch(const hx_pass *pass, const hx_rope_args *settings,
                              const hx_page_map *pages);
hx_rope_args hx_rope_of_tokens(hx_rope_args all, int64_t first, int64_t count);
hx_attention_args hx_attention_on(const hx_pass *pass, const hx_sub_batch *sub,
                                  const hx_page_map *pages);

static inline const int32_t *hx_query_starts_of(const hx_pass *pass, const hx_sub_batch *sub) {
    return sub->first_sequence > 0 ? pass->batch.prompt_starts : pass->batch.query_starts;
}

static inline hx_tensor hx_from_token(hx_tensor heads, int64_t first) {
    heads.data = heads.data ? (char *)heads.data + first * heads.token_stride : NULL;
    return heads;
}

typedef struct hx_projected_heads {
    hx_tensor q, k, v;
    hx_tensor gates; /* of the result; optional, as is the bias */
    const hx_distance_bias *bias;
} hx_projected_heads;

/* Rotates the heads, stores K and V, and attends into the activations' `attended`. */
void hx_attend(hx_pass *pass, const hx_attention_block *block, const hx_projected_heads *heads);

/* A short convolution's taps, with its residual and its scale folded in. Binding one also makes
 * room for its history in the layer's state. */
enum { HX_TERMS_WITH_TOKEN_TAPS = 2 * HX_CONV_TAPS + 1 };

const hx_weight *hx_derive_taps(hx_loader *loader, const hx_gguf_tensor **stored,
                                bool has_token_taps);
hx_conv_block hx_bind_conv(hx_loader *loader, hx_layer *layer, const hx_gguf_tensor **stored,
                           bool has_token_taps);
hx_conv_batch hx_conv_on_batch(const hx_pass *pass);
hx_short_conv hx_conv_view(const hx_pass *pass, hx_conv_block block, const float *input,
                           int64_t stride);

/* The `hadamard` of hx_rope for heads that meet in this cache: 0 unless it is quantized. */
int64_t hx_hadamard_for(const hx_layer_cache *cache, int64_t head_size);

/* False in the last layer if no token needs logits: the block then only fills its cache. */
static inline bool hx_is_needed(const hx_pass *pass, const hx_mixer_output *output) {
    return hx_feed_forward_rows(pass->model, &pass->shape, output->layer) > 0;
}

hx_mixer_output hx_bind_mixer_output(hx_loader *loader, hx_tensor_id id);

/* `mixed` is the activations' `attended`, `absorbed` or `qkv`. In the last layer, whose cache is
 * written by now, only the tokens that need logits go on. */
void hx_add_mixer_output(hx_pass *pass, const hx_mixer_output *output, float *mixed);

/* Copies the rows that need logits from an array with a row for each token. */
void hx_pick_outputs(hx_pass *pass, const float *source, int64_t columns, float *target);

void hx_copy_rows(hx_pass *pass, const float *source, int64_t rows, int64_t columns, float *target);

/* Looks the batch's tokens up in the pass's embedding. */
void hx_embed(hx_pass *pass, hx_matrix output);

/* Narrows the residual stream to those rows. */
void hx_keep_only_outputs(hx_pass *pass);

#endif
