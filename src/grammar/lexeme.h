/* A lexeme is a DFA with bounds on its length, read a byte at a time. The length is counted, not
 * unrolled, and the bytes are decoded from UTF-8 and from JSON's escapes as they come. */
#ifndef HX_GRAMMAR_LEXEME_H
#define HX_GRAMMAR_LEXEME_H

#include "grammar/dfa.h"

typedef struct hx_lexeme {
    const hx_dfa *dfa;
    int32_t min, max; /* in characters */
    bool escaped;     /* it is the inside of a JSON string */

    /* [k - 1][state]: the length of the shortest way to a match that has at least k characters. */
    const int32_t *detours;
} hx_lexeme;

/* A place in a lexeme. All zero is its start. */
typedef struct hx_cursor {
    int32_t state;
    int32_t length; /* or HX_UNBOUNDED where it has ceased to matter */
    uint32_t bits;  /* of a character that is not complete */
    uint16_t mode, left;
} hx_cursor;

/* Works out the `detours`. NULL if no text matches. */
const hx_lexeme *hx_lexeme_create(hx_heap *h, hx_lexeme lexeme);

/* Moves on, and says whether a match can still be reached. */
bool hx_lexeme_step(const hx_lexeme *lexeme, hx_cursor *at, uint8_t byte);

bool hx_lexeme_may_end(const hx_lexeme *lexeme, hx_cursor at);

/* Sets `value` for every byte that may come next, and perhaps for others. */
void hx_lexeme_mark_bytes(const hx_lexeme *lexeme, hx_cursor at, uint16_t *bytes, uint16_t value);

/* Whether the bounds on the length rule out nothing within the next `count` characters. */
bool hx_lexeme_has_room(const hx_lexeme *lexeme, hx_cursor at, int32_t count);

static inline bool hx_cursor_is_between_chars(hx_cursor at) {
    return at.mode == 0;
}

#endif
