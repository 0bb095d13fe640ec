#include "template/json.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* It reads characters, or else the bytes of UTF-8. */
typedef struct reader {
    hx_heap *heap;
    bool reads_bytes;
    union {
        const hx_char *chars;
        const char *bytes;
    };
    int64_t length, at;
    int64_t values;
    bool skips; /* the current value is checked and not kept */
} reader;

_Noreturn static void refuse(const reader *r) {
    hx_raise(r->heap, "the JSON is not valid at %s %" PRId64, r->reads_bytes ? "byte" : "character",
             r->at + 1);
}

static hx_char peek(const reader *r, int64_t ahead) {
    const int64_t at = r->at + ahead;
    return at >= r->length ? 0 : r->reads_bytes ? (uint8_t)r->bytes[at] : hx_code(r->chars[at]);
}

static hx_str text_between(const reader *r, int64_t start, int64_t end) {
    if (start == end) {
        return (hx_str){0};
    }
    return r->reads_bytes
               ? hx_str_decode(r->heap, r->bytes + start, (size_t)(end - start), HX_FOREIGN)
               : (hx_str){r->chars + start, end - start};
}

static bool accept(reader *r, const char *word) {
    int64_t same = 0;
    while (word[same] && peek(r, same) == (uint8_t)word[same]) {
        same++;
    }
    r->at += word[same] ? 0 : same;
    return !word[same];
}

static void skip_space(reader *r) {
    for (hx_char c; (c = peek(r, 0)) == ' ' || c == '\n' || c == '\t' || c == '\r';) {
        r->at++;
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

/* ---- Strings and numbers -------------------------------------------------------------------- */

static int64_t hex_at(const reader *r, int64_t ahead) {
    const hx_char digits[] = {peek(r, ahead), peek(r, ahead + 1), peek(r, ahead + 2),
                              peek(r, ahead + 3)};
    return hx_str_hex((hx_str){digits, 4}, 0, 4);
}

static hx_char read_escape(reader *r) {
    static const char LETTERS[] = "\"\\/bfnrt";
    static const char MEANINGS[] = "\"\\/\b\f\n\r\t";
    const hx_char letter = peek(r, 0);
    r->at++;
    for (size_t i = 0; LETTERS[i]; i++) {
        if (letter == (hx_char)LETTERS[i]) {
            return (hx_char)MEANINGS[i];
        }
    }
    const int64_t high = letter == 'u' ? hex_at(r, 0) : -1;
    if (high < 0) {
        refuse(r);
    }
    r->at += 4;
    const int64_t low = hex_at(r, 2);
    if (high >> 10 == 0xd800 >> 10 && low / 0x400 == 0xdc00 >> 10 && accept(r, "\\u")) {
        r->at += 4;
        return (hx_char)(0x10000 + (high - 0xd800) * 0x400 + low - 0xdc00);
    }
    return (hx_char)high;
}

/* Moves past a string's closing quote, and says whether there were escapes. */
static bool skip_string(reader *r) {
    bool has_escapes = false;
    for (hx_char c; (c = peek(r, 0)) != '"';) {
        if (c < ' ') {
            refuse(r);
        }
        r->at++;
        if (c == '\\') {
            read_escape(r);
            has_escapes = true;
        }
    }
    r->at++;
    return has_escapes;
}

static hx_value read_string(reader *r) {
    const int64_t start = r->at;
    const bool has_escapes = skip_string(r);
    const hx_str text = r->skips ? (hx_str){0} : text_between(r, start, r->at - 1);
    if (!has_escapes || text.length == 0) {
        return hx_string(text);
    }
    /* Text that was just decoded is the reader's own, and shrinks in place. */
    hx_char *chars =
        r->reads_bytes ? (hx_char *)text.chars : hx_take(r->heap, text.length, sizeof *chars);
    int64_t length = 0;
    for (reader inner = {r->heap, .chars = text.chars, .length = text.length};
         inner.at < text.length;) {
        const hx_char c = text.chars[inner.at++];
        chars[length++] = hx_code(c) == '\\' ? hx_origin(c) + read_escape(&inner) : c;
    }
    return hx_string((hx_str){chars, length});
}

static void skip_digits(reader *r) {
    const int64_t start = r->at;
    while (peek(r, 0) - '0' < 10) {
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
    return r->skips ? hx_none()
                    : hx_read_number(r->heap, text_between(r, start, r->at), r->at == whole_end);
}

/* ---- Containers ----------------------------------------------------------------------------- */

static hx_value read_value(reader *r, const hx_json_field *fields);

/* Reads a key without taking memory. Gives its field, or the zero field if it has none. */
static const hx_json_field *read_field(reader *r, const hx_json_field *fields) {
    hx_char key[32];
    int64_t length = 0;
    reader again = *r;
    skip_string(r);
    while (again.at < r->at - 1 && length < (int64_t)HX_COUNT_OF(key)) {
        const hx_char c = peek(&again, 0);
        again.at++;
        key[length++] = c == '\\' ? read_escape(&again) : c;
    }
    while (fields->key && !hx_str_is((hx_str){key, length}, fields->key)) {
        fields++;
    }
    return fields;
}

static void read_member(reader *r, hx_value dict, const hx_json_field *fields) {
    expect_mark(r, "\"");
    const bool skipped = r->skips;
    const int64_t start = r->at;
    const hx_json_field *field = fields ? read_field(r, fields) : NULL;
    r->skips |= field && !field->key;
    r->at = start;
    const hx_value key = read_string(r);
    expect_mark(r, ":");
    const hx_value value = read_value(r, field ? field->fields : NULL);
    if (!r->skips) {
        hx_store(r->heap, dict, key, value);
    }
    r->skips = skipped;
}

static hx_value read_container(reader *r, hx_kind kind, const hx_json_field *fields) {
    const char *close = kind == HX_DICT ? "}" : "]";
    const hx_value container = r->skips ? hx_none() : hx_container(r->heap, kind);
    if (accept_mark(r, close)) {
        return container;
    }
    hx_descend(r->heap);
    do {
        if (kind == HX_DICT) {
            read_member(r, container, fields);
        } else if (r->skips) {
            read_value(r, NULL);
        } else {
            hx_append(r->heap, container, read_value(r, fields));
        }
    } while (accept_mark(r, ","));
    hx_ascend(r->heap);
    expect_mark(r, close);
    return container;
}

static hx_value read_value(reader *r, const hx_json_field *fields) {
    if (!r->skips && ++r->values > HX_MAX_JSON_VALUES) {
        hx_raise(r->heap, "the JSON has more than the limit of %d values", HX_MAX_JSON_VALUES);
    }
    if (accept_mark(r, "\"")) {
        return read_string(r);
    }
    if (accept(r, "{")) {
        return read_container(r, HX_DICT, fields);
    }
    if (accept(r, "[")) {
        return read_container(r, HX_LIST, fields);
    }
    const bool truth = accept(r, "true");
    if (truth || accept(r, "false")) {
        return hx_boolean(truth);
    }
    return accept(r, "null") ? hx_none() : read_number(r);
}

static hx_value read_whole(reader *r, const hx_json_field *fields) {
    hx_spend(r->heap, r->length / 8);
    const hx_value value = read_value(r, fields);
    skip_space(r);
    if (r->at != r->length) {
        refuse(r);
    }
    return value;
}

hx_value hx_from_json(hx_heap *h, hx_str text) {
    return read_whole(&(reader){h, .chars = text.chars, .length = text.length}, NULL);
}

hx_value hx_select_json(hx_heap *h, const char *bytes, size_t length, const hx_json_field *fields) {
    return read_whole(&(reader){h, true, .bytes = bytes, .length = (int64_t)length}, fields);
}

static void read_in_place(hx_heap *h, void *context) {
    hx_value *value = context;
    *value = hx_from_json(h, value->string);
}

hx_value hx_try_json(hx_heap *h, hx_str text) {
    hx_value value = hx_string(text);
    return hx_heap_try(h, read_in_place, &value) ? value : (hx_value){0};
}
