/* Joins neighbouring symbols, cheapest pair first, in O(n log n): the core of BPE and of
 * SentencePiece. */
#ifndef HX_TEXT_MERGE_H
#define HX_TEXT_MERGE_H

#include "text/buffer.h"
#include "text/vocabulary.h"

typedef struct hx_symbol {
    int32_t token; /* -1 for a SentencePiece character that is no token */
    int32_t start; /* in the text */
    int32_t length;
    int32_t previous; /* the links are indices, and -1 at the ends */
    int32_t next;
} hx_symbol;

/* The caller sets all but the links. The result is the chain that starts at symbols[0]. */
hx_status hx_merge_symbols(const hx_vocabulary *vocabulary, const char *text, hx_symbol *symbols,
                           int32_t count, hx_text_buffer *scratch);

#endif
