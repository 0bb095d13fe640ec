#include "template/lexer.h"

#include <string.h>

#include "template/json.h"

typedef struct lexer {
    hx_heap *heap;
    hx_str source;
    int64_t at;
    int64_t counted; /* how far heap->line has followed */
    hx_lexeme *lexemes;
    int64_t count, capacity;
} lexer;

static hx_char peek(const lexer *l, int64_t ahead) {
    return hx_str_at(l->source, l->at + ahead);
}

static bool accept(lexer *l, const char *text) {
    const bool found = hx_str_has_at(l->source, l->at, text);
    l->at += found ? (int64_t)strlen(text) : 0;
    return found;
}

static void skip_space(lexer *l) {
    while (hx_char_is_space(peek(l, 0))) {
        l->at++;
    }
}

static void emit(lexer *l, hx_lexeme_kind kind, hx_str text, hx_value value) {
    for (; l->counted < l->at; l->counted++) {
        l->heap->line += hx_str_at(l->source, l->counted) == '\n';
    }
    l->lexemes =
        hx_grow(l->heap, l->lexemes, l->count, l->count + 1, &l->capacity, sizeof *l->lexemes);
    l->lexemes[l->count++] = (hx_lexeme){kind, l->heap->line, text, value};
}

static void emit_mark(lexer *l, const char *mark) {
    emit(l, HX_LEX_MARK, hx_str_own(l->heap, mark), hx_none());
}

/* ---- Inside a tag --------------------------------------------------------------------------- */

static bool is_digit(hx_char c) {
    return c >= '0' && c <= '9';
}

static bool is_letter(hx_char c) {
    return c == '_' || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z') ||
           (c >= 0x80 && !hx_char_is_space(c));
}

static void copy_digits(lexer *l, hx_builder *out) {
    do {
        hx_put_char(out, peek(l, 0));
        l->at += peek(l, 1) == '_' && is_digit(peek(l, 2)) ? 2 : 1;
    } while (is_digit(peek(l, 0)));
}

static hx_value read_number(lexer *l) {
    hx_builder digits = {.heap = l->heap};
    const bool is_index = peek(l, -1) == '.'; /* as in pairs.0.1 */
    copy_digits(l, &digits);
    const int64_t whole = digits.length;
    if (!is_index && peek(l, 0) == '.' && is_digit(peek(l, 1))) {
        copy_digits(l, &digits);
    }
    const bool has_sign = peek(l, 1) == '-' || peek(l, 1) == '+';
    if (!is_index && (peek(l, 0) | 0x20) == 'e' && is_digit(peek(l, 1 + has_sign))) {
        hx_put(&digits, hx_str_slice(l->source, l->at, l->at + has_sign));
        l->at += has_sign;
        copy_digits(l, &digits);
    }
    return hx_read_number(l->heap, hx_built(&digits), digits.length == whole);
}

static void read_escape(lexer *l, hx_builder *out) {
    static const char LETTERS[] = "\\'\"abfnrtv";
    static const char MEANINGS[] = "\\'\"\a\b\f\n\r\t\v";
    const hx_char letter = peek(l, 0);
    const char *simple = letter > 0 && letter < 0x80 ? strchr(LETTERS, (int)letter) : NULL;
    const int hex_digits = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    if (simple) {
        hx_put_char(out, (hx_char)MEANINGS[simple - LETTERS]);
        l->at++;
    } else if (hex_digits) {
        const int64_t code = hx_str_hex(l->source, l->at + 1, hex_digits);
        if (code < 0 || code > 0x10ffff) {
            hx_raise(l->heap, "a string has a bad \\%c escape", (char)letter);
        }
        hx_put_char(out, (hx_char)code);
        l->at += 1 + hex_digits;
    } else if (letter - '0' < 8) {
        hx_char code = 0;
        for (int i = 0; i < 3 && peek(l, 0) - '0' < 8; i++, l->at++) {
            code = code * 8 + peek(l, 0) - '0';
        }
        hx_put_char(out, code);
    } else if (!accept(l, "\n")) {
        hx_put_char(out, '\\');
    }
}

static hx_value read_string(lexer *l) {
    hx_builder out = {.heap = l->heap};
    const hx_char quote = peek(l, 0);
    for (l->at++; peek(l, 0) != quote;) {
        if (l->at >= l->source.length) {
            hx_raise(l->heap, "a string is never closed");
        }
        if (accept(l, "\\")) {
            read_escape(l, &out);
        } else {
            hx_put_char(&out, l->source.chars[l->at++]);
        }
    }
    l->at++;
    return hx_string(hx_built(&out));
}

static void read_lexeme(lexer *l) {
    const int64_t start = l->at;
    const hx_char first = peek(l, 0);
    hx_lexeme_kind kind = HX_LEX_MARK;
    hx_value value = hx_none();
    if (is_digit(first) || first == '"' || first == '\'') {
        kind = HX_LEX_LITERAL;
        value = is_digit(first) ? read_number(l) : read_string(l);
    } else if (is_letter(first)) {
        kind = HX_LEX_WORD;
        while (is_letter(peek(l, 0)) || is_digit(peek(l, 0))) {
            l->at++;
        }
    } else if (!accept(l, "//") && !accept(l, "**") && !accept(l, "==") && !accept(l, "!=") &&
               !accept(l, "<=") && !accept(l, ">=")) {
        l->at++;
    }
    emit(l, kind, hx_str_slice(l->source, start, l->at), value);
}

/* Passes the end of a tag, and the white space that goes with it. */
static bool accept_close(lexer *l, const char *close) {
    const bool is_block = close[0] != '}';
    const hx_char sign = peek(l, 0) == '-' || (is_block && peek(l, 0) == '+') ? peek(l, 0) : 0;
    if (!hx_str_has_at(l->source, l->at + (sign != 0), close)) {
        return false;
    }
    l->at += 2 + (sign != 0);
    if (sign == '-') {
        skip_space(l);
    } else if (is_block && !sign) {
        accept(l, "\n");
    }
    return true;
}

static void read_tag(lexer *l, const char *open, const char *close) {
    emit_mark(l, open);
    for (int64_t braces = 0; skip_space(l), braces > 0 || !accept_close(l, close);) {
        if (l->at >= l->source.length) {
            hx_raise(l->heap, "%s is never closed by %s", open, close);
        }
        braces += (peek(l, 0) == '{') - (peek(l, 0) == '}');
        read_lexeme(l);
    }
    emit_mark(l, close);
}

/* ---- Between tags --------------------------------------------------------------------------- */

static bool at_tag(const lexer *l) {
    return peek(l, 0) == '{' && (peek(l, 1) == '{' || peek(l, 1) == '%' || peek(l, 1) == '#');
}

static void pass_opening(lexer *l) {
    l->at += peek(l, 2) == '-' || peek(l, 2) == '+' ? 3 : 2;
}

/* Emits the text from `start` on, less the white space that the tag after it takes. */
static void emit_text(lexer *l, int64_t start) {
    hx_str text = hx_str_slice(l->source, start, l->at);
    if (peek(l, 2) == '-') {
        text = hx_str_strip(l->heap, text, NULL, HX_RIGHT);
    } else if (at_tag(l) && peek(l, 1) != '{' && peek(l, 2) != '+') {
        int64_t end = l->at;
        while (end > start && hx_str_at(l->source, end - 1) != '\n' &&
               hx_char_is_space(hx_str_at(l->source, end - 1))) {
            end--;
        }
        if (end == 0 || hx_str_at(l->source, end - 1) == '\n') {
            text = hx_str_slice(l->source, start, end);
        }
    }
    if (text.length > 0) {
        emit(l, HX_LEX_TEXT, text, hx_none());
    }
}

/* The position after a tag that holds only `word`, or -1. */
static int64_t after_bare_tag(lexer l, const char *word, bool trims) {
    if (!hx_str_has_at(l.source, l.at, "{%")) {
        return -1;
    }
    pass_opening(&l);
    skip_space(&l);
    if (!accept(&l, word)) {
        return -1;
    }
    skip_space(&l);
    return (!trims && accept(&l, "%}")) || accept_close(&l, "%}") ? l.at : -1;
}

static void read_raw(lexer *l, int64_t start) {
    int64_t after = -1;
    for (l->at = start; (after = after_bare_tag(*l, "endraw", true)) < 0; l->at++) {
        if (l->at >= l->source.length) {
            hx_raise(l->heap, "`raw` is never closed by `endraw`");
        }
    }
    emit_text(l, start);
    l->at = after;
}

static void skip_comment(lexer *l) {
    for (; !accept_close(l, "#}"); l->at++) {
        if (l->at >= l->source.length) {
            hx_raise(l->heap, "a comment is never closed");
        }
    }
}

static void read_any_tag(lexer *l) {
    const int64_t raw_start = after_bare_tag(*l, "raw", false);
    const hx_char kind = peek(l, 1);
    pass_opening(l);
    if (raw_start >= 0) {
        read_raw(l, raw_start);
    } else if (kind == '#') {
        skip_comment(l);
    } else {
        read_tag(l, kind == '{' ? "{{" : "{%", kind == '{' ? "}}" : "%}");
    }
}

/* Every kind of line end becomes \n, and a final one is dropped. */
static hx_str with_plain_line_ends(hx_heap *h, hx_str source) {
    hx_builder out = {.heap = h};
    for (int64_t i = 0; i < source.length; i++) {
        if (!hx_str_has_at(source, i, "\r\n")) {
            hx_put_char(&out, hx_str_at(source, i) == '\r' ? '\n' : source.chars[i]);
        }
    }
    out.length -= hx_str_at(hx_built(&out), out.length - 1) == '\n';
    return hx_built(&out);
}

const hx_lexeme *hx_lex(hx_heap *h, hx_str source) {
    lexer l = {.heap = h, .source = with_plain_line_ends(h, source)};
    h->line = 1;
    while (l.at < l.source.length) {
        const int64_t start = l.at;
        while (l.at < l.source.length && !at_tag(&l)) {
            l.at++;
        }
        emit_text(&l, start);
        if (at_tag(&l)) {
            read_any_tag(&l);
        }
    }
    emit(&l, HX_LEX_END, (hx_str){0}, hx_none());
    return l.lexemes;
}
