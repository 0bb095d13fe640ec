/* The tokens that are found by their spelling, before the text between them is encoded. */
#ifndef HX_TEXT_LITERALS_H
#define HX_TEXT_LITERALS_H

#include "text/vocabulary.h"

typedef struct hx_literal {
    hx_gguf_text spelling;
    int32_t token;
    bool control;
} hx_literal;

typedef struct hx_literals {
    hx_literal *sorted; /* the owner frees it */
    size_t count;
    bool starts_one[256];
} hx_literals;

/* Fills a zeroed list, which points into the vocabulary. */
hx_status hx_literals_collect(hx_literals *literals, const hx_vocabulary *vocabulary);

/* The longest one at the start of `text`, or NULL. */
const hx_literal *hx_literals_match(const hx_literals *literals, const char *text, size_t length,
                                    bool with_control);

#endif
