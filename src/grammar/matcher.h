/* Follows one reply through a grammar, and says which tokens may come next. */
#ifndef HX_GRAMMAR_MATCHER_H
#define HX_GRAMMAR_MATCHER_H

#include "grammar/grammar.h"

typedef struct hx_matcher hx_matcher;

/* The grammar must outlive it. After any failure, a matcher can only be destroyed. */
hx_status hx_matcher_create(const hx_grammar *grammar, hx_matcher **matcher);
void hx_matcher_destroy(hx_matcher *matcher);

/* The memory that it holds, which grows as it meets new states. */
int64_t hx_matcher_bytes(const hx_matcher *matcher);

/* Fills the lexicon's `words` of a mask. End tokens are allowed where the output is complete. */
hx_status hx_matcher_mask(hx_matcher *matcher, uint32_t *mask);

/* Fails for a token that the mask would not allow. An end token changes nothing. */
hx_status hx_matcher_advance(hx_matcher *matcher, int32_t token);

/* The two below look ahead, and leave the matcher where it is. If one meets a limit, it gives
 * HX_OK and no result, and this is false from then on. */
bool hx_matcher_looks_ahead(const hx_matcher *matcher);

/* The mask that would follow some tokens, each of which the mask before it allows. */
hx_status hx_matcher_mask_after(hx_matcher *matcher, const int32_t *tokens, int64_t count,
                                uint32_t *mask);

/* The bytes that must come next, as far as `capacity` goes. */
hx_status hx_matcher_forced_text(hx_matcher *matcher, char *text, size_t capacity, size_t *length);

#endif
