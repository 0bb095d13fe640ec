/* The filters of single values and of text. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "template/builtins.h"
#include "template/json.h"
#include "template/print.h"

static hx_str input_text(const hx_invocation *call) {
    return hx_to_str(call->heap, call->self);
}

static hx_value to_string(const hx_invocation *call) {
    return hx_string(input_text(call));
}

static hx_value or_default(const hx_invocation *call) {
    const bool replaces_false = hx_truth(hx_argument(call, 1, "boolean"));
    if (call->self.kind != HX_UNDEFINED && !(replaces_false && !hx_truth(call->self))) {
        return call->self;
    }
    const hx_value given = hx_argument(call, 0, "default_value");
    return given.kind == HX_UNDEFINED && call->positional.count == 0 ? hx_string((hx_str){0})
                                                                     : given;
}

/* ---- Text ----------------------------------------------------------------------------------- */

static hx_value by_method(const hx_invocation *call, const char *name) {
    hx_invocation method = *call;
    method.self = to_string(call);
    return hx_invoke(hx_attribute(call->heap, method.self, hx_str_own(call->heap, name)).function,
                     method);
}

static hx_value trim(const hx_invocation *call) {
    return by_method(call, "strip");
}

static hx_value replace(const hx_invocation *call) {
    hx_heap *h = call->heap;
    hx_value arguments[] = {hx_string(hx_to_str(h, hx_argument(call, 0, "old"))),
                            hx_string(hx_to_str(h, hx_argument(call, 1, "new"))),
                            hx_argument(call, 2, "count")};
    return by_method(
        &(hx_invocation){.heap = h, .self = call->self, .positional = {arguments, .count = 3}},
        "replace");
}

static hx_value recase(const hx_invocation *call) {
    return hx_string(hx_str_recase(call->heap, input_text(call), (hx_casing)call->variant));
}

static hx_value format(const hx_invocation *call) {
    const hx_value values = hx_copy_as(call->heap, call->positional, HX_TUPLE);
    return hx_string(hx_str_interpolate(call->heap, input_text(call), values));
}

/* A width is a string, or a number of spaces. */
static hx_str indentation(hx_heap *h, hx_value width) {
    return width.kind == HX_STRING
               ? width.string
               : hx_arithmetic(h, hx_str_own(h, "*"), hx_string(hx_str_own(h, " ")), width).string;
}

static hx_value indent(const hx_invocation *call) {
    hx_heap *h = call->heap;
    const hx_value width = hx_argument(call, 0, "width");
    const hx_str margin = indentation(h, hx_is_absent(width) ? hx_integer(4) : width);
    const bool first = hx_truth(hx_argument(call, 1, "first"));
    const bool blank = hx_truth(hx_argument(call, 2, "blank"));
    const hx_str text = hx_str_join(h, hx_need_string(h, call->self), hx_str_own(h, "\n"));
    const hx_list lines = *hx_str_lines(h, text, false).list;
    hx_builder out = {.heap = h};
    for (int64_t i = 0; i < lines.count; i++) {
        hx_put_ascii(&out, i > 0 ? "\n" : "", HX_FOREIGN);
        if (i == 0 ? first : blank || lines.items[i].string.length > 0) {
            hx_put(&out, margin);
        }
        hx_put(&out, lines.items[i].string);
    }
    return hx_string(hx_built(&out));
}

static hx_value escape(const hx_invocation *call) {
    static const char *const ENTITIES[0x80] = {
        ['&'] = "&amp;", ['<'] = "&lt;", ['>'] = "&gt;", ['"'] = "&#34;", ['\''] = "&#39;",
    };
    const hx_str s = input_text(call);
    hx_builder out = {.heap = call->heap};
    for (int64_t i = 0; i < s.length; i++) {
        const hx_char code = hx_code(s.chars[i]);
        if (code < HX_COUNT_OF(ENTITIES) && ENTITIES[code]) {
            hx_put_ascii(&out, ENTITIES[code], hx_origin(s.chars[i]));
        } else {
            hx_put_char(&out, s.chars[i]);
        }
    }
    return hx_string(hx_built(&out));
}

static hx_value to_json(const hx_invocation *call) {
    hx_heap *h = call->heap;
    const hx_value width = hx_argument(call, 1, "indent");
    const hx_value separators = hx_argument(call, 2, "separators");
    hx_json_style style = {
        .ascii = hx_truth(hx_argument(call, 0, "ensure_ascii")),
        .sorted = hx_truth(hx_argument(call, 3, "sort_keys")),
    };
    hx_str texts[3];
    if (!hx_is_absent(width)) {
        texts[0] = indentation(h, width);
        style.indent = &texts[0];
    }
    if (!hx_is_absent(separators)) {
        texts[1] = hx_need_string(h, hx_item(h, separators, hx_integer(0)));
        texts[2] = hx_need_string(h, hx_item(h, separators, hx_integer(1)));
        style.comma = &texts[1];
        style.colon = &texts[2];
    }
    return hx_string(hx_to_json(h, call->self, &style));
}

/* ---- Numbers -------------------------------------------------------------------------------- */

/* Undefined if the value is no number and spells none. */
static hx_value as_number(hx_heap *h, hx_value v) {
    if (v.kind == HX_UNDEFINED) {
        hx_refuse_value(h, v, "a number");
    }
    if (v.kind != HX_STRING) {
        return hx_is_number(v) ? v : (hx_value){0};
    }
    const hx_str digits = hx_str_strip(h, v.string, NULL, HX_BOTH);
    size_t length = 0;
    const char *text = hx_str_encode(h, digits, &length);
    char *real_end = NULL;
    char *whole_end = NULL;
    (void)strtod(text, &real_end);
    (void)strtoll(text, &whole_end, 10);
    return length > 0 && real_end == text + length
               ? hx_read_number(h, digits, whole_end == real_end)
               : (hx_value){0};
}

static hx_value to_number(const hx_invocation *call) {
    const hx_value number = as_number(call->heap, call->self);
    const bool whole = call->variant == HX_INTEGER;
    if (whole && hx_is_whole(number)) {
        return hx_integer(number.integer);
    }
    if (whole && number.kind == HX_REAL && fabs(number.real) < 0x1p63) {
        return hx_integer((int64_t)number.real);
    }
    if (!whole && hx_is_number(number)) {
        return hx_real(hx_need_number(call->heap, number));
    }
    const hx_value given = hx_argument(call, 0, "default");
    return given.kind != HX_UNDEFINED ? given : whole ? hx_integer(0) : hx_real(0);
}

static hx_value absolute(const hx_invocation *call) {
    const int64_t sign = signbit(hx_need_number(call->heap, call->self)) ? -1 : 1;
    return hx_arithmetic(call->heap, hx_str_own(call->heap, "*"), hx_integer(sign), call->self);
}

/* Printing rounds the exact binary value, as Python does. */
static hx_value round_number(const hx_invocation *call) {
    const double value = hx_need_number(call->heap, call->self);
    const int64_t places = hx_integer_argument(call, 0, "precision", 0);
    const hx_value method = hx_argument(call, 1, "method");
    if (places < 0 || places > 20) {
        hx_raise(call->heap, "`round` takes a precision from 0 to 20");
    }
    const double scale = pow(10, (double)places);
    if (hx_is_word(method, "ceil") || hx_is_word(method, "floor")) {
        return hx_real((hx_is_word(method, "ceil") ? ceil : floor)(value * scale) / scale);
    }
    char text[352];
    hx_spend(call->heap, 64);
    snprintf(text, sizeof text, "%.*f", (int)places, value);
    return hx_is_whole(call->self) ? hx_integer(call->self.integer) : hx_real(strtod(text, NULL));
}

const hx_builtin hx_filters[] = {
    {"tojson", to_json, 0},
    {"trim", trim, 0},
    {"string", to_string, 0},
    {"safe", to_string, 0},
    {"default", or_default, 0},
    {"d", or_default, 0},
    {"replace", replace, 0},
    {"lower", recase, HX_LOWER},
    {"upper", recase, HX_UPPER},
    {"capitalize", recase, HX_CAPITALIZED},
    {"title", recase, HX_WORD_TITLE},
    {"format", format, 0},
    {"indent", indent, 0},
    {"escape", escape, 0},
    {"e", escape, 0},
    {"int", to_number, HX_INTEGER},
    {"float", to_number, HX_REAL},
    {"abs", absolute, 0},
    {"round", round_number, 0},
    {0},
};
