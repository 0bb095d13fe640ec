/* Writes what a blueprint alone decides: its keys, and the divisors of its RoPE. */
#include <math.h>

#include "convert/family.h"

#define FAMILY_ADDRESS(name) &hx_family_##name,
const hx_family *const hx_families[] = {HX_FAMILIES(FAMILY_ADDRESS) NULL};

bool hx_blueprint_add_head(hx_blueprint *model) {
    hx_hparams *h = &model->h;
    if (!hx_find_row(h, HX_MTP_PROJECTION)->id || h->blocks == HX_MAX_LAYERS) {
        return false;
    }
    h->blocks++;
    h->mtp_layers = 1;
    h->has[HX_MTP_OUTPUT_NORM] = true;
    return true;
}

static hx_hparams keys_in(const hx_blueprint *model, int64_t layer) {
    hx_hparams h = model->h;
    h.layer = layer;
    h.value_length = h.value_length ? h.value_length : h.key_length;
    h.rotary_dim = h.rotary_dim ? h.rotary_dim : h.key_length;
    if (model->family->derive_keys) {
        model->family->derive_keys(model, &h);
    }
    return h;
}

static void put_array(const hx_blueprint *model, hx_key key, const char *name,
                      hx_gguf_writer *writer) {
    int32_t numbers[HX_MAX_LAYERS];
    bool flags[HX_MAX_LAYERS];
    for (int64_t layer = 0; layer < model->h.blocks; layer++) {
        const hx_hparams h = keys_in(model, layer);
        numbers[layer] = (int32_t)hx_key_value(&h, key);
        flags[layer] = numbers[layer];
    }
    if (hx_key_specs[key].form == HX_BOOL_KEY) {
        hx_gguf_put_bools(writer, name, flags, model->h.blocks);
    } else {
        hx_gguf_put_i32s(writer, name, numbers, model->h.blocks);
    }
}

static void put_value(hx_key key, const char *name, double value, hx_gguf_writer *writer) {
    const hx_key_spec *spec = &hx_key_specs[key];
    if (spec->form == HX_SECTIONS_KEY) { /* the three axes take the pairs in turns */
        const int32_t pairs = (int32_t)value;
        const int32_t sections[] = {(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0};
        hx_gguf_put_i32s(writer, name, sections, HX_COUNT_OF(sections));
    } else if (spec->form == HX_SCALING_KEY) {
        hx_gguf_put_string(writer, name, hx_rope_scaling_names[(int)value]);
    } else if (spec->form == HX_BOOL_KEY) {
        hx_gguf_put_bool(writer, name, value != 0);
    } else if (spec->is_real) {
        hx_gguf_put_f32(writer, name, (float)value);
    } else {
        hx_gguf_put_u32(writer, name, (uint32_t)value);
    }
}

void hx_blueprint_put_keys(const hx_blueprint *model, hx_gguf_writer *writer) {
    const hx_hparams h = keys_in(model, 0);
    hx_gguf_put_string(writer, HX_ARCHITECTURE_KEY, h.architecture->name);
    hx_gguf_put_string(writer, "general.type", "model");
    for (const hx_key_row *row = h.architecture->keys; row->key; row++) {
        const hx_name name = hx_full_key_name(&h, row->key);
        const double value = hx_key_value(&h, row->key);
        if (row->as_array) {
            put_array(model, row->key, name.text, writer);
        } else if (value != 0 || row->keeps_zero) {
            put_value(row->key, name.text, value, writer);
        }
    }
    if (model->family->put_keys) {
        model->family->put_keys(model, writer);
    }
}

/* Llama 3 slows the pairs that turn only a few times over the original context by the full factor,
 * leaves the fast ones alone, and blends the speeds between. */
static double llama3_divisor(const hx_rope_divisors *rope, double frequency) {
    const double turns = (double)rope->original_context * frequency / (2 * M_PI);
    const double blend = (turns - rope->low_frequency_factor) /
                         (rope->high_frequency_factor - rope->low_frequency_factor);
    const double kept = fmin(fmax(blend, 0), 1);
    return 1 / (kept + (1 - kept) / rope->factor);
}

void hx_fill_rope_divisors(const hx_blueprint *model, int64_t pairs, float *divisors) {
    for (int64_t pair = 0; pair < pairs; pair++) {
        if (model->divisors.kind == HX_LLAMA3_DIVISORS) {
            const double frequency = pow(model->h.rope_base, -(double)pair / (double)pairs);
            divisors[pair] = (float)llama3_divisor(&model->divisors, frequency);
        } else {
            divisors[pair] = pair < model->divisors.turning_pairs ? 1 : 1e30F;
        }
    }
}
