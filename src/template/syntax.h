/* The tree of a parsed template, and the parser's cursor. */
#ifndef HX_TEMPLATE_SYNTAX_H
#define HX_TEMPLATE_SYNTAX_H

#include "template/lexer.h"

/* Each comment lists the fields in use. `items` and bodies are chains through `next`. */
typedef enum hx_node_kind {
    HX_NODE_CONSTANT,  /* value */
    HX_NODE_NAME,      /* name */
    HX_NODE_CONTAINER, /* items, value.kind; a dict has keys and values in turn */
    HX_NODE_ATTRIBUTE, /* a.name */
    HX_NODE_INDEX,     /* a[b] */
    HX_NODE_SLICE,     /* a[items], which are start, stop and step */
    HX_NODE_CALL,      /* a(items) */
    HX_NODE_FILTER,    /* a | name(items) */
    HX_NODE_TEST,      /* a is name(items) */
    HX_NODE_NOT,       /* not a */
    HX_NODE_AND,       /* a and b */
    HX_NODE_OR,        /* a or b */
    HX_NODE_BINARY,    /* a name b */
    HX_NODE_COMPARE,   /* a, then items, which each have a name and an a: x < y <= z */
    HX_NODE_CHOICE,    /* b if a else c */
    HX_NODE_CAPTURE,   /* the text that body writes */

    HX_NODE_PRINT,    /* a */
    HX_NODE_IF,       /* a, body, otherwise */
    HX_NODE_FOR,      /* for a in b if c, body, otherwise */
    HX_NODE_SET,      /* a = b */
    HX_NODE_MACRO,    /* an expression: items, which each have a name and maybe an a; body */
    HX_NODE_WITH,     /* items, which are each a = b; body */
    HX_NODE_BREAK,    /* nothing */
    HX_NODE_CONTINUE, /* nothing */
} hx_node_kind;

typedef struct hx_node {
    hx_node_kind kind;
    int line;
    hx_str name;
    hx_value value;
    struct hx_node *a, *b, *c;
    struct hx_node *items, *body, *otherwise;

    struct hx_node *next;
    hx_str keyword; /* of an argument: its name, or * or ** */
} hx_node;

typedef struct hx_cursor {
    hx_heap *heap;
    const hx_lexeme *at;
    int loops; /* around this place, within its macro */
} hx_cursor;

/* A node on the current line. */
hx_node *hx_node_new(hx_cursor *p, hx_node_kind kind, hx_node *a, hx_node *b);

/* These take a word or a mark. */
bool hx_sees(const hx_cursor *p, const char *text);
bool hx_accept(hx_cursor *p, const char *text);
void hx_expect(hx_cursor *p, const char *text);

hx_str hx_expect_word(hx_cursor *p);
_Noreturn void hx_unexpected(const hx_cursor *p, const char *wanted);

hx_node *hx_parse_expression(hx_cursor *p);

/* Expressions separated by commas, or one alone. Without `choices`, they end before an `if`. */
hx_node *hx_parse_tuple(hx_cursor *p, bool choices);

/* What follows a `|`. */
hx_node *hx_parse_filter(hx_cursor *p, hx_node *input);

#endif
