/* Reads a reply's bytes as they come, into reasoning, content and tool calls. The pieces add up to
 * the same result however the bytes are cut. What turns out to be no call becomes content. */
#ifndef HX_CHAT_PARSER_H
#define HX_CHAT_PARSER_H

#include "chat/calls.h"
#include "chat/convention.h"

/* What a prompt says about the reply that follows it. */
typedef struct hx_reply_form {
    const hx_convention *convention; /* NULL for plain text */
    bool starts_in_reasoning;
    bool one_call;
    const char *tools; /* OpenAI's list as JSON, or NULL if no call is expected */
} hx_reply_form;

typedef struct hx_parser {
    hx_heap heap;
    hx_reply_form form;
    hx_pieces out;
    hx_caller caller;

    hx_part part;
    unsigned char partial[4]; /* the start of a UTF-8 character */
    size_t partial_count;
    hx_bytes held;   /* may be the start of a marker */
    hx_bytes spaces; /* count only if text follows them */
    bool trims;      /* spaces before the next text are dropped */
    hx_bytes raw;    /* all since a call seemed to begin, until it has a name */
    hx_bytes label;  /* a name, key or header */
    bool skips_line_end;
} hx_parser;

/* It copies the form and the stop strings. The caller frees the parser even if this fails. */
hx_status hx_parser_init(hx_parser *p, const hx_reply_form *form, const char *const *stops,
                         int64_t stop_count);
void hx_parser_free(hx_parser *p);

/* Whether a control token's spelling means anything here. */
bool hx_parser_knows(const hx_parser *p, const char *spelling, size_t length);

hx_status hx_parser_add(hx_parser *p, const char *bytes, size_t length);

/* A reply that the model `completed` has its last call closed, and one that was cut off not. */
hx_status hx_parser_finish(hx_parser *p, bool completed);

#endif
