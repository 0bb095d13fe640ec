/* All that the converter knows of a family of architectures is in its family_NAME.c: how to read
 * its config.json, its keys, its tensors, and the shapes of published models. */
#ifndef HX_CONVERT_FAMILY_H
#define HX_CONVERT_FAMILY_H

#include "convert/blueprint.h"
#include "convert/settings.h"

/* ---- Keys, which are named without the architecture and left out if 0 ----------------------- */

typedef struct hx_keys {
    hx_gguf_writer *writer;
    const char *architecture;
    char key[HX_GGUF_NAME_CAPACITY];
} hx_keys;

const char *hx_full_key(hx_keys *keys, const char *name);
void hx_put_count(hx_keys *keys, const char *name, int64_t value);
void hx_put_real(hx_keys *keys, const char *name, double value);

/* Those that are the same in every layer of most models: KV heads, head sizes, hidden width. */
void hx_put_uniform_keys(hx_keys *keys, const hx_blueprint *model);

/* ---- Tensors -------------------------------------------------------------------------------- */

typedef struct hx_planner {
    const hx_blueprint *model;
    int64_t layer;              /* -1 outside the layers */
    hx_planned_tensor *tensors; /* NULL while they are only counted */
    int64_t count;
    hx_planned_tensor spare;
} hx_planner;

/* Adds a tensor whose shape is 0 beyond its dimensions, and gives it for the caller to amend. */
hx_planned_tensor *hx_plan(hx_planner *planner, hx_role role, const char *name, const char *source,
                           int64_t columns, int64_t rows, int64_t experts);

/* A vector in the role of a norm. */
hx_planned_tensor *hx_plan_norm(hx_planner *planner, const char *name, const char *source,
                                int64_t length);

/* Q, K, V and the output, with the biases and head norms that the blueprint has. A part with no
 * rows is left out. */
typedef struct hx_attention_rows {
    int64_t head_size;
    int64_t q, k, v;
} hx_attention_rows;

hx_attention_rows hx_usual_attention_rows(const hx_blueprint *model);
void hx_plan_attention(hx_planner *planner, hx_attention_rows rows);
void hx_plan_feed_forward(hx_planner *planner, int64_t hidden);
void hx_plan_experts(hx_planner *planner); /* and their router */

/* `sources` are those of gate, up and down. */
void hx_plan_shared_expert(hx_planner *planner, const char *const sources[3]);

/* ---- Families ------------------------------------------------------------------------------- */

/* A model_type of config.json. The numbers are transformers' defaults; a head size of 0 is the
 * width over the heads. */
typedef struct hx_model_type {
    const char *name;
    const char *architecture;
    void (*read)(hx_settings config, hx_blueprint *model); /* after the settings that all have */
    int64_t head_size;
    double rope_base;
    double norm_epsilon;
} hx_model_type;

typedef struct hx_named_shape {
    const char *name;
    hx_blueprint model; /* but for its `family` */
} hx_named_shape;

/* Both lists end with an entry that has no name. */
typedef struct hx_family {
    const hx_model_type *types;
    const hx_named_shape *shapes;
    void (*put_keys)(hx_keys *keys, const hx_blueprint *model); /* beyond those that all have */
    void (*plan_layer)(hx_planner *planner);
    void (*plan_extras)(hx_planner *planner); /* optional: outside the layers */
} hx_family;

#define HX_FAMILIES(X) X(llama) X(deepseek) X(qwen35) X(gpt_oss) X(gemma4)

#define HX_DECLARE_FAMILY(name) extern const hx_family hx_family_##name;
HX_FAMILIES(HX_DECLARE_FAMILY)

extern const hx_family *const hx_families[]; /* ended by NULL */

#endif
