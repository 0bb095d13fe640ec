/* What the files that turn shapes into nodes share. */
#ifndef HX_GRAMMAR_WRITER_H
#define HX_GRAMMAR_WRITER_H

#include "grammar/schema.h"
#include "grammar/shapes.h"

typedef struct hx_writer {
    hx_schema schema;
    hx_grammar *grammar;
    const hx_notation *notation;
    hx_interner rules;
} hx_writer;

/* The rule for the values that satisfy the terms. */
int32_t hx_write_rule(hx_writer *w, hx_terms terms);

/* The rule for the same under a key of tags, where a string is plain text. */
int32_t hx_write_tagged_rule(hx_writer *w, hx_terms terms, hx_str key);

/* The texts that the notation lets a string hold. */
hx_lexeme hx_writable(hx_writer *w, hx_lexeme lexeme);

/* These two end their rule. */
int32_t hx_write_array(hx_writer *w, hx_shape shape);
int32_t hx_write_object(hx_writer *w, hx_shape shape, bool tagged);

#endif
