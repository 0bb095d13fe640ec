/* Cuts a template into lexemes, with Jinja's trim_blocks and lstrip_blocks on. */
#ifndef HX_TEMPLATE_LEXER_H
#define HX_TEMPLATE_LEXER_H

#include "template/value.h"

typedef enum hx_lexeme_kind {
    HX_LEX_END,
    HX_LEX_TEXT,
    HX_LEX_WORD,
    HX_LEX_MARK, /* an operator, or one of {{ }} {% %} */
    HX_LEX_LITERAL,
} hx_lexeme_kind;

typedef struct hx_lexeme {
    hx_lexeme_kind kind;
    int line;
    hx_str text;
    hx_value value; /* of a literal */
} hx_lexeme;

/* The last one is HX_LEX_END. */
const hx_lexeme *hx_lex(hx_heap *h, hx_str source);

#endif
