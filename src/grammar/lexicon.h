/* A vocabulary, arranged for making masks. It never changes, so threads may share one. */
#ifndef HX_GRAMMAR_LEXICON_H
#define HX_GRAMMAR_LEXICON_H

#include "grammar/intern.h"

/* Longer tokens are never allowed. */
enum { HX_LONGEST_TOKEN = 255 };

/* A plain token is up to this many plain characters (see dfa.h). Nearly all tokens are. */
enum { HX_LONGEST_PLAIN = 32 };

typedef enum hx_token_role { HX_LEXICON_TEXT, HX_LEXICON_CONTROL, HX_LEXICON_END } hx_token_role;

typedef struct hx_spelling {
    const char *bytes;
    size_t length;
    hx_token_role role;
} hx_spelling;

/* A trie's nodes lie in depth-first order, so a walk goes on to the next or skips a subtree. */
typedef struct hx_trie_node {
    int32_t token; /* that ends here, or -1 */
    int32_t after; /* the first node outside its subtree */
    uint8_t byte, depth;
} hx_trie_node;

typedef HX_LIST_OF(hx_trie_node) hx_trie;

typedef struct hx_lexicon {
    hx_heap heap;
    const hx_spelling *tokens;
    int32_t size;
    int64_t words; /* of a mask, in which token t is bit t % 32 of word t / 32 */
    hx_trie plain, others;
    uint32_t *slices; /* [n]: the mask of the plain tokens with up to n characters */
    HX_LIST_OF(int32_t) ends;
    HX_LIST_OF(int32_t) bracketed; /* such as <think> and [ARGS] */
} hx_lexicon;

/* It copies the array, but the bytes must outlive it. */
hx_status hx_lexicon_create(const hx_spelling *tokens, int32_t size, hx_lexicon **lexicon);
void hx_lexicon_destroy(hx_lexicon *lexicon);

/* The token in angle or square brackets with which `text` starts, or -1. */
int32_t hx_lexicon_find_marker(const hx_lexicon *lexicon, const char *text);

#endif
