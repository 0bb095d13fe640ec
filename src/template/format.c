/* Python's two kinds of string formatting, without widths and other options. */
#include "template/builtins.h"
#include "template/json.h"
#include "template/print.h"

static hx_value take_value(hx_heap *h, hx_list values, int64_t index) {
    if (index < 0 || index >= values.count) {
        hx_raise(h, "a format has too few arguments");
    }
    return values.items[index];
}

hx_str hx_str_interpolate(hx_heap *h, hx_str format, hx_value values) {
    const hx_list list = values.kind == HX_TUPLE ? *values.list : (hx_list){&values, 1, 1, NULL};
    hx_builder out = {.heap = h};
    int64_t used = 0;
    for (int64_t i = 0; i < format.length; i++) {
        const hx_char letter = hx_str_at(format, i) == '%' ? hx_str_at(format, ++i) : '%';
        if (letter == '%') {
            hx_put_char(&out, format.chars[i]);
        } else if (letter == 's') {
            hx_put(&out, hx_to_str(h, take_value(h, list, used++)));
        } else if (letter == 'r') {
            hx_put(&out, hx_to_repr(h, take_value(h, list, used++)));
        } else if (letter == 'd') {
            hx_put(&out, hx_to_str(h, hx_integer(hx_need_integer(h, take_value(h, list, used++)))));
        } else {
            hx_raise(h, "a format may only use %%s, %%r, %%d and %%%%");
        }
    }
    if (used < list.count) {
        hx_raise(h, "a format has too many arguments");
    }
    return hx_built(&out);
}

static hx_value field_value(const hx_invocation *call, hx_str field, int64_t *used) {
    hx_heap *h = call->heap;
    if (field.length == 0) {
        return take_value(h, call->positional, (*used)++);
    }
    const hx_value index = hx_try_json(h, field);
    if (index.kind == HX_INTEGER) {
        return take_value(h, call->positional, index.integer);
    }
    const hx_value *named =
        call->keywords.kind == HX_DICT ? hx_lookup(h, call->keywords, hx_string(field)) : NULL;
    if (!named) {
        hx_raise(h, "a format may only use {}, {0} and {name}, with the arguments that they name");
    }
    return *named;
}

hx_value hx_format_method(const hx_invocation *call) {
    static const hx_char CLOSE = '}';
    hx_heap *h = call->heap;
    const hx_str format = call->self.string;
    hx_builder out = {.heap = h};
    int64_t used = 0;
    for (int64_t i = 0; i < format.length; i++) {
        const bool doubled = hx_str_has_at(format, i, "{{") || hx_str_has_at(format, i, "}}");
        if (doubled || hx_str_at(format, i) != '{') {
            hx_put_char(&out, format.chars[i]);
            i += doubled;
            continue;
        }
        const int64_t end = hx_str_find(h, format, (hx_str){&CLOSE, 1}, i);
        if (end < 0) {
            hx_raise(h, "a format has a { that is never closed");
        }
        hx_put(&out, hx_to_str(h, field_value(call, hx_str_slice(format, i + 1, end), &used)));
        i = end;
    }
    return hx_string(hx_built(&out));
}
