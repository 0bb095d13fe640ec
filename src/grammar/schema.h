/* From a JSON Schema to a rule of a grammar. docs/constraints.md says what is supported. */
#ifndef HX_GRAMMAR_SCHEMA_H
#define HX_GRAMMAR_SCHEMA_H

#include "grammar/grammar.h"

/* Each of these is a phrase (see grammar.h). */
typedef struct hx_object_syntax {
    const char *open, *before_key, *after_key, *after_value, *separator, *close, *close_empty;
} hx_object_syntax;

/* How a value is written. All zero is JSON; the rest is for replies with tool calls. */
typedef struct hx_notation {
    bool only_objects;
    bool is_loose;            /* a keyword that can't be enforced is left out, and not refused */
    const hx_value *excluded; /* a schema that the outermost value must fail, or NULL */

    /* Strings lie between two of this marker, with no escapes, and keys have no quotes. */
    const char *quote;

    /* Or the outermost object has a syntax of its own, in which keys and strings are plain text,
     * and nothing holds the marker `value_end`. `misread` gives a pattern for the strings that a
     * reader would take for another type under this key, or NULL. */
    const hx_object_syntax *tags;
    const char *value_end;
    const char *(*misread)(hx_heap *h, const void *reader, hx_str key);
    const void *reader;
} hx_notation;

/* Parses JSON on the grammar's heap, within the limit on its size. */
hx_value hx_grammar_read_json(hx_grammar *g, const char *text);

/* Gives a rule to call. */
int32_t hx_grammar_schema(hx_grammar *g, hx_value schema, const hx_notation *notation);

#endif
