/* Reads the keys that an architecture lists into the fields of hx_hparams. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "model/architecture.h"
#include "model/ollama.h"

#define SPEC(type, field, ...)                                                                     \
    {offsetof(hx_hparams, field), _Generic((type)0, double : true, default : false), __VA_ARGS__},

const hx_key_spec hx_key_specs[HX_KEY_COUNT] = {{.name = ""}, HX_KEYS(SPEC)};
const char *const hx_rope_scaling_names[] = {"none", "linear", "yarn"};

hx_name hx_prefixed_key(const hx_hparams *h, const char *suffix) {
    hx_name name;
    snprintf(name.text, sizeof name.text, "%s.%s",
             h->alias ? h->alias->name : h->architecture->name, suffix);
    return name;
}

hx_name hx_full_key_name(const hx_hparams *h, hx_key key) {
    return hx_prefixed_key(h, hx_key_specs[key].name);
}

bool hx_key_is_stated(const hx_hparams *h, hx_key key) {
    const hx_name name = hx_full_key_name(h, key);
    return hx_gguf_has(h->file, name.text);
}

double hx_key_value(const hx_hparams *h, hx_key key) {
    const void *field = (const char *)h + hx_key_specs[key].offset;
    return hx_key_specs[key].is_real ? *(const double *)field : (double)*(const int64_t *)field;
}

/* ---- Errors --------------------------------------------------------------------------------- */

hx_status hx_refuse_key(const hx_hparams *h, hx_key key, const char *format, ...) {
    char problem[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(problem, sizeof problem, format, arguments);
    va_end(arguments);
    const hx_name name = hx_full_key_name(h, key);
    const int digits = hx_key_specs[key].is_real ? 6 : 12;
    return HX_FAIL(HX_ERROR_DATA, "%s is %s%.*g; %s", name.text,
                   hx_key_is_stated(h, key) ? "" : "missing, and so ", digits, hx_key_value(h, key),
                   problem);
}

hx_status hx_check_key_range(const hx_hparams *h, hx_key key, int64_t step, int64_t low,
                             int64_t high) {
    const int64_t value = (int64_t)hx_key_value(h, key);
    HX_CHECK_KEY(h, key, value >= low && value <= high, "it must be from %" PRId64 " to %" PRId64,
                 low, high);
    HX_CHECK_KEY(h, key, value % step == 0, "it must be a multiple of %" PRId64, step);
    return HX_OK;
}

/* ---- Reading -------------------------------------------------------------------------------- */

static hx_status read_scaling(const hx_hparams *h, const char *name, double *value) {
    hx_gguf_text text = {0};
    HX_TRY(hx_gguf_get_text(h->file, name, HX_GGUF_REQUIRED, &text));
    for (size_t i = 0; i < HX_COUNT_OF(hx_rope_scaling_names); i++) {
        if (hx_gguf_text_is(text, hx_rope_scaling_names[i])) {
            *value = (double)i;
            return HX_OK;
        }
    }
    return HX_FAIL(HX_ERROR_DATA, "%s is \"%.*s\"; hexpert supports none, linear and yarn", name,
                   HX_GGUF_TEXT_ARGS(text));
}

static hx_status read_value(const hx_hparams *h, const hx_key_spec *spec, const char *name,
                            double *value) {
    if (spec->form == HX_SCALING_KEY) {
        return read_scaling(h, name, value);
    }
    if (spec->is_real) {
        return hx_gguf_get_float(h->file, name, HX_GGUF_REQUIRED, value);
    }
    if (spec->is_per_layer) {
        int32_t values[HX_MAX_LAYERS] = {0};
        HX_TRY(hx_gguf_get_ints(h->file, name, HX_GGUF_REQUIRED, h->blocks, values));
        *value = values[hx_max(h->layer, 0)];
        return HX_OK;
    }
    int64_t integer = 0;
    HX_TRY(hx_gguf_get_int(h->file, name, HX_GGUF_REQUIRED, INT64_MIN, INT64_MAX, &integer));
    *value = (double)integer;
    return HX_OK;
}

static hx_status read_key(hx_hparams *h, const hx_key_row *row) {
    const hx_key_spec *spec = &hx_key_specs[row->key];
    const hx_name name = hx_full_key_name(h, row->key);
    double value = row->keeps_zero ? row->fallback : spec->fallback;
    if (!hx_ollama_implies(h->alias, row->key, &value) &&
        (value == HX_REQUIRED || hx_gguf_has(h->file, name.text))) {
        HX_TRY(read_value(h, spec, name.text, &value));
        if (value < spec->low || value > spec->high) {
            return HX_FAIL(HX_ERROR_DATA, "%s is %.10g; it must be from %.10g to %.10g", name.text,
                           value, spec->low, spec->high);
        }
    }
    void *field = (char *)h + spec->offset;
    if (spec->is_real) {
        *(double *)field = value;
    } else {
        *(int64_t *)field = (int64_t)value;
    }
    return HX_OK;
}

hx_status hx_read_keys(hx_hparams *h) {
    for (const hx_key_row *row = h->architecture->keys; row->key; row++) {
        const hx_key_spec *spec = &hx_key_specs[row->key];
        const bool is_due = h->layer < 0 ? spec->form != HX_SECTIONS_KEY : spec->is_per_layer;
        if (is_due && (!row->when || row->when(h))) {
            HX_TRY(read_key(h, row));
        }
    }
    return HX_OK;
}
