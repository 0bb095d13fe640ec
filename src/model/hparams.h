/* A model's hyperparameters, and the GGUF keys that hold them. */
#ifndef HX_MODEL_HPARAMS_H
#define HX_MODEL_HPARAMS_H

#include "base/status.h"
#include "kernel/distance_bias.h"
#include "kernel/indexer.h"
#include "kernel/shapes.h"
#include "kernel/short_conv.h"
#include "kernel/streams.h"
#include "model/ngram_hash.h"
#include "model/tensors.h"

enum {
    HX_MAX_LAYERS = 1024,
    HX_MAX_HEADS = 1024,
    HX_MAX_SIZE = 1 << 20,
    HX_MAX_EXPERTS = 1 << 14,
    HX_MAX_VOCABULARY = 1 << 24,
};
enum { HX_GATING_SOFTMAX = 1, HX_GATING_SIGMOID = 2 };
enum { HX_REQUIRED = -1 }; /* in place of a default */

/* Every key: its field of hx_hparams, its name after "ARCHITECTURE.", its default and its range.
 * Defaults and limits that depend on other keys are in hparams.c. */
// clang-format off
#define HX_KEYS(X) \
    X(int64_t, blocks, "block_count", HX_REQUIRED, 1, HX_MAX_LAYERS) \
    X(int64_t, mtp_layers, "nextn_predict_layers", 0, 0, HX_MAX_LAYERS) \
    X(int64_t, context, "context_length", HX_REQUIRED, 1, INT32_MAX) \
    X(int64_t, hidden_size, "embedding_length", HX_REQUIRED, 1, HX_MAX_SIZE) \
    X(int64_t, trunk_size, "embedding_length_out", HX_REQUIRED, 1, HX_MAX_SIZE) \
    X(int64_t, intermediate_size, "feed_forward_length", 0, 0, HX_MAX_SIZE, .is_per_layer = true) \
    X(int64_t, vocabulary, "vocab_size", 0, 1, HX_MAX_VOCABULARY) \
    X(int64_t, used_vocabulary, "vocab_size_unpadded", 0, 1, HX_MAX_VOCABULARY) \
    X(int64_t, layer_input_size, "embedding_length_per_layer_input", 0, 0, HX_MAX_SIZE) \
    X(double, norm_epsilon, "attention.layer_norm_rms_epsilon", HX_REQUIRED, 0, 1) \
    /* Multipliers */ \
    X(double, embedding_scale, "embedding_scale", 0, 0, 1e6) \
    X(double, residual_scale, "residual_scale", 0, 0, 1e6) \
    X(double, attention_scale, "attention.scale", 0, 0, 1e6) \
    X(double, temperature_scale, "attention.temperature_scale", 0, -1e9, 1e9) \
    X(double, logit_divisor, "logit_scale", HX_REQUIRED, 1e-6, 1e6) \
    X(double, logit_cap, "final_logit_softcapping", 0, 0, 1e6) \
    /* Attention */ \
    X(int64_t, heads, "attention.head_count", HX_REQUIRED, 1, HX_MAX_HEADS, .is_per_layer = true) \
    X(int64_t, kv_heads, "attention.head_count_kv", 0, 0, HX_MAX_HEADS, .is_per_layer = true) \
    X(int64_t, key_length, "attention.key_length", 0, 0, HX_MAX_SIZE) \
    X(int64_t, value_length, "attention.value_length", 0, 0, HX_MAX_SIZE) \
    X(int64_t, shared_kv_layers, "attention.shared_kv_layers", 0, 0, HX_MAX_LAYERS) \
    /* Sliding-window attention (SWA) */ \
    X(int64_t, window, "attention.sliding_window", HX_REQUIRED, 1, 1 << 24) \
    X(int64_t, is_swa, "attention.sliding_window_pattern", HX_REQUIRED, 0, 1, HX_BOOL_KEY, true) \
    X(int64_t, swa_key_length, "attention.key_length_swa", 0, 1, HX_MAX_SIZE) \
    X(int64_t, swa_value_length, "attention.value_length_swa", 0, 1, HX_MAX_SIZE) \
    X(int64_t, swa_rotary_dim, "rope.dimension_count_swa", 0, 2, HX_MAX_SIZE) \
    X(double, swa_rope_base, "rope.freq_base_swa", 10000, 1.001, 1e30) \
    /* Multi-head latent attention (MLA) */ \
    X(int64_t, q_rank, "attention.q_lora_rank", 0, 0, HX_MAX_SIZE) \
    X(int64_t, kv_rank, "attention.kv_lora_rank", HX_REQUIRED, 8, HX_MAX_VALUE_SIZE) \
    X(int64_t, mla_key_length, "attention.key_length_mla", 0, 0, HX_MAX_SIZE) \
    X(int64_t, mla_value_length, "attention.value_length_mla", 0, 0, HX_MAX_SIZE) \
    /* Gated DeltaNet, which took over the keys of state-space models */ \
    X(int64_t, full_interval, "full_attention_interval", 4, 1, INT32_MAX) \
    X(int64_t, delta_taps, "ssm.conv_kernel", HX_REQUIRED, 1, 4) \
    X(int64_t, delta_head_size, "ssm.state_size", HX_REQUIRED, 1, HX_MAX_VALUE_SIZE) \
    X(int64_t, delta_key_heads, "ssm.group_count", HX_REQUIRED, 1, HX_MAX_HEADS) \
    X(int64_t, delta_value_heads, "ssm.time_step_rank", HX_REQUIRED, 1, HX_MAX_HEADS) \
    X(int64_t, delta_inner_size, "ssm.inner_size", HX_REQUIRED, 1, HX_MAX_SIZE) \
    /* Block-sparse attention */ \
    X(int64_t, index_heads, "attention.indexer.head_count", HX_REQUIRED, 1, HX_MAX_INDEX_HEADS) \
    X(int64_t, index_size, "attention.indexer.key_length", HX_REQUIRED, 1, HX_MAX_INDEX_SIZE) \
    X(int64_t, index_tokens, "attention.indexer.top_k", HX_REQUIRED, 1, HX_MAX_SIZE) \
    X(int64_t, block_size, "attention.compress_ratios", 0, 0, HX_MAX_SIZE, .is_per_layer = true) \
    /* Hyper-connections, and the n-gram embedding */ \
    X(int64_t, streams, "hyper_connection.count", HX_REQUIRED, 2, HX_MAX_STREAMS) \
    X(int64_t, mixer_rank, "hyper_connection.low_rank", HX_REQUIRED, 1, HX_MAX_SIZE) \
    X(int64_t, ngram_size, "ple.ngram_size", 0, 2, HX_MAX_NGRAM) \
    X(int64_t, heads_per_ngram, "ple.heads_per_ngram", HX_REQUIRED, 1, HX_MAX_NGRAM_HEADS) \
    X(int64_t, ngram_taps, "ple.conv_kernel", HX_REQUIRED, 1, HX_MAX_NGRAM_TAPS) \
    /* Inkling's attention, attention over depth, and loop */ \
    X(int64_t, bias_rank, "attention.relative_length", HX_REQUIRED, HX_BIAS_RANK, HX_BIAS_RANK) \
    X(int64_t, bias_extent, "attention.relative_extent", HX_REQUIRED, 1, 1 << 24) \
    X(double, qk_clip, "attention.qk_clip", HX_REQUIRED, 1e-6, 1e4) \
    X(double, bias_clip, "attention.relative_clip", HX_REQUIRED, 1e-6, 1e3) \
    X(int64_t, log_from, "attention.log_scale_floor", HX_REQUIRED, 1, INT32_MAX) \
    X(double, log_gain, "attention.log_scale_alpha", HX_REQUIRED, 0, 100) \
    X(int64_t, conv_taps, "shortconv.l_cache", HX_REQUIRED, HX_CONV_TAPS, HX_CONV_TAPS) \
    X(double, gate_cap, "activation.situ_beta", HX_REQUIRED, HX_GATE_CAP, HX_GATE_CAP) \
    X(double, up_cap, "activation.situ_linear_beta", HX_REQUIRED, HX_UP_CAP, HX_UP_CAP) \
    X(int64_t, depth_block, "attn_res.block_size", HX_REQUIRED, 1, HX_MAX_LAYERS) \
    X(int64_t, loop_start, "loop.start", HX_REQUIRED, 1, HX_MAX_LAYERS) \
    X(int64_t, loop_end, "loop.end", HX_REQUIRED, 1, HX_MAX_LAYERS) \
    X(int64_t, passes, "loop.count", HX_REQUIRED, 1, 16) \
    X(int64_t, gate_rank, "loop.gate_rank", HX_REQUIRED, 1, HX_MAX_SIZE) \
    /* RoPE */ \
    X(int64_t, rotary_dim, "rope.dimension_count", 0, 2, HX_MAX_SIZE) \
    X(int64_t, mrope_pairs, "rope.dimension_sections", 0, 0, 0, HX_SECTIONS_KEY) \
    X(double, rope_base, "rope.freq_base", 10000, 1.001, 1e30) \
    X(int64_t, rope_scaling, "rope.scaling.type", HX_ROPE_LINEAR, 0, HX_ROPE_YARN, HX_SCALING_KEY) \
    X(double, rope_factor, "rope.scaling.factor", 0, 0, 1e9) \
    X(double, old_rope_factor, "rope.scale_linear", 0, 0, 1e9) \
    X(double, rope_magnitude, "rope.scaling.attn_factor", 1, 1e-6, 1e9) \
    X(int64_t, original_context, "rope.scaling.original_context_length", 0, 1, INT32_MAX) \
    X(double, yarn_beta_fast, "rope.scaling.yarn_beta_fast", 32, 1e-6, 1e9) \
    X(double, yarn_beta_slow, "rope.scaling.yarn_beta_slow", 1, 1e-6, 1e9) \
    X(double, yarn_magnitude, "rope.scaling.yarn_attn_factor", 0, 1e-6, 1e9) \
    X(double, yarn_log_multiplier, "rope.scaling.yarn_log_multiplier", 0, 0, 100) \
    /* Experts */ \
    X(int64_t, experts, "expert_count", 0, 0, HX_MAX_EXPERTS) \
    X(int64_t, experts_used, "expert_used_count", HX_REQUIRED, 1, HX_MAX_EXPERTS) \
    X(int64_t, expert_size, "expert_feed_forward_length", 0, 0, HX_MAX_SIZE) \
    X(int64_t, shared_size, "expert_shared_feed_forward_length", HX_REQUIRED, 1, HX_MAX_SIZE) \
    X(int64_t, shared_experts, "expert_shared_count", 0, 0, HX_MAX_SIZE) \
    X(int64_t, dense_layers, "leading_dense_block_count", 0, 0, INT32_MAX) \
    X(int64_t, gating, "expert_gating_func", 0, 0, HX_GATING_SIGMOID) \
    X(int64_t, groups, "expert_group_count", 0, 0, HX_MAX_GROUPS) \
    X(int64_t, groups_used, "expert_group_used_count", 0, 1, HX_MAX_GROUPS) \
    X(double, routed_scale, "expert_weights_scale", 0, 0, 1e6) \
    X(int64_t, renormalizes, "expert_weights_norm", 1, 0, 1, HX_BOOL_KEY)
// clang-format on

#define HX_KEY_FIELD(type, field, ...) type field;

/* They describe one layer at a time. A key that the architecture does not list is 0. */
struct hx_hparams {
    const struct hx_architecture *architecture;
    HX_KEYS(HX_KEY_FIELD)

    /* What follows from the keys. */
    int64_t layers; /* the blocks, less those for multi-token prediction (MTP) */
    int64_t layer;  /* -1 outside the layers */
    int64_t head_size;
    int64_t value_size;
    int64_t kv_owners[2]; /* the latest layer with its own keys and values, by `is_swa` */
    double router_scale;
    hx_ngram_hash ngram;

    const hx_gguf *file;
    const struct hx_ollama_alias *alias; /* if the file calls its architecture as Ollama does */
    bool has[HX_TENSOR_COUNT];           /* which tensors the file holds for the layer */
};

/* Reads and checks a file's keys, and leaves `h` outside the layers. */
hx_status hx_read_hparams(const hx_gguf *file, hx_hparams *h);

/* Moves on to the next layer, and checks what applies to it. */
hx_status hx_next_layer(hx_hparams *h);

/* The layers that a token passes, a looped one counting once for each pass. */
static inline int64_t hx_visits(const hx_hparams *h) {
    return h->layers + hx_max(h->passes - 1, 0) * (h->loop_end - h->loop_start);
}

/* The embedding and the output matrix may have rows of padding after the tokens'. */
static inline int64_t hx_token_count(const hx_hparams *h) {
    return h->used_vocabulary > 0 ? h->used_vocabulary : h->vocabulary;
}

/* ---- Keys by name --------------------------------------------------------------------------- */

#define HX_ARCHITECTURE_KEY "general.architecture"

#define HX_KEY(field) hx_key_##field
#define HX_KEY_NAME(field) hx_key_specs[HX_KEY(field)].name
#define HX_KEY_CONSTANT(type, field, ...) HX_KEY(field),
typedef enum hx_key { HX_NO_KEY, HX_KEYS(HX_KEY_CONSTANT) HX_KEY_COUNT } hx_key;

typedef struct hx_key_spec {
    size_t offset; /* in hx_hparams */
    bool is_real;
    const char *name;
    double fallback, low, high;
    /* A file holds a number, a flag, the name of an hx_rope_scaling, or M-RoPE's pairs by axis. */
    enum { HX_NUMBER_KEY, HX_BOOL_KEY, HX_SCALING_KEY, HX_SECTIONS_KEY } form;
    bool is_per_layer; /* a file may hold one value for each layer */
} hx_key_spec;

extern const hx_key_spec hx_key_specs[HX_KEY_COUNT];
extern const char *const hx_rope_scaling_names[HX_ROPE_YARN + 1];

hx_name hx_prefixed_key(const hx_hparams *h, const char *suffix); /* "ARCHITECTURE.suffix" */
hx_name hx_full_key_name(const hx_hparams *h, hx_key key);
double hx_key_value(const hx_hparams *h, hx_key key);
bool hx_key_is_stated(const hx_hparams *h, hx_key key);

/* Outside the layers this reads all of the architecture's keys, and in a layer those that vary. */
hx_status hx_read_keys(hx_hparams *h);

/* Fails if a key that the architecture does not read asks for other arithmetic. */
hx_status hx_check_unread_keys(const hx_hparams *h);

/* Fails with a message that starts with the key's full name and value. */
hx_status hx_refuse_key(const hx_hparams *h, hx_key key, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

#define HX_CHECK_KEY(h, key, condition, ...)                                                       \
    HX_TRY((condition) ? HX_OK : hx_refuse_key(h, key, __VA_ARGS__))

/* Fails unless the key's value is a multiple of `step`, from `low` to `high`. */
hx_status hx_check_key_range(const hx_hparams *h, hx_key key, int64_t step, int64_t low,
                             int64_t high);

#endif
