/* All that is needed to write a model's keys and list its tensors. A config.json gives a blueprint,
 * and so does the name of a shape. */
#ifndef HX_CONVERT_BLUEPRINT_H
#define HX_CONVERT_BLUEPRINT_H

#include "gguf/writer.h"
#include "model/architecture.h"

/* RoPE scaling that a file stores as a tensor of divisors, with no keys. */
typedef struct hx_rope_divisors {
    enum { HX_NO_DIVISORS, HX_LLAMA3_DIVISORS, HX_PROPORTIONAL_DIVISORS } kind;
    double factor; /* this and the next three are Llama 3's */
    int64_t original_context;
    double low_frequency_factor;
    double high_frequency_factor;
    int64_t turning_pairs; /* if proportional: only the fastest pairs turn */
} hx_rope_divisors;

typedef struct hx_blueprint {
    const struct hx_family *family;

    /* The architecture, the keys, and in `has` the optional tensors. The value length and the
     * rotary size are by default the key length. */
    hx_hparams h;

    hx_rope_divisors divisors;
    int64_t checkpoint_mtp_layers; /* after the others; a file keeps only the first */
    bool is_tied;                  /* the embedding is the output matrix too */
    bool has_bias[HX_TENSOR_COUNT];
    bool has_mxfp4_experts;

    /* Gemma's. Its `h.full_interval` is no key, and gives the pattern of windows. */
    int64_t swa_kv_heads;
    bool has_double_wide_mlp; /* in the layers that share a KV cache */

    /* How a checkpoint holds Qwen4's table of n-grams. Without one, the hash is made up. */
    int64_t ngram_shard_rows;
    bool has_ngram_shards;
} hx_blueprint;

/* ---- Tensors -------------------------------------------------------------------------------- */

/* One way in which a checkpoint may hold a tensor. */
typedef struct hx_source {
    const char *name; /* as in hx_tensor_spec; for a bias, that of its weight */

    /* Where it is not simply the tensor itself: its shape, the row length last, and where in it the
     * tensor's first value stands, and the next along a row, down a column and among experts. */
    int64_t shape[3];
    int64_t first;
    int64_t steps[3];

    /* Optional, for a tensor of four rows: another of the same shape, which holds the middle two.
     */
    const char *middle_rows;
} hx_source;

/* From `first` on, a checkpoint has runs of [outer, inner, unit] where a file has
 * [inner, outer, unit]. */
typedef struct hx_reordering {
    int64_t first;
    int64_t outer; /* 0 if there is none */
    int64_t inner;
    int64_t unit;
} hx_reordering;

/* A checkpoint has `groups` of `group_rows`. From row `first` on, each holds its `part_rows` of up
 * to three parts, which a file has one after the other. */
typedef struct hx_packing {
    int64_t groups; /* 0 if there is none */
    int64_t group_rows;
    int64_t first;
    int64_t part_rows[3];
} hx_packing;

enum { HX_MAX_SOURCES = 5 };

typedef struct hx_file_tensor {
    hx_name name;
    hx_tensor_id id;
    bool is_bias; /* of the tensor with that id */
    hx_role role;
    int64_t layer; /* -1 outside the layers */
    hx_type type;
    bool keeps_type; /* whatever the mix */
    int32_t dims;
    int64_t shape[3]; /* row length, rows, experts; 1 beyond `dims` */

    hx_source sources[HX_MAX_SOURCES];
    hx_name source_prefix; /* in a layer, if it is not "model.layers.N." */
    hx_packing packing;
    hx_reordering row_order;
    hx_reordering column_order;
    bool adds_one; /* to each of the checkpoint's values */

    /* For parts.h. In the name of a shard, # stands for its number. */
    int64_t shard_rows;
    const char *right_half;
    bool may_have_more_rows; /* which are padding */

    /* If it is a scale tensor: the matrix whose factors it holds, times its source's values. */
    const struct hx_file_tensor *scaled;
} hx_file_tensor;

/* Adds a block for multi-token prediction, if the architecture has one, and says whether it has. */
bool hx_blueprint_add_head(hx_blueprint *model);

void hx_blueprint_put_keys(const hx_blueprint *model, hx_gguf_writer *writer);

/* Lists the tensors in the order of the file. They follow from the keys as the loader reads them,
 * so this fails for a model that it would refuse. The caller frees `tensors`, in any case. */
hx_status hx_blueprint_tensors(const hx_blueprint *model, hx_file_tensor **tensors, int64_t *count);

/* Whether the rows of Q and K are reordered: transformers rotates value i of a head with value
 * i + size / 2, where these architectures rotate neighbours. */
bool hx_permutes_qk(const hx_hparams *h);

/* Fills the tensor whose role is HX_ROLE_ROPE_DIVISORS. */
void hx_fill_rope_divisors(const hx_blueprint *model, int64_t pairs, float *divisors);

#endif
