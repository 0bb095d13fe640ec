/* Arithmetic, attributes, items and slices. */
#include <math.h>

#include "template/builtins.h"
#include "template/print.h"

/* ---- Arithmetic ----------------------------------------------------------------------------- */

static bool power_overflows(int64_t base, int64_t exponent, int64_t *result) {
    for (*result = 1; exponent > 0; exponent /= 2) {
        if ((exponent % 2 && __builtin_mul_overflow(*result, base, result)) ||
            (exponent > 1 && __builtin_mul_overflow(base, base, &base))) {
            return true;
        }
    }
    return false;
}

static hx_value integer_arithmetic(hx_heap *h, hx_str sign, int64_t a, int64_t b) {
    int64_t result = 0;
    bool overflow = false;
    if (hx_str_is(sign, "+")) {
        overflow = __builtin_add_overflow(a, b, &result);
    } else if (hx_str_is(sign, "-")) {
        overflow = __builtin_sub_overflow(a, b, &result);
    } else if (hx_str_is(sign, "*")) {
        overflow = __builtin_mul_overflow(a, b, &result);
    } else if (hx_str_is(sign, "**")) {
        overflow = power_overflows(a, b, &result);
    } else if (b == 0) {
        hx_raise(h, "division by zero");
    } else if (!(overflow = a == INT64_MIN && b == -1)) {
        const bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
        result = hx_str_is(sign, "%") ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
    }
    if (overflow) {
        hx_raise(h, "an integer does not fit 64 bits");
    }
    return hx_integer(result);
}

static double real_arithmetic(hx_heap *h, hx_str sign, double a, double b) {
    if (hx_str_is(sign, "+") || hx_str_is(sign, "-")) {
        return hx_str_is(sign, "+") ? a + b : a - b;
    }
    if (hx_str_at(sign, 0) == '*') {
        return hx_str_is(sign, "*") ? a * b : pow(a, b);
    }
    if (b == 0) {
        hx_raise(h, "division by zero");
    }
    if (hx_str_is(sign, "/")) {
        return a / b;
    }
    double rest = fmod(a, b);
    rest = rest == 0 ? copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
    return hx_str_is(sign, "%") ? rest : round((a - rest) / b);
}

static void extend(hx_heap *h, hx_value list, hx_value more) {
    for (int64_t i = 0; i < more.list->count; i++) {
        hx_append(h, list, more.list->items[i]);
    }
}

static hx_value repeat(hx_heap *h, hx_value v, int64_t times) {
    hx_builder text = {.heap = h};
    const hx_value list = hx_container(h, v.kind);
    for (int64_t i = 0; i < times && hx_length(h, v) > 0; i++) {
        if (v.kind == HX_STRING) {
            hx_put(&text, v.string);
        } else {
            extend(h, list, v);
        }
    }
    return v.kind == HX_STRING ? hx_string(hx_built(&text)) : list;
}

static bool is_sequence(hx_value v) {
    return v.kind == HX_STRING || hx_is_listed(v);
}

hx_value hx_arithmetic(hx_heap *h, hx_str sign, hx_value a, hx_value b) {
    if (hx_str_is(sign, "~")) {
        return hx_string(hx_str_join(h, hx_to_str(h, a), hx_to_str(h, b)));
    }
    if (a.kind == HX_STRING && hx_str_is(sign, "+")) {
        return hx_string(hx_str_join(h, a.string, hx_need_string(h, b)));
    }
    if (a.kind == HX_STRING && hx_str_is(sign, "%")) {
        return hx_string(hx_str_interpolate(h, a.string, b));
    }
    if (hx_is_listed(a) && hx_str_is(sign, "+")) {
        if (b.kind != a.kind) {
            hx_refuse_value(h, b, "a list");
        }
        const hx_value joined = hx_copy_as(h, *a.list, a.kind);
        extend(h, joined, b);
        return joined;
    }
    if ((is_sequence(a) || is_sequence(b)) && hx_str_is(sign, "*")) {
        return is_sequence(a) ? repeat(h, a, hx_need_integer(h, b))
                              : repeat(h, b, hx_need_integer(h, a));
    }
    if (hx_is_whole(a) && hx_is_whole(b) && !hx_str_is(sign, "/") &&
        !(hx_str_is(sign, "**") && b.integer < 0)) {
        return integer_arithmetic(h, sign, a.integer, b.integer);
    }
    const double left = hx_need_number(h, a);
    return hx_real(real_arithmetic(h, sign, left, hx_need_number(h, b)));
}

/* ---- Attributes and items ------------------------------------------------------------------- */

static hx_value loop_attribute(hx_value loop, hx_str name) {
    const int64_t at = loop.position;
    const int64_t count = loop.list->count;
    const struct {
        const char *name;
        hx_value value;
    } fields[] = {
        {"index0", hx_integer(at)},
        {"index", hx_integer(at + 1)},
        {"first", hx_boolean(at == 0)},
        {"last", hx_boolean(at == count - 1)},
        {"length", hx_integer(count)},
        {"revindex", hx_integer(count - at)},
        {"revindex0", hx_integer(count - at - 1)},
        {"previtem", at > 0 ? loop.list->items[at - 1] : hx_undefined(name)},
        {"nextitem", at + 1 < count ? loop.list->items[at + 1] : hx_undefined(name)},
        {"depth", hx_integer(1)},
        {"depth0", hx_integer(0)},
    };
    for (size_t i = 0; i < HX_COUNT_OF(fields); i++) {
        if (hx_str_is(name, fields[i].name)) {
            return fields[i].value;
        }
    }
    return hx_undefined(name);
}

static const hx_builtin *methods_of(hx_value v) {
    static const hx_builtin *const TABLES[HX_FUNCTION + 1] = {
        [HX_STRING] = hx_string_methods, [HX_LIST] = hx_list_methods, [HX_TUPLE] = hx_list_methods,
        [HX_DICT] = hx_dict_methods,     [HX_LOOP] = hx_loop_methods,
    };
    return TABLES[v.kind];
}

hx_value hx_attribute(hx_heap *h, hx_value v, hx_str name) {
    if (v.kind == HX_UNDEFINED) {
        hx_refuse_value(h, v, "a value with attributes");
    }
    const hx_builtin *method = hx_builtin_named(methods_of(v), name);
    if (method) {
        hx_value *self = HX_NEW(h, hx_value);
        *self = v;
        return (hx_value){.kind = HX_FUNCTION, .function = method, .self = self};
    }
    if (v.kind == HX_LOOP) {
        return loop_attribute(v, name);
    }
    const bool has_fields = v.kind == HX_DICT || v.kind == HX_NAMESPACE;
    const hx_value *field = has_fields ? hx_lookup(h, v, hx_string(name)) : NULL;
    return field ? *field : hx_undefined(name);
}

static hx_value item_at(hx_value v, int64_t index) {
    return v.kind == HX_STRING ? hx_string(hx_str_slice(v.string, index, index + 1))
                               : v.list->items[index];
}

hx_value hx_item(hx_heap *h, hx_value v, hx_value key) {
    const hx_value *field = v.kind == HX_DICT ? hx_lookup(h, v, key) : NULL;
    if (field) {
        return *field;
    }
    if (is_sequence(v) && hx_is_whole(key)) {
        const int64_t length = hx_length(h, v);
        const int64_t index = key.integer < 0 ? key.integer + length : key.integer;
        if (index >= 0 && index < length) {
            return item_at(v, index);
        }
    }
    return hx_attribute(h, v, key.kind == HX_STRING ? key.string : (hx_str){0});
}

/* Going backwards, positions run from length - 1 down to -1. */
static int64_t slice_bound(hx_heap *h, hx_value bound, int64_t length, bool backwards, bool end) {
    if (bound.kind == HX_NONE) {
        return (end != backwards ? length : 0) - backwards;
    }
    const int64_t index = hx_need_integer(h, bound);
    return index < 0 ? hx_max(index + length, -(int64_t)backwards)
                     : hx_min(index, length - backwards);
}

hx_value hx_slice(hx_heap *h, hx_value v, const hx_value bounds[3]) {
    if (!is_sequence(v)) {
        hx_refuse_value(h, v, "a string or a list");
    }
    const int64_t length = hx_length(h, v);
    const int64_t asked = bounds[2].kind == HX_NONE ? 1 : hx_need_integer(h, bounds[2]);
    const int64_t step = hx_min(asked, length + 1);
    if (step == 0) {
        hx_raise(h, "a slice's step is zero");
    }
    const int64_t start = slice_bound(h, bounds[0], length, step < 0, false);
    const int64_t stop = slice_bound(h, bounds[1], length, step < 0, true);
    if (v.kind == HX_STRING && step == 1) {
        return hx_string(hx_str_slice(v.string, start, stop));
    }
    hx_builder text = {.heap = h};
    const hx_value list = hx_container(h, v.kind);
    for (int64_t i = start; step > 0 ? i < stop : i > stop; i += step) {
        if (v.kind == HX_STRING) {
            hx_put_char(&text, v.string.chars[i]);
        } else {
            hx_append(h, list, v.list->items[i]);
        }
    }
    return v.kind == HX_STRING ? hx_string(hx_built(&text)) : list;
}
