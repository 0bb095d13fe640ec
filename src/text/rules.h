/* What a tokenizer is made of: tokenizer.c loads it, and encode.c follows it. */
#ifndef HX_TEXT_RULES_H
#define HX_TEXT_RULES_H

#include "text/literals.h"
#include "text/split.h"
#include "text/tokenizer.h"

/* Where SentencePiece puts a space before the text. A stretch is the text between two literals. */
typedef enum hx_space_prefix {
    HX_PREFIX_NEVER,
    HX_PREFIX_EVERY_STRETCH,
    HX_PREFIX_EVERY_STRETCH_WITHOUT_ONE,
    HX_PREFIX_FIRST_STRETCH_WITHOUT_ONE,
} hx_space_prefix;

struct hx_tokenizer {
    hx_vocabulary vocabulary;
    hx_literals literals;
    size_t longest_token; /* the most bytes of text that one token covers */

    hx_splitter *splitter; /* of byte-level BPE */
    bool nfc;
    bool whole_words;
    hx_space_prefix space_prefix; /* of SentencePiece */
    bool spaces_part_words;       /* no token goes on from a word into a space */

    bool adds_bos;
};

#endif
