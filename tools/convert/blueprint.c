#include "convert/blueprint.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/status.h"

/* ---- Keys ----------------------------------------------------------------------------------- */

typedef struct key_writer {
    hx_gguf_writer *writer;
    const char *architecture;
    char key[HX_GGUF_NAME_CAPACITY];
} key_writer;

static const char *full_key(key_writer *keys, const char *name) {
    snprintf(keys->key, sizeof keys->key, "%s.%s", keys->architecture, name);
    return keys->key;
}

/* In a blueprint, zero means that the model has no such thing. */
static void put_count(key_writer *keys, const char *name, int64_t value) {
    if (value != 0) {
        hx_gguf_put_u32(keys->writer, full_key(keys, name), (uint32_t)value);
    }
}

static void put_real(key_writer *keys, const char *name, double value) {
    if (value != 0) {
        hx_gguf_put_f32(keys->writer, full_key(keys, name), (float)value);
    }
}

static void put_rope(key_writer *keys, const hx_blueprint_rope *rope) {
    put_real(keys, "rope.freq_base", rope->base);
    if (rope->scaling != HX_SCALING_LINEAR && rope->scaling != HX_SCALING_YARN) {
        return;
    }
    hx_gguf_put_string(keys->writer, full_key(keys, "rope.scaling.type"),
                       rope->scaling == HX_SCALING_YARN ? "yarn" : "linear");
    put_real(keys, "rope.scaling.factor", rope->factor);
    put_count(keys, "rope.scaling.original_context_length", rope->original_context);
    put_real(keys, "rope.scaling.attn_factor", rope->magnitude);
    put_real(keys, "rope.scaling.yarn_beta_fast", rope->beta_fast);
    put_real(keys, "rope.scaling.yarn_beta_slow", rope->beta_slow);
}

void hx_blueprint_put_keys(const hx_blueprint *model, hx_gguf_writer *writer) {
    key_writer keys = {.writer = writer, .architecture = model->architecture};
    hx_gguf_put_string(writer, "general.architecture", model->architecture);
    hx_gguf_put_string(writer, "general.type", "model");
    put_count(&keys, "block_count", model->layers);
    put_count(&keys, "context_length", model->context);
    put_count(&keys, "embedding_length", model->width);
    put_count(&keys, "vocab_size", model->vocabulary);
    put_count(&keys, "feed_forward_length", model->hidden_width);
    put_count(&keys, "expert_count", model->experts);
    put_count(&keys, "expert_used_count", model->experts_used);
    put_count(&keys, "expert_feed_forward_length", model->expert_width);
    put_count(&keys, "attention.head_count", model->heads);
    put_count(&keys, "attention.head_count_kv", model->kv_heads);
    put_count(&keys, "attention.key_length", model->head_size);
    put_count(&keys, "attention.value_length", model->head_size);
    put_real(&keys, "attention.layer_norm_rms_epsilon", model->norm_epsilon);
    put_count(&keys, "rope.dimension_count", model->head_size);
    put_rope(&keys, &model->rope);
    put_real(&keys, "embedding_scale", model->embedding_scale);
    put_real(&keys, "residual_scale", model->residual_scale);
    put_real(&keys, "attention.scale", model->attention_scale);
    put_real(&keys, "logit_scale", model->logit_divisor);
}

/* ---- Tensors -------------------------------------------------------------------------------- */

typedef struct outline {
    const char *name;
    bool is_present;
    int64_t shape[3]; /* 0 beyond its dimensions */
} outline;

static outline outline_of(const hx_blueprint *m, hx_role role) {
    const int64_t q_width = m->heads * m->head_size;
    const int64_t kv_width = m->kv_heads * m->head_size;
    const int64_t hidden = m->expert_width ? m->expert_width : m->hidden_width;
    const bool is_dense = m->experts == 0;
    const outline outlines[HX_ROLE_COUNT] = {
        [HX_ROLE_ROPE_DIVISORS] = {"rope_freqs.weight",
                                   m->rope.scaling == HX_SCALING_LLAMA3,
                                   {m->head_size / 2}},
        [HX_ROLE_EMBEDDING] = {"token_embd.weight", true, {m->width, m->vocabulary}},
        [HX_ROLE_OUTPUT_NORM] = {"output_norm.weight", true, {m->width}},
        [HX_ROLE_OUTPUT] = {"output.weight", !m->is_tied, {m->width, m->vocabulary}},
        [HX_ROLE_ATTENTION_NORM] = {"attn_norm.weight", true, {m->width}},
        [HX_ROLE_Q] = {"attn_q.weight", true, {m->width, q_width}},
        [HX_ROLE_K] = {"attn_k.weight", true, {m->width, kv_width}},
        [HX_ROLE_V] = {"attn_v.weight", true, {m->width, kv_width}},
        [HX_ROLE_Q_BIAS] = {"attn_q.bias", m->has_qkv_bias, {q_width}},
        [HX_ROLE_K_BIAS] = {"attn_k.bias", m->has_qkv_bias, {kv_width}},
        [HX_ROLE_V_BIAS] = {"attn_v.bias", m->has_qkv_bias, {kv_width}},
        [HX_ROLE_Q_NORM] = {"attn_q_norm.weight", m->has_qk_norm, {m->head_size}},
        [HX_ROLE_K_NORM] = {"attn_k_norm.weight", m->has_qk_norm, {m->head_size}},
        [HX_ROLE_ATTENTION_OUTPUT] = {"attn_output.weight", true, {q_width, m->width}},
        [HX_ROLE_ATTENTION_OUTPUT_BIAS] = {"attn_output.bias", m->has_output_bias, {m->width}},
        [HX_ROLE_HIDDEN_NORM] = {"ffn_norm.weight", true, {m->width}},
        [HX_ROLE_ROUTER] = {"ffn_gate_inp.weight", !is_dense, {m->width, m->experts}},
        [HX_ROLE_GATE] = {is_dense ? "ffn_gate.weight" : "ffn_gate_exps.weight",
                          true,
                          {m->width, hidden, m->experts}},
        [HX_ROLE_UP] = {is_dense ? "ffn_up.weight" : "ffn_up_exps.weight",
                        true,
                        {m->width, hidden, m->experts}},
        [HX_ROLE_DOWN] = {is_dense ? "ffn_down.weight" : "ffn_down_exps.weight",
                          true,
                          {hidden, m->width, m->experts}},
    };
    return outlines[role];
}

static hx_planned_tensor plan_tensor(const outline *from, hx_role role, int64_t layer) {
    hx_planned_tensor tensor = {.role = role, .layer = layer, .type = HX_F32};
    if (layer < 0) {
        snprintf(tensor.name, sizeof tensor.name, "%s", from->name);
    } else {
        snprintf(tensor.name, sizeof tensor.name, "blk.%d.%s", (int)layer, from->name);
    }
    for (size_t i = 0; i < HX_COUNT_OF(tensor.shape); i++) {
        tensor.dims += from->shape[i] > 0;
        tensor.shape[i] = hx_max(from->shape[i], 1);
    }
    return tensor;
}

hx_status hx_blueprint_tensors(const hx_blueprint *model, hx_planned_tensor **tensors,
                               int64_t *count) {
    *count = 0;
    *tensors = calloc((size_t)(model->layers + 1) * HX_ROLE_COUNT, sizeof **tensors);
    if (!*tensors) {
        return HX_FAIL(HX_ERROR_MEMORY, "out of memory for the list of tensors");
    }
    for (int64_t layer = -1; layer < model->layers; layer++) {
        for (hx_role role = 0; role < HX_ROLE_COUNT; role++) {
            const outline next = outline_of(model, role);
            const bool is_in_layer = role >= HX_ROLE_ATTENTION_NORM;
            if (next.is_present && is_in_layer == (layer >= 0)) {
                (*tensors)[(*count)++] = plan_tensor(&next, role, layer);
            }
        }
    }
    return HX_OK;
}
