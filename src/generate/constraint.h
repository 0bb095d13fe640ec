/* Holds one request to its grammar and to its budget for reasoning, by masking its draws. */
#ifndef HX_GENERATE_CONSTRAINT_H
#define HX_GENERATE_CONSTRAINT_H

#include "generate/grammar_cache.h"
#include "grammar/matcher.h"
#include "hexpert/generate.h"
#include "text/tokenizer.h"

/* Start it zeroed. */
typedef struct hx_constraint {
    hx_cached_grammar *grammar; /* NULL if there is only a budget, or nothing */
    hx_reply_form form;         /* of that grammar, whose entry has the content */
    hx_matcher *matcher;        /* once it is compiled */
    int64_t matcher_bytes;
    bool holds_content;
    int32_t untaken; /* the last token, until the matcher has taken it; or -1 */
    uint32_t *mask;
    int64_t words;
    hx_failure failure;

    int64_t budget;       /* tokens of reasoning that are left */
    hx_token_list ending; /* of the reasoning; empty if there is no budget */
    size_t forced;        /* how many of those tokens have just been drawn */
    bool is_reasoning;
} hx_constraint;

/* Checks the arguments, and looks up what they and the prompt demand. The prompt must outlive it.
 * Free it also after a failure. */
hx_status hx_constraint_init(hx_constraint *c, hx_grammar_cache *cache,
                             const hx_request_args *args);
void hx_constraint_free(hx_constraint *c);

/* Makes it ready. A `brief` call leaves one that would take long as it is. */
hx_status hx_constraint_compile(hx_constraint *c, bool brief);

static inline bool hx_constraint_is_ready(const hx_constraint *c) {
    return !c->grammar || c->matcher;
}

/* Where the next draw's mask will be, or NULL if that draw is free. */
const uint32_t *hx_constraint_mask(const hx_constraint *c);

/* Fills that mask. This is the costly part, and needs no lock. */
void hx_constraint_fill(hx_constraint *c);

/* Notes a drawn token, and whether the reply is reasoning after it. */
void hx_constraint_add(hx_constraint *c, int32_t token, bool is_reasoning);

#endif
