#include "chat/repair.h"

#include <stdio.h>
#include <string.h>

#include "template/json.h"

enum { MAX_TAIL_BYTES = 256 };

static void push(const hx_repair *r, hx_bytes *bytes, char byte) {
    hx_bytes_add(r->heap, bytes, &byte, 1);
}

static void write_text(hx_repair *r, const char *text) {
    hx_bytes_add(r->heap, &r->out, text, (int64_t)strlen(text));
}

void hx_add_escaped(hx_heap *h, hx_bytes *out, char byte) {
    char text[8] = {byte};
    int length = 1;
    if (hx_byte_is_in(byte, "\"\\\n\t")) {
        length = snprintf(text, sizeof text, "\\%c",
                          byte == '\n'   ? 'n'
                          : byte == '\t' ? 't'
                                         : byte);
    } else if ((unsigned char)byte < ' ') {
        length = snprintf(text, sizeof text, "\\u%04x", byte);
    }
    hx_bytes_add(h, out, text, length);
}

/* Writes bytes inside a string. */
static void write_escaped(hx_repair *r, const char *text, int64_t length) {
    for (int64_t i = 0; i < length; i++) {
        if (text[i] != HX_RAW_QUOTE) {
            hx_add_escaped(r->heap, &r->out, text[i]);
        }
        for (const char *c = text[i] == HX_RAW_QUOTE ? HX_RAW_QUOTE_MARKER : ""; *c; c++) {
            hx_add_escaped(r->heap, &r->out, *c);
        }
    }
}

/* ---- Structure ------------------------------------------------------------------------------ */

static char innermost(const hx_repair *r) {
    return r->open.data[r->open.length - 1];
}

static bool in_object(const hx_repair *r) {
    return r->open.length > 0 && hx_byte_is_in(innermost(r), "{=");
}

static bool in_parentheses(const hx_repair *r) {
    return hx_byte_is_in(innermost(r), "(=");
}

static bool expects_key(const hx_repair *r) {
    return in_object(r) && (r->place == HX_AT_ITEM || r->place == HX_AT_COMMA);
}

static void write_spaces(hx_repair *r) {
    hx_bytes_add(r->heap, &r->out, r->spaces.data, r->spaces.length);
    r->spaces.length = 0;
}

/* Writes the punctuation that must come before a key or a value, and moves past that item. */
static void begin_item(hx_repair *r) {
    const bool is_key = expects_key(r);
    write_text(r, r->owes_comma || r->place == HX_AT_COMMA ? ","
                  : r->place == HX_AT_COLON                ? ":"
                                                           : "");
    write_spaces(r);
    r->owes_comma = false;
    r->place = is_key ? HX_AT_COLON : HX_AT_COMMA;
}

static void end_member(hx_repair *r) {
    if (r->place == HX_AT_COLON || r->place == HX_AT_VALUE) {
        begin_item(r);
        write_text(r, "null");
    }
}

static void open_bracket(hx_repair *r, char bracket) {
    begin_item(r);
    push(r, &r->open, (char)(bracket == '(' && r->open.length == 0 ? '=' : bracket));
    write_text(r, in_object(r) ? "{" : "[");
    r->place = HX_AT_ITEM;
}

static void close_innermost(hx_repair *r) {
    end_member(r);
    write_spaces(r);
    write_text(r, in_object(r) ? "}" : "]");
    r->open.length--;
    r->owes_comma = false;
    r->place = r->open.length > 0 ? HX_AT_COMMA : HX_AT_ITEM;
}

/* A brace also closes the lists that were left open inside it. */
static void close_bracket(hx_repair *r, char bracket) {
    while (bracket == '}' && !in_object(r) && r->open.length > 1) {
        close_innermost(r);
    }
    close_innermost(r);
}

/* ---- Words ---------------------------------------------------------------------------------- */

static int64_t word_length(const hx_repair *r) {
    int64_t length = r->word.length;
    while (length > 0 && hx_byte_is_space(r->word.data[length - 1])) {
        length--;
    }
    return length;
}

/* The word as JSON if it is a number or a constant, and else NULL. */
static const char *literal_of_word(const hx_repair *r) {
    static const char *const PYTHON[][2] = {{"True", "true"}, {"False", "false"}, {"None", "null"}};
    const hx_str word = hx_str_decode(r->heap, r->word.data, (size_t)word_length(r), HX_OWN);
    for (size_t i = 0; i < HX_COUNT_OF(PYTHON); i++) {
        if (hx_str_is(word, PYTHON[i][0])) {
            return PYTHON[i][1];
        }
    }
    return hx_try_json(r->heap, word).kind != HX_UNDEFINED ? hx_str_encode(r->heap, word, NULL)
                                                           : NULL;
}

static void end_word(hx_repair *r) {
    const int64_t length = word_length(r);
    if (length == 0) {
        return;
    }
    const char *literal = expects_key(r) ? NULL : literal_of_word(r);
    r->has_bare_keys |= expects_key(r);
    begin_item(r);
    write_text(r, literal ? literal : "\"");
    if (!literal) {
        write_escaped(r, r->word.data, length);
        write_text(r, "\"");
    }
    hx_bytes_add(r->heap, &r->spaces, r->word.data + length, r->word.length - length);
    r->word.length = 0;
}

static bool ends_word(const hx_repair *r, char byte) {
    const bool follows_space = hx_byte_is_space(r->word.data[r->word.length - 1]);
    return hx_byte_is_in(byte, expects_key(r) ? ",}]\n:=" : ",}]\n") || byte == HX_RAW_QUOTE ||
           (byte == ')' && in_parentheses(r)) ||
           (follows_space && r->word.length < 32 && hx_byte_is_in(byte, "\"/#") &&
            literal_of_word(r));
}

static void add_outside_string(hx_repair *r, char byte) {
    if (r->word.length > 0 && !ends_word(r, byte)) {
        push(r, &r->word, byte);
        return;
    }
    end_word(r);
    if (hx_byte_is_space(byte)) {
        push(r, &r->spaces, byte);
    } else if (byte == '"' || byte == '\'' || byte == HX_RAW_QUOTE) {
        r->has_bare_keys &= !expects_key(r);
        begin_item(r);
        write_text(r, "\"");
        r->quote = byte;
    } else if (hx_byte_is_in(byte, "{[(")) {
        if (!expects_key(r)) {
            open_bracket(r, byte);
        }
    } else if (hx_byte_is_in(byte, in_parentheses(r) ? "}])" : "}]")) {
        close_bracket(r, byte);
    } else if (byte == ',') {
        end_member(r);
        r->owes_comma |= r->place == HX_AT_COMMA;
        r->place = HX_AT_ITEM;
    } else if (hx_byte_is_in(byte, ":=") && r->place == HX_AT_COLON) {
        write_spaces(r);
        write_text(r, ":");
        r->place = HX_AT_VALUE;
    } else if (hx_byte_is_in(byte, "/#") && (expects_key(r) || r->place == HX_AT_COMMA)) {
        r->in_comment = true;
    } else {
        push(r, &r->word, byte);
    }
}

/* ---- Strings -------------------------------------------------------------------------------- */

static void release(hx_repair *r, hx_bytes *held) {
    write_escaped(r, held->data, held->length);
    held->length = 0;
}

/* Says whether the byte belongs to the escape. An unknown one keeps its backslash as text. */
static bool add_to_escape(hx_repair *r, char byte) {
    const bool is_first = r->escape.length == 1;
    if (is_first && byte == '\'') {
        r->escape.length = 0;
        write_text(r, "'");
        return true;
    }
    if (!hx_byte_is_in(byte, is_first ? "\"\\/bfnrtu" : "0123456789abcdefABCDEF")) {
        release(r, &r->escape);
        return false;
    }
    push(r, &r->escape, byte);
    if (r->escape.length == (r->escape.data[1] == 'u' ? 6 : 2)) {
        write_text(r, r->escape.data);
        r->escape.length = 0;
    }
    return true;
}

static void add_to_string(hx_repair *r, char byte) {
    if (r->escape.length > 0 && add_to_escape(r, byte)) {
        return;
    }
    if (hx_byte_is_in(byte, "}] \n")) {
        push(r, &r->closers, byte);
        return;
    }
    release(r, &r->closers);
    if (byte == r->quote || byte == HX_RAW_QUOTE) {
        push(r, &r->tail, byte);
    } else if (byte == '\\' && r->quote != HX_RAW_QUOTE) {
        push(r, &r->escape, byte);
    } else {
        write_escaped(r, &byte, 1);
    }
}

/* A quote ends its string if what follows fits: a colon, a closer, or the next item. */
static hx_verdict judge_quote(const hx_repair *r) {
    static const char SPACES[] = " \n\t\r";
    const char *end = r->tail.data + r->tail.length;
    const char *after = r->tail.data + 1;
    const char *next = after + strspn(after, SPACES);
    if (r->place == HX_AT_COLON || r->tail.length >= MAX_TAIL_BYTES) {
        return HX_YES;
    }
    if (next == end) {
        return HX_UNDECIDED;
    }
    if (*next != ',') {
        return hx_verdict_of(hx_byte_is_in(*next, in_parentheses(r) ? "}])" : "}]") ||
                             (next > after && hx_byte_is_in(*next, "\"/#")));
    }
    if (!in_object(r) || r->has_bare_keys || r->tail.data[0] == HX_RAW_QUOTE) {
        return HX_YES;
    }
    const char *key = next + 1 + strspn(next + 1, SPACES);
    const char *key_end = key + strspn(key, HX_NAME_BYTES);
    return key_end == end ? HX_UNDECIDED
                          : hx_verdict_of(hx_byte_is_in(*key_end, key_end > key ? ":" : "\"'}/#,"));
}

/* NOLINTNEXTLINE(misc-no-recursion): what follows the quote holds no other that waits */
static void settle_quote(hx_repair *r, bool ends_string) {
    char tail[MAX_TAIL_BYTES];
    const int64_t length = r->tail.length;
    memcpy(tail, r->tail.data, (size_t)length);
    r->tail.length = 0;
    if (ends_string) {
        write_text(r, "\"");
        r->quote = 0;
    } else {
        write_escaped(r, tail, 1);
    }
    for (int64_t i = 1; i < length; i++) {
        hx_repair_add(r, tail[i]);
    }
}

/* In `{"a": "text}`, the quote is missing before the brace. */
static void end_unclosed_string(hx_repair *r) {
    int64_t brackets = 0;
    int64_t end = r->closers.length;
    while (end > 0 && brackets < r->open.length) {
        brackets += !hx_byte_is_space(r->closers.data[--end]);
    }
    r->closers.length = brackets == r->open.length || brackets == 0 ? end : r->closers.length;
    release(r, &r->escape);
    release(r, &r->closers);
    write_text(r, "\"");
    r->quote = 0;
}

/* ---- Entry points --------------------------------------------------------------------------- */

/* NOLINTNEXTLINE(misc-no-recursion): as above */
bool hx_repair_add(hx_repair *r, char byte) {
    if (r->open.length == 0) {
        open_bracket(r, byte);
    } else if (r->tail.length > 0) {
        push(r, &r->tail, byte);
        const hx_verdict verdict = judge_quote(r);
        if (verdict != HX_UNDECIDED) {
            settle_quote(r, verdict == HX_YES);
        }
    } else if (r->quote) {
        add_to_string(r, byte);
    } else if (r->in_comment) {
        r->in_comment = byte != '\n';
    } else {
        add_outside_string(r, byte);
    }
    return r->open.length == 0;
}

void hx_repair_finish(hx_repair *r) {
    if (r->tail.length > 0) {
        settle_quote(r, true);
    }
    if (r->quote) {
        end_unclosed_string(r);
    }
    end_word(r);
    r->spaces.length = 0;
    while (r->open.length > 0) {
        close_innermost(r);
    }
    r->in_comment = r->has_bare_keys = false;
}
