#include "template/json.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct reader {
    hx_heap *heap;
    hx_str text;
    int64_t at;
} reader;

_Noreturn static void refuse(const reader *r) {
    hx_raise(r->heap, "the JSON is not valid at character %" PRId64, r->at + 1);
}

static bool accept(reader *r, const char *word) {
    const bool found = hx_str_has_at(r->text, r->at, word);
    r->at += found ? (int64_t)strlen(word) : 0;
    return found;
}

static void skip_space(reader *r) {
    while (accept(r, " ") || accept(r, "\n") || accept(r, "\t") || accept(r, "\r")) {
    }
}

static bool accept_mark(reader *r, const char *mark) {
    skip_space(r);
    return accept(r, mark);
}

static void expect_mark(reader *r, const char *mark) {
    if (!accept_mark(r, mark)) {
        refuse(r);
    }
}

static hx_char read_escape(reader *r) {
    static const char LETTERS[] = "\"\\/bfnrt";
    static const char MEANINGS[] = "\"\\/\b\f\n\r\t";
    const hx_char letter = hx_str_at(r->text, r->at++);
    for (size_t i = 0; LETTERS[i]; i++) {
        if (letter == (hx_char)LETTERS[i]) {
            return (hx_char)MEANINGS[i];
        }
    }
    const int64_t high = letter == 'u' ? hx_str_hex(r->text, r->at, 4) : -1;
    if (high < 0) {
        refuse(r);
    }
    r->at += 4;
    const int64_t low = hx_str_hex(r->text, r->at + 2, 4);
    if (high >> 10 == 0xd800 >> 10 && low / 0x400 == 0xdc00 >> 10 && accept(r, "\\u")) {
        r->at += 4;
        return (hx_char)(0x10000 + (high - 0xd800) * 0x400 + low - 0xdc00);
    }
    return (hx_char)high;
}

/* A string without escapes is a slice of the text. */
static hx_value read_string(reader *r) {
    hx_builder out = {.heap = r->heap};
    int64_t start = r->at;
    for (hx_char c; (c = hx_str_at(r->text, r->at)) != '"';) {
        if (c < ' ') {
            refuse(r);
        }
        r->at++;
        if (c == '\\') {
            const hx_char origin = hx_origin(r->text.chars[r->at - 1]);
            hx_put(&out, hx_str_slice(r->text, start, r->at - 1));
            hx_put_char(&out, origin + read_escape(r));
            start = r->at;
        }
    }
    const hx_str rest = hx_str_slice(r->text, start, r->at++);
    if (out.length == 0) {
        return hx_string(rest);
    }
    hx_put(&out, rest);
    return hx_string(hx_built(&out));
}

static void skip_digits(reader *r) {
    const int64_t start = r->at;
    while (hx_str_at(r->text, r->at) - '0' < 10) {
        r->at++;
    }
    if (r->at == start) {
        refuse(r);
    }
}

hx_value hx_read_number(hx_heap *h, hx_str digits, bool whole) {
    const char *text = hx_str_encode(h, digits, NULL);
    errno = 0;
    const long long integer = whole ? strtoll(text, NULL, 10) : 0;
    if (whole && errno == 0) {
        return hx_integer(integer);
    }
    return (hx_value){.kind = HX_REAL, .real = strtod(text, NULL), .digits = whole ? text : NULL};
}

static hx_value read_number(reader *r) {
    const int64_t start = r->at;
    accept(r, "-");
    if (!accept(r, "0")) {
        skip_digits(r);
    }
    const int64_t whole_end = r->at;
    if (accept(r, ".")) {
        skip_digits(r);
    }
    if (accept(r, "e") || accept(r, "E")) {
        (void)(accept(r, "+") || accept(r, "-"));
        skip_digits(r);
    }
    return hx_read_number(r->heap, hx_str_slice(r->text, start, r->at), r->at == whole_end);
}

static hx_value read_value(reader *r);

static hx_value read_container(reader *r, hx_kind kind, const char *close) {
    const hx_value container = hx_container(r->heap, kind);
    if (accept_mark(r, close)) {
        return container;
    }
    hx_descend(r->heap);
    do {
        if (kind == HX_DICT) {
            expect_mark(r, "\"");
            const hx_value key = read_string(r);
            expect_mark(r, ":");
            hx_store(r->heap, container, key, read_value(r));
        } else {
            hx_append(r->heap, container, read_value(r));
        }
    } while (accept_mark(r, ","));
    hx_ascend(r->heap);
    expect_mark(r, close);
    return container;
}

static hx_value read_value(reader *r) {
    if (accept_mark(r, "\"")) {
        return read_string(r);
    }
    if (accept(r, "{")) {
        return read_container(r, HX_DICT, "}");
    }
    if (accept(r, "[")) {
        return read_container(r, HX_LIST, "]");
    }
    const bool truth = accept(r, "true");
    if (truth || accept(r, "false")) {
        return hx_boolean(truth);
    }
    return accept(r, "null") ? hx_none() : read_number(r);
}

hx_value hx_from_json(hx_heap *h, hx_str text) {
    reader r = {h, text, 0};
    hx_spend(h, text.length / 8);
    const hx_value value = read_value(&r);
    skip_space(&r);
    if (r.at != text.length) {
        refuse(&r);
    }
    return value;
}

static void read_in_place(hx_heap *h, void *context) {
    hx_value *value = context;
    *value = hx_from_json(h, value->string);
}

hx_value hx_try_json(hx_heap *h, hx_str text) {
    hx_value value = hx_string(text);
    return hx_heap_run(h, read_in_place, &value) == HX_OK ? value : (hx_value){0};
}
