/* Regular expressions in ECMAScript's syntax, as JSON Schema has them. */
#ifndef HX_GRAMMAR_REGEX_H
#define HX_GRAMMAR_REGEX_H

#include "grammar/dfa.h"

/* Matches the texts that the pattern matches as a `whole`, or else those that hold a match. */
const hx_dfa *hx_regex_compile(hx_heap *h, hx_str pattern, bool whole);

/* ---- Between the parser and the subset construction ----------------------------------------- */

typedef struct hx_char_range {
    hx_char first, last;
} hx_char_range;

typedef HX_LIST_OF(hx_char_range) hx_char_set;

typedef enum hx_regex_kind {
    HX_REGEX_CHARS,
    HX_REGEX_SEQUENCE,
    HX_REGEX_CHOICE,
    HX_REGEX_REPEAT,
    HX_REGEX_START,
    HX_REGEX_END,
    HX_REGEX_AHEAD,
    HX_REGEX_NOT_AHEAD,
} hx_regex_kind;

typedef struct hx_regex {
    hx_regex_kind kind;
    hx_char_set chars; /* sorted and disjoint */
    HX_LIST_OF(struct hx_regex) parts;
    int32_t min, max;
} hx_regex;

const hx_dfa *hx_regex_to_dfa(hx_heap *h, const hx_regex *regex, bool whole);

#endif
