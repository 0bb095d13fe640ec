/* Turns the text of a tool call, in any family's notation, into a name and valid JSON arguments.
 * It takes a byte at a time, and gives out the arguments as they come. */
#ifndef HX_CHAT_CALLS_H
#define HX_CHAT_CALLS_H

#include "chat/repair.h"
#include "template/value.h"

/* Splits a valid JSON object into members. */
typedef struct hx_members {
    int64_t depth;
    bool in_string, escaped;
    bool in_value;
    bool passing; /* the value goes straight out, and is not collected */
    hx_bytes key, value;
} hx_members;

/* Start it zeroed, but for the first two fields and `repair.heap`. */
typedef struct hx_caller {
    hx_pieces *out;
    const hx_value *tools; /* a toolset */
    bool only_known_names;

    int64_t calls;
    bool open;           /* a name has been given out, and its arguments are not complete */
    bool has_text;       /* some of them have been given out */
    bool has_fields;     /* as keys and values, so they need a closing brace */
    hx_value parameters; /* of the open call, from the toolset */
    unsigned kinds;      /* that the current value may have */

    hx_repair repair;
    bool in_envelope;
    hx_members envelope, arguments;
    hx_bytes early; /* arguments that came before their name */
    hx_bytes loose; /* members of an envelope that may be meant as arguments */
} hx_caller;

/* Begins a call, unless the name can't be one. With `must_be_known`, only a tool's name can. */
bool hx_caller_open(hx_caller *c, const char *name, int64_t length, bool must_be_known);

/* Completes the open call, if there is one, and forgets any half-read text. */
void hx_caller_close(hx_caller *c);

static inline bool hx_caller_in_json(const hx_caller *c) {
    return c->repair.open.length > 0;
}

/* These read arguments, or an envelope that holds a name and arguments, from the opening bracket
 * on. They say when it has closed, or when an envelope has proved to be no call. */
bool hx_caller_add_json(hx_caller *c, char byte);
bool hx_caller_add_envelope(hx_caller *c, char byte);

/* Ends an envelope that lacks its closing brace. Says whether it held a call. */
bool hx_caller_end_envelope(hx_caller *c);

/* Takes all the arguments at once, as a JSON string that holds them. Says whether it is one. */
bool hx_caller_add_encoded(hx_caller *c, const char *text, int64_t length);

bool hx_caller_has_parameter(const hx_caller *c, const char *key, int64_t length);

/* A key, and then a value as plain text, whose type comes from the tool's schema. */
void hx_caller_begin_value(hx_caller *c, const char *key, int64_t length);
void hx_caller_add_value(hx_caller *c, char byte);
void hx_caller_end_value(hx_caller *c);

#endif
