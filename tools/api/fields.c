#include "api/fields.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

json_t *hx_field_value(const hx_fields *f, const char *name) {
    json_t *value = json_object_get(f->root, name);
    return json_is_null(value) ? NULL : value;
}

json_t *hx_field_if_set(const hx_fields *f, const char *name) {
    json_t *value = hx_field_value(f, name);
    const bool is_empty = json_is_false(value) ||
                          (json_is_string(value) && json_string_length(value) == 0) ||
                          (json_is_array(value) && json_array_size(value) == 0);
    return is_empty ? NULL : value;
}

static json_t *value_of_type(const hx_fields *f, const char *name, json_type type,
                             const char *type_name) {
    json_t *value = hx_field_value(f, name);
    if (value && (json_typeof(value) != type || (type == JSON_STRING && !hx_text_of(value)))) {
        HX_INVALID(f->fault, "`%s` must be %s", name, type_name);
        return NULL;
    }
    return value;
}

hx_fields hx_field_object(const hx_fields *f, const char *name) {
    return (hx_fields){value_of_type(f, name, JSON_OBJECT, "an object"), f->fault};
}

json_t *hx_field_list(const hx_fields *f, const char *name) {
    return value_of_type(f, name, JSON_ARRAY, "a list");
}

const char *hx_field_text(const hx_fields *f, const char *name) {
    return json_string_value(value_of_type(f, name, JSON_STRING, "a string"));
}

bool hx_member_is(const json_t *object, const char *name, const char *text) {
    const char *value = json_string_value(json_object_get(object, name));
    return value && strcmp(value, text) == 0;
}

bool hx_field_flag(const hx_fields *f, const char *name, bool usual) {
    const json_t *value = hx_field_value(f, name);
    if (value && !json_is_boolean(value)) {
        HX_INVALID(f->fault, "`%s` must be true or false", name);
    }
    return json_is_boolean(value) ? json_is_true(value) : usual;
}

double hx_field_number(const hx_fields *f, const char *name, double low, double high,
                       double usual) {
    const json_t *value = hx_field_value(f, name);
    const double number = json_number_value(value);
    const bool fits = json_is_number(value) && number >= low && number <= high;
    if (value && !fits) {
        HX_INVALID(f->fault, "`%s` must be a number from %g to %g", name, low, high);
    }
    return fits ? number : usual;
}

bool hx_is_whole_number(const json_t *value, int64_t low, int64_t high, int64_t *whole) {
    const double real = json_real_value(value);
    if (!json_is_number(value) || real != floor(real) || fabs(real) >= 0x1p63) {
        return false;
    }
    *whole = json_is_integer(value) ? json_integer_value(value) : (int64_t)real;
    return *whole >= low && *whole <= high;
}

int64_t hx_field_integer(const hx_fields *f, const char *name, int64_t low, int64_t high,
                         int64_t usual) {
    const json_t *value = hx_field_value(f, name);
    int64_t whole = 0;
    const bool fits = hx_is_whole_number(value, low, high, &whole);
    if (value && !fits) {
        HX_INVALID(f->fault, "`%s` must be an integer from %" PRId64 " to %" PRId64, name, low,
                   high);
    }
    return fits ? whole : usual;
}

/* ---- What can't be honoured ----------------------------------------------------------------- */

static bool is_harmless(const json_t *value, const char *harmless) {
    json_t *usual = harmless ? hx_parse_json(harmless, strlen(harmless), NULL) : NULL;
    const bool are_numbers = json_is_number(value) && json_is_number(usual);
    const bool is = are_numbers ? json_number_value(value) == json_number_value(usual)
                                : json_equal(value, usual);
    json_decref(usual);
    return is;
}

void hx_fields_refuse(const hx_fields *f, const hx_unsupported *table) {
    for (const hx_unsupported *field = table; field->name; field++) {
        const json_t *value = hx_field_if_set(f, field->name);
        if (value && !is_harmless(value, field->harmless)) {
            hx_fault_set(f->fault, 400, "unsupported_parameter", "`%s` can't be honoured: %s",
                         field->name, field->reason);
        }
    }
}
