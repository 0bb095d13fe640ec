/* Reads a reply's bytes as they come, into reasoning, content and tool calls. The pieces add up to
 * the same result however the bytes are cut. What turns out to be no call becomes content. */
#ifndef HX_CHAT_PARSER_H
#define HX_CHAT_PARSER_H

#include "chat/calls.h"
#include "chat/convention.h"
#include "chat/demands.h"

/* What a prompt says about the reply that follows it. */
typedef struct hx_reply_form {
    const hx_convention *convention; /* NULL for plain text */
    bool starts_in_reasoning;
    bool one_call;
    const hx_value *tools; /* a toolset, or NULL if no call is expected */
    bool continues;        /* the reply goes on with a message that the prompt began */
    hx_demands demands;
    bool is_held;     /* a grammar enforces the demands, so the reply makes no slips */
    bool is_verbatim; /* it covers the content too, in which markers then mean nothing */
} hx_reply_form;

typedef struct hx_parser {
    hx_heap heap;
    hx_reply_form form;
    hx_pieces out;
    hx_caller caller;

    hx_part part;
    unsigned char partial[4]; /* the start of a UTF-8 character */
    size_t partial_count;
    hx_bytes held;         /* may be the start of a marker */
    hx_bytes spaces;       /* count only if text follows them */
    bool trims;            /* spaces before the next text are dropped */
    int line_ends_to_drop; /* before verbatim content */
    hx_bytes raw;          /* all since a call seemed to begin, until it has a name */
    hx_bytes label;        /* a name, key or header */
    hx_bytes stray;        /* text inside a call that is no part of it, and follows it as content */
    int64_t lead_in;       /* how much of `raw` is opening markers */
    bool was_reasoning;    /* when `raw` began */
    bool skips_line_end, owes_line_end; /* around a value on its own lines */
    int64_t scanned;                    /* how far a look ahead has come in `held` */

    /* Reads what may be a call inside reasoning. It is one if nothing follows it. */
    struct hx_parser *trial;
    int64_t trials, tried_bytes;
    bool is_trial, left_reasoning, called_after_reasoning;
} hx_parser;

/* It copies the form, but for its toolset, and the stop strings. The caller frees the parser even
 * if this fails. */
hx_status hx_parser_init(hx_parser *p, const hx_reply_form *form, const char *const *stops,
                         int64_t stop_count);
void hx_parser_free(hx_parser *p);

hx_status hx_parser_add(hx_parser *p, const char *bytes, size_t length);

/* A control token ends the reply if it is a stop string. Otherwise it is left out, unless it is
 * part of a marker or of a stop string. */
hx_status hx_parser_add_control(hx_parser *p, const char *spelling, size_t length);

/* Reads what is held back as if no more could come, but closes nothing. */
hx_status hx_parser_flush(hx_parser *p);

/* A reply that the model `completed` has its last call closed, and one that was cut off not. */
hx_status hx_parser_finish(hx_parser *p, bool completed);

#endif
