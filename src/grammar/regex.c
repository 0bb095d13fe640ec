/* The parser of regular expressions. */
#include "grammar/regex.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

typedef struct parser {
    hx_heap *heap;
    hx_str text;
    int64_t at;
} parser;

_Noreturn static void refuse(const parser *p, const char *what) {
    hx_raise(p->heap, "%s, at character %" PRId64, what, hx_min(p->at + 1, p->text.length));
}

static bool at_end(const parser *p) {
    return p->at >= p->text.length;
}

static hx_char peek(const parser *p) {
    return hx_str_at(p->text, p->at);
}

static bool accept(parser *p, const char *word) {
    const bool found = hx_str_has_at(p->text, p->at, word);
    p->at += found ? (int64_t)strlen(word) : 0;
    return found;
}

static hx_char take(parser *p) {
    if (at_end(p)) {
        refuse(p, "the expression ends too soon");
    }
    return hx_str_at(p->text, p->at++);
}

/* ---- Sets of characters --------------------------------------------------------------------- */

static int compare_ranges(const void *a, const void *b) {
    return (int)((const hx_char_range *)a)->first - (int)((const hx_char_range *)b)->first;
}

/* Adds the characters of `set`, or all others, to `out` as sorted and disjoint ranges. */
static void add_set(hx_heap *h, hx_char_set *out, hx_char_set set, bool negated) {
    hx_spend(h, 4 * set.count);
    if (set.count > 1) {
        qsort(set.items, (size_t)set.count, sizeof *set.items, compare_ranges);
    }
    hx_char next = 0;
    for (int64_t i = 0; i < set.count; i++) {
        const hx_char_range range = set.items[i];
        if (negated && range.first > next) {
            HX_PUSH(h, out, (hx_char_range){next, range.first - 1});
        } else if (!negated && range.last >= next) {
            HX_PUSH(h, out, (hx_char_range){range.first > next ? range.first : next, range.last});
        }
        next = range.last >= next ? range.last + 1 : next;
    }
    if (negated && next <= HX_LAST_CHAR) {
        HX_PUSH(h, out, (hx_char_range){next, HX_LAST_CHAR});
    }
}

/* `pairs` holds the first and the last character of each range. */
static hx_char_set set_of(hx_heap *h, const char *pairs) {
    const hx_str ends = hx_str_own(h, pairs);
    hx_char_set set = {0};
    for (int64_t i = 0; i < ends.length; i += 2) {
        HX_PUSH(h, &set, (hx_char_range){hx_str_at(ends, i), hx_str_at(ends, i + 1)});
    }
    return set;
}

/* Reads {L} or {Lu}, after \p. */
static hx_char_set read_category(parser *p) {
    const bool braced = accept(p, "{");
    const hx_char major = take(p);
    const hx_char minor = braced && peek(p) != '}' ? take(p) : 0;
    const bool closed = !braced || accept(p, "}");
    hx_char_set set = {0};
    hx_spend(p->heap, HX_LAST_CHAR / 2);
    for (hx_char c = 0; closed && c <= HX_LAST_CHAR; c++) {
        const char *name = utf8proc_category_string((int32_t)c);
        if ((hx_char)name[0] != major || (minor && (hx_char)name[1] != minor)) {
            continue;
        }
        if (set.count > 0 && set.items[set.count - 1].last + 1 == c) {
            set.items[set.count - 1].last = c;
        } else {
            HX_PUSH(p->heap, &set, (hx_char_range){c, c});
        }
    }
    if (set.count == 0) {
        refuse(p, "of Unicode's properties only general categories such as \\p{Lu} are supported");
    }
    return set;
}

/* Reads an escape such as \d into `out`, if one is next. */
static bool accept_class(parser *p, hx_char_set *out) {
    static const char SPACES[] = "\t\r  \u00a0\u00a0\u1680\u1680\u2000\u200a\u2028\u2029"
                                 "\u202f\u202f\u205f\u205f\u3000\u3000\ufeff\ufeff";
    const hx_char letter = peek(p) == '\\' ? hx_str_at(p->text, p->at + 1) : 0;
    const hx_char lower = letter | 0x20;
    const char *pairs = lower == 'd'   ? "09"
                        : lower == 'w' ? "09AZ__az"
                        : lower == 's' ? SPACES
                                       : NULL;
    if (!pairs && lower != 'p') {
        return false;
    }
    p->at += 2;
    add_set(p->heap, out, pairs ? set_of(p->heap, pairs) : read_category(p), letter != lower);
    return true;
}

static hx_char read_hex(parser *p, int64_t digits) {
    const int64_t code = digits >= 1 && digits <= 6 ? hx_str_hex(p->text, p->at, (int)digits) : -1;
    if (code < 0 || code > HX_LAST_CHAR) {
        refuse(p, "an escape has the wrong hexadecimal digits");
    }
    p->at += digits;
    return (hx_char)code;
}

static hx_char read_unicode_escape(parser *p) {
    if (accept(p, "{")) {
        const hx_str rest = hx_str_slice(p->text, p->at, p->text.length);
        const hx_char code = read_hex(p, hx_str_find(p->heap, rest, hx_str_own(p->heap, "}"), 0));
        p->at++;
        return code;
    }
    const hx_char high = read_hex(p, 4);
    const int64_t low = hx_str_hex(p->text, p->at + 2, 4);
    if (high >> 10 == 0xd800 >> 10 && low / 0x400 == 0xdc00 >> 10 && accept(p, "\\u")) {
        return 0x10000 + (high - 0xd800) * 0x400 + read_hex(p, 4) - 0xdc00;
    }
    return high;
}

static hx_char read_char(parser *p, bool in_set) {
    static const char LETTERS[] = "fnrtv0b";
    static const char MEANINGS[] = "\f\n\r\t\v\0\b";
    if (!accept(p, "\\")) {
        return take(p);
    }
    const hx_char c = take(p);
    if ((c | 0x20) == 'b' && !in_set) {
        refuse(p, "word boundaries are not supported");
    }
    if (c - '1' < 9 || c == 'k' || (c == '0' && peek(p) - '0' < 10)) {
        refuse(p, "backreferences and octal escapes are not supported");
    }
    for (size_t i = 0; LETTERS[i]; i++) {
        if (c == (hx_char)LETTERS[i]) {
            return (hx_char)MEANINGS[i];
        }
    }
    if (c == 'x' || c == 'u' || c == 'c') {
        return c == 'x' ? read_hex(p, 2) : c == 'u' ? read_unicode_escape(p) : take(p) % 32;
    }
    if ((c | 0x20) - 'a' < 26) {
        refuse(p, "this escape is not known");
    }
    return c;
}

static void read_set(parser *p, hx_char_set *out) {
    const bool negated = accept(p, "^");
    hx_char_set set = {0};
    while (!accept(p, "]")) {
        if (accept_class(p, &set)) {
            continue;
        }
        const hx_char first = read_char(p, true);
        hx_char last = first;
        if (hx_str_at(p->text, p->at + 1) != ']' && accept(p, "-")) {
            if (accept_class(p, &set)) {
                HX_PUSH(p->heap, &set, (hx_char_range){'-', '-'});
            } else if ((last = read_char(p, true)) < first) {
                refuse(p, "a range of characters runs backwards");
            }
        }
        HX_PUSH(p->heap, &set, (hx_char_range){first, last});
    }
    add_set(p->heap, out, set, negated);
}

/* ---- Structure ------------------------------------------------------------------------------ */

static hx_regex read_choice(parser *p);

static hx_regex read_rest_of_group(parser *p) {
    hx_descend(p->heap);
    const hx_regex inside = read_choice(p);
    hx_ascend(p->heap);
    if (!accept(p, ")")) {
        refuse(p, "a group is not closed");
    }
    return inside;
}

static hx_regex read_group(parser *p) {
    const bool negated = accept(p, "?!");
    if (negated || accept(p, "?=")) {
        hx_regex ahead = {.kind = negated ? HX_REGEX_NOT_AHEAD : HX_REGEX_AHEAD};
        const hx_regex inside = read_rest_of_group(p);
        HX_PUSH(p->heap, &ahead.parts, inside);
        return ahead;
    }
    if (accept(p, "?<=") || accept(p, "?<!")) {
        refuse(p, "lookbehind is not supported");
    }
    if (accept(p, "?<") || accept(p, "?P<")) {
        while (take(p) != '>') {
        }
    } else if (!accept(p, "?:") && peek(p) == '?') {
        refuse(p, "flags and special groups are not supported");
    }
    return read_rest_of_group(p);
}

static hx_regex read_atom(parser *p) {
    hx_regex atom = {.kind = HX_REGEX_CHARS};
    if (accept(p, "(")) {
        atom = read_group(p);
    } else if (accept(p, "^") || accept(p, "\\A")) {
        atom.kind = HX_REGEX_START;
    } else if (accept(p, "$") || accept(p, "\\Z") || accept(p, "\\z")) {
        atom.kind = HX_REGEX_END;
    } else if (accept(p, "[")) {
        read_set(p, &atom.chars);
    } else if (accept(p, ".")) {
        add_set(p->heap, &atom.chars, set_of(p->heap, "\n\n\r\r\u2028\u2029"), true);
    } else if (peek(p) == '*' || peek(p) == '+' || peek(p) == '?') {
        refuse(p, "there is nothing to repeat");
    } else if (!accept_class(p, &atom.chars)) {
        const hx_char c = read_char(p, false);
        HX_PUSH(p->heap, &atom.chars, (hx_char_range){c, c});
    }
    return atom;
}

static int32_t read_count(parser *p, int32_t if_absent) {
    int64_t count = peek(p) - '0' < 10 ? 0 : if_absent;
    while (peek(p) - '0' < 10) {
        count = hx_min(count * 10 + (take(p) - '0'), HX_UNBOUNDED - 1);
    }
    return (int32_t)count;
}

/* A brace that starts no quantifier stands for itself. */
static bool accept_quantifier(parser *p, hx_regex *repeat) {
    const int64_t start = p->at;
    repeat->min = peek(p) == '+';
    repeat->max = peek(p) == '?' ? 1 : HX_UNBOUNDED;
    if (accept(p, "*") || accept(p, "+") || accept(p, "?")) {
        return true;
    }
    if (accept(p, "{") && (repeat->min = read_count(p, -1)) >= 0) {
        repeat->max = accept(p, ",") ? read_count(p, HX_UNBOUNDED) : repeat->min;
        if (accept(p, "}")) {
            return true;
        }
    }
    p->at = start;
    return false;
}

static hx_regex read_sequence(parser *p) {
    hx_regex sequence = {.kind = HX_REGEX_SEQUENCE};
    while (!at_end(p) && peek(p) != '|' && peek(p) != ')') {
        hx_regex part = read_atom(p);
        hx_regex repeat = {.kind = HX_REGEX_REPEAT};
        if (accept_quantifier(p, &repeat)) {
            if (repeat.min > repeat.max) {
                refuse(p, "a quantifier's least count is above its greatest");
            }
            accept(p, "?"); /* being lazy changes nothing about which texts match */
            HX_PUSH(p->heap, &repeat.parts, part);
            part = repeat;
        }
        HX_PUSH(p->heap, &sequence.parts, part);
    }
    return sequence;
}

static hx_regex read_choice(parser *p) {
    hx_regex choice = {.kind = HX_REGEX_CHOICE};
    do {
        const hx_regex sequence = read_sequence(p);
        HX_PUSH(p->heap, &choice.parts, sequence);
    } while (accept(p, "|"));
    return choice;
}

const hx_dfa *hx_regex_compile(hx_heap *h, hx_str pattern, bool whole) {
    parser p = {h, pattern, 0};
    const hx_regex regex = read_choice(&p);
    if (!at_end(&p)) {
        refuse(&p, "a bracket closes no group");
    }
    return hx_regex_to_dfa(h, &regex, whole);
}
