/* Repairs the JSON that models write, a byte at a time. Whatever goes in, one valid object or list
 * comes out, and valid JSON comes out unchanged.
 *
 * It takes Python's and JavaScript's spellings, bare keys, `=` for `:`, missing and spare commas,
 * comments, raw line ends and quotes in strings, unknown escapes, and missing closers. */
#ifndef HX_CHAT_REPAIR_H
#define HX_CHAT_REPAIR_H

#include "chat/pieces.h"

/* Gemma's quote, between which nothing is escaped. It goes in as a byte that UTF-8 never has. */
#define HX_RAW_QUOTE_MARKER "<|\"|>"
#define HX_RAW_QUOTE '\xff'

/* Start it zeroed, but for `heap`. */
typedef struct hx_repair {
    hx_heap *heap;
    hx_bytes out; /* the caller takes what is here, and empties it */

    hx_bytes open; /* the stack of brackets: `{`, `[`, `(` for a tuple, or `=` for f(a=1) */
    enum { HX_AT_ITEM, HX_AT_COLON, HX_AT_VALUE, HX_AT_COMMA } place;
    bool owes_comma, in_comment, has_bare_keys;
    hx_bytes spaces;
    hx_bytes word; /* without quotes */

    char quote;       /* of the string being read, or 0 */
    hx_bytes escape;  /* the start of one */
    hx_bytes closers; /* brackets and spaces, which may be meant to follow the string */
    hx_bytes tail;    /* a quote and what follows it, until that tells whether it ends the string */
} hx_repair;

/* The first byte is an opening bracket. Says when the outermost one has closed. */
bool hx_repair_add(hx_repair *r, char byte);

/* Closes all that is open. */
void hx_repair_finish(hx_repair *r);

static inline bool hx_repair_in_string(const hx_repair *r) {
    return r->quote && r->tail.length == 0;
}

/* Adds a byte of text as it stands inside a JSON string. */
void hx_add_escaped(hx_heap *h, hx_bytes *out, char byte);

#endif
