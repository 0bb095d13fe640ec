#include "template/print.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "template/builtins.h"

/* Brackets, quotes and numbers count as foreign. They follow the data's shape, so data could
 * otherwise arrange them into the spelling of a control token. */
static void put_syntax(hx_builder *out, const char *text) {
    hx_put_ascii(out, text, HX_FOREIGN);
}

/* The shortest digits that read back as the same number. */
static void put_real(hx_builder *out, double real) {
    char text[48];
    int decimals = -1;
    do {
        hx_spend(out->heap, 16);
        snprintf(text, sizeof text, "%.*e", ++decimals, real);
    } while (decimals < 16 && strtod(text, NULL) != real);
    const char *mark = strchr(text, 'e');
    const int exponent = mark ? (int)strtol(mark + 1, NULL, 10) : 0;
    if (mark && exponent >= -4 && exponent < 16) {
        snprintf(text, sizeof text, "%.*f", (int)hx_max(decimals - exponent, 1), real);
    }
    put_syntax(out, isnan(real) ? "nan" : text);
}

/* Integers keep the template's origin, since templates number their own tokens: <|extra_1|>. */
static void put_number(hx_builder *out, hx_value v) {
    if (v.kind == HX_INTEGER) {
        char text[24];
        snprintf(text, sizeof text, "%" PRId64, v.integer);
        hx_put_ascii(out, text, HX_OWN);
    } else if (v.digits) {
        put_syntax(out, v.digits);
    } else {
        put_real(out, v.real);
    }
}

static void put_escape(hx_builder *out, char letter, int digits, hx_char code) {
    char text[16];
    snprintf(text, sizeof text, "\\%c%.*x", letter, digits, code);
    put_syntax(out, text);
}

/* Writes the two-character escape of `c`, if it is one of `plain`. */
static bool put_short_escape(hx_builder *out, hx_char c, const char *plain, const char *letters) {
    const char *found = c > 0 && c < 0x80 ? strchr(plain, (int)c) : NULL;
    if (found) {
        put_escape(out, letters[found - plain], 0, 0);
    }
    return found != NULL;
}

/* ---- repr ----------------------------------------------------------------------------------- */

static bool is_printable(hx_char code) {
    const utf8proc_category_t category = utf8proc_category((int32_t)code);
    return code == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

static bool has_char(hx_heap *h, hx_str s, hx_char c) {
    return hx_str_find(h, s, (hx_str){&c, 1}, 0) >= 0;
}

static void put_quoted(hx_builder *out, hx_str s) {
    const bool doubled = has_char(out->heap, s, '\'') && !has_char(out->heap, s, '"');
    put_syntax(out, doubled ? "\"" : "'");
    for (int64_t i = 0; i < s.length; i++) {
        const hx_char code = hx_code(s.chars[i]);
        if (put_short_escape(out, code, doubled ? "\\\n\r\t" : "\\\n\r\t'", "\\nrt'")) {
            continue;
        }
        if (is_printable(code)) {
            hx_put_char(out, s.chars[i]);
        } else {
            const int width = (code > 0xff) + (code > 0xffff);
            put_escape(out, "xuU"[width], 2 << width, code);
        }
    }
    put_syntax(out, doubled ? "\"" : "'");
}

static void put_repr(hx_builder *out, hx_value v);

static void put_items(hx_builder *out, hx_value v, const char *open, const char *close) {
    put_syntax(out, open);
    for (int64_t i = 0; i < v.list->count; i++) {
        put_syntax(out, i == 0 ? "" : !hx_is_listed(v) && i % 2 ? ": " : ", ");
        put_repr(out, v.list->items[i]);
    }
    put_syntax(out, close);
}

static void put_repr(hx_builder *out, hx_value v) {
    hx_descend(out->heap);
    if (hx_is_absent(v)) {
        put_syntax(out, v.kind == HX_NONE ? "None" : "Undefined");
    } else if (v.kind == HX_BOOLEAN) {
        put_syntax(out, v.integer ? "True" : "False");
    } else if (hx_is_number(v)) {
        put_number(out, v);
    } else if (v.kind == HX_STRING) {
        put_quoted(out, v.string);
    } else if (v.kind == HX_TUPLE) {
        put_items(out, v, "(", v.list->count == 1 ? ",)" : ")");
    } else if (hx_is_listed(v)) {
        put_items(out, v, "[", "]");
    } else if (v.kind == HX_DICT) {
        put_items(out, v, "{", "}");
    } else if (v.kind == HX_NAMESPACE) {
        put_items(out, v, "<Namespace {", "}>");
    } else {
        put_syntax(out, v.kind == HX_LOOP ? "<loop>" : "<function>");
    }
    hx_ascend(out->heap);
}

hx_str hx_to_repr(hx_heap *h, hx_value v) {
    hx_builder out = {.heap = h};
    put_repr(&out, v);
    return hx_built(&out);
}

hx_str hx_to_str(hx_heap *h, hx_value v) {
    if (v.kind == HX_UNDEFINED) {
        return (hx_str){0};
    }
    return v.kind == HX_STRING ? v.string : hx_to_repr(h, v);
}

/* ---- JSON ----------------------------------------------------------------------------------- */

static void put_json_string(hx_builder *out, hx_str s, bool ascii) {
    put_syntax(out, "\"");
    for (int64_t i = 0; i < s.length; i++) {
        const hx_char code = hx_code(s.chars[i]);
        if (put_short_escape(out, code, "\"\\\n\r\t\b\f", "\"\\nrtbf")) {
            continue;
        }
        if (code >= ' ' && (code < 0x7f || !ascii)) {
            hx_put_char(out, s.chars[i]);
        } else if (code <= 0xffff) {
            put_escape(out, 'u', 4, code);
        } else {
            put_escape(out, 'u', 4, 0xd800 + ((code - 0x10000) >> 10));
            put_escape(out, 'u', 4, 0xdc00 + (code & 0x3ff));
        }
    }
    put_syntax(out, "\"");
}

static void put_separator(hx_builder *out, const hx_str *chosen, const char *usual) {
    if (chosen) {
        hx_put(out, *chosen);
    } else {
        put_syntax(out, usual);
    }
}

static void break_line(hx_builder *out, const hx_json_style *style, int level) {
    if (style->indent) {
        put_syntax(out, "\n");
        hx_spend(out->heap, level);
        for (int i = 0; i < level; i++) {
            hx_put(out, *style->indent);
        }
    }
}

static void put_json(hx_builder *out, hx_value v, const hx_json_style *style, int level);

static void put_json_items(hx_builder *out, hx_value v, const hx_json_style *style, int level) {
    hx_heap *h = out->heap;
    const bool is_dict = v.kind == HX_DICT;
    hx_value items = is_dict ? hx_pairs(h, v) : v;
    if (is_dict && style->sorted) {
        items = hx_sorted(h, *items.list, hx_iterate(h, v), false);
    }
    put_syntax(out, is_dict ? "{" : "[");
    for (int64_t i = 0; i < items.list->count; i++) {
        hx_value item = items.list->items[i];
        if (i > 0) {
            put_separator(out, style->comma, style->indent ? "," : ", ");
        }
        break_line(out, style, level + 1);
        if (is_dict) {
            const hx_value key = item.list->items[0];
            put_json_string(out, key.kind == HX_STRING ? key.string : hx_to_json(h, key, style),
                            style->ascii);
            put_separator(out, style->colon, ": ");
            item = item.list->items[1];
        }
        put_json(out, item, style, level + 1);
    }
    if (items.list->count > 0) {
        break_line(out, style, level);
    }
    put_syntax(out, is_dict ? "}" : "]");
}

static void put_json(hx_builder *out, hx_value v, const hx_json_style *style, int level) {
    hx_descend(out->heap);
    if (v.kind == HX_NONE || v.kind == HX_BOOLEAN) {
        put_syntax(out, v.kind == HX_NONE ? "null" : v.integer ? "true" : "false");
    } else if (v.kind == HX_REAL && !v.digits && !isfinite(v.real)) {
        put_syntax(out, isnan(v.real) ? "NaN" : v.real < 0 ? "-Infinity" : "Infinity");
    } else if (hx_is_number(v)) {
        put_number(out, v);
    } else if (v.kind == HX_STRING) {
        put_json_string(out, v.string, style->ascii);
    } else if (v.kind == HX_LIST || v.kind == HX_TUPLE || v.kind == HX_DICT) {
        put_json_items(out, v, style, level);
    } else {
        hx_refuse_value(out->heap, v, "a value that JSON can hold");
    }
    hx_ascend(out->heap);
}

hx_str hx_to_json(hx_heap *h, hx_value v, const hx_json_style *style) {
    hx_builder out = {.heap = h};
    put_json(&out, v, style, 0);
    return hx_built(&out);
}

const char *hx_encode_json(hx_heap *h, hx_value v) {
    return hx_str_encode(h, hx_to_json(h, v, &(hx_json_style){0}), NULL);
}
