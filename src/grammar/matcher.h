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

#endif
