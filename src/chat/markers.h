/* Finds a convention's markers in a reply, and looks ahead to tell them from text that only quotes
 * them. A verdict never depends on how much of the reply has come, other than by being undecided.
 */
#ifndef HX_CHAT_MARKERS_H
#define HX_CHAT_MARKERS_H

#include "chat/parser.h"

/* The bytes that have come and are not read yet. */
typedef struct hx_unread {
    const char *text;
    int64_t length;
    bool is_all; /* no more will come */
} hx_unread;

typedef enum hx_table { HX_REASONING_TABLE, HX_CALL_TABLE, HX_SLIP_TABLE, HX_TABLES } hx_table;

typedef struct hx_match {
    hx_verdict verdict;
    const hx_rule *rule; /* with HX_YES */
    hx_table table;
    int64_t length; /* of the marker; with HX_NO, of the text that is sure to hold none */
} hx_match;

const hx_rule *hx_rules_of(const hx_reply_form *form, hx_table table);

/* The longest marker at the start of the text that applies in any of `parts`. */
hx_match hx_match_marker(const hx_reply_form *form, int parts, hx_unread unread);

/* The same in the parser's part, and only if the marker is meant as one. */
hx_match hx_next_marker(hx_parser *p, hx_unread unread);

/* Whether the family writes each argument between tags of its own. */
bool hx_has_tagged_values(const hx_reply_form *form);

#endif
