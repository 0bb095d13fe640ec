#include "chat/calls.h"

#include <string.h>

#include "template/json.h"
#include "template/print.h"

enum { MAX_NAME_BYTES = 128, STRINGS = 1 << HX_STRING };

static hx_heap *heap_of(const hx_caller *c) {
    return c->out->heap;
}

static hx_str decoded(const hx_caller *c, const hx_bytes *bytes) {
    return hx_str_decode(heap_of(c), bytes->data, (size_t)bytes->length, HX_OWN);
}

/* A name or a key, without the spaces and quotes around it. */
static hx_str label_of(hx_heap *h, const char *text, int64_t length) {
    const hx_str padding = hx_str_own(h, " \n\t\r\"'");
    return hx_str_strip(h, hx_str_decode(h, text, (size_t)length, HX_OWN), &padding, HX_BOTH);
}

static void write_bytes(hx_caller *c, const char *text, int64_t length) {
    if (c->open && length > 0) {
        hx_pieces_add(c->out, HX_PIECE_ARGUMENTS, text, length);
        c->has_text = true;
    }
}

static void write_text(hx_caller *c, const char *text) {
    write_bytes(c, text, (int64_t)strlen(text));
}

/* ---- Names ---------------------------------------------------------------------------------- */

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

/* Finds a tool, also where the next word has run into its name, and corrects `*name`. */
static const hx_value *find_tool(const hx_caller *c, hx_str *name) {
    static const char *const SUFFIXES[] = {"",         "json", "commentary", "commentaryjson",
                                           "analysis", "()"};
    const hx_value *tool = hx_lookup(heap_of(c), *c->tools, hx_string(*name));
    *name = tool ? *name : without_decoration(*name);
    for (size_t i = 0; !tool && i < HX_COUNT_OF(SUFFIXES); i++) {
        const int64_t end = name->length - (int64_t)strlen(SUFFIXES[i]);
        const hx_str stem = hx_str_slice(*name, 0, end);
        if (hx_str_has_at(*name, end, SUFFIXES[i]) &&
            (tool = hx_lookup(heap_of(c), *c->tools, hx_string(stem)))) {
            *name = stem;
        }
    }
    return tool;
}

bool hx_caller_open(hx_caller *c, const char *name, int64_t length, bool must_be_known) {
    hx_str word = label_of(heap_of(c), name, length);
    const hx_value *tool = find_tool(c, &word);
    size_t size = 0;
    const char *text = hx_str_encode(heap_of(c), word, &size);
    const bool plausible = size <= MAX_NAME_BYTES && strspn(text, HX_NAME_BYTES ".:/") == size &&
                           !hx_byte_is_in(text[0], ".:/-");
    if (size == 0 || (!tool && (must_be_known || c->only_known_names || !plausible))) {
        return false;
    }
    hx_pieces_add(c->out, HX_PIECE_CALL, text, (int64_t)size);
    c->parameters = tool ? *tool : hx_none();
    c->calls++;
    c->open = true;
    return true;
}

/* ---- Types ---------------------------------------------------------------------------------- */

static const hx_value *find_parameter(const hx_caller *c, hx_str key) {
    return c->parameters.kind == HX_DICT ? hx_lookup(heap_of(c), c->parameters, hx_string(key))
                                         : NULL;
}

static unsigned kinds_of(const hx_caller *c, hx_str key) {
    const hx_value *kinds = find_parameter(c, key);
    return kinds ? (unsigned)kinds->integer : 0;
}

bool hx_caller_has_parameter(const hx_caller *c, const char *key, int64_t length) {
    return find_parameter(c, label_of(heap_of(c), key, length)) != NULL;
}

/* A list or an object in any spelling as JSON, or NULL if the text is anything else. */
static const char *repaired(hx_heap *h, hx_str text) {
    size_t length = 0;
    const char *bytes = hx_str_encode(h, hx_str_strip(h, text, NULL, HX_BOTH), &length);
    hx_repair repair = {.heap = h};
    if (!hx_byte_is_in(bytes[0], "[{(")) {
        return NULL;
    }
    bool closed = hx_repair_add(&repair, bytes[0] == '{' ? '{' : '[');
    for (size_t at = 1; at < length; at++) {
        const bool ends_tuple = bytes[0] == '(' && at == length - 1 && bytes[at] == ')';
        if (closed) {
            return NULL;
        }
        closed = hx_repair_add(&repair, (char)(ends_tuple ? ']' : bytes[at]));
    }
    hx_repair_finish(&repair);
    return repair.out.data;
}

/* Templates print a replayed call's values as Python does, so models learn both spellings. */
static const char *spelled_as_json(hx_heap *h, hx_str text, unsigned kinds) {
    text = hx_str_strip(h, text, NULL, HX_BOTH);
    const bool wants_container = kinds & (1 << HX_LIST | 1 << HX_DICT) && !(kinds & STRINGS);
    if (hx_str_is(text, "True") || hx_str_is(text, "False") || hx_str_is(text, "None")) {
        return hx_str_is(text, "True") ? "true" : hx_str_is(text, "False") ? "false" : "null";
    }
    const char *container = wants_container ? repaired(h, text) : NULL;
    return container ? container : hx_str_encode(h, text, NULL);
}

/* Writes plain text as the JSON value that it spells, or else as a string. */
static void write_plain(hx_caller *c, hx_str text) {
    hx_heap *h = heap_of(c);
    if (c->kinds && !(c->kinds & STRINGS)) { /* as in "2" for an integer */
        const hx_value quoted = hx_try_json(h, text);
        text = quoted.kind == HX_STRING ? quoted.string : text;
    }
    const char *json = spelled_as_json(h, text, c->kinds);
    const hx_value value = hx_try_json(h, hx_str_own(h, json));
    const bool has_nul = hx_str_find(h, text, (hx_str){(hx_char[]){0}, 1}, 0) >= 0;
    const bool suits = !(c->kinds & STRINGS) || c->kinds & 1U << value.kind;
    const bool is_text = value.kind == HX_UNDEFINED || value.kind == HX_STRING || has_nul || !suits;
    write_text(c, is_text ? hx_encode_json(h, hx_string(text)) : json);
}

/* ---- Members -------------------------------------------------------------------------------- */

typedef enum role { IN_KEY, STARTS_VALUE, IN_VALUE, ENDS_MEMBER, BETWEEN } role;

/* Says what the next byte of the object is, and collects keys. */
static role scan(hx_heap *h, hx_members *m, char byte) {
    const bool is_outer = m->depth <= 1 && !m->in_string;
    if (is_outer && (m->depth == 0 || hx_byte_is_in(byte, ",}: \n\t\r"))) {
        m->depth = m->depth == 0 ? byte == '{' : byte != '}';
        m->in_value |= byte == ':';
        return m->in_value && hx_byte_is_in(byte, ",}") ? ENDS_MEMBER : BETWEEN;
    }
    if (m->in_string) {
        m->in_string = m->escaped || byte != '"';
        m->escaped = !m->escaped && byte == '\\';
    } else {
        m->in_string = byte == '"';
        m->depth += hx_byte_is_in(byte, "{[") - hx_byte_is_in(byte, "}]");
    }
    if (!m->in_value) {
        hx_bytes_add(h, &m->key, &byte, 1);
        return IN_KEY;
    }
    return m->passing || m->value.length > 0 ? IN_VALUE : STARTS_VALUE;
}

static void forget_member(hx_members *m) {
    m->key.length = m->value.length = 0;
    m->in_value = m->passing = false;
}

/* ---- Arguments as JSON ---------------------------------------------------------------------- */

/* Whether a value that starts so is quoted where the schema wants none, or the reverse. */
static bool needs_retyping(unsigned kinds, char first) {
    const unsigned others = kinds & ~(STRINGS | 1U << HX_NONE);
    return first == '"' ? kinds && !(kinds & STRINGS)
                        : kinds & STRINGS && !others && !hx_byte_is_in(first, "{[n");
}

static void write_retyped(hx_caller *c) {
    const hx_str json = decoded(c, &c->arguments.value);
    const hx_value value = hx_try_json(heap_of(c), json);
    write_plain(c, value.kind == HX_STRING ? value.string : json);
}

static void add_to_arguments(hx_caller *c, char byte) {
    hx_members *m = &c->arguments;
    const role r = scan(heap_of(c), m, byte);
    if (r == STARTS_VALUE) {
        c->kinds = kinds_of(c, hx_try_json(heap_of(c), decoded(c, &m->key)).string);
        m->passing = !needs_retyping(c->kinds, byte);
    } else if (r == ENDS_MEMBER) {
        if (!m->passing) {
            write_retyped(c);
        }
        forget_member(m);
    }
    if ((r == STARTS_VALUE || r == IN_VALUE) && !m->passing) {
        hx_bytes_add(heap_of(c), &m->value, &byte, 1);
    } else {
        write_bytes(c, &byte, 1);
    }
}

/* Takes the arguments as one JSON value. Text inside a string is read as JSON in turn, and what is
 * no object is wrapped, as it is in a replayed call. */
static void write_arguments(hx_caller *c, const char *json) {
    hx_heap *h = heap_of(c);
    const hx_value value = hx_try_json(h, hx_str_own(h, json));
    const char *mended = value.kind == HX_STRING ? repaired(h, value.string) : NULL;
    const char *inner = mended ? mended : json;
    if (inner[0] == '{') {
        for (; *inner; inner++) {
            add_to_arguments(c, *inner);
        }
    } else if (hx_truth(value) || hx_is_number(value)) {
        write_text(c, "{\"input\": ");
        write_text(c, json);
        write_text(c, "}");
    }
}

bool hx_caller_add_encoded(hx_caller *c, const char *text, int64_t length) {
    hx_heap *h = heap_of(c);
    const hx_value value = hx_try_json(h, hx_str_decode(h, text, (size_t)length, HX_OWN));
    const bool takes = value.kind == HX_STRING && !c->has_text;
    if (takes) {
        write_arguments(c, hx_encode_json(h, value));
    }
    return takes;
}

/* ---- Envelopes ------------------------------------------------------------------------------ */

static bool key_is_in(const hx_caller *c, const char *keys) {
    return strstr(keys, c->envelope.key.data) != NULL;
}

static bool at_name(const hx_caller *c) {
    return !c->open && key_is_in(c, "\"name\"\"function\"");
}

static bool at_arguments(const hx_caller *c) {
    return !c->has_text && c->early.length == 0 &&
           key_is_in(c, "\"arguments\"\"parameters\"\"args\"");
}

static void keep_loose(hx_caller *c) {
    const hx_members *m = &c->envelope;
    hx_heap *h = heap_of(c);
    hx_bytes_add(h, &c->loose, c->loose.length > 0 ? ", " : "{", c->loose.length > 0 ? 2 : 1);
    hx_bytes_add(h, &c->loose, m->key.data, m->key.length);
    hx_bytes_add(h, &c->loose, ": ", 2);
    hx_bytes_add(h, &c->loose, m->value.data, m->value.length);
}

static void end_envelope_member(hx_caller *c) {
    hx_heap *h = heap_of(c);
    const hx_members *m = &c->envelope;
    if (at_name(c) && m->value.data[0] == '"') {
        size_t length = 0;
        const char *name = hx_str_encode(h, hx_try_json(h, decoded(c, &m->value)).string, &length);
        hx_caller_open(c, name, (int64_t)length, false);
    } else if (at_arguments(c)) {
        hx_bytes_add(h, &c->early, m->value.data, m->value.length);
    } else if (!key_is_in(c, "\"id\"\"type\"") ||
               hx_caller_has_parameter(c, m->key.data, m->key.length)) {
        keep_loose(c);
    }
    if (c->open && !c->has_text && c->early.length > 0) {
        write_arguments(c, c->early.data);
    }
}

static void add_to_envelope(hx_caller *c, char byte) {
    hx_members *m = &c->envelope;
    const role r = scan(heap_of(c), m, byte);
    if (r == STARTS_VALUE && byte == '{' && at_name(c)) {
        m->depth = 1; /* OpenAI's own form, with the envelope under "function" */
        forget_member(m);
    } else if (r == STARTS_VALUE || r == IN_VALUE) {
        m->passing |= r == STARTS_VALUE && byte == '{' && c->open && at_arguments(c);
        if (m->passing) {
            add_to_arguments(c, byte);
        } else {
            hx_bytes_add(heap_of(c), &m->value, &byte, 1);
        }
    } else if (r == ENDS_MEMBER) {
        if (!m->passing) {
            end_envelope_member(c);
        }
        forget_member(m);
    }
    /* The rest, after an inner envelope, is of no use. */
    c->envelope.depth = r != IN_VALUE && m->depth == 0 ? -1 : m->depth;
}

/* ---- Reading JSON --------------------------------------------------------------------------- */

static void take_repaired(hx_caller *c) {
    for (int64_t i = 0; i < c->repair.out.length; i++) {
        if (!c->in_envelope) {
            add_to_arguments(c, c->repair.out.data[i]);
        } else if (c->envelope.depth >= 0) {
            add_to_envelope(c, c->repair.out.data[i]);
        }
    }
    c->repair.out.length = 0;
}

bool hx_caller_add_json(hx_caller *c, char byte) {
    const bool closed = hx_repair_add(&c->repair, byte);
    take_repaired(c);
    return closed;
}

/* JSON that only may be a call is given up early, so that an answer in JSON still streams. */
bool hx_caller_add_envelope(hx_caller *c, char byte) {
    c->in_envelope = true;
    return hx_caller_add_json(c, byte) ||
           (c->only_known_names && !c->open && c->envelope.in_value &&
            !key_is_in(c, "\"name\"\"function\"\"arguments\"\"parameters\"\"args\"\"id\"\"type\""));
}

bool hx_caller_end_envelope(hx_caller *c) {
    c->only_known_names = true;
    hx_repair_finish(&c->repair);
    take_repaired(c);
    return c->open;
}

void hx_caller_close(hx_caller *c) {
    hx_repair_finish(&c->repair);
    if (c->open) {
        take_repaired(c);
    }
    if (c->open && !c->has_text && c->loose.length > 0) {
        hx_bytes_add(heap_of(c), &c->loose, "}", 1);
        write_arguments(c, c->loose.data);
    }
    write_text(c, !c->has_text ? "{}" : c->has_fields ? "}" : "");
    c->open = c->has_text = c->has_fields = c->in_envelope = false;
    c->repair.out.length = c->early.length = c->loose.length = c->envelope.depth = 0;
    c->envelope.in_string = c->envelope.escaped = false;
    c->parameters = hx_none();
    forget_member(&c->envelope);
    forget_member(&c->arguments);
}

/* ---- Values as plain text ------------------------------------------------------------------- */

void hx_caller_begin_value(hx_caller *c, const char *key, int64_t length) {
    hx_heap *h = heap_of(c);
    const hx_str name = label_of(h, key, length);
    c->kinds = kinds_of(c, name);
    c->arguments.passing = c->kinds == STRINGS;
    write_text(c, c->has_fields ? ", " : "{");
    write_text(c, hx_encode_json(h, hx_string(name)));
    write_text(c, c->arguments.passing ? ": \"" : ": ");
    c->has_fields = true;
}

void hx_caller_add_value(hx_caller *c, char byte) {
    hx_bytes *value = &c->arguments.value;
    if (c->arguments.passing) {
        hx_add_escaped(heap_of(c), value, byte);
        write_bytes(c, value->data, value->length);
        value->length = 0;
    } else {
        hx_bytes_add(heap_of(c), value, &byte, 1);
    }
}

void hx_caller_end_value(hx_caller *c) {
    if (c->arguments.passing) {
        write_text(c, "\"");
    } else {
        write_plain(c, decoded(c, &c->arguments.value));
    }
    forget_member(&c->arguments);
}
