/* The blocks that architectures are built from. Each reads its keys once, loads its weights for
 * every layer, and when run adds its result to the residual stream. */
#ifndef HX_MODEL_BLOCKS_H
#define HX_MODEL_BLOCKS_H

#include "kernel/device.h"
#include "model/loader.h"
#include "model/pass.h"

typedef struct hx_architecture {
    const char *name; /* general.architecture */
    void (*read_keys)(hx_loader *loader);
    void (*load_layer)(hx_loader *loader, hx_layer *layer);
    void (*run_layer)(hx_pass *pass, const hx_layer *layer);
} hx_architecture;

/* Each NAME is defined as `const hx_architecture hx_NAME` in its family's file. */
// clang-format off
#define HX_ARCHITECTURES(X) \
    X(llama) X(qwen2) X(qwen3) X(qwen3moe) X(granitemoe) \
    X(deepseek2) X(qwen35) X(qwen35moe) X(gpt_oss) X(gemma4)
// clang-format on

#define HX_DECLARE_ARCHITECTURE(name) extern const hx_architecture hx_##name;
HX_ARCHITECTURES(HX_DECLARE_ARCHITECTURE)

/* ---- Rotary positions, whose keys are read after those of attention ------------------------- */

void hx_read_rope_keys(hx_loader *loader, hx_rope_pairing pairing);
void hx_read_window_rope_keys(hx_loader *loader, int64_t head_size);

/* YaRN slows pairs along a ramp, whose ends are usually rounded to whole pairs. */
void hx_leave_yarn_unrounded(hx_loader *loader);
double hx_yarn_score_gain(hx_loader *loader);

/* ---- Blocks that mix tokens. Loading one also settles the layer's cache. -------------------- */

int64_t hx_read_head_size(hx_loader *loader, const char *key, const char *value_key);
void hx_read_attention_keys(hx_loader *loader);
void hx_read_window_key(hx_loader *loader);
void hx_load_attention(hx_loader *loader, hx_layer *layer);
void hx_load_head_norms(hx_loader *loader, hx_attention_block *block);
void hx_load_value_norm(hx_loader *loader, hx_attention_block *block); /* one without weights */
void hx_load_sinks(hx_loader *loader, hx_attention_block *block);
void hx_grouped_query_attention(hx_pass *pass, const hx_attention_block *block);

void hx_read_latent_keys(hx_loader *loader); /* those of its rotary positions too */
void hx_load_latent_attention(hx_loader *loader, hx_layer *layer);
hx_expansion hx_lay_out_expansion(const hx_model *model, int64_t context, hx_arena *arena);
void hx_latent_attention(hx_pass *pass, const hx_latent_block *block);

void hx_read_delta_net_keys(hx_loader *loader);
void hx_load_delta_net(hx_loader *loader, hx_layer *layer);
void hx_gated_delta_net(hx_pass *pass, const hx_delta_net_block *block);

/* ---- Feed-forward. `norm` names the tensor of the norm on its input. ------------------------ */

void hx_read_feed_forward_keys(hx_loader *loader);
void hx_load_feed_forward(hx_loader *loader, hx_feed_forward_block *block, const char *norm);
void hx_gated_feed_forward(hx_pass *pass, const hx_feed_forward_block *block);

void hx_read_expert_keys(hx_loader *loader);
void hx_read_routing_keys(hx_loader *loader); /* scoring, groups and scale, after the above */
void hx_load_experts(hx_loader *loader, hx_feed_forward_block *block, const char *norm);
void hx_load_shared_expert(hx_loader *loader, hx_feed_forward_block *block, hx_extent hidden);
void hx_mixture_of_experts(hx_pass *pass, const hx_feed_forward_block *block);

/* The dense unit, and beside it any experts, with norms on their results. Then the whole residual
 * stream is scaled. */
void hx_normed_feed_forward(hx_pass *pass, const hx_feed_forward_block *block, float scale);

/* ---- An embedding for each layer ------------------------------------------------------------ */

void hx_load_layer_embedding(hx_loader *loader); /* if the model has one */
void hx_load_layer_input(hx_loader *loader, hx_layer_input_block *block);
void hx_embed_for_layers(hx_pass *pass); /* before the first layer */
void hx_add_layer_input(hx_pass *pass, const hx_layer_input_block *block, float scale);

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

/* HX_RUN of hx_matmul and of hx_run_overlapped, with the pass's `exact` in every matmul. */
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

static inline hx_norm hx_norm_view(const hx_pass *pass, const hx_weight *weight) {
    return (hx_norm){.weight = hx_address(pass, weight), .epsilon = pass->model->epsilon};
}

static inline hx_matrix hx_rows(float *values) {
    return (hx_matrix){.data = values, .type = HX_F32};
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

/* Normalizes the residual stream, and writes up to three projections of it side by side. */
void hx_project(hx_pass *pass, const char *stage, const hx_weight *norm,
                const hx_linear parts[HX_MATMUL_MAX_PARTS], float *output);

/* Starts that stage, and gives its matmul to the caller to run. */
hx_matmul_args hx_projection(const hx_pass *pass, const char *stage, const hx_weight *norm,
                             const hx_linear parts[HX_MATMUL_MAX_PARTS], float *output);

/* Arguments with all that follows from the batch filled in. */
hx_rope_args hx_rope_on_batch(const hx_pass *pass, const hx_rope_args *settings,
                              const hx_page_map *pages);
hx_attention_args hx_attention_on_batch(const hx_pass *pass, const hx_page_map *pages);

/* Whether anything will read what a block mixes for the batch's tokens. */
static inline bool hx_is_needed(const hx_pass *pass, const hx_mixer_output *output) {
    return output->layer < pass->model->info.layers - 1 || pass->shape.outputs > 0;
}

void hx_load_mixer_output(hx_loader *loader, hx_mixer_output *output, const char *name,
                          hx_extent columns);

/* `mixed` is the activations' `attended` or `qkv`. In the last layer, which has stored all that it
 * will by now, only the tokens that need logits go on. */
void hx_add_mixer_output(hx_pass *pass, const hx_mixer_output *output, float *mixed);

/* Copies the rows that need logits from an array with a row for each token. */
void hx_pick_outputs(hx_pass *pass, const float *source, int64_t columns, float *target);

/* Narrows the residual stream to those rows. */
void hx_keep_only_outputs(hx_pass *pass);

#endif
