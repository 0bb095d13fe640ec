/* An architecture is a table of keys, a table of tensors and a function that runs a layer. The
 * loader, the converter and `synth` all read the tables, whose rows are in the order of the file.
 */
#ifndef HX_MODEL_ARCHITECTURE_H
#define HX_MODEL_ARCHITECTURE_H

#include "model/hparams.h"

/* A table's rows leave out the columns that do not apply. */
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

typedef bool hx_condition(const hx_hparams *h);

/* A key is written unless it is 0. */
typedef struct hx_key_row {
    hx_key key;
    hx_condition *when; /* on the keys above it; if NULL, it is always read */
    bool keeps_zero;    /* it is written even if 0, and its default is `fallback` */
    bool as_array;      /* it is written for each layer */
    double fallback;
} hx_key_row;

typedef struct hx_tensor_row {
    hx_tensor_id id;
    hx_condition *when;    /* on the layer; if NULL, it is in all */
    const char *source;    /* Hugging Face's name, if it is not the usual one */
    hx_tensor_id named_as; /* the tensor whose GGUF name it has, if not its own */
    hx_tensor_id unless;   /* an optional tensor that takes its place */
    bool is_optional;
} hx_tensor_row;

struct hx_pass;
struct hx_layer;

/* Both tables end with an empty row. */
typedef struct hx_architecture {
    const char *name; /* general.architecture */
    const hx_key_row *keys;
    const hx_tensor_row *tensors;
    void (*run_layer)(struct hx_pass *pass, const struct hx_layer *layer);

    /* What no key states. */
    hx_rope_pairing pairing;
    hx_activation activation;          /* by default SiLU */
    hx_activation delta_gate;          /* on DeltaNet's output; likewise */
    bool has_swa;                      /* in every other layer, unless a key gives the pattern */
    bool has_attention_gate;           /* each head of Q is followed by a gate on its result */
    bool has_cycling_key_heads;        /* as hx_delta_net_args has it */
    bool has_whole_qk_norm;            /* QK-norm spans all heads at once */
    bool has_value_norm;               /* an RMSNorm without weights */
    bool has_unrounded_yarn;           /* the ends of YaRN's ramp are not rounded to whole pairs */
    hx_status (*amend)(hx_hparams *h); /* optional: runs once the keys are read */
} hx_architecture;

/* Each NAME is defined as `const hx_architecture hx_NAME` in its family's file. */
// clang-format off
#define HX_ARCHITECTURES(X) \
    X(llama) X(mistral3) X(qwen2) X(qwen3) X(qwen3moe) X(granitemoe) X(deepseek2) \
    X(glm4moe) X(minimax_m2) X(qwen3next) X(qwen35) X(qwen35moe) X(qwen4exp) \
    X(gpt_oss) X(gemma4) X(gemma4_assistant) X(inkling2) X(inkling2_loop)
// clang-format on

#define HX_DECLARE_ARCHITECTURE(name) extern const hx_architecture hx_##name;
HX_ARCHITECTURES(HX_DECLARE_ARCHITECTURE)

/* Whether a tensor belongs in the layer that `h` describes, or outside the layers. */
bool hx_row_applies(const hx_hparams *h, const hx_tensor_row *row);
hx_name hx_row_name(const hx_tensor_row *row, int64_t layer);

/* The empty last row, if the architecture's table does not list the tensor. */
const hx_tensor_row *hx_find_row(const hx_hparams *h, hx_tensor_id id);

/* How many blocks after the layers make up a head. Of several for MTP, the first makes all drafts.
 */
int64_t hx_head_blocks(const hx_hparams *h);

/* The keys that hold the head sizes of that layer. */
hx_key hx_head_size_key(const hx_hparams *h);
hx_key hx_value_size_key(const hx_hparams *h);

/* An `amend` that makes the sigmoid the default, and checks that the experts can be ranked so. */
hx_status hx_settle_sigmoid_routing(hx_hparams *h);

static inline int64_t hx_ngram_heads(const hx_hparams *h) {
    return (h->ngram_size - 1) * h->heads_per_ngram;
}

/* ---- Conditions ----------------------------------------------------------------------------- */

/* On the model, and then on the layer. */
hx_condition hx_has_experts, hx_has_groups, hx_has_swa, hx_has_yarn, hx_is_assistant;
hx_condition hx_is_moe, hx_is_dense, hx_has_shared_experts, hx_is_recurrent, hx_owns_kv, hx_is_head;
hx_condition hx_has_ngrams, hx_embeds_ngrams, hx_has_indexer;

/* ---- Rows that many architectures have ------------------------------------------------------ */

// clang-format off
#define HX_COMMON_KEYS \
    {HX_KEY(blocks)}, {HX_KEY(mtp_layers)}, {HX_KEY(context)}, {HX_KEY(hidden_size)}, \
    {HX_KEY(vocabulary)}, \
    {HX_KEY(experts)}, {HX_KEY(experts_used), hx_has_experts}, \
    {HX_KEY(expert_size), hx_has_experts}, \
    {HX_KEY(heads)}, {HX_KEY(window), hx_has_swa}, {HX_KEY(norm_epsilon)}, \
    {HX_KEY(rotary_dim)}, {HX_KEY(rope_base)}, {HX_KEY(rope_scaling)}, {HX_KEY(rope_factor)}, \
    {HX_KEY(old_rope_factor)}, {HX_KEY(original_context), hx_has_yarn}, {HX_KEY(rope_magnitude)}, \
    {HX_KEY(yarn_beta_fast), hx_has_yarn}, {HX_KEY(yarn_beta_slow), hx_has_yarn}, \
    {HX_KEY(yarn_magnitude), hx_has_yarn}

/* Those of a model whose layers all have the same sizes. */
#define HX_UNIFORM_KEYS \
    {HX_KEY(intermediate_size)}, {HX_KEY(kv_heads)}, {HX_KEY(key_length)}, {HX_KEY(value_length)}, \
    {HX_KEY(renormalizes), hx_has_experts}

extern const hx_key_row hx_plain_keys[]; /* those two lists, and no more */

/* DeepSeekMoE: after a few dense layers, routed experts beside some that all tokens share. */
#define HX_DEEPSEEK_MOE_KEYS \
    {HX_KEY(dense_layers), .keeps_zero = true}, {HX_KEY(shared_experts), .keeps_zero = true}, \
    {HX_KEY(gating), hx_has_experts}, {HX_KEY(groups), hx_has_experts}, \
    {HX_KEY(groups_used), hx_has_groups}, {HX_KEY(routed_scale), hx_has_experts}, \
    {HX_KEY(renormalizes), hx_has_experts, .keeps_zero = true}

#define HX_MODEL_TENSORS \
    {HX_ROPE_FREQS, .is_optional = true}, {HX_TOKEN_EMBD}, {HX_OUTPUT_NORM}, \
    {HX_OUTPUT, .is_optional = true}

/* A file may stack the three projections in one matrix. */
#define HX_QKV_TENSORS_WHEN(has_q, has_k, has_v) \
    {HX_ATTN_QKV, has_q, .is_optional = true}, {HX_ATTN_Q, has_q, .unless = HX_ATTN_QKV}, \
    {HX_ATTN_K, has_k, .unless = HX_ATTN_QKV}, {HX_ATTN_V, has_v, .unless = HX_ATTN_QKV}

#define HX_QKV_TENSORS(when) HX_QKV_TENSORS_WHEN(when, when, when)

/* What the block for multi-token prediction (MTP) has beside an ordinary layer's. */
#define HX_MTP_TENSORS \
    {HX_MTP_PROJECTION, hx_is_head}, {HX_MTP_EMBEDDING_NORM, hx_is_head}, \
    {HX_MTP_STATE_NORM, hx_is_head}, {HX_MTP_OUTPUT_NORM, hx_is_head, .is_optional = true}

#define HX_DENSE_TENSORS(when) {HX_FFN_GATE, when}, {HX_FFN_UP, when}, {HX_FFN_DOWN, when}

/* The experts without their router, under other Hugging Face names than the usual. */
#define HX_EXPERT_TENSORS_FROM(when, gate, up, down) \
    {HX_GATE_UP_EXPS, when, .is_optional = true}, \
    {HX_GATE_EXPS, when, gate, .unless = HX_GATE_UP_EXPS}, \
    {HX_UP_EXPS, when, up, .unless = HX_GATE_UP_EXPS}, \
    {HX_DOWN_EXPS, when, down}, \
    {HX_EXPS_SCALE, when, .is_optional = true}, \
    {HX_SELECTION_BIAS, when, .is_optional = true}

#define HX_EXPERT_TENSORS(when) {HX_ROUTER, when}, HX_EXPERT_TENSORS_FROM(when, NULL, NULL, NULL)

#define HX_DEEPSEEK_MOE_TENSORS \
    HX_DENSE_TENSORS(hx_is_dense), HX_EXPERT_TENSORS(hx_is_moe), \
    {HX_GATE_SHEXP, hx_has_shared_experts}, {HX_UP_SHEXP, hx_has_shared_experts}, \
    {HX_DOWN_SHEXP, hx_has_shared_experts}
// clang-format on

#endif
