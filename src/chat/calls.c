#include "chat/calls.h"

#include <stdio.h>
#include <string.h>

#include "template/json.h"
#include "template/print.h"

enum { MAX_NAME_BYTES = 128, STRINGS = 1 << HX_STRING };

static hx_heap *heap_of(const hx_caller *c) {
    return c->out->heap;
}

static hx_str trimmed(hx_heap *h, const char *text, int64_t length) {
    return hx_str_strip(h, hx_str_decode(h, text, (size_t)length, HX_OWN), NULL, HX_BOTH);
}

/* ---- Output --------------------------------------------------------------------------------- */

static void write_bytes(hx_caller *c, const char *text, int64_t length) {
    if (c->open && length > 0) {
        hx_pieces_add(c->out, HX_PIECE_ARGUMENTS, text, length);
        c->has_text = true;
    }
}

static void write_text(hx_caller *c, const char *text) {
    write_bytes(c, text, (int64_t)strlen(text));
}

static void write_json(hx_caller *c, hx_value value) {
    hx_heap *h = heap_of(c);
    write_text(c, hx_str_encode(h, hx_to_json(h, value, &(hx_json_style){0}), NULL));
}

/* Takes the next bytes of the current value. */
static void keep(hx_caller *c, const char *text, int64_t length) {
    if (c->passing) {
        write_bytes(c, text, length);
    } else {
        hx_bytes_add(heap_of(c), &c->word, text, length);
    }
}

static void keep_escaped(hx_caller *c, char byte) {
    char text[8] = {byte};
    int length = 1;
    if (byte == '"' || byte == '\\' || byte == '\n' || byte == '\t') {
        length = snprintf(text, sizeof text, "\\%c",
                          byte == '\n'   ? 'n'
                          : byte == '\t' ? 't'
                                         : byte);
    } else if ((unsigned char)byte < ' ') {
        length = snprintf(text, sizeof text, "\\u%04x", byte);
    }
    keep(c, text, length);
}

/* ---- Calls ---------------------------------------------------------------------------------- */

static hx_value function_named(const hx_caller *c, hx_str name) {
    for (int64_t i = 0; i < c->tools.list->count; i++) {
        const hx_value function = hx_field(c->tools.list->items[i], "function");
        if (hx_equal(heap_of(c), hx_field(function, "name"), hx_string(name))) {
            return function;
        }
    }
    return (hx_value){0};
}

/* Kimi and gpt-oss say functions.NAME, and Kimi adds :NUMBER. */
static hx_str without_decoration(hx_str name) {
    static const char PREFIX[] = "functions.";
    int64_t end = name.length;
    while (hx_str_at(name, end - 1) - '0' < 10) {
        end--;
    }
    return hx_str_slice(name, hx_str_has_at(name, 0, PREFIX) ? (int64_t)strlen(PREFIX) : 0,
                        hx_str_at(name, end - 1) == ':' ? end - 1 : name.length);
}

bool hx_caller_open(hx_caller *c, const char *name, int64_t length) {
    hx_heap *h = heap_of(c);
    hx_str word = trimmed(h, name, length);
    word = function_named(c, word).kind == HX_DICT ? word : without_decoration(word);
    const hx_value function = function_named(c, word);
    size_t size = 0;
    const char *text = hx_str_encode(h, word, &size);
    const bool plausible = size <= MAX_NAME_BYTES && strcspn(text, " \n\t\"{}<>[]") == size;
    if (size == 0 || (function.kind != HX_DICT && (c->only_known_names || !plausible))) {
        return false;
    }
    hx_pieces_add(c->out, HX_PIECE_CALL, text, (int64_t)size);
    c->schema = hx_field(hx_field(function, "parameters"), "properties");
    c->calls++;
    c->open = true;
    return true;
}

void hx_caller_close(hx_caller *c) {
    write_text(c, !c->has_text ? "{}" : c->has_fields ? "}" : "");
    c->open = c->has_text = c->has_fields = c->in_string = c->escaped = c->passing = false;
    c->depth = c->key.length = c->word.length = c->early.length = 0;
}

/* ---- JSON ----------------------------------------------------------------------------------- */

/* Follows strings and brackets. Models write raw line ends in strings, which get their escape. */
static void keep_json(hx_caller *c, char byte) {
    if (c->in_string && !c->escaped && (unsigned char)byte < ' ') {
        keep_escaped(c, byte);
        return;
    }
    keep(c, &byte, 1);
    if (c->in_string) {
        c->in_string = c->escaped || byte != '"';
        c->escaped = !c->escaped && byte == '\\';
    } else {
        c->in_string = byte == '"';
        c->depth += (byte == '{' || byte == '[') - (byte == '}' || byte == ']');
    }
}

bool hx_caller_add_json(hx_caller *c, char byte) {
    if (c->depth == 0 && byte != '{') {
        return false;
    }
    c->passing = true;
    keep_json(c, byte);
    return c->depth == 0;
}

static bool key_is(const hx_caller *c, const char *quoted) {
    return c->key.length > 0 && strcmp(c->key.data, quoted) == 0;
}

static bool at_arguments(const hx_caller *c) {
    return !c->has_text && (key_is(c, "\"arguments\"") || key_is(c, "\"parameters\""));
}

/* Arguments may come before the name, and may be JSON inside a string. */
static void end_member(hx_caller *c) {
    hx_heap *h = heap_of(c);
    const bool is_name = !c->open && key_is(c, "\"name\"");
    if (is_name || at_arguments(c)) {
        const hx_str word = trimmed(h, c->word.data, c->word.length);
        const hx_value value = hx_try_json(h, word);
        size_t length = 0;
        const char *text = hx_str_encode(h, value.kind == HX_STRING ? value.string : word, &length);
        if (is_name && value.kind == HX_STRING) {
            hx_caller_open(c, text, (int64_t)length);
        } else if (!is_name && value.kind != HX_NONE) {
            c->early.length = 0;
            hx_bytes_add(h, &c->early, text, (int64_t)length);
        }
        write_bytes(c, c->early.data, c->early.length);
    }
    c->key.length = c->word.length = 0;
    c->passing = false;
}

bool hx_caller_add_envelope(hx_caller *c, char byte) {
    if (c->depth == 0) {
        c->depth = 1;
    } else if (c->depth > 1 || c->in_string) {
        keep_json(c, byte);
    } else if (byte == ':') {
        c->key.length = 0;
        hx_bytes_add(heap_of(c), &c->key, c->word.data, c->word.length);
        c->word.length = 0;
    } else if (byte == ',' || byte == '}' || byte == ']') {
        end_member(c);
        return byte != ',';
    } else if (!hx_byte_is_space(byte)) {
        c->passing = c->open && at_arguments(c) && byte == '{';
        keep_json(c, byte);
    }
    return false;
}

/* ---- Values as plain text ------------------------------------------------------------------- */

/* Templates print a replayed call's values as Python does, so models learn both spellings. */
static hx_value read_plain(hx_heap *h, hx_str text) {
    if (hx_str_is(text, "True") || hx_str_is(text, "False")) {
        return hx_boolean(hx_str_is(text, "True"));
    }
    return hx_str_is(text, "None") ? hx_none() : hx_try_json(h, text);
}

static unsigned kinds_of_type(hx_value type) {
    static const struct {
        const char *name;
        unsigned kinds;
    } TYPES[] = {
        {"string", STRINGS},          {"integer", 1 << HX_INTEGER},
        {"boolean", 1 << HX_BOOLEAN}, {"number", 1 << HX_INTEGER | 1 << HX_REAL},
        {"array", 1 << HX_LIST},      {"object", 1 << HX_DICT},
        {"null", 1 << HX_NONE},
    };
    unsigned kinds = 0;
    for (size_t i = 0; i < HX_COUNT_OF(TYPES); i++) {
        kinds |= hx_is_word(type, TYPES[i].name) ? TYPES[i].kinds : 0;
    }
    return kinds;
}

/* The kinds of value that a schema allows, or 0 if it does not say. */
static unsigned allowed_kinds(hx_value schema) {
    static const char *const LISTS[] = {"type", "anyOf", "oneOf", "enum"};
    unsigned kinds = kinds_of_type(hx_field(schema, "type"));
    for (size_t i = 0; i < HX_COUNT_OF(LISTS); i++) {
        const hx_value list = hx_field(schema, LISTS[i]);
        for (int64_t j = 0; list.kind == HX_LIST && j < list.list->count; j++) {
            const hx_value item = list.list->items[j];
            const unsigned named = kinds_of_type(i == 0 ? item : hx_field(item, "type"));
            kinds |= strcmp(LISTS[i], "enum") == 0 ? 1U << item.kind : named ? named : ~0U;
        }
    }
    return kinds;
}

void hx_caller_begin_value(hx_caller *c, const char *key, int64_t length) {
    hx_heap *h = heap_of(c);
    const hx_value name = hx_string(trimmed(h, key, length));
    const hx_value *schema = c->schema.kind == HX_DICT ? hx_lookup(h, c->schema, name) : NULL;
    c->kinds = schema ? allowed_kinds(*schema) : 0;
    c->passing = c->kinds == STRINGS;
    c->word.length = 0;
    write_text(c, c->has_fields ? ", " : "{");
    write_json(c, name);
    write_text(c, c->passing ? ": \"" : ": ");
    c->has_fields = true;
}

void hx_caller_add_value(hx_caller *c, char byte) {
    if (c->passing) {
        keep_escaped(c, byte);
    } else {
        keep(c, &byte, 1);
    }
}

/* Writes the collected word as the JSON value that it spells, or else as a string. */
static void write_word(hx_caller *c, hx_str text, unsigned kinds) {
    hx_heap *h = heap_of(c);
    const hx_value value = read_plain(h, hx_str_strip(h, text, NULL, HX_BOTH));
    const bool suits = !(kinds & STRINGS) || kinds & 1U << value.kind;
    const bool is_text = value.kind == HX_UNDEFINED || value.kind == HX_STRING || !suits;
    write_json(c, is_text ? hx_string(text) : value);
    c->word.length = 0;
}

void hx_caller_end_value(hx_caller *c) {
    if (c->passing) {
        write_text(c, "\"");
    } else {
        write_word(c, hx_str_decode(heap_of(c), c->word.data, (size_t)c->word.length, HX_OWN),
                   c->kinds);
    }
}

/* ---- Gemma's notation ----------------------------------------------------------------------- */

bool hx_caller_add_bare(hx_caller *c, char byte) {
    if (!byte || !strchr("{}[],:", byte)) {
        hx_bytes_add(heap_of(c), &c->word, &byte, 1);
        return false;
    }
    const hx_str word = trimmed(heap_of(c), c->word.data, c->word.length);
    if (word.length > 0) {
        write_word(c, word, byte == ':' ? STRINGS : 0);
    }
    c->word.length = 0;
    write_bytes(c, &byte, 1);
    c->depth += (byte == '{' || byte == '[') - (byte == '}' || byte == ']');
    return c->depth == 0;
}

void hx_caller_quote(hx_caller *c) {
    c->passing = true;
    write_text(c, "\"");
}

void hx_caller_add_quoted(hx_caller *c, char byte) {
    keep_escaped(c, byte);
}
