#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "convert/family.h"
#include "convert/origins.h"

#define FAMILY_ADDRESS(name) &hx_family_##name,
const hx_family *const hx_families[] = {HX_FAMILIES(FAMILY_ADDRESS) NULL};

/* ---- Keys ----------------------------------------------------------------------------------- */

const char *hx_full_key(hx_keys *keys, const char *name) {
    snprintf(keys->key, sizeof keys->key, "%s.%s", keys->architecture, name);
    return keys->key;
}

void hx_put_count(hx_keys *keys, const char *name, int64_t value) {
    if (value != 0) {
        hx_gguf_put_u32(keys->writer, hx_full_key(keys, name), (uint32_t)value);
    }
}

void hx_put_real(hx_keys *keys, const char *name, double value) {
    if (value != 0) {
        hx_gguf_put_f32(keys->writer, hx_full_key(keys, name), (float)value);
    }
}

static void put_rope(hx_keys *keys, const hx_blueprint_rope *rope) {
    hx_put_real(keys, "rope.freq_base", rope->base);
    if (rope->scaling != HX_SCALING_LINEAR && rope->scaling != HX_SCALING_YARN) {
        return;
    }
    hx_gguf_put_string(keys->writer, hx_full_key(keys, "rope.scaling.type"),
                       rope->scaling == HX_SCALING_YARN ? "yarn" : "linear");
    hx_put_real(keys, "rope.scaling.factor", rope->factor);
    hx_put_count(keys, "rope.scaling.original_context_length", rope->original_context);
    hx_put_real(keys, "rope.scaling.attn_factor", rope->magnitude);
    hx_put_real(keys, "rope.scaling.yarn_beta_fast", rope->beta_fast);
    hx_put_real(keys, "rope.scaling.yarn_beta_slow", rope->beta_slow);
    hx_put_real(keys, "rope.scaling.yarn_log_multiplier", 0.1 * rope->score_weight);
}

void hx_put_uniform_keys(hx_keys *keys, const hx_blueprint *model) {
    hx_put_count(keys, "feed_forward_length", model->hidden_width);
    hx_put_count(keys, "attention.head_count_kv", model->kv_heads);
    hx_put_count(keys, "attention.key_length", model->head_size);
    hx_put_count(keys, "attention.value_length", model->head_size);
}

static int64_t rotary_size(const hx_blueprint *model) {
    return model->rope.size ? model->rope.size : model->head_size;
}

void hx_blueprint_put_keys(const hx_blueprint *model, hx_gguf_writer *writer) {
    hx_keys keys = {.writer = writer, .architecture = model->architecture};
    hx_gguf_put_string(writer, "general.architecture", model->architecture);
    hx_gguf_put_string(writer, "general.type", "model");
    hx_put_count(&keys, "block_count", model->layers);
    hx_put_count(&keys, "context_length", model->context);
    hx_put_count(&keys, "embedding_length", model->width);
    hx_put_count(&keys, "vocab_size", model->vocabulary);
    hx_put_count(&keys, "expert_count", model->experts);
    hx_put_count(&keys, "expert_used_count", model->experts_used);
    hx_put_count(&keys, "expert_feed_forward_length", model->expert_width);
    hx_put_count(&keys, "attention.head_count", model->heads);
    hx_put_count(&keys, "attention.sliding_window", model->window.tokens);
    hx_put_real(&keys, "attention.layer_norm_rms_epsilon", model->norm_epsilon);
    hx_put_count(&keys, "rope.dimension_count", rotary_size(model));
    put_rope(&keys, &model->rope);
    model->family->put_keys(&keys, model);
}

/* ---- Tensors -------------------------------------------------------------------------------- */

/* Llama 3 slows the pairs that turn only a few times over the original context by the full factor,
 * leaves the fast ones alone, and blends the speeds between. */
static double llama3_divisor(const hx_blueprint_rope *rope, double exponent) {
    const double turns = (double)rope->original_context * pow(rope->base, -exponent) / (2 * M_PI);
    const double blend = (turns - rope->low_frequency_factor) /
                         (rope->high_frequency_factor - rope->low_frequency_factor);
    const double kept = fmin(fmax(blend, 0), 1);
    return 1 / (kept + (1 - kept) / rope->factor);
}

void hx_fill_rope_divisors(const hx_blueprint *model, float *divisors) {
    const hx_blueprint_rope *rope = &model->rope;
    const int64_t pairs = rotary_size(model) / 2;
    for (int64_t pair = 0; pair < pairs; pair++) {
        if (rope->scaling == HX_SCALING_LLAMA3) {
            divisors[pair] = (float)llama3_divisor(rope, (double)pair / (double)pairs);
        } else {
            divisors[pair] = pair < rope->turning_pairs ? 1 : 1e30F;
        }
    }
}

hx_planned_tensor *hx_plan(hx_planner *planner, hx_role role, const char *name, const char *source,
                           int64_t columns, int64_t rows, int64_t experts) {
    hx_planned_tensor *tensor =
        planner->tensors ? &planner->tensors[planner->count] : &planner->spare;
    planner->count++;
    *tensor = (hx_planned_tensor){
        .role = role,
        .layer = planner->layer,
        .keeps_type = role >= HX_ROLE_ROUTER,
        .dims = 1 + (rows > 0) + (experts > 0),
        .shape = {columns, hx_max(rows, 1), hx_max(experts, 1)},
        .sources = {{.name = source}},
    };
    if (planner->layer < 0) {
        snprintf(tensor->name, sizeof tensor->name, "%s", name);
    } else {
        snprintf(tensor->name, sizeof tensor->name, "blk.%d.%s", (int)planner->layer, name);
    }
    return tensor;
}

hx_planned_tensor *hx_plan_norm(hx_planner *planner, const char *name, const char *source,
                                int64_t length) {
    hx_planned_tensor *tensor = hx_plan(planner, HX_ROLE_NORM, name, source, length, 0, 0);
    tensor->addend = planner->model->has_centred_norms;
    return tensor;
}

static void plan_all(hx_planner *p) {
    const hx_blueprint *m = p->model;
    p->layer = -1;
    p->count = 0;
    if (m->rope.scaling == HX_SCALING_LLAMA3 || m->rope.scaling == HX_SCALING_PROPORTIONAL) {
        hx_plan(p, HX_ROLE_ROPE_DIVISORS, "rope_freqs.weight", NULL, rotary_size(m) / 2, 0, 0);
    }
    hx_plan(p, HX_ROLE_EMBEDDING, "token_embd.weight", HX_STORED_EMBEDDING, m->width, m->vocabulary,
            0);
    hx_plan_norm(p, "output_norm.weight", "model.norm.weight", m->width)->role =
        HX_ROLE_OUTPUT_NORM;
    if (!m->is_tied) {
        hx_plan(p, HX_ROLE_OUTPUT, "output.weight", HX_STORED_OUTPUT, m->width, m->vocabulary, 0);
    }
    if (m->family->plan_extras) {
        m->family->plan_extras(p);
    }
    for (p->layer = 0; p->layer < m->layers; p->layer++) {
        m->family->plan_layer(p);
    }
}

hx_status hx_blueprint_tensors(const hx_blueprint *model, hx_planned_tensor **tensors,
                               int64_t *count) {
    hx_planner planner = {.model = model};
    plan_all(&planner);
    *count = 0;
    *tensors = planner.tensors = calloc((size_t)planner.count, sizeof **tensors);
    if (!*tensors) {
        return HX_FAIL(HX_ERROR_MEMORY, "out of memory for the list of tensors");
    }
    plan_all(&planner);
    *count = planner.count;
    return HX_OK;
}
