/* Turns the text of a tool call, in any family's notation, into a name and JSON arguments. It
 * takes a byte at a time, and gives out the arguments as they come. */
#ifndef HX_CHAT_CALLS_H
#define HX_CHAT_CALLS_H

#include "chat/pieces.h"
#include "template/value.h"

/* Start it zeroed, but for the first three fields. */
typedef struct hx_caller {
    hx_pieces *out;
    hx_value tools; /* OpenAI's list */
    bool only_known_names;

    int64_t calls;
    bool open;       /* a name has been given out, and its arguments are not complete */
    bool has_text;   /* some of them have been given out */
    bool has_fields; /* as keys and values, so they need a closing brace */
    hx_value schema; /* of the open call's parameters */

    int64_t depth; /* of the JSON being read */
    bool in_string, escaped;
    hx_bytes key, word;
    hx_bytes early; /* arguments that came before their name */
    bool passing;   /* the current value goes straight out */
    unsigned kinds; /* that the current value may have */
} hx_caller;

/* Begins a call, unless the name can't be one. */
bool hx_caller_open(hx_caller *c, const char *name, int64_t length);

/* Completes the open call, if there is one, and forgets any half-read text. */
void hx_caller_close(hx_caller *c);

/* Each of these three reads a notation, and says when the outermost brace has closed. */
bool hx_caller_add_json(hx_caller *c, char byte);
bool hx_caller_add_envelope(hx_caller *c, char byte);
bool hx_caller_add_bare(hx_caller *c, char byte);

/* The opening or closing of a string in the bare notation, and its bytes. */
void hx_caller_quote(hx_caller *c);
void hx_caller_add_quoted(hx_caller *c, char byte);

/* A key, and then a value as plain text, whose type comes from the tool's schema. */
void hx_caller_begin_value(hx_caller *c, const char *key, int64_t length);
void hx_caller_add_value(hx_caller *c, char byte);
void hx_caller_end_value(hx_caller *c);

static inline bool hx_byte_is_space(char byte) {
    return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
}

#endif
